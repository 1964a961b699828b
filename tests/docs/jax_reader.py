"""What docs/jax.md and docs/tpu.md say that a reader has."""

import jax
import jax.numpy as jnp

from tests.docs.reader import featurize


def train_step(params, batch):
    def mean_loss(params):
        return jnp.mean((params["slope"] * batch["dense"] - batch["label"]) ** 2, where=batch["_valid"])

    return jax.tree.map(lambda value, gradient: value - 0.4 * gradient, params, jax.grad(mean_loss)(params))


def loss(activations, batch):
    scores = (activations["item"] + activations["history"]).sum(axis=1)
    return jnp.mean((scores - batch["clicked"]) ** 2, where=batch["_valid"])


def model():
    return {"featurize": featurize, "train_step": train_step, "params": {"slope": jnp.zeros(())}}
