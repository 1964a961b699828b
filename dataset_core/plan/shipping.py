"""Sending a plan, with its code, to workers."""

import contextlib
import hashlib
import io
import os
import sys
import threading
import types
import uuid
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dataset_core import limits
from dataset_core.code_digest import code_digest, global_names
from dataset_core.errors import LimitError, ShippingError
from dataset_core.plan import names, pickles
from dataset_core.plan.importing import Importer
from dataset_core.plan.levels import outline_of
from dataset_core.plan.own_modules import OwnModules, PyModule, imports_of
from dataset_core.plan.parcel import Parcel
from dataset_core.plan.pickler import Pickler, Reach
from dataset_core.plan.plan import Plan, Written
from dataset_core.protos import service_pb2 as pb
from dataset_core.stages.base import Stage

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

#: Plans packed in this process, by uid. A worker without processes runs these very objects.
originals: weakref.WeakValueDictionary[str, Plan] = weakref.WeakValueDictionary()

_import_lock = threading.Lock()


def pack(
    plan: Plan, py_modules: PyModule | Iterable[PyModule] | None = None, env: Mapping[str, str] | None = None
) -> pb.Dataset:
    env, single = _checked(env), isinstance(py_modules, str) or not isinstance(py_modules, Iterable | None)
    modules = OwnModules([py_modules] if single else py_modules or ())  # type: ignore[arg-type, list-item]
    pickle, buffers, left = _dump(plan, modules, env)
    payload = Parcel(pickle, modules.pack(left), buffers, env, modules.libraries, np.__version__).to_bytes()
    if len(payload) > limits.PLAN_BYTES:
        raise LimitError(
            f"the pipeline, with the data that it holds, is {len(payload):,} bytes; the limit on a plan is "
            f"{limits.PLAN_BYTES:,}. Write the data to files and read those."
        )
    dataset = pb.Dataset(
        uid=uuid.uuid4().hex,
        python_version=PYTHON_VERSION,
        plan=payload,
        outline=outline_of(plan).to_json(),
        structure=plan.structure,
        summary=names.of_input(plan),
        code=code_of(plan.stages),
        sources=_digest_of_sources(plan),
    )
    originals[dataset.uid] = plan
    return dataset


def code_of(stages: Iterable[Stage]) -> list[str]:
    """A line for each of the user's functions, which changes with its code."""
    modules = OwnModules()

    def imported(function: types.FunctionType) -> list[bytes]:
        return [hashlib.sha256(module.source).digest() for module in modules.closure(imports_of(function))]

    return [f"{stage.label} {code_digest(stage, imported)}" for stage in stages if stage.code]


@contextlib.contextmanager
def unpacked(parcel: Parcel, python: str, folder: str, alone: bool, original: Plan | None = None) -> Iterator[Plan]:
    """While it lasts, this process can import the user's modules. `folder` is for their files."""
    if python != PYTHON_VERSION:
        raise ShippingError(
            f"the pipeline was built with Python {python}, but the worker runs Python "
            f"{PYTHON_VERSION}. Functions travel as bytecode: use the same minor version on both."
        )
    importer, reader = None, pickles.reader(parcel.pickle, parcel.buffers)
    with contextlib.ExitStack() as undo:
        try:
            with _import_lock:
                if parcel.modules:
                    importer = Importer(parcel.modules, folder)
                    importer.install(alone=alone, first=not original)
                    undo.callback(importer.uninstall)
                plan = original or reader.load()
                if importer and not original:
                    importer.bind(reader.load())
        except Exception as error:
            raise _explained(error, parcel, importer) from error
        del reader
        yield plan


def _explained(error: Exception, parcel: Parcel, importer: Importer | None) -> ShippingError:
    message = str(error)
    if isinstance(error, ModuleNotFoundError):
        message = (
            f"the pipeline needs the module {error.name!r}, which the worker lacks. Install it there or, if it is "
            f"pure Python, send it with py_modules=[{str(error.name).partition('.')[0]!r}] or "
            "cloudpickle.register_pickle_by_value."
        )
    elif not isinstance(error, ShippingError):
        message = (
            f"the worker cannot load the pipeline: {type(error).__name__}: {error}. "
            "Check that it has the same versions of the libraries that the functions use."
        )
    if importer and importer.skipped:
        message += f" Before that, {importer.skipped[0]}."
    if parcel.numpy and parcel.numpy.split(".")[0] != np.__version__.split(".")[0]:
        message += f" The pipeline was built with NumPy {parcel.numpy}, and the worker has NumPy {np.__version__}."
    return ShippingError(message)


