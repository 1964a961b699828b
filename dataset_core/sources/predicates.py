"""A Parquet filter: the files and row groups that it rules out, and the stage that applies it to the rest."""

import functools
import operator
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from dataset_core.errors import SchemaError
from dataset_core.seeds import derive
from dataset_core.sources.files import FileSet
from dataset_core.stages.base import Stage, StageRun
from dataset_core.stages.builtin import Select


@dataclass(frozen=True, eq=False)
class Predicate:
    expression: pc.Expression

    @classmethod
    def of(cls, given: Any) -> "Predicate":
        try:
            if not isinstance(given, pc.Expression | list):
                raise TypeError("it is neither")
            return cls(pq.filters_to_expression(given))
        except (TypeError, ValueError, IndexError) as error:
            raise TypeError(
                "filter must be a pyarrow expression, such as pc.field('year') >= 2020, or a list, such as "
                f"[('year', '>=', 2020)]; got {given!r} ({error}). For a function, use .filter(function)."
            ) from None

    def mask(self, rows: pa.RecordBatch | pa.Table) -> pa.Array:
        table = ds.dataset(rows).to_table(columns={"keep": self.expression}, use_threads=False)
        return table["keep"].combine_chunks().fill_null(False)

    def columns(self, schema: pa.Schema) -> list[str]:
        """Those that it refers to. Expressions do not list them, so this tries it without each in turn."""

        def failure(fields: pa.Schema) -> Exception | None:
            try:
                ds.InMemoryDataset([], fields).scanner(filter=self.expression)
            except pa.ArrowException as error:
                return error  # type: ignore[no-any-return]
            return None

        if error := failure(schema):
            reason, kinds = str(error).partition(" in ")[0], [f"{field.name}: {field.type}" for field in schema]
            raise SchemaError(f"the filter {self.expression} does not suit the columns {kinds}: {reason}")
        return [name for i, name in enumerate(schema.names) if failure(schema.remove(i))]

    def admits(self, keys: Sequence[Mapping[str, Any]], schema: pa.Schema) -> list[bool]:
        """For each file, whether its partition keys leave room for a match. No file is opened."""
        guarantees = [_guarantee(each, schema) for each in keys]
        numbers = list(map(str, range(len(keys))))
        local = pa.fs.LocalFileSystem()
        dataset = ds.FileSystemDataset.from_paths(numbers, schema, ds.ParquetFileFormat(), local, guarantees)
        kept = {fragment.path for fragment in dataset.get_fragments(self.expression)}
        return [number in kept for number in numbers]

    def row_groups(self, paths: FileSet, file: str, keys: Mapping[str, Any], schema: pa.Schema) -> set[int]:
        """Those whose statistics leave room for a match."""
        filesystem, path = paths.locate(file)
        with filesystem.open_input_file(path) as handle:
            fragment = ds.ParquetFileFormat().make_fragment(handle, partition_expression=_guarantee(keys, schema))
            return {group.id for group in fragment.subset(self.expression, schema).row_groups}


def _guarantee(keys: Mapping[str, Any], schema: pa.Schema) -> pc.Expression:
    facts = (
        pc.field(key).is_null() if value is None else pc.field(key) == pa.scalar(value, schema.field(key).type)
        for key, value in keys.items()
    )
    return functools.reduce(operator.and_, facts, pc.scalar(True))


@dataclass(frozen=True, eq=False)
class Where(Stage):
    """Keeps the matching rows, and of their columns only those that were asked for."""

    predicate: Predicate
    columns: tuple[str, ...] | None

    @property
    def structure(self) -> str:
        text = str(self.predicate.expression)
        # Arrow prints only the ends of a long list of values.
        return f"where({text}{f', {derive(pickle.dumps(self.predicate.expression)):x}' if '...' in text else ''})"

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        return Select(self.columns).output_schema(schema) if self.columns else schema

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch:
        keep = self.predicate.mask(batch)
        run.block.note_survivors(keep.to_numpy(zero_copy_only=False))
        return batch.select(self.columns or batch.schema.names).filter(keep)
