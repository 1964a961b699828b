"""The cores and memory that this process may use, within its cgroup's limits."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from dataset_core.limits import MIB


def _limits(root: Path, controller: str, *names: str) -> Iterator[list[str]]:
    """The words of these files in this process's cgroup and in each above it; "" is cgroup v2."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                for group in (Path(path), *Path(path).parents):
                    folder = root / "sys/fs/cgroup" / controller / group.relative_to("/")
                    with contextlib.suppress(OSError):
                        yield [word for name in names for word in (folder / name).read_text().split()]


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits(root, "", "cpu.max"), *_limits(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit())])


def usable_memory(root: Path = Path("/")) -> int:
    found = [*_limits(root, "", "memory.max"), *_limits(root, "memory", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for (limit,) in found if limit.isdigit())])


def most_executors() -> int:
    """For all jobs together, idle ones too. Each takes two of the worker's descriptors, and memory of its own."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(usable_memory() // (48 * MIB), descriptors // 8)


def default_store_bytes(executors: int) -> int:
    """Room for two of the largest default shuffle windows and some blocks for each executor."""
    return min(usable_memory() // 3, (2560 + 64 * executors) * MIB)
