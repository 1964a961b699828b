"""Pickling a plan so that a worker runs it as this process would.

What one of the user's own modules defines travels by name, and the worker imports the module from its source. An
import gives a module's variables their first values, so those that the code can reach are sent too, as *bindings*.
What a script or a notebook defines travels by value, and so does a module that an import would not reproduce.
"""

import abc
import contextlib
import dis
import functools
import io
import itertools
import marshal
import pickle
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any

import cloudpickle
import numpy as np

from dataset_core.arrays.mapped import MappedArray
from dataset_core.code_digest import CACHED, global_names, is_dispatcher
from dataset_core.errors import ShippingError
from dataset_core.plan.importing import Binding, Place, fill_function, make_function, register_all, with_cache
from dataset_core.plan.own_modules import OwnModules, nested, wrapped_by

LARGE_BUFFER_BYTES = 64 * 1024  # and above, an array travels beside the pickle

_registry_lock = threading.RLock()


class _Nowhere(io.RawIOBase):
    def write(self, data: Any) -> int:
        return 0


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, reach: "Reach", file: IO[bytes] | None = None) -> None:
        def keep(buffer: pickle.PickleBuffer) -> bool:
            if not (small := buffer.raw().nbytes < LARGE_BUFFER_BYTES):
                buffers.append(buffer.raw())
            return small

        buffers: list[memoryview] = []
        super().__init__(file or _Nowhere(), protocol=5, buffer_callback=keep)
        self._reach, self.buffers = reach, buffers

    def reducer_override(self, value: Any) -> object:
        kind = type(value)
        if kind is types.CodeType:  # cloudpickle blanks the file names of code, and a traceback needs them
            return marshal.loads, (marshal.dumps(value),)
        if issubclass(kind, np.ndarray) and (mapped := MappedArray.of(value)):
            return MappedArray.open, (mapped,)
        if issubclass(kind, types.ModuleType):
            self._reach.meet_module(value)
        elif kind in (types.FunctionType, CACHED) or issubclass(kind, type):
            if self._reach.by_name(value):
                return NotImplemented
            if kind is CACHED:
                return with_cache, (value.__wrapped__, value.cache_parameters())
            if kind is types.FunctionType:
                return self._function(value)
        return super().reducer_override(value)

    def _function(self, function: Any) -> object:
        if is_dispatcher(function):
            return functools.singledispatch, (function.__wrapped__,), dict(function.registry), None, None, register_all
        if not (home := self._reach.meet_function(function)):
            return self._dynamic_function_reduce(function)
        names = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
        state = {name: getattr(function, name) for name in names}, dict(_cells(function))
        return make_function, (function.__code__, home), state, None, None, fill_function


