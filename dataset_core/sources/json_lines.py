"""JSON: an object on each line, or one array of objects.

Python's `json` says what a row means. Arrow parses the rows for which it gives the same, several times faster.
"""

import contextlib
import functools
import io
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataset_core.arrays import surprises
from dataset_core.arrays.widening import spell
from dataset_core.errors import SchemaError, SourceError
from dataset_core.sources import json_arrays, json_arrow, json_types, schemas, text
from dataset_core.sources.bad_records import BadRecords, failing
from dataset_core.sources.base import Split
from dataset_core.sources.files import File
from dataset_core.sources.streams import Opened, StreamSource

Row = dict[str, Any]

_RARE = 32  # in sparse data, a key that fewer than one in so many rows have is not a column
_MOST_SPARSE_KEYS = 256
_MOST_SPARSE_CELLS = 1 << 23
_RECORDS = {unit: pa.schema({"text": pa.large_binary(), unit: pa.int64()}) for unit in ("item", "line")}
_FORMAT = (
    "read_json takes one whole object on each line, or one array of objects. `jq -c .` puts indented objects on a line "
    "each, and skip_errors(n) passes over bad lines."
)


@dataclass(frozen=True, eq=False)
class JsonSource(StreamSource):
    name = "read_json"
    suffixes = (".json", ".log")

    @property
    def cuttable(self) -> bool:
        return self.encoding == "utf-8"

    def cuts(self, file: File) -> bool:
        with self._open(file, 0, quick=True) as content:
            return not json_arrays.is_array(io.BufferedReader(content))

    def records(self, opened: Opened) -> Iterator[pa.RecordBatch]:
        """The text of each row, and its number in a column that is named for what it counts."""
        array = not opened.split.first_byte and json_arrays.is_array(opened.stream)
        unit, number = ("item", 0) if array else ("line", 1)
        for lines in json_arrays.items(opened) if array else text.lines(opened):
            numbers = pa.py_buffer(np.arange(number, number + len(lines), dtype=np.int64))
            columns = [lines, pa.Array.from_buffers(pa.int64(), len(lines), [None, numbers])]
            batch = pa.RecordBatch.from_arrays(columns, schema=_RECORDS[unit])
            number += len(lines)
            if not json_arrow.are_braced(lines):
                trimmed = pc.ascii_trim_whitespace(lines.view(pa.large_string())).view(lines.type)
                ended = pc.binary_join_element_wise(trimmed, *pa.array([b"", b"\n"], lines.type))
                batch = batch.set_column(0, "text", ended).filter(pc.greater(pc.binary_length(trimmed), 0))
            yield batch

    def learn(self, samples: dict[str, pa.RecordBatch]) -> pa.Schema:
        rows, unread = list[Row](), None
        for file, batch in samples.items():
            try:
                rows += _load(batch, file)
            except BadRecords as bad:  # reported, or skipped, when the stream gets there
                rows += _load(batch.take(np.delete(np.arange(len(batch)), bad.rows)), file)
                unread = unread or bad.error
        counts = Counter(itertools.chain.from_iterable(rows))
        names = self.columns or [*dict.fromkeys([*_common_keys(counts, len(rows)), *self.declared])]
        missing = [name for name in names if name not in counts and name not in self.declared]
        if unread and (missing or not names):
            raise unread
        if missing:
            raise SchemaError(
                f"column {missing[0]!r} is not in the first rows of {next(iter(samples))}, which have "
                f"{list(counts)[:50]}. If it comes later, pass "
                f"{schemas.advice({**self.declared, **dict.fromkeys(missing, pa.json_())})}."
            )
        if not names:
            raise SourceError(f"{next(iter(samples))} has no rows with keys, so the columns are unknown")
        kinds = [self.declared[name] if name in self.declared else json_types.infer(_of(rows, name)) for name in names]
        schema = pa.schema(zip(names, kinds, strict=True))
        return schema.append(surprises.field_for(field for field in schema if field.name not in self.declared))

    def decode(self, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema) -> pa.RecordBatch:
        visible, lines, chosen = surprises.visible(schema), batch["text"], self.columns is not None
        if (columns := json_arrow.parse(lines, visible, chosen)) is None:
            columns, hidden = self._parse(batch, split.label, visible)
        elif len(
            rows := json_arrow.doubtful(lines, dict(zip(visible.names, columns, strict=True)), self.declared, chosen)
        ):
            places = np.full(len(batch), -1)
            places[rows] = np.arange(len(rows))
            try:
                hidden = self._parse(batch.take(rows), split.label, visible)[1].take(pa.array(places, mask=places < 0))
            except BadRecords:
                columns, hidden = self._parse(batch, split.label, visible)
        else:
            hidden = pa.nulls(len(batch), surprises.FIELD.type)
        return pa.RecordBatch.from_arrays([*columns, hidden], schema=schema)

    def _parse(self, batch: pa.RecordBatch, label: str, schema: pa.Schema) -> tuple[list[pa.Array], pa.Array]:
        """The columns, and the hidden one for what they cannot hold."""
        rows, columns = _load(batch, label), []
        kept: dict[int, Row] = {}
        misfits: dict[int, dict[str, tuple[str, str]]] = {}

        def keep(at: int, key: str, misfit: tuple[str, str] | None) -> None:
            kept.setdefault(at, {})[key] = rows[at][key]
            if misfit:
                misfits.setdefault(at, {})[key] = misfit

        for name, kind in zip(schema.names, schema.types, strict=True):
            declared = name in self.declared
            build = functools.partial(json_types.Builder(declared, declared and bool(self.columns)).build, kind=kind)
            # A decimal must not pass through a float.
            values = _of(_load(batch, label, parse_float=str) if declared and "decimal" in str(kind) else rows, name)
            try:
                columns.append(build(values))
            except ValueError:
                wider = spell(json_types.wider(values, kind))
                for at in failing(values, build):
                    keep(at, name, (_reason(name, kind, values[at], build), wider))
                    values[at] = None
                columns.append(build(values))
            for at in () if declared else json_types.inexact(values, kind):
                keep(at, name, None)
        known = set(schema.names)
        if self.columns is None and not known.issuperset(itertools.chain.from_iterable(rows)):
            for at, row in enumerate(rows):
                for key in itertools.filterfalse(known.__contains__, row):
                    keep(at, key, (f"it has the new key {key[:100]!r}", "pa.json_()"))
        entries: list[bytes | None] = [None] * len(rows)
        codes = {name: spell(kind) for name, kind in self.declared.items()} if misfits else {}
        for at, some in kept.items():
            place = _place(batch, at, label) if at in misfits else ""
            entries[at] = surprises.Entry(some, misfits.get(at, {}), place, codes).encode()
        return columns, pa.array(entries, surprises.FIELD.type)


