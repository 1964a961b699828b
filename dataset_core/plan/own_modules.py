"""Finding the user's own modules that a pipeline needs, and packing them with their data. Nothing is imported."""

import ast
import contextlib
import dis
import functools
import importlib.machinery
import importlib.util
import itertools
import marshal
import os
import sys
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from dataset_core import limits
from dataset_core.code_digest import OUR_PACKAGES, global_names, is_own_file
from dataset_core.errors import ShippingError

PyModule = str | os.PathLike[str] | types.ModuleType

#: Code that has none of these names cannot find the files beside it.
_FINDS_FILES = {"__file__", "__path__", "__spec__", "resources", "importlib.resources", "importlib_resources"}
_FINDS_FILES |= {"pkgutil", "pkg_resources"}
_OUR_FOLDERS = tuple(f"{Path(__file__).parents[2] / name}{os.sep}" for name in (*OUR_PACKAGES, "dispatcher", "worker"))
#: Modules whose top level has sent a pipeline. Importing one on a worker would run the program again.
_programs: set[str] = set()


@dataclass(eq=False)
class Module:
    name: str
    path: str
    source: bytes
    code: types.CodeType
    loaded: types.ModuleType | None
    plain: bool  # no import hook has changed it

    @property
    def package(self) -> str:
        return self.name if os.path.basename(self.path) == "__init__.py" else self.name.rpartition(".")[0]

    @functools.cached_property
    def edited(self) -> bool:
        """Whether this process runs other code than the file now holds."""
        on_disk = set(nested(self.code))
        functions = _functions(vars(self.loaded).values(), self.name) if self.loaded and self.plain else ()
        return any(each.__code__.co_filename == self.path and each.__code__ not in on_disk for each in functions)

    def derived_from(self, variables: Collection[str]) -> set[str]:
        """The names that its top level works out from these environment variables."""
        found: set[str] = set()
        for statement in ast.parse(self.source).body if any(v.encode() in self.source for v in variables) else ():
            nodes = list(ast.walk(statement))
            names = [node for node in nodes if isinstance(node, ast.Name)]
            if any(isinstance(n, ast.Constant) and n.value in variables for n in nodes) or found & {
                n.id for n in names
            }:
                defined = getattr(statement, "name", None)
                found.update([defined] if defined else (n.id for n in names if isinstance(n.ctx, ast.Store)))
        return found


