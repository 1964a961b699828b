"""The worker: executor processes compute blocks into a shared store, from which clients fetch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from worker.server import WorkerServer

__all__ = ["WorkerServer"]


def __getattr__(name: str) -> object:
    # Executor processes import this package too, and start sooner without gRPC.
    if name != "WorkerServer":
        raise AttributeError(f"module 'worker' has no attribute {name!r}")
    from worker.server import WorkerServer

    return WorkerServer
