"""Settings that come from the environment, and command-line flags that fall back to it."""

import argparse
import contextlib
import itertools
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from dataset_core import checks
from dataset_core.errors import DataServiceError
from dataset_core.net.security import TLS
from dataset_core.processes import exit_with_stdin, trim_heap

PREFIX = "DATASET_SERVICE_"
PORT = 5050  # the dispatcher's
HTTP_PORT = 5051
TRIM_SECONDS = 5.0
_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")
_SWITCH_VALUES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def host_id() -> str:
    """The same for all processes and containers of one machine."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return os.environ.get(f"{PREFIX}HOST_ID") or (boot.read_text().strip() if boot.exists() else socket.gethostname())


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def seconds(text: str) -> float:
    try:
        return checks.seconds("it", float(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got {text!r}") from None


def _log_level(text: str) -> str:
    if text.upper() not in _LOG_LEVELS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(_LOG_LEVELS).lower()}, got {text!r}")
    return text.upper()


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH_VALUES:
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return _SWITCH_VALUES[text.lower()]


def _one_of(choices: Collection[str]) -> Callable[[str], str]:
    """argparse checks `choices` only on the command line, but converts a variable's value too."""

    def checked(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(choices)}, got {text!r}")
        return text

    return checked


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # slow to import, and needed only here

        print(parser.prog, version("dataset-service"))
        parser.exit()


class Parser(argparse.ArgumentParser):
    """Flags whose default is the variable DATASET_SERVICE_<FLAG>."""

    def __init__(self, **options: Any) -> None:
        epilog = f"Each flag can be set as {PREFIX}<FLAG>. The shared secret is {PREFIX}TOKEN."
        super().__init__(epilog=epilog, **options)
        self.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
        self._switches: set[str] = set()

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """A switch takes the next word only if that is true or false, so that a path can follow it."""
        words = list(sys.argv[1:] if args is None else args)
        for place, (word, following) in enumerate(itertools.pairwise(words)):
            if word in self._switches and following.lower() not in _SWITCH_VALUES:
                words[place] = f"{word}=true"
        return super().parse_known_args(words, namespace)

    def setting(self, flag: str, help: str, default: Any = None, **options: Any) -> None:
        given = os.environ.get(PREFIX + flag.removeprefix("--").replace("-", "_").upper())
        if default is False:
            options.update(type=_switch, nargs="?", const=True, metavar="BOOL")
            self._switches.add(flag)
        elif default is not None:
            help += f" (default: {default})"
        if "choices" in options:
            options["type"] = _one_of(options["choices"])
        required = options.pop("required", False) and not given
        self.add_argument(flag, default=given or default, help=help, required=required, **options)

    def tls_settings(self) -> None:
        self.setting("--tls-cert", "PEM certificate chain; any --tls flag turns TLS on")
        self.setting("--tls-key", "PEM private key")
        self.setting("--tls-ca", "PEM certificates that peers are verified against")
        self.setting("--tls-server-name", "name expected in servers' certificates, if not their address")

    def server_settings(self, port: int) -> None:
        self.setting("--host", "interface to listen on", "127.0.0.1")
        self.setting("--port", "gRPC port; 0 picks a free one", port, type=int)
        self.tls_settings()
        self.setting("--tls-mutual", "require a certificate from every client", False)
        self.setting("--plaintext", "allow listening beyond loopback without TLS", False)
        self.setting("--log-level", "debug, info, warning or error", "info", type=_log_level)
        self.setting("--exit-when-idle", "exit with status 0 after this many seconds without work", type=seconds)
        self.setting("--exit-with-stdin", "stop at once when standard input closes", False)


def tls_of(flags: argparse.Namespace) -> TLS | None:
    mutual = getattr(flags, "tls_mutual", False)  # only servers have it
    if not (flags.tls_cert or flags.tls_key or flags.tls_ca or flags.tls_server_name or mutual):
        return None
    return TLS(flags.tls_ca, flags.tls_cert, flags.tls_key, flags.tls_server_name, mutual)


class Terminated(BaseException):
    """SIGTERM or SIGINT, raised in the main thread."""


@contextlib.contextmanager
def errors_as_one_line(parser: Parser) -> Iterator[None]:
    try:
        yield
    except Terminated:
        pass
    except KeyboardInterrupt:
        sys.exit(130)
    except (DataServiceError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")


def run_command(parser: Parser, serve: Callable[[argparse.Namespace], None]) -> None:
    """Runs a server command: flags, logging, signals, and errors as one line."""

    def terminate(*_: object) -> None:
        raise Terminated

    def keep_trim() -> None:
        while True:
            time.sleep(TRIM_SECONDS)
            trim_heap()

    import resource  # servers do not run on Windows, but its clients import this module

    flags = parser.parse_args()
    with contextlib.suppress(ValueError):  # the usual soft limit of 1,024 is for programs that call select()
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    if flags.exit_with_stdin:
        exit_with_stdin()
    threading.Thread(target=keep_trim, name="dataset-service-trim", daemon=True).start()
    with errors_as_one_line(parser):
        logging.basicConfig(level=flags.log_level, format=f"%(asctime)s {parser.prog} %(levelname)s %(message)s")
        signal.signal(signal.SIGTERM, terminate)
        signal.signal(signal.SIGINT, terminate)
        serve(flags)
