"""The syntax of patterns: wildcards, and lists and ranges in braces."""

import re

from dataset_core.errors import SourceError

MOST_EXPANSIONS = 1_000_000
SPECIAL = re.compile(r"[*?[{]")
_WILDCARD = re.compile(r"[*?[]")
_IPV6_HOST = re.compile(r"\w+://\[[0-9a-fA-F:.]+\]")
_RANGE = re.compile(r"(\d+)\.\.(\d+)")


def split(pattern: str, literal: int = 0) -> tuple[str, list[str]]:
    """The path before any wildcard, and the steps from there. The first `literal` characters hold none."""
    host = _IPV6_HOST.match(pattern)
    wildcard = _WILDCARD.search(pattern, max(literal, host.end() if host else 0))
    if wildcard is None:
        return pattern, []
    cut = pattern.rfind("/", 0, wildcard.start())
    return pattern[: cut + 1], pattern[cut + 1 :].strip("/").split("/")


def expand_braces(pattern: str, literal: int = 0) -> list[str]:
    """As a shell does, for {train,val} and {000..127}. Other braces are plain characters."""
    for opening in re.finditer(r"\{", pattern[literal:]):
        start = literal + opening.start()
        if not (parts := _parts(pattern, start)):
            continue
        rests = expand_braces(pattern[start + len(",".join(parts)) + 2 :])
        if len(parts) > 1:
            choices = [choice for part in parts for choice in expand_braces(part)]
        elif bounds := _RANGE.fullmatch(parts[0]):
            first, last = int(bounds[1]), int(bounds[2])
            _check_count(abs(last - first) + 1, pattern)
            numbers = range(first, last + 1) if first <= last else range(first, last - 1, -1)
            choices = [str(number).zfill(min(map(len, bounds.groups()))) for number in numbers]
        else:
            continue
        _check_count(len(choices) * len(rests), pattern)
        return [pattern[:start] + choice + rest for choice in choices for rest in rests]
    return [pattern]


def _parts(pattern: str, start: int) -> list[str]:
    """What lies between the commas of the braces that open at `start`; nothing if they do not close."""
    parts: list[str] = []
    depth, begin = 0, start + 1
    for at in range(start, len(pattern)):
        depth += (pattern[at] == "{") - (pattern[at] == "}")
        if depth == 0:
            return [*parts, pattern[begin:at]]
        if depth == 1 and pattern[at] == ",":
            parts.append(pattern[begin:at])
            begin = at + 1
    return []


def _check_count(count: int, pattern: str) -> None:
    if count > MOST_EXPANSIONS:
        raise SourceError(
            f"the braces in {pattern} stand for {count:,} paths, and the limit is {MOST_EXPANSIONS:,}. Use a wildcard."
        )
