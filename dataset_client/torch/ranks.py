"""This process's place in a `torch.distributed` run."""

import contextlib
import os
import socket
import uuid
from typing import Any

import torch.distributed as dist

from dataset_client.launch.shared_cluster import share_local_cluster
from dataset_core import settings
from dataset_core.errors import DataServiceError
from dataset_core.net import addresses
from dataset_core.seeds import derive


def rank_and_size() -> tuple[int, int]:
    """From the default process group or, before there is one, from the variables that `torchrun` sets."""
    if _initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def program_name() -> str:
    """The same on all ranks of a run, and different for other runs. No rank waits for another to learn it.

    MASTER_ADDR does not tell runs apart: on every machine and in every container, it may be localhost:29500.
    """
    if _initialized() and (group := dist.group.WORLD) is not None:
        with contextlib.suppress(RuntimeError):  # the rank that kept the store has ended
            # The first rank to get here names the run.
            name = group.get_group_store().compare_set("dataset-service/run", "", uuid.uuid4().hex[:12])
            return f"torch-{name.decode()}"
    address = os.environ.get("MASTER_ADDR", "")
    machine = (settings.host_id(), socket.gethostname()) if addresses.is_loopback(address) else ()
    launch = [os.environ.get(name, "") for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")]
    return f"torch-{derive(address, *machine, *launch):016x}"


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
