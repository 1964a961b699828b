"""Columns that are written in the names of folders, as in date=2024-01-01/country=NZ/part-0.parquet."""

import itertools
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from dataset_core.errors import SchemaError

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def keys_of(file: str) -> dict[str, str | None]:
    """From the folders directly above the file, so a list of files gives what their folder gives."""
    folders = itertools.takewhile(lambda name: "=" in name[1:], reversed(file.split("/")[:-1]))
    pairs = (name.partition("=") for name in reversed(list(folders)))
    return {unquote(key): None if value == _NULL else unquote(value) for key, _, value in pairs}


def partitions(files: Sequence[str]) -> tuple[pa.Schema, list[dict[str, Any]]]:
    """The keys' types, and each file's values. A key is an integer if all its values are, with no leading zeros."""
    found = [keys_of(file) for file in files]
    for file, keys in zip(files, found, strict=True):
        if keys.keys() != found[0].keys():
            raise SchemaError(
                f"{files[0]} has the partition keys {list(found[0])}, but {file} has {list(keys)}. "
                "Read them apart, or pass partitioning=False."
            )
    whole = {key for key in found[0] if all(_INTEGER.fullmatch(keys[key] or "0") and keys[key] != "" for keys in found)}
    values = [{key: int(value) if value and key in whole else value for key, value in keys.items()} for keys in found]
    return pa.schema((key, pa.int64() if key in whole else pa.string()) for key in found[0]), values
