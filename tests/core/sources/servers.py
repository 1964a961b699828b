"""Mocks of S3, GCS and a web server on loopback. They page listings, fail when told, and grant only object rights."""

import base64
import contextlib
import datetime
import email.utils
import hashlib
import http.server
import io
import itertools
import json
import pickle
import random
import re
import sys
import threading
import urllib.parse
from typing import NamedTuple
from xml.sax.saxutils import escape

import google_crc32c


class Stored(NamedTuple):
    content: bytes
    generation: int

    @property
    def written(self):
        return datetime.datetime.fromtimestamp(1_700_000_000.25 + self.generation, datetime.UTC)

    @property
    def iso(self):
        return self.written.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    @property
    def headers(self):
        etag = f'"{hashlib.md5(self.content).hexdigest()}"'
        return {"ETag": etag, "Last-Modified": email.utils.format_datetime(self.written, usegmt=True)}


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle_any(self):
        if self.headers.get("Expect"):
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunked = self.headers.get("Transfer-Encoding") == "chunked"
        body = dechunk(self.rfile) if chunked else self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, _, query = self.path.partition("?")
        options = dict(urllib.parse.parse_qsl(query, keep_blank_values=True))
        status, headers, content = self.server.mock.answer(
            Request(self.command, urllib.parse.unquote(path), options, self.headers, body)
        )
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "Connection": "close", **headers}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any


class _Server(http.server.ThreadingHTTPServer):
    daemon_threads = False
    request_queue_size = 128

    def handle_error(self, request, address):
        """A client may hang up once it has the headers."""


def dechunk(stream):
    parts = []
    while size := int(stream.readline().split(b";")[0], 16):
        parts.append(stream.read(size))
        stream.readline()
    while stream.readline().strip():
        pass
    return b"".join(parts)


class Mock:
    page = 25
    flakiness = 0.0  # the share of all other requests that fail

    @property
    def names(self):
        return sorted(self.objects)

    def __init__(self):
        self.objects, self.log, self.denied = {}, [], []
        self.failures = {}  # for a kind of request, the statuses that the next ones get
        self._random = random.Random(0)
        self._generations, self._uploads = itertools.count(1), {}
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.mock, self.host = self, f"127.0.0.1:{self._server.server_port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.005])

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def put(self, name, content):
        self.objects[name] = Stored(content, next(self._generations))

    def answer(self, request):
        kind = self.kind(request)
        self.log.append(kind)
        if kind == "bucket":
            self.denied.append(request.path)
            return self.error(403)
        with contextlib.suppress(KeyError, IndexError):
            return self.error(self.failures[kind].pop(0))
        if self._random.random() < self.flakiness:
            return self.error(self._random.choice([429, 503]))
        return getattr(self, kind)(request)

    def error(self, status):
        return status, {}, b""

    def content(self, name, request, headers=None):
        if name not in self.objects:
            return self.error(404)
        content, headers = self.objects[name].content, self.objects[name].headers | (headers or {})
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
            return 200, headers, content
        start, stop = int(span[1]), min(len(content), int(span[2] or len(content)) + 1)
        if start >= len(content):
            return 416, {"Content-Range": f"bytes */{len(content)}"}, b""
        return 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"}, content[start:stop]

    def listed(self, prefix, delimiter, after, most=None):
        """A page of keys, one of common prefixes, and the token of the next page."""

        def shown(name):
            folder, slash, _ = name[len(prefix) :].partition("/")
            return (prefix + folder + slash, True) if delimiter and slash else (name, False)

        rest = sorted({shown(name) for name in list(self.objects) if name.startswith(prefix)})
        rest = [each for each in rest if each[0] > after]
        page = rest[: min(self.page, int(most or self.page))]
        keys, prefixes = ([name for name, common in page if common == wanted] for wanted in (False, True))
        return keys, prefixes, page[-1][0] if len(page) < len(rest) else None


class S3(Mock):
    def kind(self, request):
        if request.path.strip("/") in ("bucket", ""):
            return "bucket" if "list-type" not in request.query else "probe" if is_probe(request) else "list"
        return {"GET": "read", "HEAD": "stat", "DELETE": "delete"}.get(request.method, "write")

    def error(self, status):
        code = {403: "AccessDenied", 404: "NoSuchKey"}.get(status, "SlowDown")
        return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()

    def list(self, request):
        get = request.query.get
        keys, prefixes, token = self.listed(
            get("prefix", ""), get("delimiter"), get("continuation-token", ""), get("max-keys")
        )
        parts = [
            f"<KeyCount>{len(keys) + len(prefixes)}</KeyCount><IsTruncated>{json.dumps(bool(token))}</IsTruncated>"
        ]
        parts += [f"<NextContinuationToken>{escape(token)}</NextContinuationToken>"] if token else []
        for key, stored in ((key, self.objects[key]) for key in keys):
            facts = f"<Size>{len(stored.content)}</Size><LastModified>{stored.iso}</LastModified>"
            parts.append(f"<Contents><Key>{escape(key)}</Key>{facts}</Contents>")
        parts += [f"<CommonPrefixes><Prefix>{escape(prefix)}</Prefix></CommonPrefixes>" for prefix in prefixes]
        return 200, {}, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()

    probe = list

    def read(self, request):
        return self.content(request.path.removeprefix("/bucket/"), request)

    stat = read

    def write(self, request):
        name, query, body = request.path.removeprefix("/bucket/"), request.query, request.body
        if "aws-chunked" in request.headers.get("Content-Encoding", ""):
            body = dechunk(io.BytesIO(body))
        if "uploads" in query:
            self._uploads[upload := str(next(self._generations))] = {}
            reply = f"<InitiateMultipartUploadResult><UploadId>{upload}</UploadId></InitiateMultipartUploadResult>"
            return 200, {}, reply.encode()
        if "partNumber" in query:
            self._uploads[query["uploadId"]][int(query["partNumber"])] = body
            return 200, Stored(body, 0).headers, b""
        if "uploadId" in query:
            self.put(name, b"".join(part for _, part in sorted(self._uploads.pop(query["uploadId"]).items())))
            return 200, {}, b"<CompleteMultipartUploadResult><ETag>x</ETag></CompleteMultipartUploadResult>"
        self.put(name, body)
        return 200, self.objects[name].headers, b""

    def delete(self, request):
        self.objects.pop(request.path.removeprefix("/bucket/"), None)
        return 204, {}, b""


