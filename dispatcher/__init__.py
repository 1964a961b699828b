"""The dispatcher: it tracks datasets, jobs and workers, and decides who computes which block."""

from dispatcher.server.running import DispatchServer

__all__ = ["DispatchServer"]
