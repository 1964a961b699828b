"""The files that one path, folder or glob names."""

import fnmatch
import re
from collections.abc import Callable
from typing import NamedTuple

from dataset_core.errors import SourceError
from dataset_core.sources import globs, lakes, names, retries
from dataset_core.sources.stores.base import Entry, File, Lister
from dataset_core.sources.tree import Resolve, Tree

_EVERYWHERE = "The path must be valid on every worker."


class Found(NamedTuple):
    files: list[File]  # sorted by name
    folders: list[str]  # those that were searched, with or without files


class Pattern(NamedTuple):
    """With its braces expanded."""

    text: str
    literal: int  # how many of its first characters are no wildcards, whatever they look like


class _Visit(NamedTuple):
    folder: str
    steps: tuple[str, ...]  # of the glob, that remain
    underscored: bool  # whether a wildcard has led through a folder whose name starts with one


class Finder(NamedTuple):
    resolve: Resolve
    is_data: Callable[[str], bool]
    lister: Lister

    def patterns(self, given: str) -> list[Pattern]:
        """A path such as run[1]/{a,b}.csv is itself before it is a pattern, and so is each folder at its start."""
        if not globs.SPECIAL.search(given):
            return [Pattern(given, len(given))]
        literal = 0
        if "://" not in given or self.resolve(given)[0].local:
            for step in re.finditer(r"[^/]+", given):
                if globs.SPECIAL.search(step[0]) and not self._exists(given[: step.end()]):
                    break
                literal = step.end()
        expanded = globs.expand_braces(given, literal)
        if expanded != [given] and "://" in given and not given.startswith("http") and self._exists(given):
            expanded = [given]
        return [Pattern(text, literal) for text in expanded]

    def find(self, pattern: Pattern) -> Found:
        root, steps = globs.split(*pattern)
        entry = None if steps or root.endswith("/") else self._stat(root)
        # An empty object may only mark a folder.
        if entry and not entry.is_folder and (entry.size or not self.resolve(root)[0].holds_objects):
            return Found([self._file(root, entry)], [])
        if not (entry or steps or root.endswith("/")):
            raise SourceError(f"{root} does not exist, or is neither a file nor a folder. {_EVERYWHERE}")
        found = self._search(Tree(self.resolve, root, deep=len(steps) != 1 or steps == ["**"]), tuple(steps))
        if found.files:
            return found
        if entry and not entry.is_folder:
            return Found([self._file(root, entry)], [])
        if steps:
            raise SourceError(f"no file matches {pattern.text}. {_EVERYWHERE}")
        if entry or self._exists(root):
            raise SourceError(f"the folder {root} holds no data files")
        raise SourceError(f"{root} does not exist. {_EVERYWHERE}")

    def _stat(self, name: str) -> Entry | None:
        def stat() -> Entry | None:
            store, path = self.resolve(name)
            return store.stat(path)

        return retries.insist("list", name, stat)

    def _exists(self, name: str) -> bool:
        store, path = self.resolve(name)
        try:
            return store.stat(path) is not None
        except OSError:  # such as a name that is too long, or that the store cannot have
            return False

    def _file(self, name: str, entry: Entry | None) -> File:
        if entry is None or entry.size is None:
            raise SourceError(f"{name} is listed, but is not a file that exists. If it is a link, mend or remove it.")
        return File(name, entry.size, entry.version, self.lister)

    def _search(self, tree: Tree, steps: tuple[str, ...]) -> Found:
        """Goes down level by level, so that a store that lists one folder at a time is asked for several at once."""
        picked: dict[str, Entry] = {}
        seen: set[_Visit] = set()
        visits = [_Visit("", steps, False)]
        while visits:
            tree.load(visit.folder for visit in visits)
            seen.update(visits)
            onward = {each for visit in visits for each in self._visit(tree, visit, picked)}
            visits = sorted(onward - seen)
        lakes.refuse_tables(self.resolve, tree, list(picked))
        found: dict[str, Entry | None] = {tree.root + name: entry for name, entry in picked.items()}
        unsized = [tree.root + name for name, entry in picked.items() if entry.size is None]
        found.update(zip(unsized, retries.each(self._stat, unsized, local=False), strict=True))
        files = [self._file(name, found[name]) for name in sorted(found)]
        return Found(files, sorted({tree.root + visit.folder for visit in seen}))

    def _visit(self, tree: Tree, visit: _Visit, picked: dict[str, Entry]) -> list[_Visit]:
        """Picks a folder's files, and returns where to go from it. With no steps left, all its data files match."""
        folder, steps, underscored = visit
        step = steps[0] if steps else "**"
        anything, fits = not step.strip("*"), re.compile(fnmatch.translate(step)).match

        def matches(name: str) -> bool:
            return (anything or name == step or bool(fits(name))) and (
                name[:1] == step[:1] or not names.is_hidden(name)
            )

        def doubtful(name: str) -> bool:
            return underscored or (names.is_underscored(name) and not step.startswith("_"))

        children = tree[folder]
        for name in filter(matches, children.files if len(steps) <= 1 else ()):
            if doubtful(name) and not self.is_data("_" + name.replace("=", "")):
                continue
            if not anything or self.is_data(name):
                picked[folder + name] = children.files[name]
        rest = steps if step == "**" else steps[1:]
        onward = [_Visit(f"{folder}{name}/", rest, doubtful(name)) for name in filter(matches, children.folders)]
        return [*onward, _Visit(folder, steps[1:], underscored)] if step == "**" and len(steps) > 1 else onward
