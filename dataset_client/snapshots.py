"""Saving a pipeline's rows as files, and reading them back."""

import contextlib
import json
import os
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from dataset_client.dataset import DataServiceDataset
from dataset_client.registration import Service, distribute
from dataset_core import checks
from dataset_core.code_digest import code_digest
from dataset_core.compute import released
from dataset_core.errors import CheckpointError, ConflictError, DataServiceError
from dataset_core.pipeline.building import Pipeline
from dataset_core.plan.plan import Plan, Written
from dataset_core.snapshots import formats
from dataset_core.snapshots.folder import Folder, Manifest, Part
from dataset_core.snapshots.source import SnapshotSource
from dataset_core.snapshots.writer import Write, manifest_in

__all__ = ["load", "save"]

NOTE_SECONDS = 1.0  # between two notes of how far a save has come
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
    structure, stages = released.saved_as(plan) or (plan.structure, plan.stages)
    recipe = {
        "pipeline": structure,
        "code": [f"{stage.label} {code_digest(stage)}" for stage in stages if stage.code],
        "skip_errors": plan.skip_budget,
        "format": checks.choice("format", format, formats.FORMATS),
        "revision": str(revision),
    }
    if weights := [list(each.weights) for each in plan.root.walk() if each.weights]:
        recipe["weights"] = weights
    saving = replace(plan, root=Written("stage", (plan.root,), stage=Write(folder, recipe)))
    with distribute(Pipeline(saving), service, **options) as receipts:
        manifest = manifest_in(receipts.schema)
        with folder.errors("write"):
            parts = _begin(folder, manifest, overwrite)
            if parts is None:
                parts = _commit(folder, manifest, _collect(receipts, folder, manifest, progress))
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


def _begin(folder: Folder, manifest: Manifest, overwrite: bool) -> list[Part] | None:
    """Claims the folder. Returns the snapshot's files if it is there already, and whole."""
    found = folder.manifest()
    # Releases before 0.3 also noted how they had cut the rows into files.
    same = found is not None and manifest.recipe == {k: v for k, v in found.recipe.items() if k != "block size"}
    if found is None:
        if foreign := folder.foreign():
            raise ConflictError(f"{folder} holds {foreign[0]!r} and no snapshot. Save to a new or empty folder.")
    elif not same and not overwrite:
        old, new = found.recipe, manifest.recipe
        changes = "; ".join(
            f"its {key} was {old.get(key)!r}, now {new[key]!r}" for key in new if old.get(key) != new[key]
        )
        raise ConflictError(
            f"the snapshot at {folder} was made otherwise: {changes}. Save to another folder, or pass "
            "overwrite=True (--overwrite) to replace it."
        )
    sizes = folder.sizes()
    keep = {name for name in sizes if manifest.token in name}
    if found and same and found.parts is not None:
        keep = {part.name for part in found.parts if sizes.get(part.name) == part.size}
        if len(keep) == len(found.parts):
            return found.parts
        keep = {name for name in keep if manifest.token in name}
    folder.put_manifest(manifest)
    if found != manifest:  # otherwise another caller may be saving the same, and its files are not litter
        folder.sweep(keep)
    return None


def _collect(receipts: DataServiceDataset, folder: Folder, manifest: Manifest, progress: bool) -> dict[str, int]:
    """Runs the job, from where an earlier call got to. Returns the number of rows in each file, in order."""
    from tqdm.auto import tqdm

    name, files, noted = f".unfinished-{manifest.token * 2}", dict[str, int](), time.monotonic()
    with contextlib.suppress(FileNotFoundError, CheckpointError), folder.open(name) as handle:
        earlier = json.loads(handle.read())
        if earlier["files"].keys() <= folder.sizes().keys():
            receipts.load_state_dict(earlier["state"])
            files = earlier["files"]
    position, rows = receipts.bookmark(), sum(files.values())

    def note() -> None:
        folder.put(name, json.dumps({"files": files, "state": position()}).encode(), replace=True)

    label = f"Saving {os.path.basename(str(folder))}"
    with tqdm(desc=label, initial=len(files), unit="file", disable=not progress) as bar:
        try:
            for receipt in receipts:
                files[receipt["file"]], position, rows = receipt["rows"], receipts.bookmark(), rows + receipt["rows"]
                bar.set_postfix_str(f"{rows:,} rows", refresh=False)
                bar.update()
                if time.monotonic() > noted + NOTE_SECONDS:
                    note()
                    noted = time.monotonic()
        except DataServiceError:
            note() if files else None
            raise
    return files


def _commit(folder: Folder, manifest: Manifest, files: dict[str, int]) -> list[Part]:
    if not files:  # other tools still find the columns
        files = {(name := manifest.part_name(0, 0, 0, 0)): 0}
        folder.put(name, formats.encode(manifest.arrow_schema.empty_table(), manifest.recipe["format"]), replace=True)
    found, sizes = folder.manifest(), folder.sizes()
    if found is None or found.recipe != manifest.recipe or files.keys() - sizes.keys():
        raise DataServiceError(f"{folder} was changed by something else during the save. Run it again.")
    parts = [Part(name, rows, sizes[name]) for name, rows in files.items()]
    folder.sweep(set(files))
    folder.put_manifest(replace(manifest, parts=parts))
    return parts
