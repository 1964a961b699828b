"""The files of a `cache` that was given a folder. Each worker has its own for each dataset, until that is forgotten."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping

import pyarrow as pa

from dataset_core.compute.blocks import Computed
from dataset_core.errors import DataServiceError
from dataset_core.order.blocks import Block, is_same
from dataset_core.order.outline import Outline
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive


def make_folders(outline: str) -> dict[str, str]:
    """A new one within each folder that the pipeline names."""
    made: dict[str, str] = {}
    for folder in {node.cache for node in Outline.from_json(outline).nodes if node.cache} if outline else ():
        try:
            os.makedirs(folder, exist_ok=True)
            made[folder] = tempfile.mkdtemp(prefix="dataset-service-", dir=folder)
        except OSError as error:
            remove(made.values())
            raise DataServiceError(f"`cache` cannot write in {folder}: {error}. Name another folder.") from None
    return made


def remove(folders: Iterable[str]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


class CacheFiles:
    def __init__(self, folders: Mapping[str, str], outline: str, block: Block) -> None:
        self._folder = folders.get(Outline.from_json(outline).nodes[block.id.node].cache or "") if folders else None
        self._outline, self._block = outline, block

    def read(self) -> Computed | None:
        """None unless the block has been computed here before."""
        if not (self._folder and (outcome := self._block.outcome)):
            return None
        with contextlib.suppress(OSError, pa.ArrowInvalid), pa.OSFile(self._path(self._block.input_rows)) as file:
            batch, notes = pa.ipc.open_stream(file).read_next_batch_with_custom_metadata()
            if is_same(pb.Outcome.FromString(notes[b"outcome"]), outcome):
                return Computed(batch, outcome, [], None)
        return None

    def write(self, made: Computed) -> None:
        """What the disk has no room for is left out."""
        if not self._folder or made.error or not len(made.batch):
            return
        path, options = self._path(made.outcome.input_rows), pa.ipc.IpcWriteOptions(allow_64bit=True)
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            with pa.ipc.new_stream(f"{scratch}/block", made.batch.schema, options=options) as writer:
                writer.write_batch(made.batch, custom_metadata={"outcome": made.outcome.SerializeToString()})
            os.replace(f"{scratch}/block", path)

    def _path(self, input_rows: int) -> str:
        return f"{self._folder}/{derive(self._outline):016x}-{self._block.id.key.hex()}-{input_rows}.arrow"
