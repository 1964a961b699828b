"""The type that holds the values of two others, and how a user writes a type."""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from dataset_core.arrays.types import BFloat16Type, RaggedTensorType, fixed_shape, is_list, is_ragged, numpy_dtype

Test = Callable[[pa.DataType], bool]
_TEXT: tuple[Test, ...] = (pa.types.is_string, pa.types.is_large_string)
_BYTES: tuple[Test, ...] = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary)
_OTHERS = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_time, pa.types.is_duration, pa.types.is_decimal)
_FAMILIES = (_TEXT, _BYTES, *((test,) for test in _OTHERS))
_NAMES = {"bool": "bool_", "halffloat": "float16", "float": "float32", "double": "float64"}


def is_number(kind: pa.DataType) -> bool:
    return isinstance(kind, BFloat16Type) or numpy_dtype(kind).kind in "biuf"


def is_tensor(kind: pa.DataType) -> bool:
    return isinstance(kind, RaggedTensorType | pa.FixedShapeTensorType)


def same_family(one: pa.DataType, other: pa.DataType) -> bool:
    """Whether they differ only in width, unit or precision. A time with a zone and one without are not alike."""
    if pa.types.is_timestamp(one) and pa.types.is_timestamp(other):
        return (one.tz is None) == (other.tz is None)
    return any(all(any(test(kind) for test in family) for kind in (one, other)) for family in _FAMILIES)


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """None if there is none. Whether each value fits is for `cast` to check."""
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        first, second = ({field.name: field.type for field in kind} for kind in (one, other))
        fields = {key: common_type(first.get(key, pa.null()), second.get(key, pa.null())) for key in first | second}
        return None if None in fields.values() else pa.struct(fields)
    if pa.types.is_map(one) and pa.types.is_map(other):
        keys, items = common_type(one.key_type, other.key_type), common_type(one.item_type, other.item_type)
        return None if keys is None or items is None else pa.map_(keys, items)
    if is_tensor(one) or is_tensor(other):
        return _common_tensor(one, other)
    if is_list(one) and is_list(other):
        if (inner := common_type(one.value_type, other.value_type)) is None:
            return None
        sizes = {-1 if is_ragged(kind) else kind.list_size for kind in (one, other)}
        return pa.list_(inner, sizes.pop() if len(sizes) == 1 else -1)
    return _common_scalar(one, other)


def _common_scalar(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    if is_number(one) and is_number(other):
        dtypes = [np.dtype("f4") if isinstance(kind, BFloat16Type) else numpy_dtype(kind) for kind in (one, other)]
        wide = np.result_type(*dtypes)
        whole = all(dtype.kind != "f" for dtype in dtypes)
        return pa.uint64() if whole and wide.kind == "f" else pa.from_numpy_dtype(wide)
    decimals = [kind for kind in (one, other) if pa.types.is_decimal(kind)]
    if decimals and all(kind in decimals or pa.types.is_integer(kind) for kind in (one, other)):
        scale = max(kind.scale for kind in decimals)
        return pa.decimal256(76, scale) if any(kind.precision > 38 for kind in decimals) else pa.decimal128(38, scale)
    if not same_family(one, other):
        return None
    if hasattr(one, "unit") and not pa.types.is_date(one):
        return max(one, other, key=lambda kind: ["s", "ms", "us", "ns"].index(kind.unit))
    if pa.types.is_date(one):
        return pa.date64()
    return pa.large_string() if any(test(one) for test in _TEXT) else pa.large_binary()


def _common_tensor(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    (shape, first), (other_shape, second) = _axes(one), _axes(other)
    inner = common_type(first, second)
    if inner is None or (len(shape) != len(other_shape) and pa.null() not in (first, second)):
        return None
    if shape == other_shape and None not in shape:
        return pa.fixed_shape_tensor(inner, shape)
    return RaggedTensorType(inner, max(len(shape), len(other_shape)))


def _axes(kind: pa.DataType) -> tuple[tuple[int | None, ...], pa.DataType]:
    if isinstance(kind, RaggedTensorType):
        return (None,) * kind.ndim, kind.value_type
    shape, inner = ((None,), kind.value_type) if is_ragged(kind) else fixed_shape(kind)
    rest, inner = _axes(inner) if shape else ((), inner)
    return (*shape, *rest), inner


def spell_schema(kinds: Mapping[str, pa.DataType]) -> str:
    return "{" + ", ".join(f"{name!r}: {spell(kind)}" for name, kind in kinds.items()) + "}"


def spell(kind: pa.DataType) -> str:
    """Python that gives this type, with `pyarrow` as `pa` and `dataset_client` as `dc`."""
    if isinstance(kind, BFloat16Type):
        return "dc.BFloat16Type()"
    if isinstance(kind, RaggedTensorType):
        return f"dc.RaggedTensorType({spell(kind.value_type)}, {kind.ndim})"
    if isinstance(kind, pa.FixedShapeTensorType):
        return f"pa.fixed_shape_tensor({spell(kind.value_type)}, {list(kind.shape)})"
    if isinstance(kind, pa.BaseExtensionType):
        return {"arrow.json": "pa.json_()", "arrow.uuid": "pa.uuid()"}.get(kind.extension_name, repr(kind))
    if pa.types.is_struct(kind):
        return f"pa.struct({spell_schema({field.name: field.type for field in kind})})"
    if pa.types.is_map(kind):
        return f"pa.map_({spell(kind.key_type)}, {spell(kind.item_type)})"
    if pa.types.is_fixed_size_list(kind):
        return f"pa.list_({spell(kind.value_type)}, {kind.list_size})"
    if is_ragged(kind):
        return f"pa.{'list_' if pa.types.is_list(kind) else 'large_list'}({spell(kind.value_type)})"
    if pa.types.is_fixed_size_binary(kind):
        return f"pa.binary({kind.byte_width})"
    if pa.types.is_decimal(kind):
        return f"pa.{kind}"
    name = str(kind).partition("[")[0]
    arguments = [] if pa.types.is_date(kind) else [getattr(kind, "unit", None), getattr(kind, "tz", None)]
    return f"pa.{_NAMES.get(name, name)}({', '.join(map(repr, filter(None, arguments)))})"
