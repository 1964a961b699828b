"""The process in a peer's environment that answers `sweep_hosts`. Its standard input is a socket."""

import os
import pkgutil
import traceback
from multiprocessing.connection import Connection

if __name__ == "__main__":
    connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        while True:
            function, argument = connection.recv()
            connection.send(pkgutil.resolve_name(function)(argument))
    except Exception:
        traceback.print_exc()
    os._exit(1)  # without waiting for a peer's threads
