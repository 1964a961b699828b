"""Importing the user's own modules on a worker, from what `own_modules` packed and `pickler` bound."""

import __future__

import ast
import contextlib
import functools
import importlib
import importlib.util
import logging
import marshal
import os
import shutil
import sys
import tempfile
import traceback
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path, PurePath
from typing import Any

from dataset_core import limits
from dataset_core.code_digest import is_dispatcher

Place = tuple[str | int, ...]  # attributes, and the numbers of a function's cells, from a module down
Binding = tuple[str, Place, Any]  # a module, a place in it, and the value that it had where the plan was built

_log = logging.getLogger("dataset_service.worker")


class Importer(MetaPathFinder):
    """Code runs from memory. Only modules that look for files beside them are written to `folder`."""

    def __init__(self, data: bytes | memoryview, folder: str) -> None:
        packed = marshal.loads(data)
        self.sources: Mapping[str, tuple[str, bytes, bytes]] = packed["sources"]
        self.left: Mapping[str, list[str]] = packed["left"]
        self._namespaces: Mapping[str, str] = packed["namespaces"]
        self._folder = os.path.realpath(folder) if packed["on_disk"] else ""
        #: The statements that failed, of modules that the user's process had imported with success.
        self.skipped: list[str] = []
        if self._folder and not os.path.exists(self._folder):
            _write(self._folder, {**{path: source for path, source, _ in self.sources.values()}, **packed["files"]})

    def install(self, *, alone: bool, first: bool = True) -> None:
        """In a process that the job does not have `alone`, it displaces only what other jobs have sent."""
        tops = {name.partition(".")[0] for name in self.sources if "." not in name}
        for name, module in list(sys.modules.items()) if first else ():
            if name.partition(".")[0] in tops and (alone or _importer_of(module)):
                del sys.modules[name]
        sys.meta_path.insert(0 if first else len(sys.meta_path), self)

    def uninstall(self) -> None:
        sys.meta_path.remove(self)
        for name in (*self.sources, *self._namespaces):
            if _importer_of(sys.modules.get(name)) is self:
                del sys.modules[name]

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name in self.sources:
            file = self._here(self.sources[name][0])
            spec = importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file, self))
        elif name in self._namespaces:  # an installed library may share it
            spec, shared = ModuleSpec(name, None, is_package=True), PathFinder.find_spec(name, path)
            others = shared.submodule_search_locations if shared and not shared.origin else None
            spec.submodule_search_locations = [self._here(self._namespaces[name]), *(others or ())]
        else:
            return None
        assert spec is not None
        spec.loader_state = self
        return spec

    def bind(self, bindings: Iterable[Binding]) -> None:
        for name, (*way, last), value in bindings:
            owner: Any = importlib.import_module(name)
            if _importer_of(owner) is not self:
                continue
            for step in map(str, way):
                owner = vars(owner)[step] if isinstance(owner, type) else getattr(owner, step)
            if isinstance(last, int):
                owner.__closure__[last].cell_contents = value
            elif last == "registry" and is_dispatcher(owner):
                register_all(owner, value)
            elif not (self._folder and self._is_moved(getattr(owner, last, None), value)):
                setattr(owner, last, value)

    def _here(self, path: str) -> str:
        return _within(self._folder, path) if self._folder else path

    def _is_moved(self, here: Any, there: Any, depth: int = 4) -> bool:
        """Whether two values differ only in paths that lead to the files as they were sent."""
        if isinstance(here, str | PurePath) and isinstance(there, str | PurePath) and here != there:
            copies = (self._here(str(there)), self._here(os.path.realpath(there)))
            return str(here).startswith(self._folder) and str(here) in copies and os.path.exists(here)
        if type(here) is not type(there) or here is there or not depth:
            return False
        if not isinstance(here, list | tuple | dict):
            here, there = getattr(here, "__dict__", None), getattr(there, "__dict__", None)
        if isinstance(here, dict) and here.keys() == there.keys():
            here, there = list(here.values()), [there[key] for key in here]
        if not isinstance(here, list | tuple) or not 0 < len(here) == len(there) <= limits.PACKAGE_FILES:
            return False
        pairs = [pair for pair in zip(here, there, strict=True) if not _is_equal(*pair)]
        return bool(pairs) and all(self._is_moved(*pair, depth - 1) for pair in pairs)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, importer: Importer) -> None:
        super().__init__(name, path)
        self._importer, (self._origin, self._source, self._code) = importer, importer.sources[name]

    def get_source(self, name: str) -> str:
        return importlib.util.decode_source(self._source)

    def get_code(self, name: str) -> types.CodeType:
        return marshal.loads(self._code) if self._code else self.source_to_code(self._source, self._origin)

    def exec_module(self, module: types.ModuleType) -> None:
        """A worker may lack a library or a file that the module wants and the pipeline does not.

        The bindings then stand in for what the failed statements would have made.
        """
        code = self.get_code(self.name)
        try:
            exec(code, vars(module))
        except (Exception, SystemExit) as error:
            if self.name not in self._importer.left:
                raise
            line = next(line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code is code)
            failed, *rest = (each for each in ast.parse(self._source).body if (each.end_lineno or 0) >= line)
            self._skip(failed, error)
            flags = code.co_flags & __future__.annotations.compiler_flag
            for statement in rest:
                try:
                    exec(compile(ast.Module([statement], []), self._origin, "exec", flags, True), vars(module))
                except (Exception, SystemExit) as later:
                    self._skip(statement, later)

    def _skip(self, statement: ast.stmt, error: BaseException) -> None:
        if any(getattr(node, "id", None) in self._importer.left[self.name] for node in ast.walk(statement)):
            raise ImportError(f"line {statement.lineno} of {self._origin} raised {error!r}") from error
        self._importer.skipped.append(f"line {statement.lineno} of {self._origin} raised {error!r}")
        _log.warning("Importing a job's module without a statement: %s", self._importer.skipped[-1])


