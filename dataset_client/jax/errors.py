"""Failures of the host operations that are not a bad argument."""

from dataset_core.errors import DataServiceError


class HostMismatchError(DataServiceError):
    """Hosts that must hold the same setting or shape hold different ones."""


class HostFailedError(DataServiceError):
    """Another host failed in a step that all hosts take together."""


class EmbeddingMemoryError(DataServiceError):
    """The embedding tables do not fit on the devices of some host."""
