"""Saving a pipeline's rows as files, and reading them back."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from dataset_client.dataset import DataServiceDataset
from dataset_client.registration import Service, distribute
from dataset_core import checks
from dataset_core.compute import released
from dataset_core.errors import CheckpointError, ConflictError, DataServiceError
from dataset_core.pipeline.building import Pipeline
from dataset_core.plan.levels import outline_of
from dataset_core.plan.plan import Plan, Written
from dataset_core.plan.shipping import code_of
from dataset_core.snapshots import formats
from dataset_core.snapshots.folder import Folder, Manifest, Part
from dataset_core.snapshots.source import SnapshotSource
from dataset_core.snapshots.writer import OLD_SIZES, SIZES, Write, manifest_in, purpose
from dataset_core.stages.base import Stage

__all__ = ["load", "save"]

NOTE_SECONDS = 1.0  # between two notes of how far a save has come, and as much again for each 10,000 files in them
_OPTIONS = ("token", "tls", "timeout", "connect_timeout", "target_workers", "worker_tags", "data_transfer_protocol")


def save(
    pipeline: Pipeline,
    path: str | os.PathLike[str],
    service: Service = None,
    *,
    format: str = "parquet",
    revision: str = "",
    overwrite: bool = False,
    progress: bool = True,
    filesystem: Any = None,
    **options: Any,
) -> int:
    """Has the workers write the rows of epoch 0 to a folder, and returns their number once all are there.

    Calling it again resumes an unfinished snapshot and reuses a finished one. One that was made from another
    pipeline, code, input or `revision` is an error, unless `overwrite` lets it be replaced. `options` are those of
    `distribute` that say how to reach the service.
    """
    if unknown := options.keys() - set(_OPTIONS):
        raise TypeError(f"save has no option {min(unknown)!r}; of those of distribute it takes {', '.join(_OPTIONS)}")
    plan, folder = _plan_to_save(pipeline), Folder.of(path, filesystem)
    recipe = {
        **_steps(plan.structure, plan.stages),
        "skip_errors": plan.skip_budget,
        "format": checks.choice("format", format, formats.FORMATS),
        "revision": str(revision),
    }
    if weights := [list(each.weights) for each in plan.root.walk() if each.weights]:
        recipe["weights"] = weights
    old = released.saved_as(plan)
    write = Write(folder, recipe, old.selects if old else ())
    saving = replace(plan, root=Written("stage", (_as_one_stream(plan),), stage=write))
    with distribute(Pipeline(saving), service, **options) as receipts:
        manifest = manifest_in(receipts.schema)
        with folder.errors("write"):
            found, wanted = folder.manifest(), manifest.recipe
            if old and found and OLD_SIZES in found.recipe:  # as releases before 0.3 would have put it
                old_input = json.loads(receipts.schema.metadata[b"old input"])
                wanted = {**wanted, **_steps(old.structure, old.stages), "input": old_input}
            same = found if _is_made_alike(folder, found, wanted, overwrite) else None
            sizes = folder.sizes()
            if same and same.parts and all(sizes.get(part.name) == part.size for part in same.parts):
                return sum(part.rows for part in same.parts)
            notes = _Notes(folder, manifest, receipts)
            _claim(folder, found, manifest, sizes)
            notes.resume(same.recipe.get(SIZES) if same else None)
            _collect(receipts, notes, f"Saving {os.path.basename(str(folder))}", progress)
            parts = _commit(folder, manifest, notes.files, receipts.state_dict()["sizes"])
    return sum(part.rows for part in parts)


def load(
    path: str | os.PathLike[str], columns: str | Iterable[str] | None = None, *, filesystem: Any = None
) -> Pipeline:
    """Reads a finished snapshot. An unfinished or damaged one is a SourceError."""
    names = None if columns is None else checks.names("columns", columns)
    if names == ():
        raise ValueError("columns must name at least one column, or be None for all")
    return Pipeline.from_source(SnapshotSource(Folder.of(path, filesystem), names))


def _plan_to_save(pipeline: Pipeline) -> Plan:
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"expected a pipeline, such as read_parquet(...).map(f), got {pipeline!r}")
    plan = pipeline.plan
    root = plan.root.inputs[0] if plan.root.op == "batch" else plan.root
    if plan.bucketing:
        raise ValueError("a pipeline with `bucket_by_length` cannot be saved. Write it after `load`.")
    if any(each.op == "batch" for each in root.walk()):
        raise ValueError("a snapshot holds rows, so what follows `batch` cannot be saved. Write it after `load`.")
    if pipeline._endless:
        raise ValueError("an endless pipeline cannot be saved. Write `repeat()` after `load`.")
    return replace(plan, root=root, batching=None)


def _as_one_stream(plan: Plan) -> Written:
    """Straight after a source, files would end with each of its row groups or files, however small those are."""
    return Written("concat", (plan.root,)) if outline_of(plan).root.op == "scan" else plan.root


def _steps(structure: str, stages: Sequence[Stage]) -> dict[str, Any]:
    return {"pipeline": structure, "code": code_of(stages)}


def _is_made_alike(folder: Folder, found: Manifest | None, new: dict[str, Any], overwrite: bool) -> bool:
    """Raises if the folder holds something else that may not be replaced."""
    if found is None:
        if foreign := folder.foreign():
            raise ConflictError(f"{folder} holds {foreign[0]!r} and no snapshot. Save to a new or empty folder.")
        return False
    old = purpose(found)
    if old != new and not overwrite:
        keys = [key for key in {**new, **old} if old.get(key) != new.get(key)]
        changes = "; ".join(f"its {key} was {old.get(key)!r}, now {new.get(key)!r}" for key in keys)
        raise ConflictError(
            f"the snapshot at {folder} was made otherwise: {changes}. Save to another folder, or pass "
            "overwrite=True (--overwrite) to replace it."
        )
    return old == new


def _claim(folder: Folder, found: Manifest | None, manifest: Manifest, sizes: dict[str, int]) -> None:
    """Marks the snapshot as unfinished, and deletes the files that are damaged or belong to another."""
    keep = {name for name in sizes if manifest.token in name}
    if found and found.parts is not None:
        keep &= {part.name for part in found.parts if sizes.get(part.name) == part.size}
    folder.put_manifest(manifest)
    if found != manifest:  # otherwise another caller may be saving the same, and its files are not litter
        folder.sweep(keep)


class _Notes:
    """How far a save has come. They are kept in the folder, with a checkpoint."""

    def __init__(self, folder: Folder, manifest: Manifest, receipts: DataServiceDataset) -> None:
        self._folder, self._name, self._receipts = folder, f".unfinished-{manifest.token * 2}", receipts
        self.files: dict[str, int] = {}  # the rows in each, in order
        self._position, self._due = receipts.bookmark(), 0.0

    def resume(self, sizes: list[dict[str, int]] | None) -> None:
        """Files that are there already fit those to come only if the order's sizes stay the same."""
        state, files = self._position(), {}
        state["sizes"] = sizes or state["sizes"]
        with contextlib.suppress(FileNotFoundError), self._folder.open(self._name) as handle:
            earlier = json.loads(handle.read())
            state["sizes"] = earlier["state"]["sizes"]
            if earlier["files"].keys() <= self._folder.sizes().keys():
                state, files = earlier["state"], earlier["files"]
        try:
            self._receipts.load_state_dict(state)
        except CheckpointError:  # the input was rewritten in a way that the recipe does not show
            self._folder.sweep(set())
        else:
            self.files, self._position = files, self._receipts.bookmark()
        self.write()

    def add(self, name: str, rows: int) -> None:
        self.files[name], self._position = rows, self._receipts.bookmark()
        if time.monotonic() >= self._due:
            self.write()

    def write(self) -> None:
        content = json.dumps({"files": self.files, "state": self._position()}).encode()
        with contextlib.suppress(FileNotFoundError):  # another caller has finished, and swept the folder
            self._folder.put(self._name, content, replace=True)
        self._due = time.monotonic() + NOTE_SECONDS * (1 + len(self.files) / 10_000) * bool(self.files)


