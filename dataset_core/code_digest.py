"""Telling whether two pipelines hold the same code. Pickle bytes cannot: they differ between processes."""

import contextlib
import functools
import hashlib
import os
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dataset_core import limits
from dataset_core.arrays.mapped import MappedArray

OUR_PACKAGES = ("dataset_client", "dataset_core")
CACHED = type(functools.cache(repr))  # what lru_cache makes
_DISPATCH_CODE = functools.singledispatch(repr).__code__  # type: ignore[attr-defined]

Imported = Callable[[types.FunctionType], list[bytes]]


def code_digest(value: object, imported: Imported | None = None) -> str:
    """Hashes the user's own code in `value`, and the values that this code refers to.

    With `imported`, which gives the sources that a function imports, it covers those, and what lies behind
    `lru_cache` and `singledispatch`. Checkpoints hold digests without.
    """
    return _CodeDigest(imported).of(value)


def is_dispatcher(value: object) -> bool:
    """Whether `singledispatch` made it."""
    return isinstance(value, types.FunctionType) and value.__code__ is _DISPATCH_CODE


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    return paths["stdlib"], paths["platstdlib"], *site.getsitepackages(), site.getusersitepackages()


@functools.lru_cache(256)
def _installed_in(folder: str, modified: int) -> frozenset[str]:
    """The entries of the folder that an installer has put there, as `pip install --target` does."""
    records = (path.read_text(errors="replace") for path in Path(folder).glob("*.dist-info/RECORD"))
    return frozenset(line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines())


def is_own_file(file: object) -> bool:
    if not isinstance(file, str) or file.startswith(_library_folders()) or "site-packages" in file:
        return False
    folder, name = os.path.split(file)
    while name:
        with contextlib.suppress(OSError):
            if name in _installed_in(folder, os.stat(folder).st_mtime_ns):
                return False
        folder, name = os.path.split(folder)
    return True


class _CodeDigest:
    def __init__(self, imported: Imported | None) -> None:
        self._imported = imported
        self._seen: dict[int, object] = {}

    def of(self, value: object, depth: int = 0) -> str:
        if isinstance(value, str | bytes | int | float | complex | np.generic | np.dtype | None):
            return repr(value)
        if id(value) in self._seen or depth > 24:
            return "..."
        self._seen[id(value)] = value
        parts = [self.of(part, depth + 1) for part in self._parts(value)]
        parts = sorted(parts) if isinstance(value, set | frozenset) else parts
        return hashlib.sha256(repr([type(value).__name__, parts]).encode()).hexdigest()[:16]

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if self._imported and (type(value) is CACHED or is_dispatcher(value)):
            return [value.__wrapped__, getattr(value, "registry", None)]
        if isinstance(value, types.FunctionType):
            if not is_own_file(value.__globals__.get("__file__", "")):
                return [value.__module__, value.__qualname__, *_captured(value)]
            names = sorted(global_names(value.__code__))
            used = [value.__globals__[name] for name in names if name in value.__globals__]
            modules = [vars(m) for m in used + _captured(value) if isinstance(m, types.ModuleType)]
            used += [m[name] for m in modules if is_own_file(m.get("__file__")) for name in names if name in m]
            used += self._imported(value) if self._imported else []
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *_captured(value), *used]
        if isinstance(value, type):
            if not is_own_file(getattr(sys.modules.get(value.__module__), "__file__", "")):
                return [value.__module__, value.__qualname__]
            members = sorted(vars(value).items())
            return [*value.__bases__, *(v for k, v in members if callable(v) or not k.startswith("__"))]
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, np.ndarray):
            # One that could not have travelled by value is too large to read, and is known by its file.
            if value.nbytes > limits.PLAN_BYTES and (mapped := MappedArray.of(value)):
                return [*vars(mapped).values(), os.stat(mapped.path).st_mtime_ns]
            return [value.dtype, value.shape, value.tolist() if value.dtype == object else _hash(value)]
        if isinstance(value, Mapping):
            return [frozenset(f"{self.of(key)}:{self.of(item)}" for key, item in value.items())]
        if isinstance(value, list | tuple | set | frozenset):
            return list(value)
        # A library's objects hold caches, handles and addresses, so only the user's own are opened.
        module = sys.modules.get(type(value).__module__)
        ours = type(value).__module__.startswith(OUR_PACKAGES)
        opened = ours or is_own_file(getattr(module, "__file__", ""))
        return [
            type(value).__name__ if ours else type(value),
            getattr(value, "__dict__", None) if opened else None,
        ]


def _hash(array: np.ndarray[Any, Any]) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


def _captured(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not bound yet
            values.append(cell.cell_contents)
    return values


def global_names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(global_names(c) for c in code.co_consts if isinstance(c, types.CodeType)))
