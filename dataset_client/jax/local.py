"""A local cluster for all the JAX processes of one machine."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from dataset_client.launch.shared_cluster import share_local_cluster


def local_cluster() -> str:
    """Starts one cluster that all processes read by default, and that ends with the last of them.

    Every process calls it, after `jax.distributed.initialize`. If DATASET_SERVICE_ADDRESS is set, it starts nothing.

    Returns:
        The service's address.
    """
    return share_local_cluster(jax.process_index(), _all_gather)


def _all_gather(value: Any) -> list[Any]:
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    texts = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(each.tobytes()) for each in texts]
