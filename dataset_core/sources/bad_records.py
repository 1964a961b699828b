"""Records that do not parse, although those after them can be found. `skip_errors` passes over these."""

from collections.abc import Callable, Sequence
from typing import Any

from dataset_core.errors import DataServiceError, SourceError


class BadRecords(Exception):
    """Raised by `Source.decode` for these rows of its batch, in order. The others are then decoded again."""

    def __init__(self, rows: Sequence[int], message: str, kind: type[DataServiceError] = SourceError) -> None:
        """`message` is about the first of them."""
        super().__init__(message)
        self.rows, self.error = rows, kind(message)


def failing(rows: Any, attempt: Callable[[Any], object], first: int = 0) -> list[int]:
    """Every row of an array or a list that alone makes `attempt` fail with a ValueError, found by halving."""
    try:
        attempt(rows)
    except ValueError:
        if (half := len(rows) // 2) == 0:
            return [first]
        return failing(rows[:half], attempt, first) + failing(rows[half:], attempt, first + half)
    return []
