"""Saving, on the workers. Each block goes to a file, and one row that names the file takes its place in the stream.

So a save is an ordinary job, and recovers from lost workers and dispatchers as any other does. A block whose
file exists is not computed again: the file holds the block's outcome.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dataset_core.arrays import surprises
from dataset_core.errors import ConflictError
from dataset_core.order.blocks import BlockId
from dataset_core.order.cursor import expected_parts
from dataset_core.order.stream import known_rows
from dataset_core.plan.plan import Plan
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive
from dataset_core.snapshots import formats
from dataset_core.snapshots.folder import Folder, Manifest
from dataset_core.sources import files
from dataset_core.sources.base import Source

RECEIPTS = pa.schema([("file", pa.string()), ("rows", pa.int64())])
_OUTCOME = b"dataset_service.outcome"
_DATED_REMOTE_FILES = 10_000  # each costs a request


@dataclass(frozen=True)
class Saving:
    """What the workers are to save, in the words of the caller, who alone can tell which code is the user's own."""

    folder: Folder
    recipe: dict[str, Any]

    def describe(self, plan: Plan, description: pb.Description, source_schemas: Sequence[pa.Schema]) -> None:
        """Turns a description of rows into one of receipts, whose schema carries the manifest to begin with."""
        inputs = [
            f"{info.fingerprint} {derive(surprises.visible(schema).to_string(), _dates(scan.source)):016x}"
            for scan, info, schema in zip(plan.scans, description.scans, source_schemas, strict=True)
        ]
        schema = surprises.visible(pa.ipc.read_schema(pa.py_buffer(description.schema)))
        cuts = [info.cut for info in description.scans]
        recipe = {
            **self.recipe,
            "input": inputs,
            "columns": [f"{field.name}: {field.type}" for field in schema],
            "block size": [[cut.block_rows, cut.bundle] if cut.bundle else cut.block_rows for cut in cuts],
        }
        blocks = [pb.ScanInfo(split_rows=expected_parts(info), exact=True) for info in description.scans]
        notes = {
            "manifest": Manifest.begun(recipe, schema).to_json(),
            "blocks": str(known_rows(plan.outline.root, blocks)),
        }
        description.schema = RECEIPTS.with_metadata(notes).serialize().to_pybytes()
        for info in description.scans:
            info.exact, info.row_bytes, info.expansion = False, 128, 1 / info.cut.block_rows
            info.cut.window_blocks = min(1, info.cut.window_blocks)  # there are no rows to interleave

    def found_recipe(self) -> dict[str, Any] | None:
        with self.folder.errors("read"):
            found = self.folder.manifest()
        return found.recipe if found else None

    def writer(self, description: pb.Description) -> "Writer":
        schema = pa.ipc.read_schema(pa.py_buffer(description.schema))
        return Writer(self.folder, manifest_in(schema), schema)


def manifest_in(receipts: pa.Schema) -> Manifest:
    return Manifest.from_json(receipts.metadata[b"manifest"], "the worker's manifest")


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


@dataclass(frozen=True)
class Writer:
    folder: Folder
    manifest: Manifest
    schema: pa.Schema

    def receipt(self, block: BlockId) -> tuple[pa.RecordBatch, pb.Outcome] | None:
        """None unless the block has been saved."""
        name = self._name(block)

        def stored_outcome() -> pb.Outcome | None:
            try:
                with self.folder.open(name) as handle:
                    stored = formats.read_schema(handle, self.manifest.recipe["format"])
            except FileNotFoundError:
                return None
            return pb.Outcome.FromString(bytes.fromhex(stored.metadata[_OUTCOME].decode()))

        with self.folder.errors(f"read {name} in"):
            if (outcome := files.retry_transient(stored_outcome)) is None:
                return None
        row = pa.RecordBatch.from_pydict({"file": [name], "rows": [outcome.rows]}, self.schema)
        outcome.rows = 1
        return row, outcome

    def write(self, block: BlockId, batch: pa.RecordBatch, outcome: pb.Outcome) -> tuple[pa.RecordBatch, pb.Outcome]:
        """An empty or a failed block leaves no file and gives no receipt."""
        if not len(batch) or outcome.HasField("failure"):
            outcome.rows = 0
            return pa.RecordBatch.from_pylist([], self.schema), outcome
        batch = surprises.typed(batch)
        with self.folder.errors("write"):
            found = self.folder.manifest()
            if found and dataclasses.replace(found, parts=None) == self.manifest:
                table = pa.table(batch).replace_schema_metadata({_OUTCOME: outcome.SerializeToString().hex()})
                self.folder.put(self._name(block), formats.encode(table, found.recipe["format"]), replace=False)
        if receipt := self.receipt(block):
            return receipt
        raise ConflictError(
            f"a worker does not find this save at {self.folder}. The path must name the same storage on every "
            "worker and on the caller, and no other pipeline may be saved there meanwhile."
        )

    def _name(self, block: BlockId) -> str:
        return self.manifest.part_name(block.scan, block.lap, block.split, block.part)
