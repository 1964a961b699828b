"""Saves a pipeline's rows as a snapshot. Running it again resumes an unfinished one."""

import argparse
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from dataset_client.snapshots import save
from dataset_core import settings
from dataset_core.errors import redact
from dataset_core.pipeline.building import Pipeline
from dataset_core.snapshots.formats import FORMATS


def configure(parser: settings.Parser) -> None:
    parser.add_argument(
        "pipeline",
        metavar="FILE.py:NAME",
        help="a pipeline, or a function of no arguments that returns one; MODULE:NAME works too",
    )
    parser.add_argument("path", metavar="PATH", help="a folder or a URI that every worker can write to")
    parser.setting("--format", "the files' format", "parquet", choices=FORMATS)
    parser.setting("--revision", "any text; change it when something that the functions read has changed")
    parser.setting("--overwrite", "replace a snapshot that was made from another pipeline, code or input", False)
    parser.setting("--quiet", "show no progress bar", False)


def run(flags: argparse.Namespace) -> None:
    rows = save(
        _pipeline(flags.pipeline),
        flags.path,
        flags.dispatcher,
        format=flags.format,
        revision=flags.revision or "",
        overwrite=flags.overwrite,
        progress=not flags.quiet,
        tls=settings.tls_of(flags),
    )
    print(f"{redact(str(flags.path), whole_queries=True)} holds {rows:,} rows")


def _pipeline(reference: str) -> Pipeline:
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise ValueError(f"expected FILE.py:NAME or MODULE:NAME, got {reference!r}")
    module = _module(place)
    if not hasattr(module, name):
        raise ValueError(f"{place} defines no {name!r}")
    found = getattr(module, name)
    found = found() if callable(found) else found
    if not isinstance(found, Pipeline):
        raise ValueError(f"{reference} must be a pipeline or a function that returns one, got {type(found).__name__}")
    return found


def _module(place: str) -> ModuleType:
    """Its imports are found as they are for `python FILE.py` and `python -m MODULE`."""
    if not place.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            raise ValueError(f"cannot import {place}: {error}") from error
    file = Path(place).resolve()
    spec = importlib.util.spec_from_file_location("_pipeline_to_save", file)
    if not (file.is_file() and spec and spec.loader):
        raise ValueError(f"there is no file {place}")
    sys.path.insert(0, str(file.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