def _checked(env: Mapping[str, str] | None) -> dict[str, str]:
    """No message shows a value, nor a name that may be a whole NAME=value."""
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env must be a dict of names and values, got a {type(env).__name__}")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not name or {"=", "\0"}.intersection(name):
            raise ValueError("each name in env must be a string that is not empty and holds no '=' and no NUL")
        if not isinstance(value, str):
            raise TypeError(f"env[{name!r}] must be a string, got a value of type {type(value).__name__}")
        if "\0" in value or len(os.fsencode(f"{name}={value}")) >= limits.VARIABLE_BYTES:
            raise ValueError(f"env[{name!r}] must hold no NUL, and fewer than {limits.VARIABLE_BYTES:,} bytes")
    return dict(env or {})


def _digest_of_sources(plan: Plan) -> str:
    modules, digest = OwnModules(), hashlib.sha256()
    pickle, buffers, _ = _dump(
        Plan(Written("concat", tuple(each for each in plan.root.walk() if each.source))), modules
    )
    for part in (memoryview(pickle), *buffers, memoryview(b"".join(modules.sources))):
        digest.update(part)
    return digest.hexdigest()


def _dump(
    plan: Plan, modules: OwnModules, env: Collection[str] = ()
) -> tuple[bytes, list[memoryview], dict[str, list[str]]]:
    """Two pickles that share their objects, of the plan and of its bindings; their buffers; and what was left."""
    with Reach(modules, env) as reach:
        try:
            pickler = Pickler(reach, file := io.BytesIO())
            pickler.dump(plan)
            pickler.dump(reach.bindings())
        except ShippingError:
            raise
        except Exception as error:
            stage, where = _culprit(plan, reach)
            raise ShippingError(
                f"{stage} cannot be sent to workers: {error}.{where} Create locks, files and connections "
                "inside the function, or in the __init__ of a class that you pass instead of an instance."
            ) from error
    return file.getvalue(), pickler.buffers, reach.left


class _Tracer(Pickler):
    """Remembers what it met. If it fails, the last of them is the cause."""

    def __init__(self, reach: Reach) -> None:
        super().__init__(reach)
        self.trail: list[object] = []

    def reducer_override(self, value: object) -> object:
        self.trail.append(value)
        return super().reducer_override(value)


def _culprit(plan: Plan, reach: Reach) -> tuple[str, str]:
    """The stage that cannot be pickled, and a sentence that says which of its objects is the cause."""
    stages = [(stage.label, stage) for stage in plan.stages]
    for label, part in (*stages, ("the source", plan)):
        tracer = _Tracer(reach)
        try:
            tracer.dump(part)
        except Exception:
            *before, cause = tracer.trail
            where = next(filter(None, (_holder(cause, each) for each in reversed(before))), None)
            return label, f" The {type(cause).__name__} is held by {where}." if where else ""
    return "the pipeline", ""


def _holder(value: object, holder: Any) -> str | None:
    """Names the variable or attribute by which `holder` has the value, if it does."""
    if isinstance(holder, types.FunctionType):
        module, used = holder.__globals__.get("__name__"), global_names(holder.__code__)
        local = {"a default": (holder.__defaults__, holder.__kwdefaults__)}
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # a variable that is not bound yet
                local[name] = cell.cell_contents
        shared = {name: each for name, each in holder.__globals__.items() if name in used}
        spaces = {"": shared, f", a variable of {holder.__qualname__},": local}
    elif isinstance(holder, types.ModuleType):
        module, spaces = holder.__name__, {"": vars(holder)}
    else:
        kind = holder if isinstance(holder, type) else type(holder)
        module, spaces = kind.__module__, {f", an attribute of {kind.__qualname__},": getattr(holder, "__dict__", {})}
    found = (f"`{name}`{role}" for role, space in spaces.items() for name, each in space.items() if _holds(each, value))
    return next((f"{place} in the module {module!r}" for place in found), None)


def _holds(container: Any, value: object, depth: int = 3) -> bool:
    if container is value or not depth or not isinstance(container, dict | list | tuple | set | frozenset):
        return container is value
    items = container.values() if isinstance(container, dict) else container
    return any(_holds(item, value, depth - 1) for item in items)
