"""One of two `jax.distributed` processes. It pickles what it saw: python -m ... COORDINATOR INDEX OUTPUT."""

import pickle
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dataset_client as dc
from dataset_client import tpu
from dataset_core.errors import DataServiceError
from tests.tpu import recommender
from tests.tpu.helpers import column

ROWS = dc.range(29).filter(lambda row: row["id"] % 3).shuffle(seed=1)  # 19 rows: the last step is padding on one host


def failure(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (ValueError, DataServiceError) as error:
        return f"{type(error).__name__}: {error}"
    return "no failure"


def fed(devices, *axes):
    """What a feed gives when rows are split over these axes of a 2 x 2 mesh."""
    mesh = Mesh(np.array(jax.devices())[devices].reshape(2, 2), ("a", "b"))
    with tpu.DeviceFeed(ROWS.batch(global_size=8), NamedSharding(mesh, PartitionSpec(axes))) as feed:
        gather = jax.jit(lambda batch: batch, out_shardings=NamedSharding(mesh, PartitionSpec()))
        step, _ = tpu.compile_step(gather, feed)
        batches, states = zip(*((jax.device_get(step(batch)), feed.state_dict()) for batch in feed), strict=True)
        return {"consumer": (feed.consumer_index, feed.num_consumers), "batches": batches, "states": states}


def observe(index):
    seen = {"service": tpu.local_cluster(), "service again": tpu.local_cluster()}
    seen["split"] = fed([0, 1, 2, 3], "a", "b")
    seen["reversed"] = fed([2, 3, 0, 1], "a")
    seen["shared"] = fed([0, 1, 2, 3], "b")
    seen["interleaved"] = fed([0, 2, 1, 3], "a", "b")
    with dc.distribute(ROWS.batch(4, "pad")) as dataset:
        seen["private dataset"] = failure(tpu.DeviceFeed, dataset)

    pieces = np.split(np.arange(8) + 8 * index, 2)
    array = tpu.partitioned_input(pieces, global_shape=(16,))
    seen["gathered"] = multihost_utils.process_allgather(array, tiled=True)
    seen["no global shape"] = failure(tpu.partitioned_input, pieces)
    seen["short pieces"] = failure(tpu.partitioned_input, [np.zeros(4 - index)] * 2, global_shape=(16,))

    config = recommender.CONFIG
    seen["other config"] = failure(tpu.configure_embeddings, replace(config, seed=index))
    plan = tpu.plan_embeddings(config)
    memory = tpu.collate_embedding_memory(tpu.configure_embedding_memory(plan))
    network = tpu.configure_embedding_host(plan, memory, config)
    seen["network"] = (network.index, network.address)
    tables = tpu.connect_embedding_hosts(network)

    spec = {"x": column((4,), np.float32)}
    seen["failed compile"] = failure(tpu.compile_step, lambda batch: batch["typo" if index else "x"], spec)
    seen["bad id"] = failure(tables.lookup, recommender.host_batch() | {"item": np.full(4, 13 * index)})
    seen["other batch size"] = failure(tables.lookup, dict.fromkeys(["seen", "item"], np.zeros(2 + 2 * index, int)))
    seen["other retrieve"] = failure(tables.retrieve_proximal_yogi_parameters, 2 + index, 0, 0)

    seen["losses"] = recommender.train(tables, 4)
    tables.load_state_dict(tables.state_dict())
    seen["shard"] = tables.retrieve_proximal_yogi_parameters(2, index, table_name="item")
    thirds = [tables.retrieve_proximal_yogi_parameters(3, shard, 0) for shard in range(3)]
    fresh = tpu.configure_embeddings(config)
    fresh.load(thirds, 0, step=tables.step)
    seen["later losses"] = recommender.train(fresh, 2)
    return seen


if __name__ == "__main__":
    coordinator, index, output = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        coordinator,
        2,
        int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        initialization_timeout=60,
        shutdown_timeout_seconds=20,
    )
    Path(output).write_bytes(pickle.dumps(observe(int(index))))
    jax.distributed.shutdown()
