"""Sending a plan, with its code, to workers."""

import hashlib
import importlib.machinery
import io
import marshal
import sys
import threading
import types
import uuid
import weakref

import cloudpickle

from dataset_core import limits
from dataset_core.code_digest import OUR_PACKAGES, code_digest, is_own_file
from dataset_core.errors import LimitError, ShippingError
from dataset_core.plan import pickles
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
            raise ShippingError(
                f"{_culprit(plan)} cannot be sent to workers: {error}. Create locks, files and connections "
                "inside the function, or in the __init__ of a class that you pass instead of an instance."
            ) from error
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)


def _culprit(plan: Plan) -> str:
    for stage in plan.stages:
        try:
            cloudpickle.dumps(stage)
        except Exception:
            return stage.label
    return "the source"
