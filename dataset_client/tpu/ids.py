"""Checks a host's id columns and packs them into equal blocks for its devices. NumPy only."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataset_client.tpu.embedding_config import FeatureConfig, TableConfig

# Beyond every table and every batch, so gathers and scatters skip it. JAX would wrap -1 to the last row.
PADDING = np.iinfo(np.int32).max


@dataclass(frozen=True)
class FlatIds:
    """One feature's ids on one host.

    Attributes:
        ids: The ids of all examples, end to end.
        lengths: The number of ids of each example, as [local devices, examples on a device].
    """

    ids: NDArray[np.int32]
    lengths: NDArray[np.intp]

    @property
    def most_on_a_device(self) -> int:
        """The capacity that `pack` needs."""
        return int(self.lengths.sum(axis=1).max())

    def pack(self, capacity: int) -> NDArray[np.int32]:
        """Returns [local devices, capacity, 3]: each id, its example on the device, that example's length."""
        num_devices, examples = self.lengths.shape
        lengths = self.lengths.ravel()
        packed = np.full((num_devices, capacity, 3), PADDING, np.int32)
        used = np.arange(capacity) < self.lengths.sum(axis=1, keepdims=True)
        packed[..., 0][used] = self.ids
        packed[..., 1][used] = np.repeat(np.tile(np.arange(examples), num_devices), lengths)
        packed[..., 2][used] = np.repeat(lengths, lengths)
        return packed


def capacity_for(count: int) -> int:
    """Rounds up to a power of two, so that ragged batches share a few compiled programs."""
    return 1 << max(count - 1, 0).bit_length()


def flatten_ids(
    column: NDArray[Any],
    valid: NDArray[Any] | None,
    feature: FeatureConfig,
    table: TableConfig,
    num_devices: int,
) -> FlatIds:
    """Flattens a column with one id, a fixed number of ids or an array of ids for each example.

    Examples that are not `valid` get no ids, whatever they hold.
    """
    where = f"Column {feature.name!r}"
    if column.ndim not in (1, 2) or (column.dtype == object and column.ndim != 1):
        raise ValueError(
            f"{where} has shape {column.shape} and dtype {column.dtype}. Pass integers of shape [rows] or "
            "[rows, ids], or an object array with one integer array for each row."
        )
    rows = len(column)
    if rows == 0 or rows % num_devices:
        raise ValueError(
            f"{where} has {rows} rows, which this host's {num_devices} devices cannot share equally. "
            f'Use batch(n, remainder="pad") or "drop", with n a multiple of {num_devices}.'
        )
    if valid is None:
        valid = np.ones(rows, np.bool_)
    elif valid.dtype != np.bool_ or valid.shape != (rows,):
        raise ValueError(
            f"Column '_valid' is {valid.dtype}{list(valid.shape)}, but must be bool[{rows}] to mask the "
            f"rows of {feature.name!r}."
        )

    lengths = np.zeros(rows, np.intp)
    if column.dtype == object:
        try:
            lengths[valid] = np.fromiter(map(len, column[valid]), np.intp)
            # Empty rows stay out, as their dtype is often float.
            ids = np.concatenate(column[lengths > 0].tolist() or [np.empty(0, np.int32)])
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{where} has a row that is not an array of ids ({error}). Replace nulls with empty lists, "
                "and hash strings to integers, in the pipeline."
            ) from error
    else:
        lengths[valid] = column.size // rows
        ids = column[valid].ravel()
    if ids.dtype.kind not in "iu" or ids.ndim != 1:
        raise TypeError(
            f"{where} holds {ids.dtype} values of shape {ids.shape[1:]}, but an id is one integer. "
            "Cast or hash them in the pipeline."
        )

    if ids.size and (int(ids.min()) < 0 or int(ids.max()) >= table.vocabulary_size):
        first = np.argmax((ids < 0) | (ids >= table.vocabulary_size))
        row = np.searchsorted(np.cumsum(lengths), first, side="right")
        raise ValueError(
            f"{where} has the id {ids[first]} in row {row}, but table {table.name!r} has ids 0 to "
            f"{table.vocabulary_size - 1}. Hash or remap ids in the pipeline, or raise vocabulary_size."
        )
    return FlatIds(ids.astype(np.int32), lengths.reshape(num_devices, -1))