class OwnModules:
    def __init__(self, py_modules: Iterable[PyModule] = ()) -> None:
        self._named = dict(map(_named, py_modules))
        self._modules: dict[str, Module | None] = {}
        self._closures: dict[Module, list[Module]] = {}
        self._sent: dict[Module, None] = {}
        self._libraries: dict[str, None] = {}
        self._sets_environment = False
        frame: types.FrameType | None = sys._getframe()
        while frame:
            if frame.f_code.co_name == "<module>":
                _programs.add(frame.f_globals.get("__file__", ""))
            frame = frame.f_back
        for name in self._named:
            self.send(name)

    @property
    def libraries(self) -> list[str]:
        """Those that may be imported ahead of the user's code, which must then have set nothing up for them."""
        return [] if self._sets_environment else list(self._libraries)

    @property
    def sources(self) -> list[bytes]:
        return [module.source for module in self._sent]

    def get(self, name: str) -> Module | None:
        if name not in self._modules:
            self._modules[name] = self._read(name)
        return self._modules[name]

    def is_own(self, module: types.ModuleType) -> bool:
        return self._is_own(module.__name__, vars(module).get("__file__"))

    def closure(self, names: Iterable[str]) -> list[Module]:
        """The own modules among these, and all that they could import."""
        found: dict[Module, None] = {}
        todo = deque(names)
        while todo:
            name = todo.popleft()
            todo.extend(filter(None, [name.rpartition(".")[0]]))
            if (module := self.get(name)) and module not in found:
                found[module] = None
                todo.extend(_imports(module.code, module.package, inner=True))
        return list(found)

    def importable(self, name: str) -> list[Module]:
        """Its closure, if importing that on a worker would give the code that this process runs. Else nothing."""
        if (module := self.get(name)) is None or not module.plain:
            return []
        if module not in self._closures:
            closure = self.closure([name])
            same = all(each.plain and not each.edited and each.path not in _programs for each in closure)
            self._closures[module] = closure if same else []
        return self._closures[module]

    def send(self, name: str) -> None:
        """A worker will import this, be it the user's own or a library."""
        for module in () if self.get(name) in self._sent else self.closure([name]):
            if module.edited:
                raise ShippingError(
                    f"the pipeline imports {module.name!r}, and {module.path} has been edited since this process "
                    "imported it, so workers would mix two versions. Reload the module, or start the program again."
                )
            if module not in self._sent:
                self._sent[module] = None
                self._note_libraries(_imports(module.code, module.package, inner=False), module.code)
        self._note_libraries([name])

    def send_imports_of(self, function: types.FunctionType) -> list[str]:
        self._note_libraries((), function.__code__)
        for name in (names := imports_of(function)):
            self.send(name)
        return names

    def pack(self, left: Mapping[str, list[str]]) -> bytes:
        """What `importing` needs. `left` has each module's variables that only its import can make."""
        sent = list(self._sent)
        finders = [module for module in sent if _FINDS_FILES & global_names(module.code)]
        packages = {module.name: os.path.dirname(module.path) for module in sent if module.package == module.name}
        folders = {name: path for name, path in packages.items() if name.rpartition(".")[0] not in packages}
        named = {n: os.path.realpath(p) if n not in packages else p for n, p in self._named.items() if os.path.isdir(p)}
        sources = {module.name: (module.path, module.source, marshal.dumps(module.code)) for module in sent}
        wanted: list[str] = []
        optional = [path for module in finders for path in _files_named_in(module)]
        for package, folder in {**folders, **named}.items():
            for path in itertools.islice(_files_in(folder), None if package in named else limits.PACKAGE_FILES):
                parts = os.path.relpath(path, folder).removesuffix(".py").split(os.sep)
                name = ".".join([package, *parts]).removesuffix(".__init__")
                if not (path.endswith(".py") and all(map(str.isidentifier, parts))):
                    (wanted if package in named else optional if finders else []).append(path)
                elif name not in sources:
                    with contextlib.suppress(OSError):
                        sources[name] = (path, Path(path).read_bytes(), b"")
        room = limits.PACKAGE_DATA_BYTES
        for size, path in sorted((os.path.getsize(path), path) for path in {*optional} - {*wanted}):
            wanted += [path] if (room := room - size) >= 0 and os.access(path, os.R_OK) else []
        if (size := sum(map(os.path.getsize, wanted))) > limits.PLAN_BYTES:
            raise ShippingError(f"py_modules hold {size:,} bytes, and the limit on a plan is {limits.PLAN_BYTES:,}")
        files = {path: Path(path).read_bytes() for path in wanted}
        namespaces = {name: path for name, path in named.items() if name not in sources}
        for name, (path, _, _) in sources.items():
            folder = os.path.dirname(path) if os.path.basename(path) == "__init__.py" else path
            while (name := name.rpartition(".")[0]) and name not in sources:
                namespaces[name] = folder = os.path.dirname(folder)
        packed = {"sources": sources, "namespaces": namespaces, "files": files, "on_disk": bool(files or finders)}
        return marshal.dumps({**packed, "left": {each.name: left.get(each.name, []) for each in sent if each.loaded}})

    def _note_libraries(self, names: Iterable[str], code: types.CodeType | None = None) -> None:
        self._sets_environment |= code is not None and _may_set_environment(code)
        for name in names:
            top, module = name.partition(".")[0], sys.modules.get(name)
            known = top in sys.stdlib_module_names or top in (*OUR_PACKAGES, "numpy", "pyarrow", "cloudpickle")
            file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
            if file and not known and not is_own_file(file) and top not in self._named:
                self._libraries[name] = None

    def _is_own(self, name: str, file: object) -> bool:
        """Compiled packages cannot travel."""
        top = name.partition(".")[0]
        if not isinstance(file, str) or file.startswith(_OUR_FOLDERS) or top in ("__main__", "__mp_main__"):
            return False
        return top in self._named or (is_own_file(file) and top not in self._compiled)

    @functools.cached_property
    def _compiled(self) -> set[str]:
        # Not getattr: lazy modules would import things.
        files = {n: vars(m).get("__file__") for n, m in list(sys.modules.items()) if isinstance(m, types.ModuleType)}
        suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
        return {name.partition(".")[0] for name, file in files.items() if str(file).endswith(suffixes)}

    def _read(self, name: str) -> Module | None:
        spec = self._find(name)
        if not (spec and spec.origin and spec.origin.endswith(".py") and self._is_own(name, spec.origin)):
            return None
        loaded = sys.modules.get(name)
        loaded = loaded if loaded and vars(loaded).get("__spec__") is spec else None
        try:
            source, code = _compile(spec.origin, Path(spec.origin).read_bytes(), loaded is not None)
        except OSError:
            return None
        return Module(name, spec.origin, source, code, loaded, type(spec.loader) is SourceFileLoader)

    def _find(self, name: str) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        if isinstance(module := sys.modules.get(name), types.ModuleType) and name not in self._named:
            return vars(module).get("__spec__")
        if name in self._named:
            spec = PathFinder.find_spec(last, [os.path.dirname(self._named[name])])
            same = isinstance(module, types.ModuleType) and spec and vars(module).get("__file__") == spec.origin
            return vars(module)["__spec__"] if same else spec
        if parent:
            folders = getattr(self._find(parent), "submodule_search_locations", None)
            return PathFinder.find_spec(last, list(folders)) if folders else None
        with contextlib.suppress(ImportError, ValueError):
            return importlib.util.find_spec(name)
        return None


@functools.lru_cache(1024)
def _compile(path: str, source: bytes, loaded: bool) -> tuple[bytes, types.CodeType]:
    """The import of a loaded module has left its bytecode, as a rule."""
    loader = SourceFileLoader("module", path)
    try:
        return source, (loaded and loader.get_code("module")) or loader.source_to_code(source, path)
    except (SyntaxError, ValueError) as error:  # it may be in mid-edit, and no function may ever import it
        return _compile(path, f"raise SyntaxError({str(error)!r})".encode(), False)


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from nested(each)