class Reach:
    """What a plan's code can reach in the user's own modules. Use it in a `with` block."""

    def __init__(self, modules: OwnModules, env: Collection[str] = ()) -> None:
        self._modules, self._env = modules, env
        self._offers: deque[Binding] = deque()
        self._offered: set[tuple[str, Place]] = set()
        self._followed: dict[int, object] = {}
        self._from_env: dict[str, set[str]] = {}
        self._undo = contextlib.ExitStack()
        #: The variables of each module that cannot be pickled, such as locks, and stay as its import makes them.
        self.left: dict[str, list[str]] = {}

    def __enter__(self) -> "Reach":
        self._undo.enter_context(_registry_lock)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def bindings(self) -> list[Binding]:
        """For all that has been pickled so far."""
        found = []
        while self._offers:
            module, place, value = binding = self._offers.popleft()
            try:
                Pickler(self).dump(value)  # which may offer more
            except ShippingError:
                raise
            except Exception:
                self.left.setdefault(module, []).append(str(place[0]))
            else:
                found += [] if place[0] in self._set_by_env(module) else [binding]
        return found

    def meet_module(self, module: types.ModuleType) -> None:
        if self._is_imported(module) and self._modules.is_own(module):
            self._offer_globals(module, vars(module))

    def meet_function(self, function: types.FunctionType) -> str | None:
        """The module that a worker imports for its globals. None if it takes a copy of them."""
        for name in self._modules.send_imports_of(function):
            if (imported := self._modules.get(name)) and imported.loaded and self._modules.importable(name):
                self._offer_globals(imported.loaded, global_names(function.__code__))
        home = _home(function)
        if not (home and self._modules.is_own(home) and self._is_imported(home)):
            return None
        steps = (step for code in nested(function.__code__) for step in dis.get_instructions(code))
        self._offer_globals(home, {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        return home.__name__

    def by_name(self, value: Any) -> bool:
        """Whether a worker finds this function or class by importing its module."""
        module = sys.modules.get(getattr(value, "__module__", None) or "")
        if module is None or not self._is_imported(module):
            return False
        place = tuple(getattr(value, "__qualname__", "").split("."))
        found: object = module
        for name in place:
            found = getattr(found, name, None)
        if found is not value:
            return False
        if self._modules.is_own(module):
            if isinstance(value, types.FunctionType) and self._is_patch(module.__name__, value):
                return False
            self._follow(module.__name__, place, value)
        return True

    def _is_imported(self, module: types.ModuleType) -> bool:
        """Whether a worker will import it. If not, cloudpickle is told to send it by value."""
        name, by_value = module.__name__, cloudpickle.list_registry_pickle_by_value()
        if name == "__main__" or any(name == each or name.startswith(f"{each}.") for each in by_value):
            return False
        if self._modules.is_own(module) and not self._modules.importable(name):
            if sys.modules.get(name) is module:
                cloudpickle.register_pickle_by_value(module)
                self._undo.callback(cloudpickle.unregister_pickle_by_value, module)
            return False
        self._modules.send(name)
        return True

    def _is_patch(self, module: str, function: types.FunctionType) -> bool:
        """Whether the user's code from elsewhere has put it into the module."""
        home = _home(function)
        if home is None or not (home.__name__ == "__main__" or self._modules.is_own(home)):
            return False
        return self._modules.get(home.__name__) not in self._modules.importable(module)

    def _follow(self, module: str, place: Place, value: Any) -> None:
        """Offers what may have changed since the import made this function or class."""
        if id(value) in self._followed:
            return
        self._followed[id(value)] = value
        if isinstance(value, type):
            for base in value.__bases__:
                self.by_name(base)
            for name, member in list(vars(value).items()):
                patch = isinstance(member, types.FunctionType) and self._is_patch(module, member)
                if hasattr(type(member), "__get__") and not patch:
                    self._follow(module, (*place, name), member)
                elif patch or (type(value) in (type, abc.ABCMeta) and not name.startswith(("__", "_abc_"))):
                    self._offer(module, (*place, name), member)
        elif is_dispatcher(value):
            self._offer(module, (*place, "registry"), dict(value.registry))
        elif _is_written(value) and self.meet_function(value):
            defaults = {name: part for name in ("__defaults__", "__kwdefaults__") if (part := getattr(value, name))}
            parts: dict[str | int, Any] = dict(itertools.chain(defaults.items(), _cells(value), vars(value).items()))
            for step, part in parts.items():
                self._offer(module, (*place, step), part)
            return
        for name, inner in wrapped_by(value):
            self._follow(module, (*place, name), inner)

    def _offer_globals(self, module: types.ModuleType, names: Collection[str]) -> None:
        for name, value in list(vars(module).items()):
            if name in names and not (name.startswith("__") and name.endswith("__")):
                self._offer(module.__name__, (name,), value)

    def _offer(self, module: str, place: Place, value: object) -> None:
        if (module, place) not in self._offered:
            self._offered.add((module, place))
            self._offers.append((module, place, value))

    def _set_by_env(self, name: str) -> set[str]:
        if name not in self._from_env:
            module = self._modules.get(name)
            self._from_env[name] = module.derived_from(self._env) if module else set()
        return self._from_env[name]


def _home(function: Callable[..., object]) -> types.ModuleType | None:
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module if getattr(module, "__dict__", None) is function.__globals__ else None


def _is_written(value: object) -> bool:
    """Whether it is a function from its module's file, and not one that `dataclass` or the like has made."""
    return isinstance(value, types.FunctionType) and value.__code__.co_filename == value.__globals__.get("__file__")


def _cells(function: types.FunctionType) -> Iterator[tuple[int, Any]]:
    for number, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # a variable that is not bound yet
            yield number, cell.cell_contents
