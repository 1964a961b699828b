"""This process's place in a `torch.distributed` run."""

import os
from typing import Any

import torch.distributed as dist

from dataset_client.launch.shared_cluster import share_local_cluster
from dataset_core.errors import DataServiceError


def rank_and_size() -> tuple[int, int]:
    """From the default process group or, before there is one, from the variables that `torchrun` sets."""
    if _initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def program_name() -> str:
    """The same on all ranks of a run, and different for runs that have a launcher each."""
    return f"torch@{os.environ.get('MASTER_ADDR', '')}:{os.environ.get('MASTER_PORT', '')}"


def local_cluster() -> str:
    """Starts one cluster that all ranks read by default, and that ends with the last of them.

    Every rank calls it, after `init_process_group`. If DATASET_SERVICE_ADDRESS is set, it starts nothing.

    Returns:
        The service's address.
    """
    rank, size = rank_and_size()
    if size > 1 and not _initialized():
        raise DataServiceError(
            f"this is rank {rank} of {size}, and the ranks have yet to meet. "
            "Call torch.distributed.init_process_group() before local_cluster()."
        )

    def all_gather(value: Any) -> list[Any]:
        values = [value] * size
        if size > 1:
            dist.all_gather_object(values, value)
        return values

    return share_local_cluster(rank, all_gather)


def _initialized() -> bool:
    return dist.is_available() and dist.is_initialized()
