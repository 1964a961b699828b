"""Reading a finished snapshot. The manifest has every count, so listing one opens only a sample of its files."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from dataset_core.arrays.types import plain_schema
from dataset_core.errors import SchemaError, SourceError
from dataset_core.seeds import derive
from dataset_core.snapshots import formats
from dataset_core.snapshots.folder import MANIFEST, Folder, Manifest, Part
from dataset_core.sources import files, probes
from dataset_core.sources.base import Listing, Source, Split
from dataset_core.sources.files import File
from dataset_core.sources.stores import handles


def _whole_files(folder: Folder, parts: list[Part]) -> list[File]:
    found = folder.files()
    found |= folder.look_up([part.name for part in parts if part.name not in found or not found[part.name].size])
    for part in parts:
        file = found.get(part.name)
        if file is None or file.size != part.size:
            problem = f"has {file.size:,} bytes, not {part.size:,}" if file else "is missing"
            raise SourceError(f"{folder.file(part.name)} {problem}. Run the save again to mend the snapshot.")
    return [found[part.name] for part in parts]


@dataclass(frozen=True, eq=False)
class SnapshotSource(Source):
    name = "load"

    folder: Folder
    columns: tuple[str, ...] | None

    def files(self) -> list[str]:
        return [self.folder.file(part.name) for part in self._manifest().parts or ()]

    def inspect(self) -> Listing:
        folder, manifest = self.folder, self._manifest()
        parts, schema = manifest.parts or [], plain_schema(manifest.arrow_schema)
        found, file_format = _whole_files(folder, parts), manifest.recipe["format"]
        if unknown := set(self.columns or ()) - set(schema.names):
            raise SchemaError(f"the snapshot at {folder} has no column {min(unknown)!r}; it has {schema.names}")
        sizes = self._expanded(found) if file_format == "parquet" else [file.size for file in found]
        return Listing(
            pa.schema(map(schema.field, self.columns or schema.names)),
            [
                Split(part.rows, file.name, (file, file_format), size=size)
                for part, file, size in zip(parts, found, sizes, strict=True)
            ],
            f"{derive([tuple(part) for part in parts], self.columns):016x}",
            reader_bytes=2 * max(part.size for part in parts),
            contents=folder.paths.contents(found, probes.FEWER_BYTES),
        )

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        file, file_format = split.locator
        with self.folder.paths.reader(file) as reader:
            for batch in formats.read(handles.unchecked(reader), file_format, schema, batch_rows):
                reader.check()
                yield batch

    def _expanded(self, found: list[File]) -> list[int]:
        """Sizes without compression: a sample's from their footers, and the others' in the same proportion."""

        def measure(file: File) -> int:
            with self.folder.paths.reader(file) as reader:
                return formats.expanded_bytes(handles.unchecked(reader))

        sample = files.spread(found)
        known = dict(zip(sample, files.inspect_each(sample, measure), strict=True))
        stored, expanded = sum(file.size for file in known), sum(known.values())
        return [known.get(file, file.size * expanded // stored) for file in found]

    def _manifest(self) -> Manifest:
        manifest = self.folder.manifest()
        if manifest is None:
            raise SourceError(
                f"there is no snapshot at {self.folder}: it has no {MANIFEST}. The path must be valid on every worker."
            )
        if manifest.parts is None:
            raise SourceError(
                f"the snapshot at {self.folder} is unfinished. Wait for the save, or run it again: it resumes."
            )
        return manifest
