"""Feeding PyTorch, on one rank or many. See docs/pytorch.md.

The modules `.accelerate`, `.lightning` and `.transformers` each need the library of their name.
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: install dataset-service with its `torch` extra", name=error.name) from error

from dataset_client.torch.dataset import IterableDataset
from dataset_client.torch.ranks import local_cluster

__all__ = ["IterableDataset", "local_cluster"]
