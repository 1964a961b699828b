"""Argument checks shared by the host operations."""

from dataset_core import checks


def check_int(what: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Returns `value` as a plain int, provided that it is an integer within the inclusive bounds."""
    number = checks.integer(what, value, minimum if maximum is None else None)
    if maximum is not None and not minimum <= number <= maximum:
        raise ValueError(f"{what} must be from {minimum} to {maximum}, got {number}.")
    return number


def check_type(what: str, value: object, expected: type, source: str) -> None:
    """Refuses a value of the wrong class, and says where one of the right class comes from."""
    if not isinstance(value, expected):
        raise TypeError(
            f"{what} must be of type {expected.__name__}, got {type(value).__name__}. Make it with {source}."
        )
