"""The `dataset-worker` command."""

import argparse
import logging
import os

from dataset_core import settings
from dataset_core.net import rpc
from dataset_core.transfer import frames
from worker.server import DRAIN_SECONDS, WorkerServer

_log = logging.getLogger("dataset_service.worker")


def main() -> None:
    parser = settings.Parser(prog="dataset-worker", description="Runs a worker of a dataset-service cluster.")
    parser.setting("--dispatcher", "the dispatcher's HOST:PORT", required=True)
    parser.setting("--processes", "executor processes (default: one for each usable core)", type=int)
    parser.setting("--store-bytes", "budget of the block store (default: about 1.5 GiB)", type=int)
    parser.setting("--tags", "comma-separated tags, such as COLOCATED", type=settings.comma_list)
    parser.setting("--protocols", "transfer protocols to offer", ",".join(frames.PROTOCOLS), type=settings.comma_list)
    parser.server_settings(port=0)
    parser.setting("--tcp-port", "port of the tcp protocol; 0 picks a free one", 0, type=int)
    parser.setting("--advertise-host", "name or address at which clients reach this worker")
    parser.setting("--search-path", f"folders, joined by {os.pathsep!r}, of modules that functions import")
    parser.setting("--connect-timeout", "seconds to wait for the dispatcher at start", rpc.CONNECT_SECONDS, type=float)
    parser.setting("--drain-seconds", "how long to keep serving after SIGTERM", DRAIN_SECONDS, type=float)
    settings.run_command(parser, _serve)


def _serve(flags: argparse.Namespace) -> None:
    with WorkerServer(
        flags.dispatcher,
        processes=flags.processes,
        store_bytes=flags.store_bytes,
        tags=flags.tags or (),
        protocols=flags.protocols,
        host=flags.host,
        port=flags.port,
        tcp_port=flags.tcp_port,
        advertise_host=flags.advertise_host,
        search_path=flags.search_path.split(os.pathsep) if flags.search_path else (),
        tls=settings.tls_of(flags),
        plaintext=flags.plaintext,
        connect_timeout=flags.connect_timeout,
    ) as server:
        try:
            _log.info("Worker serving at %s", server.address)
            server.join(flags.exit_when_idle)
            _log.info("Exiting after %g s without work", flags.exit_when_idle)
        except settings.Terminated:
            server.drain(flags.drain_seconds)
