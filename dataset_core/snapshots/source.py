"""Reading a finished snapshot. The manifest has every count, so listing one opens no data file."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from dataset_core.errors import SchemaError, SourceError
from dataset_core.seeds import derive
from dataset_core.snapshots import formats
from dataset_core.snapshots.folder import MANIFEST, Folder, Manifest
from dataset_core.sources.base import Listing, Source, Split
from dataset_core.sources.files import File


def _check_whole(folder: Folder, manifest: Manifest) -> None:
    sizes = folder.sizes()
    for part in manifest.parts or ():
        if sizes.get(part.name) != part.size:
            problem = f"has {sizes[part.name]:,} bytes, not {part.size:,}" if part.name in sizes else "is missing"
            raise SourceError(f"{folder.file(part.name)} {problem}. Run the save again to mend the snapshot.")


@dataclass(frozen=True, eq=False)
class SnapshotSource(Source):
    name = "load"

    folder: Folder
    columns: tuple[str, ...] | None

    def files(self) -> list[str]:
        return [self.folder.file(part.name) for part in self._manifest().parts or ()]

    def inspect(self) -> Listing:
        folder, manifest = self.folder, self._manifest()
        _check_whole(folder, manifest)
        parts, schema = manifest.parts or [], manifest.arrow_schema
        if unknown := set(self.columns or ()) - set(schema.names):
            raise SchemaError(f"the snapshot at {folder} has no column {min(unknown)!r}; it has {schema.names}")
        return Listing(
            pa.schema(map(schema.field, self.columns or schema.names)),
            [
                Split(part.rows, folder.file(part.name), (part.size, manifest.recipe["format"]), size=part.size)
                for part in parts
            ],
            f"{derive([tuple(part) for part in parts], self.columns):016x}",
            reader_bytes=2 * max(part.size for part in parts),
        )

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        size, file_format = split.locator
        with self.folder.paths.open(File(split.file, size)) as handle:
            yield from formats.read(handle, file_format, schema.names, batch_rows)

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
