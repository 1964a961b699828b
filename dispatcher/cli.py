"""The `dataset-dispatcher` command."""

import argparse
import gc
import logging
import sys

from dataset_core import settings
from dispatcher.server.running import DispatchServer
from dispatcher.state.machine import WORKER_TIMEOUT_SECONDS

_log = logging.getLogger("dataset_service.dispatcher")


def main() -> None:
    parser = settings.Parser(prog="dataset-dispatcher", description="Runs the dispatcher of a dataset-service cluster.")
    parser.server_settings(port=settings.PORT)
    parser.setting(
        "--http-port",
        f"port of the dashboard and metrics, 0 for any, or off (default: {settings.HTTP_PORT} if --port is "
        f"{settings.PORT}, else off)",
        type=_port_or_off,
    )
    parser.setting("--work-dir", "folder for state that survives a restart")
    parser.setting("--worker-addresses", "roster for static sharding: HOST[:PORT],...", type=settings.comma_list)
    parser.setting("--worker-timeout", "seconds of silence that lose a worker", WORKER_TIMEOUT_SECONDS, type=float)
    settings.run_command(parser, _serve)


def _port_or_off(text: str) -> int | str:
    if text != "off" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a port or off, got {text!r}")
    return text if text == "off" else int(text)


def _tune_interpreter() -> None:
    """For a process that is only a dispatcher, with a thread or two for each of its peers."""
    sys.setswitchinterval(0.05)  # every thread that waits for the GIL wakes this often to ask for it
    gc.set_threshold(20_000, 20)  # its objects seldom die in cycles, and a large ledger is slow to scan


def _serve(flags: argparse.Namespace) -> None:
    _tune_interpreter()
    http_port = settings.HTTP_PORT if flags.http_port is None and flags.port == settings.PORT else flags.http_port
    with DispatchServer(
        flags.port,
        host=flags.host,
        http_port=None if http_port == "off" else http_port,
        work_dir=flags.work_dir,
        worker_addresses=flags.worker_addresses or (),
        worker_timeout=flags.worker_timeout,
        tls=settings.tls_of(flags),
        plaintext=flags.plaintext,
    ) as server:
        print(f"Dispatcher listening at {server.target}", flush=True)
        if server.url:
            _log.info("Dashboard at %s and metrics at /metrics; `dataset-client dashboard` signs in", server.url)
        server.join(flags.exit_when_idle)
        _log.info("Exiting after %g s without a job", flags.exit_when_idle)
