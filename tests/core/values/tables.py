"""Random nested tables with nulls at every depth, and the plain Python that their rows should equal."""

import datetime
import decimal
import math

import numpy as np
import pyarrow as pa

ZONES = [None, "UTC", "Europe/Paris", "+05:30"]
SCALARS = [
    *(pa.from_numpy_dtype(np.dtype(code)) for code in ("?", "i1", "i4", "i8", "u1", "u8", "f2", "f4", "f8")),
    *(pa.string(), pa.large_string(), pa.binary(), pa.binary(2), pa.null(), pa.struct([])),
    *(pa.date32(), pa.date64(), pa.time32("ms"), pa.time64("us"), pa.duration("s"), pa.duration("ms")),
    *(pa.decimal128(9, 2), pa.decimal256(50, 10)),
]


def draw_type(rng, depth):
    choice = rng.choice(
        ["scalar", "time", "list", "large", "fixed", "struct", "struct", "map"] if depth else ["scalar"] * 3 + ["time"]
    )
    if choice == "scalar":
        return rng.choice(SCALARS)
    if choice == "time":
        return pa.timestamp(rng.choice(["s", "ms", "us", "ns"]), rng.choice(ZONES))
    if choice == "struct":
        return pa.struct([(name, draw_type(rng, depth - 1)) for name in "abc"[: rng.randint(1, 3)]])
    inner = draw_type(rng, depth - 1)
    if choice == "map":
        return pa.map_(pa.string(), inner)
    return (
        pa.list_(inner, rng.randint(1, 3))
        if choice == "fixed"
        else (pa.list_ if choice == "list" else pa.large_list)(inner)
    )


def draw_value(rng, kind, nulls):
    types = pa.types
    if types.is_null(kind) or rng.random() < nulls:
        return None
    if types.is_struct(kind):
        return {field.name: draw_value(rng, field.type, nulls) for field in kind}
    if types.is_map(kind):
        return [(key, draw_value(rng, kind.item_type, nulls)) for key in "xy"[: rng.randint(0, 2)]]
    if kind.num_fields:
        return [draw_value(rng, kind.value_type, nulls) for _ in range(getattr(kind, "list_size", rng.randint(0, 3)))]
    if types.is_boolean(kind):
        return rng.random() < 0.5
    if types.is_integer(kind):
        limits = np.iinfo(kind.to_pandas_dtype())
        return rng.choice([0, 1, limits.min, limits.max, rng.randint(limits.min, limits.max)])
    if types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}").type(rng.choice([math.nan, math.inf, *[rng.gauss(0, 9)] * 8]))
    if types.is_decimal(kind):
        return decimal.Decimal(rng.randint(-(10**8), 10**8)).scaleb(-kind.scale)
    if types.is_date(kind):
        return datetime.date.fromordinal(rng.randint(1, 3_000_000))
    if types.is_temporal(kind):
        return rng.randint(0, 80_000_000) * (1000 if kind.unit == "ns" else 1)
    return rng.randbytes(2) if "binary" in str(kind) else "é\0z"[: rng.randint(0, 3)]


def draw_table(rng, rows=40, nulls=None):
    kinds = [draw_type(rng, rng.randint(0, 3)) for _ in range(3)]
    nulls = rng.choice([0, 0.03, 0.3]) if nulls is None else nulls
    columns = [pa.array([draw_value(rng, kind, nulls) for _ in range(rows)], kind) for kind in kinds]
    return pa.table([pa.array(range(rows)), *columns], ["id", "p", "q", "r"])


def python(value):
    """Undoes the documented forms: arrays become lists, and times become comparable. NaN equals itself."""
    if isinstance(value, dict):
        return {key: python(each) for key, each in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [python(each) for each in value]
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, datetime.date | np.datetime64):
        return str(np.datetime64(value, "us"))
    value = value.item() if isinstance(value, np.generic) else value
    return "nan" if value != value else (type(value), value)
