"""A batch as the rows that a `transformers` collator takes, and results of unequal length gathered from all ranks."""

from collections.abc import Iterable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply

from dataset_core.compute.batches import VALID
from dataset_core.errors import SchemaError


def rows_of(batch: dict[str, Any]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The real rows, and the fillers."""
    try:
        rows = list(_split(batch))
    except (TypeError, ValueError) as error:
        raise SchemaError(
            f"Trainer collates rows, so each of the columns {list(batch)} needs one entry for each row of the batch. "
            "Reshape batches in the Trainer's data_collator, not in a function after `batch`."
        ) from error
    real: list[dict[str, Any]] = []
    fillers: list[dict[str, Any]] = []
    for row in rows:
        (real if row.pop(VALID, True) else fillers).append(row)
    return real, fillers


def _split(column: Any) -> Iterable[Any]:
    if isinstance(column, dict):
        return (dict(zip(column, row, strict=True)) for row in zip(*map(_split, column.values()), strict=True))
    return map(_widened, column) if isinstance(column, list) else _widened(column)


def _widened(value: Any) -> Any:
    """The types that models expect, and that Python's numbers would get. Bytes may be pixels, and so stay."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.float64:
        return value.to(torch.get_default_dtype())
    stays = value.is_floating_point() or value.is_complex() or value.dtype in (torch.bool, torch.uint8)
    return value if stays else value.long()


def no_rows(values: Any) -> Any:
    """The same nest of tensors, each cut to no rows."""
    return recursively_apply(lambda tensor: _with_rows(tensor)[:0], values)


def gather_unequal(accelerator: Accelerator, values: Any) -> Any:
    """Each tensor of the nest, joined in rank order with those of the other ranks, which may have other lengths."""

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        tensor = _with_rows(tensor)
        lengths = accelerator.gather(torch.tensor([len(tensor)], device=accelerator.device)).tolist()
        padded = tensor.new_zeros((max(lengths), *tensor.shape[1:]))
        padded[: len(tensor)] = tensor
        parts = accelerator.gather(padded).tensor_split(len(lengths))
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    return recursively_apply(gather, values, error_on_other_type=True)


def _with_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim else tensor[None]
