"""Feeding JAX, on one host or many. See docs/jax.md; `dataset_client.tpu` adds embedding tables."""

from dataset_client.tpu import DeviceFeed, HostGroup, compile_step, local_cluster

__all__ = ["DeviceFeed", "HostGroup", "compile_step", "local_cluster"]
