"""The Arrow types that columns have, and the NumPy form that each one takes."""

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


pa.register_extension_type(BFloat16Type())
pa.register_extension_type(RaggedTensorType(pa.uint8(), 2))


@dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of one column of a batch. None is a size that varies."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]


Spec: TypeAlias = "ArraySpec | dict[str, Spec]"


def is_ragged(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def holds_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType) or any(holds_json(kind.field(i).type) for i in range(kind.num_fields))


def fixed_shape(kind: pa.DataType) -> tuple[tuple[int, ...], pa.DataType]:
    """The fixed dimensions of one row, and the type inside them."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return tuple(kind.shape), kind.value_type
    if pa.types.is_fixed_size_list(kind):
        shape, inner = fixed_shape(kind.value_type)
        return (kind.list_size, *shape), inner
    return (), kind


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
    shape, inner = fixed_shape(kind)
    if pa.types.is_struct(inner):
        return {field.name: spec_of(field.type, leading + shape) for field in inner}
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
    """Undoes encodings whose slices would carry their whole parent along."""

    def leaf(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(kind):
            return plain_type(kind.value_type)
        if pa.types.is_string_view(kind):
            return pa.large_string()
        return pa.large_binary() if pa.types.is_binary_view(kind) else kind

    return map_type(kind, leaf)


def plain_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema([(field.name, plain_type(field.type)) for field in schema])


def is_settled(kind: pa.DataType) -> bool:
    """False when a type was inferred from nothing but None and empty lists."""
    return not pa.types.is_null(kind) and all(is_settled(kind.field(i).type) for i in range(kind.num_fields))
