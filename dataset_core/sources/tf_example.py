"""Parsing many `tf.Example` messages at once.

Every operation here acts on all records together: a cursor in each one steps from field to field in lockstep.
The messages are Example{1: Features}, Features{1: entry...}, entry{1: key, 2: Feature},
Feature{1: bytes list | 2: float list | 3: int64 list}, and list{1: values...}. Anything else is a ValueError,
and `tf_canonical` rewrites the other valid encodings as this one.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.sources import ranges
from dataset_core.sources.ranges import Bytes, Offsets

_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A  # tags of length-delimited fields
_ONE_VARINT, _ONE_FLOAT = 0x08, 0x0D  # tags of field 1 in a list that is not packed
_TYPES = {_FIRST: pa.binary(), _SECOND: pa.float32(), _THIRD: pa.int64()}
_PADDING = 16  # lets a cursor look ahead before its place is checked
_HIGH_BITS = np.uint64(0x8080808080808080)
_LOW_BITS = np.array([0x7F7F7F7F7F7F7F7F >> 8 * max(0, 8 - size) for size in range(11)], np.uint64)


class _Spans(NamedTuple):
    """Ranges of bytes, each in the record that `rows` gives."""

    rows: Offsets
    starts: Offsets
    stops: Offsets

    def where(self, keep: NDArray[np.bool_]) -> "_Spans":
        return self if keep.all() else _Spans(*(each[keep] for each in self))


def _join(parts: Sequence[_Spans]) -> _Spans:
    """In the order of their bytes."""
    if len(parts) == 1:
        return parts[0]
    joined = [np.concatenate(each) for each in zip(*parts, strict=True)] or [np.zeros(0, np.int64)] * 3
    order = np.argsort(joined[1], kind="stable")
    return _Spans(*(each[order] for each in joined))


class Examples:
    def __init__(self, records: pa.Array) -> None:
        data, offsets = ranges.layout(records)
        self._data: Bytes = np.concatenate([data, np.zeros(_PADDING, np.uint8)])
        self._words: NDArray[np.uint64] = np.ndarray((len(data) + 8,), "<u8", self._data, strides=(1,))
        self._count = len(records)
        #: The Feature messages of each key.
        self.names: dict[str, list[_Spans]] = {}
        for features in self._repeated(_Spans(np.arange(len(records)), offsets[:-1], offsets[1:])):
            for entries in self._repeated(features):
                self._file_entries(entries)

    def infer(self, columns: Sequence[str] | None) -> pa.Schema:
        """A feature is a scalar if it has one value wherever it is present, and of the null type if it is nowhere."""
        fields = []
        for name in sorted(name for name in self.names if columns is None or name in columns):
            values, counts, present = self._values(name)
            fields.append((name, values.type if (counts[present] == 1).all() else pa.list_(values.type)))
        return pa.schema(fields)

    def column(self, field: pa.Field) -> pa.Array:
        """A feature that a record lacks is null, and so is a scalar with no value."""
        values, counts, present = self._values(field.name)
        if not pa.types.is_nested(field.type):
            present = counts > 0
        if not present.any():
            return pa.nulls(self._count, field.type)
        if not len(values) and not pa.types.is_null(field.type.value_type):
            values = pa.nulls(0, field.type.value_type)
        missing = None if present.all() else ~present
        if pa.types.is_nested(field.type):
            offsets = pa.array(np.append(0, counts.cumsum()), pa.int32())
            column = pa.ListArray.from_arrays(offsets, values, mask=None if missing is None else pa.array(missing))
        elif (counts != present).any():
            raise ValueError(f"feature {field.name!r} has {counts[counts != present][0]} values, not one")
        else:
            column = values if missing is None else values.take(pa.array(counts.cumsum() - 1, mask=missing))
        try:
            inner = getattr(field.type, "value_type", field.type)
            if pa.types.is_null(inner) or _family(values.type) != _family(inner):
                raise ValueError("it is of another kind")
            return column if column.type == field.type else column.cast(field.type)
        except (ValueError, pa.ArrowException) as error:
            raise ValueError(f"feature {field.name!r} holds {values.type}, not {field.type} ({error})") from None

    def has_values(self, name: str) -> bool:
        return len(self._values(name)[0]) > 0

    def _field(self, at: Offsets, limits: Offsets) -> tuple[Bytes, Offsets, Offsets]:
        """The tag of the field at each cursor, and where its content starts and stops."""
        data = self._data
        tags, first = data.take(at), data[1:].take(at)
        starts, sizes = at + 2, first.astype(np.int64)
        if first.max(initial=0) >= 128:
            longer = np.flatnonzero(first >= 128)
            sizes[longer] -= 128
            for shift in range(7, 70, 7):
                following = data.take(starts[longer]).astype(np.int64)
                sizes[longer] |= (following & 127) << min(shift, 35)
                starts[longer] += 1
                if not len(longer := longer[following >= 128]):
                    break
        stops = starts + sizes
        if (tags & 7 != 2).any():
            stops = np.where(tags == _ONE_VARINT, starts, np.where(tags == _ONE_FLOAT, at + 5, stops))
            starts = np.where(tags & 7 == 2, starts, at + 1)
        if (stops > limits).any():
            raise ValueError("a field runs past the end of its message")
        return tags, starts, stops

    def _repeated(self, messages: _Spans, also: int = _FIRST) -> Iterator[_Spans]:
        """The first field of each message, then the second of those that have one, and so on."""
        while len((messages := messages.where(messages.starts < messages.stops)).rows):
            tags, starts, stops = self._field(messages.starts, messages.stops)
            if (tags != _FIRST).any() and ((tags != _FIRST) & (tags != also)).any():
                raise ValueError("it has a field that tf.Example lacks, as a SequenceExample does")
            yield _Spans(messages.rows, starts, stops)
            messages = messages._replace(starts=stops)

    def _file_entries(self, entries: _Spans) -> None:
        key_tags, key_starts, key_stops = self._field(entries.starts, entries.stops)
        tags, starts, stops = self._field(key_stops, entries.stops)
        if (key_tags != _FIRST).any() or (tags != _SECOND).any() or (stops != entries.stops).any():
            raise ValueError("a feature is not a key followed by a value")
        features = _Spans(entries.rows, starts, stops)
        if self._alike(key_starts, key_stops):  # as when one process wrote them
            self.names.setdefault(self._data[key_starts[0] : key_stops[0]].tobytes().decode(), []).append(features)
            return
        keys = ranges.gather(self._data, key_starts, key_stops).dictionary_encode()
        which = keys.indices.to_numpy()
        order = np.argsort(which.astype(np.min_scalar_type(len(keys.dictionary))), kind="stable")
        rows, starts, stops = (each[order] for each in features)
        edges = np.append(0, np.bincount(which).cumsum()).tolist()
        for key, part in zip(keys.dictionary.to_pylist(), map(slice, edges, edges[1:]), strict=True):
            self.names.setdefault(key.decode(), []).append(_Spans(rows[part], starts[part], stops[part]))

    def _alike(self, starts: Offsets, stops: Offsets) -> bool:
        size = int(stops[0] - starts[0])
        if (stops - starts != size).any():
            return False
        for offset in range(0, size, 8):
            words = self._words[starts + offset] << np.uint64(8 * max(0, offset + 8 - size))
            if (words != words[0]).any():
                return False
        return True

    def _values(self, name: str) -> tuple[pa.Array, Offsets, NDArray[np.bool_]]:
        """A feature's values end to end, how many each record has, and which records have the feature."""
        features = _join(parts := self.names.get(name, []))
        if len(parts) > 1:
            features = features.where(np.diff(features.rows, append=-1) != 0)  # of two with one key, the last counts
        features = features.where(features.starts < features.stops)
        present = np.zeros(self._count, bool)
        if not len(features.rows):
            return pa.nulls(0), np.zeros(self._count, np.int64), present
        present[features.rows] = True
        tags, starts, stops = self._field(features.starts, features.stops)
        filled = starts < stops  # the kind of an empty list does not matter
        kind = int(tags[filled.argmax()])
        fits = (tags == kind) | (~filled & np.isin(tags, list(_TYPES))) if (tags != kind).any() else np.True_
        if kind not in _TYPES or not fits.all() or (stops != features.stops).any():
            raise ValueError(f"feature {name!r} is not the same kind of list in every record")
        unpacked = {_SECOND: _ONE_FLOAT, _THIRD: _ONE_VARINT}.get(kind, _FIRST)
        runs = _join(list(self._repeated(_Spans(features.rows, starts, stops), unpacked)))
        values, counts = self._run_values(kind, runs)
        return values, np.bincount(runs.rows, counts, self._count).astype(np.int64, copy=False), present

    def _run_values(self, kind: int, runs: _Spans) -> tuple[pa.Array, Offsets | None]:
        """The values, and how many each run has: None for one each."""
        sizes = runs.stops - runs.starts
        if kind == _SECOND and (sizes == 4).all():
            return pa.array(self._words[runs.starts].astype(np.uint32).view(np.float32)), None
        if kind == _THIRD and len(sizes) and sizes.min() > 0 and sizes.max() <= 8:
            words = self._words[runs.starts]
            low = _LOW_BITS.take(sizes)
            # Each run is one number if all its bytes but the last have their high bit set.
            if ((words & low << np.uint64(1) & _HIGH_BITS) == (low >> np.uint64(7) & _HIGH_BITS)).all():
                return pa.array(_squeeze(words & low).view(np.int64)), None
        pieces = ranges.gather(self._data, runs.starts, runs.stops)
        if kind == _FIRST:
            return pieces.cast(pa.binary()), None
        data, offsets = ranges.layout(pieces)
        if kind == _SECOND:
            if (sizes % 4).any():
                raise ValueError("a list of floats is cut short")
            return pa.array(data.view("<f4")), sizes // 4
        values, ends = _varints(data)
        if (data[offsets[1:][sizes > 0] - 1] >= 128).any():
            raise ValueError("a list of integers is cut short")
        return pa.array(values), np.diff(np.searchsorted(ends, offsets))


def _family(kind: pa.DataType) -> str:
    return "float" if pa.types.is_floating(kind) else "int" if pa.types.is_primitive(kind) else "bytes"


def _squeeze(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Joins eight groups of seven bits, one in each byte."""
    for shift, low in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF)):
        kept = words & np.uint64(low)
        words ^= kept
        words >>= np.uint64(shift)
        words |= kept
    return words


def _varints(data: Bytes) -> tuple[Offsets, Offsets]:
    """The numbers, and the place of each one's last byte."""
    ends = np.flatnonzero(data < 128)
    sizes = np.diff(ends, prepend=-1)
    starts = ends - sizes + 1
    padded = np.concatenate([data, np.zeros(_PADDING, np.uint8)])
    words: NDArray[np.uint64] = np.ndarray((len(data) + 8,), "<u8", padded, strides=(1,))
    values = _squeeze(words[starts] & _LOW_BITS.take(sizes, mode="clip"))
    if len(longer := np.flatnonzero(sizes > 8)):
        high = words[starts[longer] + 8] & _LOW_BITS.take(sizes[longer] - 8, mode="clip")
        values[longer] |= _squeeze(high) << np.uint64(56)
    return values.view(np.int64), ends
