"""Finding the random generators that a function owns, and whether it could draw at all."""

import collections
import contextlib
import dis
import functools
import itertools
import logging
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dataset_core.code_digest import global_names, is_own_file
from dataset_core.seeds import Owned, derive, is_generator, is_global

MOST_ITEMS = 1024  # of one list or dict. A longer one is data.
_IMMUTABLE_TYPE = 1 << 8
MOST_OBJECTS = 100_000
_DATA = (str, bytes, int, float, type(None), np.generic, np.dtype, np.ufunc, re.Pattern)
_CLOSED = (np.ndarray, types.ModuleType, logging.Logger)
_FOLLOWED = (types.MethodType, staticmethod, classmethod, property, functools.partial, types.GetSetDescriptorType)
#: Modules that draw nothing, unless by one of these names.
_QUIET = {"builtins", "collections", "collections.abc", "datetime", "decimal", "json", "math", "numpy", "re", "string"}
_LOUD = {"random", "matlib", "eval", "exec", "getattr", "globals", "vars", "__import__", "__dict__", "__builtins__"}

Parts = Iterator[tuple[Any, Any]]


def survey(function: object) -> tuple[Owned, bool]:
    """The generators that it reaches by attributes, items and variables, each under a hash of the way there.

    Also whether it might draw from any generator but its `rng`: false only if all that it reaches is known not to.
    """
    called = getattr(function, "func", function)
    package = str(getattr(called, "__module__", "")).partition(".")[0]
    found, may_draw = Owned(), False
    seen, todo = {id(function): function}, collections.deque[tuple[tuple[Any, ...], Any]]([((), function)])
    while todo:
        path, value = todo.popleft()
        may_draw = may_draw or len(seen) >= MOST_OBJECTS or not _is_quiet(value, package)
        if is_generator(value):
            found |= {} if is_global(value) else {derive(*path): value}
        elif len(seen) < MOST_OBJECTS and not issubclass(type(value), _CLOSED):
            for name, part in _parts(value, package):
                if type(part) not in _DATA and id(part) not in seen:
                    seen[id(part)] = part
                    todo.append(((*path, name), part))
    return found, may_draw


def _is_quiet(value: Any, package: str) -> bool:
    """Whether the value itself, apart from its `_parts`, surely draws nothing."""
    kind = type(value)
    if kind is types.FunctionType:
        code, own = value.__code__, _is_own(value.__globals__, package)
        return not _is_loud(code) if own else value.__module__ in _QUIET
    if kind in (dict, list, tuple):
        return len(value) <= MOST_ITEMS or _is_data(value.values() if kind is dict else value)
    if kind in (set, frozenset):
        return _is_data(value)
    if kind is types.ModuleType:
        return value.__name__ in _QUIET
    if kind is types.BuiltinFunctionType:
        return value.__module__ in _QUIET and value.__name__ not in _LOUD
    if kind is np.ndarray:
        return not value.dtype.hasobject
    if issubclass(kind, type):
        return value.__module__ in _QUIET or _is_own_class(value, package)
    if kind in _FOLLOWED or issubclass(kind, _DATA):
        return True
    return (
        all(base is object or _is_own_class(base, package) for base in kind.__mro__) and kind.__module__ != "builtins"
    )


def _is_data(items: Iterable[Any]) -> bool:
    return set(map(type, items)) <= {*_DATA, bool}


def _is_loud(code: types.CodeType) -> bool:
    """Whether it imports, or has a name that may lead to a generator. `rng.random` leads to the one it was given."""
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "IMPORT_NAME":
            return True
        if step.opcode in dis.hasname and step.argval in _LOUD:
            on_rng = before.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and before.argrepr.split()[-1] == "rng"
            if not (on_rng and step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == "random"):
                return True
    return any(_is_loud(each) for each in code.co_consts if isinstance(each, types.CodeType))


def _is_own_class(kind: type, package: str) -> bool:
    """One that came by value may have no module here. One that is compiled has no code to follow."""
    module = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    return not kind.__flags__ & _IMMUTABLE_TYPE and _is_own(module, package)


def _parts(value: Any, package: str) -> Parts:
    kind = type(value)
    if kind is types.FunctionType:
        yield from _variables(value, package)
    elif issubclass(kind, type):
        own = _is_own_class(value, package)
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
