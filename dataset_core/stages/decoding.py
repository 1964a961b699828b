"""What the stages that decode files share: where a row's bytes are, and what to say when they are bad."""

import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

import pyarrow as pa

from dataset_core.errors import SchemaError, ShippingError, SourceError
from dataset_core.stages.base import Stage, StageRun


def holds_files(kind: pa.DataType) -> bool:
    """Whether it is bytes, or one of Hugging Face's structs."""
    inner = kind.field("bytes").type if pa.types.is_struct(kind) and "bytes" in kind.names else kind
    by_path = pa.types.is_null(inner) and _has_paths(kind)
    return bool(inner in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(inner) or by_path)


def files_in(column: pa.Array) -> Iterator[Callable[[], bytes]]:
    """For each row, a function that gives its file or raises."""
    files = column.flatten()[column.type.get_field_index("bytes")] if pa.types.is_struct(column.type) else column

    def read(row: int) -> bytes:
        if data := files[row].as_py() or _from_path(column[row]):
            return data
        raise ValueError("it is null or empty")

    return (partial(read, row) for row in range(len(column)))


def _has_paths(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and "path" in kind.names)


def _from_path(value: pa.Scalar) -> bytes | None:
    """Hugging Face stores a local file as its path alone."""
    if not (value.is_valid and _has_paths(value.type) and (path := value["path"].as_py())):
        return None
    if not os.path.isabs(path):
        raise ValueError(
            f"it holds no bytes, only the path {path!r}, which is not an absolute one on a disk. Put the file's bytes "
            "in the column with a `map` first"
        )
    if not os.path.isfile(path):
        raise ValueError(f"it holds no bytes, only the path {path!r}, and this worker has no such file")
    with open(path, "rb") as file:
        return file.read()


@dataclass(frozen=True, eq=False)
class Decode(Stage):
    """Replaces the column `source` with one named `target`."""

    medium: ClassVar[str]  # its codecs are in the module `<medium>_codecs`
    extra: ClassVar[str]

    source: str
    target: str

    @property
    def structure(self) -> str:
        return f"decode_{self.medium}"

    @property
    def keeps_count(self) -> bool:
        return True

    @property
    def code(self) -> Callable[..., Any]:
        """Its options count as code: a job's clients must agree on them, and a resumed run may change them."""
        return self.apply

    def set_up(self) -> ModuleType:
        try:
            return importlib.import_module(f"dataset_core.stages.{self.medium}_codecs")
        except ImportError as error:
            raise ShippingError(
                f"{self.label} needs its codecs: install dataset-service with the extra `{self.extra}` on workers "
                f"({error})"
            ) from error

    def replaced(self, schema: pa.Schema, kind: pa.DataType) -> pa.Schema:
        if self.target != self.source and self.target in schema.names:
            raise SchemaError(f"{self.label}: the column {self.target!r} exists already; pass another name as to=")
        return schema.set(schema.get_field_index(self.source), pa.field(self.target, kind))

    def reject(self, batch: pa.RecordBatch, column: str, row: int, cause: Exception, run: StageRun) -> bool:
        """Whether the block goes on without the row."""
        names = [batch[name][row] for name in ("path", "__key__") if name in batch.schema.names]
        names += [batch[column][row]["path"]] if _has_paths(batch[column].type) and batch[column][row].is_valid else []
        known = "".join(f" ({name})" for name in names if name.is_valid)
        error = SourceError(
            f"{self.label} cannot read {column!r} in {run.block.where(row)}{known}: {cause}. "
            f"Remove the {self.medium}, or pass over such rows with skip_errors(n)."
        )
        error.__cause__ = cause
        return run.block.reject(error, row)
