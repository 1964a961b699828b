"""The Arrow types that columns have, and the NumPy form that each one takes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


_NUMBER_CODES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_NUMBERS = {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, _NUMBER_CODES)}


class _OwnType(pa.ExtensionType):  # type: ignore[misc]
    """Its storage type says all that there is to say about it."""

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    def __hash__(self) -> int:
        return hash((self.extension_name, self.storage_type))


class BFloat16Type(_OwnType):
    """bfloat16, stored as its 16 bits."""

    def __init__(self) -> None:
        super().__init__(pa.uint16(), "dataset_service.bfloat16")

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "BFloat16Type":
        return cls()


class RaggedTensorType(_OwnType):
    """Arrays of one dtype and rank whose shape differs from row to row."""

    def __init__(self, value_type: pa.DataType, ndim: int) -> None:
        self.value_type, self.ndim = value_type, ndim
        storage = pa.struct([("data", pa.large_list(value_type)), ("shape", pa.list_(pa.int64(), ndim))])
        super().__init__(storage, "dataset_service.ragged_tensor")

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "RaggedTensorType":
        return cls(storage_type[0].type.value_type, storage_type[1].type.list_size)


class HeldType(_OwnType):
    """Python objects on their way from one row function to the next, as places in a list that this process holds."""

    def __init__(self) -> None:
        super().__init__(pa.int64(), "dataset_service.object")

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "HeldType":
        return cls()


class PickledType(_OwnType):
    """Python objects on their way from a generator to a row function. `form` is their type for all else."""

    def __init__(self, form: pa.DataType) -> None:
        self.form = form
        super().__init__(pa.large_binary(), "dataset_service.pickled")

    def __arrow_ext_serialize__(self) -> bytes:
        return bytes(pa.schema([("form", self.form)]).serialize())

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "PickledType":
        return cls(pa.ipc.read_schema(pa.py_buffer(serialized)).types[0])


pa.register_extension_type(BFloat16Type())
pa.register_extension_type(HeldType())
pa.register_extension_type(PickledType(pa.null()))
pa.register_extension_type(RaggedTensorType(pa.uint8(), 2))


@dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of one column of a batch. None is a size that varies."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]


Spec: TypeAlias = "ArraySpec | dict[str, Spec]"


def is_ragged(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def is_list(kind: pa.DataType) -> bool:
    return is_ragged(kind) or bool(pa.types.is_fixed_size_list(kind))


def is_record_list(kind: pa.DataType) -> bool:
    """Whether it is a list of structs or of JSON values, which is a Python list and not an array."""
    return is_list(kind) and (pa.types.is_struct(kind.value_type) or isinstance(kind.value_type, pa.JsonType))


def has_fields(kind: pa.DataType) -> bool:
    """Whether a batch has it as a dict of columns. An empty dict would not say how many rows there are."""
    return bool(pa.types.is_struct(kind) and kind.num_fields)


def fixed_shape(kind: pa.DataType) -> tuple[tuple[int, ...], pa.DataType]:
    """The fixed dimensions of one row, and the type inside them."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return tuple(kind.shape), kind.value_type
    if pa.types.is_fixed_size_list(kind) and not is_record_list(kind):
        shape, inner = fixed_shape(kind.value_type)
        return (kind.list_size, *shape), inner
    return (), kind


def nested_lists(kind: pa.DataType, shape: Sequence[int | None]) -> pa.DataType:
    """Lists within lists of `kind`, one for each size. None is a size that varies."""
    for size in reversed(shape):
        kind = pa.list_(kind, -1 if size is None else size)
    return kind


def numpy_dtype(kind: pa.DataType) -> np.dtype[Any]:
    """The dtype of a scalar type; `object` where NumPy has none."""
    if (number := _NUMBERS.get(kind.id)) is not None:
        return number
    if isinstance(kind, BFloat16Type):
        import ml_dtypes  # it takes longer to import than all else together

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    if pa.types.is_timestamp(kind):
        return np.dtype(f"datetime64[{kind.unit}]")
    if pa.types.is_duration(kind):
        return np.dtype(f"timedelta64[{kind.unit}]")
    if pa.types.is_date(kind):
        return np.dtype("datetime64[D]" if pa.types.is_date32(kind) else "datetime64[ms]")
    return np.dtype(object)


def spec_of(kind: pa.DataType, leading: tuple[int | None, ...]) -> Spec:
    """What `to_numpy` gives for a column of this type."""
    if has_fields(kind):
        return {field.name: spec_of(field.type, leading) for field in kind}
    shape, inner = fixed_shape(kind)
    return ArraySpec(leading + shape, numpy_dtype(inner))


def map_type(kind: pa.DataType, leaf: Any) -> pa.DataType:
    """`kind` with `leaf(type)` in place of each type that is not a list or a struct."""
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, map_type(field.type, leaf)) for field in kind])
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(map_type(kind.value_type, leaf), kind.list_size)
    if is_ragged(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(map_type(kind.value_type, leaf))
    return leaf(kind)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Undoes encodings whose slices would carry their whole parent along, and types that only some processes know."""
    if kind.id in _NUMBERS:
        return kind
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _plain_field(field)) for field in kind])
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_plain_field(kind.value_field), kind.list_size)
    if is_ragged(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(_plain_field(kind.value_field))
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, HeldType | PickledType):  # nothing from a file is ever unpickled
        return kind.storage_type
    if getattr(kind, "extension_name", "").startswith("datasets."):
        return _hugging_face_array(kind.storage_type, kind.__arrow_ext_serialize__())
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def _plain_field(field: pa.Field) -> pa.DataType:
    notes = field.metadata or {}  # where Arrow leaves an extension type that this process has not imported
    if notes.get(b"ARROW:extension:name", b"").startswith(b"datasets.") and is_ragged(field.type):
        return _hugging_face_array(field.type, notes[b"ARROW:extension:metadata"])
    return plain_type(field.type)


def _hugging_face_array(storage: pa.DataType, serialized: bytes) -> pa.DataType:
    """`Array2D` to `Array5D` are stored as ragged lists, with their shape beside them."""
    shape, _ = json.loads(serialized)
    for _ in shape:
        storage = storage.value_type
    return nested_lists(storage, shape)


def plain_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema([(field.name, _plain_field(field)) for field in schema])


def is_settled(kind: pa.DataType) -> bool:
    """False when a type was inferred from nothing but None and empty lists."""
    return not pa.types.is_null(kind) and all(is_settled(kind.field(i).type) for i in range(kind.num_fields))
