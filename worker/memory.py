"""Files in memory that the worker shares with its executors, within the limits that `ulimit` sets."""

import mmap
import os
import resource
import sys
import tempfile

from dataset_core.errors import LimitError


def _limit(kind: int) -> int:
    soft, _ = resource.getrlimit(kind)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def largest_store() -> tuple[int, str]:
    """And the limit that sets it. An executor or a trainer maps the stores of several workers beside its own data."""
    return min((_limit(resource.RLIMIT_FSIZE), "ulimit -f"), (_limit(resource.RLIMIT_AS) // 4, "ulimit -v"))


def new_file(name: str) -> int:
    """It has no path, and so leaves nothing behind."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(f"dataset-service-{name}")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def plan_file(plan: bytes) -> int:
    if len(plan) > (most := _limit(resource.RLIMIT_FSIZE)):
        raise LimitError(f"the pipeline is {len(plan):,} bytes, and the worker's `ulimit -f` allows {most:,}")
    with open(new_file("plan"), "wb") as file:
        file.write(plan or b"\0")  # an empty file cannot be mapped
        return os.dup(file.fileno())


def shared_view(fd: int) -> memoryview:
    return memoryview(mmap.mmap(fd, 0))


def private_view(fd: int) -> memoryview:
    """Processes share its pages until they write to them."""
    return memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_COPY))
