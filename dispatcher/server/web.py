"""The dashboard and the metrics over HTTP. Every path needs the token, as `Authorization: Bearer`."""

import base64
import contextlib
import hashlib
import json
import logging
import socket
import socketserver
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from dataset_core.errors import UnavailableError
from dataset_core.net import addresses, rpc
from dataset_core.net.security import REFUSAL, check_exposure, token_matches
from dataset_core.report import Report
from dispatcher.observe import metrics

SILENCE_SECONDS = 10.0
MOST_CONNECTIONS = 64

_log = logging.getLogger("dataset_service.dispatcher")


def _page() -> tuple[bytes, str]:
    """The dashboard as one document, and a policy under which nothing else can run or load in it."""
    folder = Path(__file__).with_name("dashboard")
    page, policy = (folder / "index.html").read_text("utf-8"), "default-src 'none'; connect-src 'self'"
    for tag, name in (("style", "style.css"), ("script", "app.js")):
        text = (folder / name).read_text("utf-8")
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        policy += f"; {tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
    return page.encode(), policy + "; img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"


class _Handler(BaseHTTPRequestHandler):
    server: "WebServer"
    timeout = SILENCE_SECONDS

    def do_GET(self) -> None:
        path, server = self.path.partition("?")[0], self.server
        allowed = token_matches(self.headers.get("Authorization", ""), f"Bearer {server.token}")
        if path == "/":  # the page holds no figures; without the token it is the form that asks for it
            self._reply(HTTPStatus.OK if allowed else HTTPStatus.UNAUTHORIZED, "text/html; charset=utf-8", server.page)
        elif not allowed:
            self._reply(HTTPStatus.UNAUTHORIZED, "text/plain", f"{REFUSAL}\n".encode())
        elif path == "/status.json":
            self._reply(HTTPStatus.OK, "application/json", json.dumps(server.report()).encode())
        elif path == "/metrics":
            self._reply(HTTPStatus.OK, metrics.CONTENT_TYPE, metrics.render(server.report()))
        else:
            self._reply(HTTPStatus.NOT_FOUND, "text/plain", b"the paths are /, /status.json and /metrics\n")

    def _reply(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", self.server.policy)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        _log.debug("HTTP from %s: %r", self.client_address[0], format % args)


class WebServer(socketserver.TCPServer):
    """Serves from creation until `close`."""

    allow_reuse_address = True
    request_queue_size = MOST_CONNECTIONS

    def __init__(
        self, host: str, port: int, credentials: rpc.Credentials, plaintext: bool, report: Callable[[], Report]
    ) -> None:
        check_exposure(host, credentials.tls, plaintext)
        self.token, self.report = credentials.token, report
        self.page, self.policy = _page()
        self._tls = credentials.tls.context(server=True) if credentials.tls else None
        self._open: dict[socket.socket, threading.Thread] = {}
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, addresses.check_port(port)), _Handler)
        except OSError as error:
            raise UnavailableError(
                f"cannot serve the dashboard on {addresses.join(host, port)}: {error.strerror}. "
                "Choose another --http-port: 0 for any free one, or off."
            ) from None
        self.port: int = self.socket.getsockname()[1]
        threading.Thread(target=self.serve_forever, args=(0.1,), name="dataset-service-web", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        for connection, thread in list(self._open.items()):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
            thread.join()

    def process_request(self, request: Any, client_address: Any) -> None:
        if len(self._open) >= MOST_CONNECTIONS:
            return self.shutdown_request(request)
        if self._tls:  # the handshake is left to the connection's thread, so a silent peer holds up no other
            request = self._tls.wrap_socket(request, server_side=True, do_handshake_on_connect=False)
        self._open[request] = threading.Thread(
            target=self._answer, args=(request, client_address), name="dataset-service-web", daemon=True
        )
        self._open[request].start()

    def _answer(self, connection: socket.socket, peer: Any) -> None:
        try:
            self.finish_request(connection, peer)
        except OSError as error:
            _log.debug("An HTTP connection ended: %s", error)
        finally:
            self.shutdown_request(connection)
            del self._open[connection]
