"""Saving, on the workers. Each group of rows goes to a file, and one row that names the file takes its place.

So a save is an ordinary job: it recovers from lost workers and dispatchers as any other does, and resumes from a
checkpoint.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dataset_core.arrays import surprises
from dataset_core.errors import ConflictError
from dataset_core.seeds import derive
from dataset_core.snapshots import formats
from dataset_core.snapshots.folder import Folder, Manifest
from dataset_core.sources import files
from dataset_core.sources.base import Listing, Source
from dataset_core.stages.base import Stage, StageRun

RECEIPTS = pa.schema([("file", pa.string()), ("rows", pa.int64())])
#: What a recipe says of how the rows were cut into files: the first in a finished one, the second before release 0.3.
SIZES, OLD_SIZES = "sizes", "block size"
_DATED_REMOTE_FILES = 10_000  # each costs a request


@dataclass(frozen=True, eq=False)
class Write(Stage):
    """`recipe` is in the words of the caller, who alone can tell which code is the user's own."""

    row_wise = False
    learns_schema = True

    folder: Folder
    recipe: dict[str, Any]
    old_selects: tuple[Stage | None, ...] = ()  # see released.Saved

    @property
    def structure(self) -> str:
        return "save"

    def receipts(
        self, rows: pa.Schema, sources: Sequence[Source], listings: Sequence[Listing], read: Sequence[pa.Schema]
    ) -> pa.Schema:
        """The schema of its output, which carries the manifest to begin with."""
        formats.check(rows, self.recipe["format"])
        dates = list(map(_dates, sources))

        def inputs(schemas: Sequence[pa.Schema]) -> list[str]:
            return [
                f"{listing.fingerprint} {derive(schema.to_string(), dated):016x}"
                for listing, schema, dated in zip(listings, schemas, dates, strict=False)
            ]

        whole = (surprises.visible(listing.schema) for listing in listings)
        old = [s.output_schema(each) if s else each for s, each in zip(self.old_selects, whole, strict=False)]
        recipe = {**self.recipe, "input": inputs(read), "columns": [f"{field.name}: {field.type}" for field in rows]}
        notes = {"manifest": Manifest.begun(recipe, rows).to_json(), "old input": json.dumps(inputs(old))}
        return RECEIPTS.with_metadata(notes)

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        if not run.whole:
            return None
        manifest = manifest_in(run.schema)
        first = run.block.first_row + int(run.block.origins[0])
        name = manifest.part_name(0, run.block.group_rows, *divmod(first, 1_000_000))
        with self.folder.errors("write"):
            found = self.folder.manifest()
            if not found or purpose(found) != manifest.recipe:
                raise ConflictError(
                    f"a worker does not find this save at {self.folder}. The path must name the same storage on every "
                    "worker and on the caller, and no other pipeline may be saved there meanwhile."
                )
            if found.parts is None:  # else another caller has finished the same save
                self.folder.put(name, formats.encode(pa.table(batch), found.recipe["format"]), replace=False)
        return pa.RecordBatch.from_pydict({"file": [name], "rows": [len(batch)]}, run.schema)


def manifest_in(receipts: pa.Schema) -> Manifest:
    return Manifest.from_json(receipts.metadata[b"manifest"], "the worker's manifest")


def purpose(manifest: Manifest) -> dict[str, Any]:
    """The part of its recipe that tells one snapshot from another."""
    return {key: value for key, value in manifest.recipe.items() if key not in (SIZES, OLD_SIZES)}


def _dates(source: Source) -> list[int]:
    """A fingerprint only samples the files, so an edit in the middle of one may show in nothing but its date."""
    paths = getattr(source, "paths", None)
    if not isinstance(paths, files.FileSet):
        return []

    def date(name: str) -> int:
        filesystem, path = paths.locate(name)
        return files.retry_transient(lambda: filesystem.get_file_info(path).mtime_ns) or 0

    local = paths.is_local(paths.patterns[0])
    return files.each(date, source.files()[: None if local else _DATED_REMOTE_FILES], local)
