"""Giving CSV text its types. A column takes a type only if no value loses anything by it."""

import contextlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataset_core.errors import SchemaError
from dataset_core.sources import ranges

NULL_VALUES = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N")
_TIMES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
_CANDIDATES = (pa.int64(), pa.float64(), pa.bool_(), pa.date32(), *_TIMES)
_GROUPED_NUMBER = "^\\s*[-+]?\\d([\\d.,]|[ '\xa0\u202f]\\d{3})*\\s*$"


@dataclass(frozen=True)
class Notation:
    """How a file spells its values."""

    null_values: tuple[str, ...] = NULL_VALUES
    decimal: str = "."
    thousands: str | None = None

    def infer(self, name: str, samples: dict[str, pa.Array]) -> pa.DataType:
        values = self._present(pa.concat_arrays(samples.values())).drop_null()
        if not len(values):
            return pa.string()
        # A float would round integers that are too long for int64.
        whole = pc.all(pc.ascii_is_decimal(pc.ascii_ltrim(values, " -"))).as_py()
        for kind in _CANDIDATES[:1] if whole else _CANDIDATES:
            with contextlib.suppress(ValueError):
                # A wrong type is slow to try, since Arrow builds an error for every value.
                self.convert(values[:8], kind, declared=False)
                self.convert(values, kind, declared=False)
                return kind
        commas = values.filter(pc.match_substring(values, ","))
        if len(commas) and pc.all(pc.match_substring_regex(values, _GROUPED_NUMBER)).as_py():
            file = next(file for file, sample in samples.items() if commas[0] in sample)
            raise SchemaError(
                f"column {name!r} of {file} holds numbers such as {commas[0].as_py()!r}. Pass decimal=',' or "
                f"thousands=',' (or another mark) to say how they are written, or "
                f"schema={{{name!r}: pa.string()}} for text."
            )
        return pa.string()

    def convert(self, values: pa.Array, kind: pa.DataType, declared: bool) -> pa.Array:
        """Raises ValueError if a value does not fit. Text is left exactly as it is."""
        if kind in (pa.string(), pa.large_string(), pa.binary()):
            return values.cast(kind)
        data, offsets = ranges.layout(values)
        # Spaces, letters and empty fields call for a closer look; most columns of numbers have none.
        plain = len(data) and data.min() > ord(" ") and data.max() <= ord("9") and (offsets[1:] > offsets[:-1]).all()
        given = values
        if not plain or self.null_values != NULL_VALUES:
            values = self._present(values)
        numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
        if numeric and (self.thousands or self.decimal != "."):
            values = self._respell(values)
        if values is not given:
            data, offsets = ranges.layout(values)
        if numeric and not declared and _looks_like_id(values, data, offsets):
            raise ValueError("a leading zero or plus would be lost")
        converted = values.cast(kind)
        if pa.types.is_floating(kind) and not declared and _loses_digits(values, converted):
            raise ValueError("a float would lose digits")
        return converted

    def _present(self, values: pa.Array) -> pa.Array:
        values = pc.ascii_trim_whitespace(values)
        return pc.if_else(
            pc.is_in(values, pa.array(self.null_values, pa.string())), pa.scalar(None, pa.string()), values
        )

    def _respell(self, values: pa.Array) -> pa.Array:
        if self.thousands:
            mark = f"\\Q{self.thousands}\\E"
            grouped = pc.match_substring_regex(values, rf"^[-+]?\d{{1,3}}({mark}\d{{3}})+(\Q{self.decimal}\E\d*)?$")
            if pc.any(pc.and_not(pc.match_substring(values, self.thousands), grouped)).as_py():
                raise ValueError("digits are not in groups of three")
            values = pc.replace_substring(values, self.thousands, "")
        if self.decimal != "." and pc.any(pc.match_substring(values, ".")).as_py():
            raise ValueError("a point is not the decimal mark")
        return pc.replace_substring(values, self.decimal, ".")


def _loses_digits(values: pa.Array, floats: pa.Array) -> bool:
    """Whether a whole number was rounded, or a code such as 12e345 became infinite."""
    sizes = np.abs(floats.to_numpy(zero_copy_only=False))
    if not (large := sizes >= 2**53).any():
        return False
    if pc.any(pc.match_substring_regex(values.filter(np.isinf(sizes)), r"\d")).as_py():
        return True
    values = values.filter(large)
    whole = values.filter(pc.match_substring_regex(values, r"^[-+]?\d+(\.0*)?$")).to_pylist()
    return any(int(each.partition(".")[0]) != float(each) for each in whole)


def _looks_like_id(values: pa.Array, data: ranges.Bytes, offsets: ranges.Offsets) -> bool:
    """As 007, 0x1F and +64211234567 do, but not 0, 0.5, 0e3 or +5. `data` and `offsets` are the values' layout."""
    if len(data) < 2:
        return False
    first = data.take(offsets[:-1], mode="clip")
    if first.min() > ord("0"):
        return False
    if (first == ord("+")).any() and pc.any(pc.match_substring_regex(values, r"^\+\d{7,}$")).as_py():
        return True
    second = data[1:].take(offsets[:-1], mode="clip")
    odd = (first == ord("0")) & (second != ord(".")) & (second | 32 != ord("e"))
    return bool(odd.any() and (odd & (offsets[1:] - offsets[:-1] > 1)).any())
