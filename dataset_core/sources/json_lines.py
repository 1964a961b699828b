"""JSON Lines: an object on each line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from dataset_core.arrays.types import map_type
from dataset_core.errors import SchemaError, SourceError
from dataset_core.sources import ranges, schemas, text
from dataset_core.sources.base import Split
from dataset_core.sources.streams import Opened, StreamSource

_BARE_NAN = re.compile(rb'("(?:[^"\\]++|\\.)*+")|NaN')
_FORMAT = "JSON Lines has one whole object on each line; `jq -c '.[]'` turns an array into that, `jq -c .` the rest."


@dataclass(frozen=True, eq=False)
class JsonSource(StreamSource):
    name = "read_json"
    suffixes = (".json", ".log")

    @property
    def cuttable(self) -> bool:
        return self.encoding == "utf-8"

    def records(self, opened: Opened) -> Iterator[pa.RecordBatch]:
        number = 1
        for lines in text.lines(opened):
            batch = pa.record_batch({"line": lines, "number": np.arange(number, number + len(lines))})
            data, offsets = ranges.layout(lines)
            if (data[offsets[:-1]] != ord("{")).any():
                trimmed = pc.ascii_ltrim_whitespace(text.as_text(lines, opened.split.label, number))
                batch = batch.filter(pc.not_equal(trimmed, ""))
                odd = pc.index(pc.or_(pc.starts_with(trimmed, "{"), pc.equal(trimmed, "")), False).as_py()
                if odd >= 0:
                    place = f"line {number + odd} of {opened.split.label}"
                    raise SourceError(f"{place} is not a JSON object: {trimmed[odd].as_py()[:60]!r}. {_FORMAT}")
            number += len(lines)
            yield batch

    def learn(self, samples: dict[str, pa.RecordBatch]) -> pa.Schema:
        learned = {file: self._infer(batch, file) for file, batch in samples.items() if len(batch)}
        schema = schemas.settle(learned, self.columns, self.declared)
        if not schema:
            raise SourceError(f"{next(iter(samples))} has no rows with keys, so the columns are unknown")
        return schema

    def decode(self, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema) -> pa.RecordBatch:
        # Arrow has one setting for all depths. Ignoring other columns must not drop new keys of the wanted ones.
        nested = any("struct<" in str(field.type) for field in schema if field.name not in self.declared)
        others = "error" if self.columns is None else "infer" if nested else "ignore"
        return self._parse(batch, split.label, schema, others).select(schema.names)

    def _infer(self, batch: pa.RecordBatch, file: str) -> pa.Schema:
        declared = pa.schema(self.declared)
        try:
            found = self._parse(batch, file, declared, "infer").schema
        except SchemaError:
            if self.columns is None:
                raise
            wanted = pa.record_batch({"line": _only(batch["line"], self.columns), "number": batch["number"]})
            found = self._parse(wanted, file, declared, "infer").schema
        # Arrow takes strings that look like dates for timestamps. JSON has no such type.
        return pa.schema(
            (field.name, map_type(field.type, lambda kind: pa.string() if pa.types.is_timestamp(kind) else kind))
            for field in found
        )

    def _parse(self, batch: pa.RecordBatch, label: str, schema: pa.Schema, others: str) -> pa.RecordBatch:
        def parse(lines: pa.Array) -> pa.RecordBatch:
            data = ranges.layout(lines)[0]
            table = _read(data, pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others))
            if len(table) != len(lines):
                raise ValueError("there is not one object on each line")
            table.validate(full=True)  # the parser lets bad UTF-8 through
            for field in table.schema:
                if field.name in schema.names and field.type != schema.field(field.name).type:
                    raise ValueError(f"column {field.name!r} has an unexpected field")
                if field.name not in self.declared and field.name in (self.columns or [field.name]):
                    _refuse_rounded(table[field.name], field.name, data)
            return table.combine_chunks().to_batches()[0]

        try:
            return parse(batch["line"])
        except ValueError as error:
            bad = schemas.first_bad(batch["line"], parse)
            number = batch["number"][bad].as_py()
            line = text.as_text(batch["line"][bad : bad + 1], label, number)[0].as_py()
            raise _explain(line, f"line {number} of {label}", re.sub(r" in row \d+", "", str(error)), schema) from None


def _read(data: ranges.Bytes | bytes, options: pyarrow.json.ParseOptions) -> pa.Table:
    whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        return pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(data)), whole, options)
    except pa.ArrowInvalid:
        # Python writes a missing number as NaN, which is not JSON, and which newer releases of Arrow refuse.
        given = bytes(data)
        if b"NaN" not in given or (mended := _BARE_NAN.sub(lambda found: found[1] or b"null", given)) == given:
            raise
    return _read(mended, options)


def _explain(line: str, place: str, reason: str, schema: pa.Schema) -> Exception:
    try:
        row = json.loads(line, parse_constant=_refuse_infinity)
    except ValueError as error:
        return SourceError(f"{place} is cut short or malformed ({error}): {line[:60]!r}. {_FORMAT}")
    if reason.endswith("error: unexpected field") and (new := [name for name in row if name not in schema.names]):
        reason = f"it has the new key {new[0]!r}"
    return SchemaError(
        f"{place} does not fit the types of the rows before it: {reason}. The line starts {line[:100]!r}. Declare "
        "the column with schema={name: <pyarrow type>}, or leave it out with columns=[...]."
    )


def _refuse_infinity(word: str) -> None:
    if word != "NaN":
        raise ValueError(f"{word} is not JSON; write null or a string")


def _refuse_rounded(column: pa.ChunkedArray, name: str, data: ranges.Bytes) -> None:
    """Arrow reads integers beyond int64, such as 64-bit hashes, as floats."""
    if pa.types.is_struct(column.type):
        for field, child in zip(column.type, column.flatten(), strict=True):
            _refuse_rounded(child, field.name, data)
    elif pa.types.is_list(column.type):
        _refuse_rounded(pc.list_flatten(column), name, data)
    elif column.type == pa.float64() and (pc.max(pc.abs(column)).as_py() or 0) >= 2**63:
        pattern = rb'"%b"\s*:\s*(\[[^"]*?[^\d."]|\[)?-?\d{19,}\s*[,}\]]' % re.escape(name.encode())
        if re.search(pattern, data.tobytes()):
            raise ValueError(f"{name!r} holds an integer that a float would round; pa.uint64() may hold it")


def _only(lines: pa.Array, columns: tuple[str, ...]) -> pa.Array:
    """A sample without its unwanted keys, whose types Arrow cannot be told not to infer."""
    rows = map(json.loads, lines.to_pylist())
    kept = (json.dumps({name: row[name] for name in columns if name in row}) + "\n" for row in rows)
    return pa.array(kept, pa.large_binary())
