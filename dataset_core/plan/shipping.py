"""Sending a plan, with its code, to workers."""

import contextlib
import hashlib
import importlib.machinery
import io
import marshal
import sys
import threading
import types
import uuid
import weakref
from typing import Any

import cloudpickle
import numpy as np

from dataset_core import limits
from dataset_core.arrays.mapped import MappedArray
from dataset_core.code_digest import OUR_PACKAGES, code_digest, global_names, is_own_file
from dataset_core.errors import LimitError, ShippingError
from dataset_core.plan import pickles
from dataset_core.plan import names
from dataset_core.plan.levels import outline_of
from dataset_core.plan.plan import Plan, Written
from dataset_core.protos import service_pb2 as pb

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

#: Plans packed in this process, by uid. A worker without processes runs these very objects.
originals: weakref.WeakValueDictionary[str, Plan] = weakref.WeakValueDictionary()

_registry_lock = threading.Lock()


def pack(plan: Plan) -> pb.Dataset:
    payload = _dumps(plan)
    if len(payload) > limits.PLAN_BYTES:
        raise LimitError(
            f"the pipeline, with the data that it holds, is {len(payload):,} bytes; the limit on a plan is "
            f"{limits.PLAN_BYTES:,}. Write the data to files and read those."
        )
    stages = [stage for stage in plan.stages if stage.code]
    sources = tuple(each for each in plan.root.walk() if each.source)
    dataset = pb.Dataset(
        uid=uuid.uuid4().hex,
        python_version=PYTHON_VERSION,
        plan=payload,
        outline=outline_of(plan).to_json(),
        structure=plan.structure,
        summary=names.of_input(plan),
        code=[f"{stage.label} {code_digest(stage)}" for stage in stages],
        sources=hashlib.sha256(_dumps(Plan(Written("concat", sources)))).hexdigest(),
    )
    originals[dataset.uid] = plan
    return dataset


def unpack(dataset: pb.Dataset) -> Plan:
    if dataset.python_version != PYTHON_VERSION:
        raise ShippingError(
            f"the pipeline was built with Python {dataset.python_version}, but the worker runs Python "
            f"{PYTHON_VERSION}. Functions travel as bytecode: use the same minor version on both."
        )
    try:
        plan: Plan = pickles.loads(dataset.plan)
    except ModuleNotFoundError as error:
        raise ShippingError(
            f"the pipeline needs the module {error.name!r}, which the worker lacks. Install it there, or "
            f"send it by value: cloudpickle.register_pickle_by_value({error.name})."
        ) from error
    except Exception as error:
        raise ShippingError(
            f"the worker cannot load the pipeline: {type(error).__name__}: {error}. "
            "Check that it has the same versions of the libraries that the functions use."
        ) from error
    return plan


def _own_modules() -> list[types.ModuleType]:
    """The user's own modules, which workers are not expected to have. Compiled packages cannot travel."""
    own, compiled = [], set(OUR_PACKAGES)
    for name, module in list(sys.modules.items()):
        # Not getattr: lazy modules would import things.
        file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
        if isinstance(file, str) and is_own_file(file) and module.__name__ == name:
            if file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
                compiled.add(name.partition(".")[0])
            own.append(module)
    return [module for module in own if module.__name__.partition(".")[0] not in compiled]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        # cloudpickle blanks the file names of code, and a traceback from a worker needs them.
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, np.ndarray) and (mapped := MappedArray.of(value)):
            return MappedArray.open, (mapped,)
        return super().reducer_override(value)


class _Tracer(_Pickler):
    """Remembers what it met. If it fails, the last of them is the cause."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.trail: list[object] = []

    def reducer_override(self, value: object) -> object:
        self.trail.append(value)
        return super().reducer_override(value)


def _dumps(plan: Plan) -> bytes:
    with _registry_lock:
        registered = cloudpickle.list_registry_pickle_by_value()
        added = [module for module in _own_modules() if module.__name__ not in registered]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            _Pickler(file := io.BytesIO()).dump(plan)
            return file.getvalue()
        except Exception as error:
            stage, where = _culprit(plan)
            raise ShippingError(
                f"{stage} cannot be sent to workers: {error}.{where} Create locks, files and connections "
                "inside the function, or in the __init__ of a class that you pass instead of an instance."
            ) from error
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)


def _culprit(plan: Plan) -> tuple[str, str]:
    """The stage that cannot be pickled, and a sentence that says which of its objects is the cause."""
    stages = [(stage.label, stage) for stage in plan.stages]
    for label, part in (*stages, ("the source", plan)):
        tracer = _Tracer()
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
