"""Finding the random generators that a function owns."""

import collections
import contextlib
import functools
import itertools
import logging
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataset_core.code_digest import global_names, is_own_file
from dataset_core.seeds import Owned, derive, is_generator, is_global

MOST_ITEMS = 1024  # of one list or dict. A longer one is data.
MOST_OBJECTS = 100_000
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, types.ModuleType, logging.Logger)

Parts = Iterator[tuple[Any, Any]]


def own_generators(function: object) -> Owned:
    """Those that it reaches by attributes, items and variables, each under a hash of the way there."""
    called = getattr(function, "func", function)
    package = str(getattr(called, "__module__", "")).partition(".")[0]
    found: Owned = {}
    seen, todo = {id(function): function}, collections.deque[tuple[tuple[Any, ...], Any]]([((), function)])
    while todo:
        path, value = todo.popleft()
        if is_generator(value):
            if not is_global(value):
                found[derive(*path)] = value
            continue
        for name, part in _parts(value, package) if len(seen) < MOST_OBJECTS else ():
            if not issubclass(type(part), _LEAVES) and id(part) not in seen:
                seen[id(part)] = part
                todo.append(((*path, name), part))
    return found


def _parts(value: Any, package: str) -> Parts:
    kind = type(value)
    if kind is types.FunctionType:
        yield from _variables(value, package)
    elif issubclass(kind, type):
        own = _is_own(getattr(sys.modules.get(value.__module__), "__dict__", {}), package)
        yield from ((name, part) for name, part in sorted(vars(value).items()) if own or is_generator(part))
        yield from enumerate(value.__bases__)
    elif kind in (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property):
        yield from ((name, getattr(value, name, None)) for name in ("__self__", "__func__", "fget"))
    else:
        if issubclass(kind, functools.partial):
            yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
        for base in (dict, list, tuple, collections.deque):  # past any methods of a subclass, which may do work
            if issubclass(kind, base):
                items = dict.values(value) if base is dict else base.__iter__(value)
                yield from enumerate(list(itertools.islice(items, MOST_ITEMS)))
        if kind.__module__ != "builtins":
            yield from _attributes(value)
            yield "__class__", kind


def _attributes(value: object) -> Parts:
    with contextlib.suppress(AttributeError, TypeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    yield name, slot.__get__(value)


def _variables(function: types.FunctionType, package: str) -> Parts:
    names, own = sorted(global_names(function.__code__)), _is_own(function.__globals__, package)
    used = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    used = [(name, part) for name, part in used if own or is_generator(part)]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that is not bound yet
            used.append((name, cell.cell_contents))
    yield from (*used, ("__defaults__", function.__defaults__), ("__kwdefaults__", function.__kwdefaults__))
    for outer, module in used:
        if type(module) is types.ModuleType and "__file__" in vars(module) and _is_own(vars(module), package):
            yield from (((outer, name), vars(module)[name]) for name in names if name in vars(module))


def _is_own(namespace: dict[str, Any], package: str) -> bool:
    """A library's code is not followed, since it reaches everything. The function's own package is no library."""
    return is_own_file(namespace.get("__file__", "")) or str(namespace.get("__name__")).partition(".")[0] == package
