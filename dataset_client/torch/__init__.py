"""Feeding PyTorch, on one rank or many. See docs/pytorch.md; Lightning's callback is in `.lightning`."""

from dataset_client.torch.dataset import IterableDataset
from dataset_client.torch.ranks import local_cluster

__all__ = ["IterableDataset", "local_cluster"]