def imports_of(function: types.FunctionType) -> list[str]:
    return _imports(function.__code__, function.__globals__.get("__package__") or "", inner=True)


@functools.lru_cache(4096)
def _imports(outer: types.CodeType, package: str, *, inner: bool) -> list[str]:
    """The full names that its import statements, and calls with a constant, might load as modules."""
    found: list[str] = []
    for code in nested(outer) if inner else [outer]:
        if {"import_module", "__import__"}.intersection(code.co_names):
            found += (each for each in code.co_consts if isinstance(each, str) and _is_name(each.lstrip(".")))
        if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
            steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
            for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
                if step.opname == "IMPORT_NAME":
                    name = "." * level.argval + step.argval
                    found += [name, *(f"{name}{'.' * bool(step.argval)}{each}" for each in members.argval or ())]
    resolved = []
    for name in found:
        with contextlib.suppress(ImportError):
            resolved.append(importlib.util.resolve_name(name, package))
    return list(dict.fromkeys(resolved))


def wrapped_by(value: object) -> Iterator[tuple[str, Any]]:
    """The attributes in which a decorator's result keeps the function."""
    if isinstance(value, staticmethod | classmethod):
        yield "__func__", value.__func__
    elif isinstance(value, property):
        yield "fget", value.fget
    elif isinstance(value, functools.cached_property | functools.singledispatchmethod):
        yield "func", value.func
    elif callable(value) and not isinstance(value, type):
        with contextlib.suppress(AttributeError, KeyError, TypeError):  # past any __getattr__, which may do work
            yield "__wrapped__", object.__getattribute__(value, "__dict__")["__wrapped__"]


def _functions(values: Iterable[Any], module: str) -> Iterator[types.FunctionType]:
    seen, todo = set(), list(values)
    while todo:
        if id(value := todo.pop()) not in seen:
            seen.add(id(value))
            todo += (inner for _, inner in wrapped_by(value))
            if isinstance(value, types.FunctionType):
                yield value
                for cell in value.__closure__ or ():
                    with contextlib.suppress(ValueError):  # a variable that is not bound yet
                        todo.append(cell.cell_contents)
            elif issubclass(type(value), type) and value.__module__ == module:
                todo += vars(value).values()


def _may_set_environment(code: types.CodeType) -> bool:
    names = set(code.co_names)
    stores = dis.opmap["STORE_SUBSCR"] in code.co_code[::2] or bool(names & {"setdefault", "update"})
    return bool(names & {"putenv", "load_dotenv"}) or ("environ" in names and stores)


def _is_name(text: str) -> bool:
    return all(map(str.isidentifier, text.split(".")))


def _named(entry: PyModule) -> tuple[str, str]:
    """The name of an entry of `py_modules`, and its file or folder. A submodule stands for its whole package."""
    if not isinstance(entry, str | os.PathLike | types.ModuleType):
        raise TypeError(f"each of py_modules must be a module, its name or its path, got {entry!r}")
    text = entry.__name__ if isinstance(entry, types.ModuleType) else os.fspath(entry)
    paths = [os.path.abspath(text)]
    if not isinstance(entry, os.PathLike) and _is_name(text) and not (text.endswith(".py") and os.path.isfile(text)):
        with contextlib.suppress(ImportError, ValueError):
            if spec := importlib.util.find_spec(text.partition(".")[0]):
                paths = [*(spec.submodule_search_locations or [spec.origin or ""])]
    name = os.path.basename(paths[0]).removesuffix(".py")
    if not (
        name.isidentifier() and (os.path.isdir(paths[0]) or (paths[0].endswith(".py") and os.path.isfile(paths[0])))
    ):
        raise ValueError(f"py_modules has {entry!r}, which is no Python module, .py file or package folder here")
    return name, paths[0]


def _files_in(folder: str) -> Iterator[str]:
    """The nearest first, without hidden ones, caches and virtual environments."""
    todo, seen = deque([folder]), {os.path.realpath(folder)}
    while todo:
        with contextlib.suppress(OSError), os.scandir(todo.popleft()) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in ("__pycache__", "site-packages"):
                    continue
                if entry.is_file():
                    yield entry.path
                elif entry.is_dir() and (real := os.path.realpath(entry.path)) not in seen:
                    seen.add(real)
                    todo.append(entry.path)


def _files_named_in(module: Module) -> Iterator[str]:
    """The files below its folder that its strings spell out, whole or piece by piece."""
    texts = {each for code in nested(module.code) for each in code.co_consts if isinstance(each, str)}
    pieces = [text.strip("/") for text in texts if 0 < len(text) < 256 and "\n" not in text]
    todo, seen = [os.path.dirname(module.path)], set()
    for folder in todo:
        for piece in pieces:
            if piece and not any(part.startswith(".") for part in piece.split("/")):
                if os.path.isfile(path := os.path.join(folder, piece)):
                    yield path
                elif os.path.isdir(path) and (real := os.path.realpath(path)) not in seen:
                    seen.add(real)
                    todo.append(path)
