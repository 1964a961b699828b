"""What lies below one folder, asked of its store in as few requests as it allows."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from dataset_core.sources import retries
from dataset_core.sources.stores.base import Entry, Store

Resolve = Callable[[str], tuple[Store, str]]


class Children(NamedTuple):
    files: dict[str, Entry]
    folders: set[str]


class Tree:
    """A folder is named by its path from the root, with a slash at the end; the root is ""."""

    def __init__(self, resolve: Resolve, root: str, *, deep: bool) -> None:
        """`deep` says that subfolders are likely to be wanted."""
        self.root = root if root.endswith("/") or not root else root + "/"
        self._resolve, self._store = resolve, resolve(self.root)[0]
        self._deep = self._store.lists_deep and (deep or not self._store.lists_folders)
        self._known: dict[str, Children] = {}
        self._complete = False

    def __getitem__(self, folder: str) -> Children:
        self.load([folder])
        return self._known.get(folder) or Children({}, set())

    def load(self, folders: Iterable[str]) -> None:
        missing = [folder for folder in dict.fromkeys(folders) if folder not in self._known]
        if self._complete or not missing:
            return
        if self._deep or (self._store.lists_deep and missing != [""]):
            self._known, self._complete = self._list("", deep=True), True
            return
        listed = retries.each(lambda folder: self._list(folder, deep=False)[folder], missing, self._store.local)
        self._known.update(zip(missing, listed, strict=True))

    def _list(self, top: str, deep: bool) -> dict[str, Children]:
        store, path = self._resolve(self.root + top)
        found = {top: Children({}, set())}

        def children(folder: str) -> Children:
            if folder not in found:
                above, slash, name = folder[:-1].rpartition("/")
                children(above + slash).folders.add(name)
                found[folder] = Children({}, set())
            return found[folder]

        for name, entry in retries.insist("list", self.root + top, lambda: list(store.entries(path, deep))):
            if name and entry.is_folder:
                children(f"{top}{name}/")
            elif name:
                above, slash, last = name.rpartition("/")
                children(top + above + slash).files[last] = entry
        for files, folders in found.values():
            for name in folders & files.keys():
                if not files[name].size:  # some tools mark a folder with an empty object
                    del files[name]
        return found
