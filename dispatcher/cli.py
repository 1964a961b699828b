"""The `dataset-dispatcher` command."""

import argparse

from dataset_core import settings
from dispatcher.server import DispatchServer
from dispatcher.state import WORKER_TIMEOUT_SECONDS


def main() -> None:
    parser = settings.Parser(prog="dataset-dispatcher", description="Runs the dispatcher of a dataset-service cluster.")
    parser.server_settings(port=5050)
    parser.setting("--work-dir", "folder for state that survives a restart")
    parser.setting("--worker-addresses", "roster for static sharding: HOST[:PORT],...", type=settings.comma_list)
    parser.setting("--worker-timeout", "seconds of silence that lose a worker", WORKER_TIMEOUT_SECONDS, type=float)
    settings.run_command(parser, _serve)


def _serve(flags: argparse.Namespace) -> None:
    with DispatchServer(
        flags.port,
        host=flags.host,
        work_dir=flags.work_dir,
        worker_addresses=flags.worker_addresses or (),
        worker_timeout=flags.worker_timeout,
        tls=settings.tls_of(flags),
        plaintext=flags.plaintext,
    ) as server:
        print(f"Dispatcher listening at {server.target}", flush=True)
        server.join()
