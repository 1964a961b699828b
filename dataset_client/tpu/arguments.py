"""Argument checks shared by the host operations."""

from numbers import Integral


def check_int(what: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Returns `value` as a plain int, provided that it is an integer within the inclusive bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{what} must be an integer, got {value!r}.")
    number = int(value)
    if number < minimum or (maximum is not None and number > maximum):
        bounds = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise ValueError(f"{what} must be {bounds}, got {number}.")
    return number


def check_type(what: str, value: object, expected: type, source: str) -> None:
    """Refuses a value of the wrong class, and says where one of the right class comes from."""
    if not isinstance(value, expected):
        raise TypeError(
            f"{what} must be of type {expected.__name__}, got {type(value).__name__}. Make it with {source}."
        )
