"""A small recommender that trains alike on any number of hosts."""

import jax
import jax.numpy as jnp
import numpy as np

from dataset_client import tpu
from tests.tpu.helpers import column, ragged

BATCH_SIZE = 8
CONFIG = tpu.EmbeddingConfig(
    [tpu.TableConfig("item", 13, 3, tpu.ProximalYogi(learning_rate=0.1))],
    [tpu.FeatureConfig("seen", "item", "mean"), tpu.FeatureConfig("item", "item")],
)


def host_batch():
    """Returns this host's rows. The second half has more ids, so hosts need different capacities."""
    rng = np.random.default_rng(0)
    batch = {
        "seen": ragged([rng.integers(13, size=row) for row in range(BATCH_SIZE)]),
        "item": rng.integers(13, size=BATCH_SIZE),
        "label": rng.random(BATCH_SIZE, np.float32),
        "_valid": np.arange(BATCH_SIZE) < BATCH_SIZE - 1,
    }
    return {name: np.split(values, jax.process_count())[jax.process_index()] for name, values in batch.items()}


def loss(activations, batch):
    return jnp.mean(((activations["seen"] * activations["item"]).sum(axis=1) - batch["label"]) ** 2)


def train(tables, steps):
    batch = host_batch()
    step, _ = tpu.compile_step(
        jax.value_and_grad(loss),
        {"label": column(batch["label"].shape, np.float32)},
        tables.activation_spec(BATCH_SIZE),
        sharding=tables.sharding,
        num_consumers=jax.process_count(),
    )
    item, label = (
        tpu.partitioned_input(
            np.split(batch[name], len(tables.mesh.local_devices)), mesh=tables.mesh, global_shape=[BATCH_SIZE]
        )
        for name in ("item", "label")
    )
    losses = []
    for _ in range(steps):
        ids = tables.prepare(batch | {"item": item})
        value, gradients = step(tables.lookup(ids), {"label": label})
        tables.accumulate(ids, gradients)
        tables.apply()
        losses.append(float(value))
    return losses
