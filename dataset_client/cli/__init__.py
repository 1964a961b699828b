"""The `dataset-client` command. Each subcommand is a module with `configure(parser)` and `run(flags)`."""

import importlib
import os
import pkgutil
import sys

from dataset_core import settings


def main() -> None:
    parser = settings.Parser(prog="dataset-client", description="Reads from and inspects a dataset-service cluster.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        command = commands.add_parser(found.name, help=module.__doc__, description=module.__doc__)
        command.setting("--dispatcher", "the dispatcher's HOST:PORT (default: DATASET_SERVICE_ADDRESS)")
        command.tls_settings()
        command.set_defaults(run=module.run)
        module.configure(command)
    flags = parser.parse_args()
    with settings.errors_as_one_line(parser):
        try:
            flags.run(flags)
            sys.stdout.flush()
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
            sys.exit(141)  # as after SIGPIPE, which Windows has no name for
