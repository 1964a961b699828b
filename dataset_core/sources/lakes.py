"""Refusing the folder of a Delta, Iceberg or Hudi table, which keeps replaced and deleted rows beside the live ones."""

import contextlib

from dataset_core.errors import SourceError
from dataset_core.sources import names, retries
from dataset_core.sources.tree import Resolve, Tree

_MARKERS = {"_delta_log": "a Delta", "metadata": "an Iceberg", ".hoodie": "a Hudi"}
_ADVICE = {
    "a Delta": "deltalake.DeltaTable(path).file_uris()",
    "an Iceberg": "[task.file.file_path for task in table.scan().plan_files()], with a table of pyiceberg",
    "a Hudi": "[f'{path}/{each.base_file_relative_path()}' for each in hudi.HudiTable(path).get_file_slices()]",
}


def refuse_tables(resolve: Resolve, tree: Tree, files: list[str]) -> None:
    """`files` are what was picked from `tree`, by their paths from its root."""
    folders = {file[: file.rfind("/") + 1] for file in files if not file.lower().endswith(names.SIDECAR_SUFFIXES)}
    for folder in sorted({each[:at] for each in folders for at in _starts(each)}):
        for marker in tree[folder].folders.intersection(_MARKERS):
            _refuse(tree, folder, marker)
    if folders and (above := _table_above(tree.root)):
        store = resolve(above)[0]

        def look(marker: str) -> None:
            with contextlib.suppress(OSError):  # the rights may end at the folder that was named
                if retries.retry_transient(lambda: store.stat(resolve(above + marker)[1])):
                    _refuse(Tree(resolve, above + marker, deep=False), None, marker)

        retries.each(look, list(_MARKERS), store.local)


def _starts(folder: str) -> list[int]:
    return [0, *(at + 1 for at, character in enumerate(folder) if character == "/")]


def _table_above(root: str) -> str | None:
    """Where the table would be, if the root is named like a partition or like Iceberg's folder of data."""
    steps = root.split("/")[:-1]
    top = 3 if "://" in root else 1
    while len(steps) > top and "=" in steps[-1]:
        steps.pop()
    if len(steps) > top and steps[-1] == "data":
        steps.pop()
    above = "/".join(steps) + "/"
    return above if steps and above != root else None


def _refuse(tree: Tree, folder: str | None, marker: str) -> None:
    """The marker is in this folder of the tree, or else is its root."""
    kind = _MARKERS[marker]
    inside = "" if folder is None else f"{folder}{marker}/"
    if marker == "metadata" and not any(".metadata.json" in name for name in tree[inside].files):
        return
    raise SourceError(
        f"{(tree.root + inside).removesuffix(f'/{marker}/')} is {kind} table, whose folder also holds rows that were "
        f"replaced or deleted. Pass the list of its live files: {_ADVICE[kind]}. If it records deletions or updates "
        "apart from those files, compact it first."
    )
