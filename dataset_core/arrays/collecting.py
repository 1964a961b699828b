"""Taking the rows that a function makes into columns, each value at once."""

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from dataset_core.arrays.objects import ATOMS, snapshot
from dataset_core.errors import SchemaError

Function = Callable[[Any], Any]

# Written out for each number of columns. A loop over them would double the cost of a cheap function.
_LOOP = """
def bind({keys}, {columns}, given, checked):
    def extend(rows, function):
        for row in rows:
            if function is not None:
                row = function(row)
            if type(row) is not dict or len(row) != {count}:
                row = checked(row)
            try:
                {gets}
            except KeyError:
                checked(row)
            {appends}
    return extend
"""


class RowError(SchemaError):
    """A row is not a dict with the others' keys. Which of them is at fault is unknown, so none is skipped."""


class Collector:
    def __init__(self, given: Container[int] = (), as_row: Function = lambda row: row) -> None:
        """`as_row` makes a row of what is not a dict."""
        self.columns: dict[str, list[Any]] = {}
        self._given, self._as_row, self._last = given, as_row, list[Any]()
        self._extend: Callable[[Iterable[Any], Function | None], None] | None = None

    def __len__(self) -> int:
        return len(self._last)

    def extend(self, rows: Iterable[Any], function: Function | None = None) -> None:
        """Adds the rows, or what the function makes of each."""
        if self._extend is None:
            for row in itertools.islice(rows := iter(rows), 1):
                first = _checked({}, self._as_row, row if function is None else function(row))
                self.columns = {name: [] for name in first}
                *_, self._last = lists = self.columns.values()
                check = functools.partial(_checked, self.columns, self._as_row)
                self._extend = _loop(len(first))(*first, *lists, self._given, check)
                self.extend([first])
            if self._extend is None:
                return
        try:
            self._extend(rows, function)
        except BaseException:
            self.cut(len(self))  # the first columns may have part of one more row
            raise

    def cut(self, count: int) -> None:
        for column in self.columns.values():
            del column[count:]
        if not count:
            self.columns, self._extend = {}, None


def _checked(columns: Mapping[str, Any], as_row: Function, row: Any) -> dict[str, Any]:
    if not isinstance(row := as_row(row), Mapping):
        raise RowError(f"a row must be a dict from column name to value, got {type(row).__name__}")
    if columns and set(row) != columns.keys():
        raise RowError(f"every row must have the same keys, got {list(columns)} and {list(row)}") from None
    if not row:
        raise RowError("there must be at least one column, each named by a string, got []")
    return dict(row)


@functools.lru_cache(256)
def _loop(count: int) -> Callable[..., Any]:
    def each(pattern: str, between: str) -> str:
        return between.join(map(pattern.format, range(count)))

    appends = each("c{0}.append(v{0} if type(v{0}) in ATOMS else snapshot(v{0}, given))", "; ")
    keys, columns, gets = each("k{}", ", "), each("c{}", ", "), each("v{0} = row[k{0}]", "; ")
    names: dict[str, Any] = {"__name__": __name__, "ATOMS": ATOMS, "snapshot": snapshot}
    exec(_LOOP.format(count=count, keys=keys, columns=columns, gets=gets, appends=appends), names)
    bind: Callable[..., Any] = names["bind"]
    return bind
