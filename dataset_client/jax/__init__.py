"""Feeding JAX, on one host or many. See docs/jax.md; `dataset_client.tpu` adds embedding tables."""

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: install dataset-service with its `jax` extra", name=error.name) from error

from dataset_client.jax.compilation import compile_step
from dataset_client.jax.feed import DeviceFeed
from dataset_client.jax.hosts import HostGroup
from dataset_client.jax.local import local_cluster

__all__ = ["DeviceFeed", "HostGroup", "compile_step", "local_cluster"]
