"""What the status calls the parts of a plan. These names hold paths and line numbers, so nothing may compare them."""

import functools
import inspect
import os
from collections import Counter
from collections.abc import Mapping, Sequence

from dataset_core.plan.plan import Plan
from dataset_core.sources.base import Source
from dataset_core.sources.files import FileSet
from dataset_core.stages.base import Stage


def of_stages(stages: Sequence[Stage]) -> list[str]:
    """No two functions get the same name: a lambda, or one that shares its name, has its file and line added."""
    labels, seen, names = Counter(stage.label for stage in stages), Counter[str](), []
    for stage in stages:
        name = stage.label
        if stage.code and (labels[name] > 1 or "<lambda>" in name):
            name += _site(stage.code)
            seen[name] += 1
            name += f" #{seen[name]}" if seen[name] > 1 else ""
        names.append(name)
    return names


def of_input(plan: Plan) -> str:
    """Its sources as the user wrote them, and its functions. It touches no file."""
    functions = [name for stage, name in zip(plan.stages, of_stages(plan.stages), strict=True) if stage.code]
    sources = [f"{source.name}({_few(_patterns(source))})".removesuffix("()") for source in plan.sources]
    return printable(_few(sources) + (f" through {_few(functions)}" if functions else ""))


def printable(name: str) -> str:
    """File names can hold lone surrogates, which protobuf refuses."""
    return name.encode(errors="backslashreplace").decode()


def _site(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(getattr(function, "__self__", None), Stage):  # one of ours
        return ""
    if not inspect.isroutine(function):
        function = (function if isinstance(function, type) else type(function)).__call__
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f" at {printable(os.path.basename(code.co_filename))}:{code.co_firstlineno}" if code else ""


def _patterns(source: Source) -> list[str]:
    fields = [each for v in vars(source).values() for each in (v.values() if isinstance(v, Mapping) else [v])]
    return [pattern for each in fields if isinstance(each, FileSet) for pattern in each.shown]


def _few(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
