"""Trains a small JAX network on handwritten digits that workers read from Parquet and augment.

The data is the UCI optical digits set (E. Alpaydin and C. Kaynak), as bundled with scikit-learn.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_digits
from tqdm import tqdm

import dataset_client as dc

Params = list[tuple[jax.Array, jax.Array]]


def write_digits(path: Path) -> None:
    digits = load_digits()
    images = pa.FixedShapeTensorArray.from_numpy_ndarray(digits.images.astype(np.uint8))
    table = pa.table({"id": np.arange(len(images)), "image": images, "label": digits.target.astype(np.int32)})
    pq.write_table(table, path, row_group_size=256)


def scale(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {"image": batch["image"].astype(np.float32) / 16, "label": batch["label"]}


def augment(batch: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Runs on the workers: varies the ink, and adds noise."""
    images = batch["image"]
    ink = rng.uniform(0.8, 1.2, (len(images), 1, 1))
    return {**batch, "image": (images * ink + rng.normal(0, 0.1, images.shape)).astype(np.float32)}


@jax.jit
def predict(params: Params, images: jax.Array) -> jax.Array:
    (w1, b1), (w2, b2) = params
    return jax.nn.relu(images.reshape(-1, 64) @ w1 + b1) @ w2 + b2


@jax.jit
def step(params: Params, batch: dict[str, jax.Array]) -> tuple[Params, jax.Array]:
    def loss(params: Params) -> jax.Array:
        scores = jax.nn.log_softmax(predict(params, batch["image"]))
        return -(scores * jax.nn.one_hot(batch["label"], 10)).sum(axis=1).mean()

    value, gradients = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda weight, gradient: weight - 0.3 * gradient, params, gradients), value


def train(path: Path, epochs: int) -> float:
    training, holdout = dc.read_parquet(path).split(0.8, key="id")
    training = training.map_batches(scale).shuffle(seed=0).map_batches(augment).repeat(epochs).batch(64, "drop")

    rng = np.random.default_rng(0)
    params = [(rng.normal(0, (2 / m) ** 0.5, (m, n)), np.zeros(n)) for m, n in ((64, 128), (128, 10))]
    for batch in (progress := tqdm(dc.distribute(training), "Training", unit=" steps")):
        params, loss = step(params, batch)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)

    held_out = dc.distribute(holdout.map_batches(scale).batch(512))
    return np.concatenate(
        [predict(params, batch["image"]).argmax(axis=1) == batch["label"] for batch in held_out]
    ).mean()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="a folder that the workers can read (default: a temporary one)")
parser.add_argument("--epochs", type=int, default=40)
flags = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    path = (flags.data or Path(scratch)) / "digits.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_digits(path)
    print(f"Held-out accuracy: {train(path, flags.epochs):.1%}")