def _importer_of(module: object) -> Importer | None:
    state = getattr(getattr(module, "__dict__", {}).get("__spec__"), "loader_state", None)
    return state if isinstance(state, Importer) else None


def _is_equal(one: object, other: object) -> bool:
    return one is other or (
        isinstance(one, str | bytes | int | float | PurePath | set | tuple) and repr(one) == repr(other)
    )


def _within(folder: str, path: str) -> str:
    drive, rest = (path[0], path[2:].replace("\\", "/")) if path[1:3] == ":\\" else ("", path)
    return os.path.normpath(f"{folder}/{drive}/{os.path.normpath('/' + rest)}")


def _write(folder: str, files: Mapping[str, bytes]) -> None:
    """Each at its own path below the folder, which appears at once. Links lead to what else this host has there."""
    for parent in reversed(Path(folder).parents):
        with contextlib.suppress(FileExistsError):
            os.mkdir(parent, 0o700)
    draft = tempfile.mkdtemp(dir=os.path.dirname(folder))
    for path, content in files.items():
        copy = Path(_within(draft, path))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    for original in {str(parent) for path in files for parent in Path(os.path.normpath(path)).parents}:
        with contextlib.suppress(OSError):
            if len(names := os.listdir(original)) <= limits.PACKAGE_FILES:
                for name in set(names).difference(os.listdir(mirror := _within(draft, original))):
                    os.symlink(os.path.join(original, name), os.path.join(mirror, name))
    try:
        os.rename(draft, folder)
    except OSError:  # another executor was quicker
        shutil.rmtree(draft)


# ---- Stored plans name these.


def make_function(code: types.CodeType, module: str) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def fill_function(function: Any, state: tuple[Mapping[str, Any], Mapping[int, Any]]) -> None:
    for name, value in state[0].items():
        setattr(function, name, value)
    for number, value in state[1].items():
        function.__closure__[number].cell_contents = value


def with_cache(function: Callable[..., object], parameters: Mapping[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def register_all(dispatcher: Any, registry: Mapping[type, Callable[..., object]]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)