def _collect(receipts: DataServiceDataset, notes: _Notes, label: str, progress: bool) -> None:
    """Runs the job."""
    from tqdm.auto import tqdm

    rows = sum(notes.files.values())
    with tqdm(desc=label, initial=len(notes.files), unit="file", disable=not progress) as bar:
        try:
            for receipt in receipts:
                notes.add(receipt["file"], receipt["rows"])
                rows += receipt["rows"]
                bar.set_postfix_str(f"{rows:,} rows", refresh=False)
                bar.update()
        except (DataServiceError, KeyboardInterrupt):
            with contextlib.suppress(OSError):
                notes.write()
            raise


def _commit(folder: Folder, manifest: Manifest, files: dict[str, int], order: list[dict[str, int]]) -> list[Part]:
    if not files:  # other tools still find the columns
        files = {(name := manifest.part_name(0, 0, 0, 0)): 0}
        folder.put(name, formats.encode(manifest.arrow_schema.empty_table(), manifest.recipe["format"]), replace=True)
    found, sizes = folder.manifest(), folder.sizes()
    if found is None or purpose(found) != manifest.recipe or files.keys() - sizes.keys():
        raise DataServiceError(f"{folder} was changed by something else during the save. Run it again.")
    parts = [Part(name, rows, sizes[name]) for name, rows in files.items()]
    folder.sweep(set(files))
    folder.put_manifest(Manifest({**manifest.recipe, SIZES: order}, manifest.schema, parts))
    return parts
