"""The Proximal Yogi optimizer: its settings and its arithmetic."""

import math
from dataclasses import dataclass
from numbers import Real

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class ProximalYogi:
    """Yogi followed by a proximal step for l1 and l2. Only rows that are in the batch change.

    Attributes:
        learning_rate: The rate, unless `apply` is given another.
        beta1: Decay of the first moment, `m`.
        beta2: Decay of the second moment, `v`.
        epsilon: Added to the square root of `v`.
        l1: Strength of the l1 penalty, which sets small weights to exactly zero.
        l2: Strength of the l2 penalty.
        initial_v: What `v` starts at; `m` starts at zero.
        bias_correction: Scale the rate by `sqrt(1 - beta2**t) / (1 - beta1**t)` at step t. TensorFlow
            Addons does; TensorFlow's TPU engine leaves it to the user.
    """

    learning_rate: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-3
    l1: float = 0.0
    l2: float = 0.0
    initial_v: float = 1e-6
    bias_correction: bool = True

    def __post_init__(self) -> None:
        for name in ("learning_rate", "beta1", "beta2", "epsilon", "l1", "l2", "initial_v"):
            value = getattr(self, name)
            if not isinstance(value, Real):
                raise TypeError(f"ProximalYogi {name} must be a number, got {value!r}.")
            limit = 1 if name.startswith("beta") else math.inf
            if not 0 <= float(value) < limit:
                raise ValueError(f"ProximalYogi {name} must be in [0, {limit}), got {value}.")
            object.__setattr__(self, name, float(value))  # So that 0 and 0.0 are one setting to all hosts.
        if self.epsilon == 0:
            raise ValueError("ProximalYogi epsilon must be above 0, got 0.")

    def rate(self, step: int) -> float:
        """Returns the learning rate of a step, counted from 1, after bias correction."""
        if not self.bias_correction:
            return self.learning_rate
        return self.learning_rate * math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)

    def update(
        self, w: jax.Array, v: jax.Array, m: jax.Array, gradient: jax.Array, rate: jax.Array | float
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the new `w, v, m`, elementwise."""
        square = gradient * gradient
        m = self.beta1 * m + (1 - self.beta1) * gradient
        v = v + (1 - self.beta2) * jnp.sign(square - v) * square
        scale = rate / (jnp.sqrt(v) + self.epsilon)
        moved = w - scale * m
        w = jnp.sign(moved) * jnp.maximum(jnp.abs(moved) - self.l1 * scale, 0) / (1 + self.l2 * scale)
        return w, v, m
