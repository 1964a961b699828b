"""Trains a click model with sharded embedding tables on any number of JAX hosts, and resumes on any other.

One process:    python examples/recommender.py RUN_DIR
Two, with I=0 and I=1:  python examples/recommender.py RUN_DIR --coordinator 127.0.0.1:7700 --hosts 2 --index I
A Cloud TPU slice: see docs/jax.md. It needs jax and orbax-checkpoint.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pyarrow as pa
import pyarrow.parquet as pq
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

import dataset_client as dc
from dataset_client import tpu

ITEMS, DIMENSION, BATCH_SIZE, EPOCHS, SAVE_EVERY = 101, 8, 256, 2, 20
IDS = ["item", "history"]


def write_clicks(path, rows=16_000):
    """Made-up impressions. People mostly click the kind of item that is in their history."""
    rng = np.random.default_rng(0)
    taste, item, lengths = rng.integers(4, size=rows), rng.integers(ITEMS, size=rows), rng.integers(1, 6, rows)
    history = 4 * rng.integers(ITEMS // 4, size=lengths.sum()) + np.repeat(taste, lengths)
    columns = {
        "impression": np.arange(rows),
        "item": item,
        "history": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), history),
        "clicked": (rng.random(rows) < np.where(item % 4 == taste, 0.9, 0.05)).astype(np.float32),
        "robot": rng.random(rows) < 0.1,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=2000)


def total_loss(dense, activations, batch):
    logits = (activations["history"] * activations["item"]) @ dense["weights"] + dense["bias"]
    return jnp.sum(jnp.logaddexp(0, logits) - batch["clicked"] * logits, where=batch["_valid"])


def train_step(dense, activations, batch):
    def mean_loss(dense, activations):
        return total_loss(dense, activations, batch) / batch["_valid"].sum()

    dense_gradients, gradients = jax.grad(mean_loss, (0, 1))(dense, activations)
    return jax.tree.map(lambda value, gradient: value - 0.5 * gradient, dense, dense_gradients), gradients


@jax.jit
def test_step(dense, activations, batch):
    return jnp.stack([total_loss(dense, activations, batch), batch["_valid"].sum()])


def say(text):
    if jax.process_index() == 0:
        print(text, flush=True)


def train(folder, clicks):
    tpu.local_cluster()  # unless DATASET_SERVICE_ADDRESS names a real one
    tables = tpu.configure_embeddings(
        tpu.EmbeddingConfig(
            [tpu.TableConfig("items", ITEMS, DIMENSION, tpu.ProximalYogi(learning_rate=0.05))],
            [tpu.FeatureConfig("item", "items"), tpu.FeatureConfig("history", "items", "mean")],
        )
    )
    dense = {"weights": jnp.ones(DIMENSION), "bias": jnp.zeros(())}
    dense = jax.device_put(dense, NamedSharding(tables.mesh, PartitionSpec()))

    training, held_out = dc.read_parquet(clicks).filter(lambda row: not row["robot"]).split(0.9, key="impression")
    feed, test_feed = (
        tpu.DeviceFeed(rows.batch(global_size=BATCH_SIZE), tables.sharding, columns=["clicked"], host_columns=IDS)
        for rows in (training.shuffle(seed=0), held_out)
    )
    step, _ = tpu.compile_step(train_step, feed, dense, tables.activation_spec(BATCH_SIZE))

    def report():
        loss, rows = sum(np.asarray(test_step(dense, tables.lookup(ids), batch)) for batch, ids in test_feed)
        say(f"step {tables.step}: held-out loss {loss / rows:.6f}")

    def save():
        model = ocp.args.StandardSave({"dense": dense, "tables": tables.state_dict()})
        manager.save(tables.step, args=ocp.args.Composite(model=model, data=ocp.args.JsonSave(feed.state_dict())))
        manager.wait_until_finished()
        say(f"step {tables.step}: saved")

    with ocp.CheckpointManager(f"{folder}/checkpoints", options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
        if manager.latest_step() is not None:
            model = ocp.args.StandardRestore({"dense": dense, "tables": tables.state_dict(copy=False)}, strict=False)
            saved = manager.restore(None, args=ocp.args.Composite(model=model, data=ocp.args.JsonRestore()))
            dense = saved.model["dense"]
            tables.load_state_dict(saved.model["tables"])
            feed.load_state_dict(saved.data)
        report()
        for _ in range(feed.state_dict()["epoch"], EPOCHS):
            for batch, host_ids in feed:
                ids = tables.prepare(host_ids)
                dense, gradients = step(dense, tables.lookup(ids), batch)
                tables.accumulate(ids, gradients)
                tables.apply()
                if tables.step % SAVE_EVERY == 0:
                    save()
            report()
        if tables.step != manager.latest_step():
            save()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="for checkpoints; every host must see it")
    parser.add_argument("--clicks", help="Parquet files like those of write_clicks (default: makes one in the folder)")
    parser.add_argument("--coordinator", help="HOST:PORT of host 0, or 'auto' on a Cloud TPU slice")
    parser.add_argument("--hosts", type=int)
    parser.add_argument("--index", type=int)
    flags = parser.parse_args()
    if flags.coordinator == "auto":
        jax.distributed.initialize()
    elif flags.coordinator:
        jax.distributed.initialize(
            flags.coordinator,
            flags.hosts,
            flags.index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=flags.coordinator,
        )

    folder = flags.folder if "://" in flags.folder else Path(flags.folder).resolve()
    clicks = flags.clicks or Path(folder, "clicks.parquet")
    if not flags.clicks and jax.process_index() == 0 and not clicks.exists():
        write_clicks(clicks)
    multihost_utils.sync_global_devices("the clicks are written")
    train(folder, clicks)


if __name__ == "__main__":
    main()
