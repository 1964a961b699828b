"""Checks on arguments, made when they are passed."""

import math
import numbers
from collections.abc import Collection, Iterable


def integer(name: str, value: object, minimum: int | None = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be above 0 and finite, got {value}")
    return float(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    if not value:
        raise ValueError(f"{name} must not be empty")
    return value


def choice(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def names(name: str, value: str | Iterable[str]) -> tuple[str, ...]:
    """One string or several, none empty or repeated."""
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a string or a list of strings, got {value!r}")
    found = tuple(text(f"each of {name}", each) for each in ([value] if isinstance(value, str) else value))
    if len(set(found)) < len(found):
        raise ValueError(f"{name} has a repeated entry: {list(found)}")
    return found
