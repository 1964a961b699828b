"""Saving a pipeline's rows as files, and reading them back."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from dataset_client.dataset import DataServiceDataset
from dataset_client.registration import Service, distribute
from dataset_core import checks
from dataset_core.code_digest import code_digest
from dataset_core.errors import ConflictError, DataServiceError
from dataset_core.pipeline.building import Pipeline
from dataset_core.plan.plan import Plan
from dataset_core.snapshots import formats
from dataset_core.snapshots.folder import Folder, Manifest, Part
from dataset_core.snapshots.source import SnapshotSource
from dataset_core.snapshots.writer import Saving, manifest_in

__all__ = ["load", "save"]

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
        "pipeline": plan.structure,
        "code": [f"{stage.label} {code_digest(stage)}" for scan in plan.scans for stage in scan.stages if stage.code],
        "skip_errors": plan.outline.skip_budget,
        "format": checks.choice("format", format, formats.FORMATS),
        "revision": str(revision),
    }
    with distribute(Pipeline(replace(plan, saving=Saving(folder, recipe))), service, **options) as receipts:
        manifest = manifest_in(receipts.schema)
        with folder.errors("write"):
            parts = _begin(folder, manifest, overwrite)
            if parts is None:
                parts = _commit(folder, manifest, _collect(receipts, str(folder), progress))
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
    """Workers save whole blocks, so a stage that picks among the rows of several has no place."""
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"expected a pipeline, such as read_parquet(...).map(f), got {pipeline!r}")
    if pipeline.plan.outline.root.uses("take", "skip"):
        pipeline = pipeline._narrowed() or pipeline
    plan = pipeline.plan
    for op, name, advice in (
        ("mix", "mix", "Save each input, and mix what `load` gives"),
        ("buckets", "bucket_by_length", "Write it after `load`"),
        ("take", "take", "Write it after `load`, or straight after a source whose rows can be counted"),
        ("skip", "skip", "Write it after `load`, or straight after a source whose rows can be counted"),
    ):
        if plan.outline.root.uses(op):
            raise ValueError(f"a pipeline with this `{name}` cannot be saved. {advice}.")
    if plan.outline.root.endless:
        raise ValueError("an endless pipeline cannot be saved. Write `repeat()` after `load`.")
    return replace(plan, outline=replace(plan.outline, batching=None))


def _begin(folder: Folder, manifest: Manifest, overwrite: bool) -> list[Part] | None:
    """Claims the folder. Returns the snapshot's files if it is there already, and whole."""
    found = folder.manifest()
    if found is None:
        if foreign := folder.foreign():
            raise ConflictError(f"{folder} holds {foreign[0]!r} and no snapshot. Save to a new or empty folder.")
    elif found.recipe != manifest.recipe and not overwrite:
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
    if found and found.recipe == manifest.recipe and found.parts is not None:
        keep = {part.name for part in found.parts if sizes.get(part.name) == part.size}
        if len(keep) == len(found.parts):
            return found.parts
    folder.put_manifest(manifest)
    if found != manifest:  # otherwise another caller may be saving the same, and its files are not litter
        folder.sweep(keep)
    return None


def _collect(receipts: DataServiceDataset, name: str, progress: bool) -> dict[str, int]:
    """Runs the job. Returns the number of rows in each file, in the order of the stream."""
    from tqdm.auto import tqdm

    files: dict[str, int] = {}
    rows, expected = 0, int(receipts.schema.metadata[b"blocks"])
    with tqdm(desc=f"Saving {os.path.basename(name)}", total=expected, unit="file", disable=not progress) as bar:
        for receipt in receipts:
            files[receipt["file"]] = receipt["rows"]
            rows += receipt["rows"]
            bar.total = max(expected, len(files))
            bar.set_postfix_str(f"{rows:,} rows", refresh=False)
            bar.update()
        bar.total = len(files)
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