def _common_keys(counts: Counter[str], rows: int) -> list[str]:
    """Every key, unless the columns would be many and nearly empty, as with a new key in each row."""
    keys = list(filter(surprises.is_name, counts))
    cells = len(keys) * rows
    if cells <= _RARE * counts.total() or (len(keys) <= _MOST_SPARSE_KEYS and cells <= _MOST_SPARSE_CELLS):
        return keys
    return [key for key in keys if _RARE * counts[key] >= rows] or keys[:1]


def _of(rows: list[Row], name: str) -> list[Any]:
    return list(map(dict.get, rows, itertools.repeat(name)))


def _load(batch: pa.RecordBatch, label: str, parse_float: Any = None) -> list[Row]:
    lines = batch["text"].to_numpy(zero_copy_only=False).tolist()
    with contextlib.suppress(ValueError, RecursionError):
        # One call is thrice as quick. The marks between the lines show that each held one value.
        values = json.loads((b"[%b]" % b',"\\n",'.join(lines)).decode(), parse_float=parse_float)
        rows: list[Row] = values[::2]
        if len(rows) == len(lines) and values[1::2] == ["\n"] * (len(lines) - 1) and set(map(type, rows)) <= {dict}:
            return rows
    rows, bad, message = [], [], ""
    for at, line in enumerate(lines):
        try:
            rows.append(json.loads(line.decode("utf-8-sig"), parse_float=parse_float))
            problem = "" if isinstance(rows[-1], dict) else "is not a JSON object"
        except UnicodeDecodeError:
            message = message or text.not_utf8(line, _place(batch, at, label))
            problem = "is not UTF-8"
        except (ValueError, RecursionError) as error:
            problem = f"is cut short or malformed ({_cause(error)})"
        if problem:
            bad.append(at)
            start = line[:240].decode(errors="replace").strip()[:60]
            message = message or f"{_place(batch, at, label)} {problem}: {start!r}. {_FORMAT}"
    if bad:
        raise BadRecords(bad, message)
    return rows


def _cause(error: Exception) -> str:
    return (
        f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        if isinstance(error, json.JSONDecodeError)
        else str(error)
    )


def _place(batch: pa.RecordBatch, at: int, label: str) -> str:
    return f"{batch.schema.names[1]} {batch[1][at].as_py()} of {label}"


def _reason(name: str, kind: pa.DataType, value: Any, build: Any) -> str:
    try:
        build([value])
    except json_types.UnexpectedFieldError as error:
        return f"column {name!r} has an unexpected field {str(error)[:100]!r}"
    except UnicodeEncodeError:
        return f"column {name!r} has a lone surrogate, which {kind} cannot hold, in {json.dumps(value)[:100]}"
    except ValueError:
        pass
    return f"column {name!r} is {kind}, but here it holds {json.dumps(value)[:100]}"