def is_probe(request):
    """Whether it asks only if anything has this prefix."""
    return request.query.get("max-keys") == "1"


class Gcs(Mock):
    def kind(self, request):
        if request.path.startswith("/upload/"):
            return "write"
        if "/o/" not in request.path:
            return "list" if request.path.endswith("/o") else "bucket"
        return "delete" if request.method == "DELETE" else "read" if request.query.get("alt") == "media" else "stat"

    def error(self, status):
        return status, {}, json.dumps({"error": {"code": status, "message": "no"}}).encode()

    def item(self, name):
        stored = self.objects[name]
        crc = base64.b64encode(google_crc32c.value(stored.content).to_bytes(4)).decode()
        facts = {"size": str(len(stored.content)), "generation": str(stored.generation), "timeCreated": stored.iso}
        return {"name": name, "bucket": "bucket", "crc32c": crc, **facts}

    def list(self, request):
        get = request.query.get
        keys, prefixes, token = self.listed(get("prefix", ""), get("delimiter"), get("pageToken", ""))
        reply = {"items": [self.item(key) for key in keys], "prefixes": prefixes, "nextPageToken": token or ""}
        return 200, {}, json.dumps(reply).encode()

    def stat(self, request):
        name = request.path.partition("/o/")[2]
        return (200, {}, json.dumps(self.item(name)).encode()) if name in self.objects else self.error(404)

    def read(self, request):
        stored = self.objects.get(name := request.path.partition("/o/")[2])
        if stored is None or request.query.get("generation", str(stored.generation)) != str(stored.generation):
            return self.error(404)
        return self.content(name, request, {"x-goog-generation": stored.generation})

    def write(self, request):
        if request.method == "POST":
            name = request.query.get("name") or json.loads(request.body)["name"]
            self._uploads[upload := str(next(self._generations))] = name, bytearray()
            return 200, {"Location": f"http://{self.host}/upload/session?id={upload}"}, b""
        name, content = self._uploads[request.query["id"]]
        content += request.body
        if not request.headers["Content-Range"].endswith(f"/{len(content)}"):
            return 308, {"Range": f"bytes=0-{len(content) - 1}" if content else None}, b""
        self.put(name, bytes(content))
        return 200, {}, json.dumps(self.item(name)).encode()

    def delete(self, request):
        return (204, {}, b"") if self.objects.pop(request.path.partition("/o/")[2], None) else self.error(404)


class Web(Mock):
    """Its folders are pages of links, which tell no sizes."""

    ranges = lengths = True
    signature = password = None

    def kind(self, request):
        return "bucket" if request.method != "GET" else "list" if request.path.endswith("/") else "read"

    def answer(self, request):
        basic = self.password and "Basic " + base64.b64encode(self.password.encode()).decode()
        if request.query.get("Signature") != self.signature or request.headers.get("Authorization") != basic:
            return self.error(403)
        return super().answer(request)

    def below(self, prefix):
        rests = (name[len(prefix) :] for name in list(self.objects) if name.startswith(prefix))
        return sorted({"".join(rest.partition("/")[:2]) for rest in rests})

    def list(self, request):
        if not (names := self.below(request.path[1:])):
            return self.error(404)
        links = ["?C=N;O=D", "../", "/", *map(urllib.parse.quote, names)]
        return 200, {"Content-Type": "text/html"}, "".join(f'<a href="{link}">a</a>' for link in links).encode()

    def read(self, request):
        name = request.path[1:] + request.query.get("id", "")
        if self.below(name + "/"):
            return 301, {"Location": f"/{urllib.parse.quote(name)}/?{urllib.parse.urlencode(request.query)}"}, b""
        request = request if self.ranges else request._replace(headers={})
        return self.content(name, request, {} if self.lengths else {"Content-Length": None})


def serve():
    """Answers mocks.py, until it hangs up."""
    with contextlib.ExitStack() as running, contextlib.suppress(EOFError):
        while True:
            method, *arguments = pickle.load(sys.stdin.buffer)
            if method == "start":
                running.close()
                mock = running.enter_context(globals()[arguments[0]]())
            pickle.dump(mock.host if method == "start" else getattr(mock, method)(*arguments), sys.stdout.buffer)
            sys.stdout.flush()


if __name__ == "__main__":
    serve()
