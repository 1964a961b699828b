"""Opening stored pickles. They find this package's classes by name alone, so moving one breaks none."""

import importlib
import io
import pickle
import pkgutil
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

import dataset_core
from dataset_core.errors import ShippingError

#: The classes that releases before 0.3 stored a plan and its listing in.
_GONE = {
    ("dataset_core.plan", "Plan"),
    ("dataset_core.plan", "Scan"),
    ("dataset_core.outline", "Outline"),
    ("dataset_core.outline", "Node"),
    ("dataset_core.execution.describe", "Prepared"),
    ("dataset_core.execution.describe", "Span"),
}


class Remnant(types.SimpleNamespace):
    """The fields of an object whose class is gone."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _GONE:
            return Remnant
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            if module.partition(".")[0] == "numpy":
                raise ShippingError(
                    f"the worker's NumPy {np.__version__} is incompatible with the one that the pipeline was built or "
                    f"described with: it has no {module}.{name}. Install the same major version of NumPy everywhere."
                ) from error
            if module.partition(".")[0] != dataset_core.__name__:
                raise
        for found in pkgutil.walk_packages(dataset_core.__path__, f"{dataset_core.__name__}."):
            try:
                return super().find_class(importlib.import_module(found.name).__name__, name)
            except (ImportError, AttributeError):  # the first, for a module that needs an extra
                continue
        raise AttributeError(f"this release has no {name}, which was in {module}")


def reader(data: bytes | memoryview, buffers: Iterable[bytes | memoryview] = ()) -> pickle.Unpickler:
    return _Unpickler(io.BytesIO(data), buffers=buffers)


def loads(data: bytes) -> Any:
    return reader(data).load()
