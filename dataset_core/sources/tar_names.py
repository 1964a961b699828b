"""Splitting the names in a tar file into keys and suffixes, and refusing those that would make wrong samples."""

import re
from collections.abc import Set

from dataset_core.errors import SourceError

_NOT_METADATA = r"(?!__[^/]*__(?:/|$))"
_AT_FIRST_DOT = re.compile(_NOT_METADATA + r"((?:.*/)?[^./]+)\.([^/]*)")
_AT_LAST_DOT = re.compile(_NOT_METADATA + r"((?:.*/)?[^./][^/]*)\.([^./]*)")
_PART_OF_A_NAME = re.compile(r"(?:^|\.)\d.*\.|\s.*\.")  # as in 001.jpg, of the name cat.001.jpg
_NOTES = frozenset({"cls", "txt", "text", "json", "xml"})


class Grouping:
    """Follows one file's members. A sample is judged when the next begins, before it is given out."""

    def __init__(self, file: str, split_at: str | None, named: Set[str]) -> None:
        """`named` has the suffixes that the user has spelled out, which are beyond doubt."""
        self._file, self._split_at, self._named = file, split_at, named
        self._pattern = _AT_LAST_DOT if split_at == "last" else _AT_FIRST_DOT
        self._key, self._suffixes = "", set[str]()
        self._previous = ("", frozenset[str]())
        self._seen: dict[str, tuple[str, frozenset[str]]] = {}  # by the key's last part: its folder and suffixes
        self._shared: dict[tuple[str, frozenset[str]], tuple[str, frozenset[str]]] = {}  # one copy of each

    def add(self, name: str) -> tuple[str, str] | None:
        """The next member's key and suffix, or None if it is metadata, is hidden or has no suffix."""
        if not (parts := self._pattern.fullmatch(name)):
            return None
        key, suffix = parts[1], parts[2].lower()
        if key != self._key:
            self._close()
            self._key, self._suffixes = key, set()
        if suffix in self._suffixes:
            raise SourceError(f"{self._file} holds {name} twice")
        self._suffixes.add(suffix)
        return key, suffix

    def finish(self) -> None:
        if not self._seen and self._in_doubt(self._suffixes) and len(_endings(self._suffixes)) < len(self._suffixes):
            self._refuse_dots(self._key, self._suffixes)  # the whole file has become one sample
        self._close()

    def _close(self) -> None:
        if not (suffixes := frozenset(self._suffixes)):
            return
        if suffixes != self._previous[1]:
            self._check_dots(suffixes)
        folder, _, stem = self._key.removeprefix("./").rpartition("/")
        if (earlier := self._seen.get(stem)) and suffixes.isdisjoint(earlier[1]):
            self._check_halves(stem, earlier, (folder, suffixes))
        self._seen[stem] = self._shared.setdefault((folder, suffixes), (folder, suffixes))
        self._previous = (self._key, suffixes)

    def _in_doubt(self, suffixes: Set[str]) -> bool:
        return self._split_at is None and all("." in each for each in suffixes) and self._named.isdisjoint(suffixes)

    def _check_dots(self, suffixes: frozenset[str]) -> None:
        if self._in_doubt(suffixes) and all(map(_PART_OF_A_NAME.search, suffixes)):
            self._refuse_dots(self._key, suffixes)
        before = self._previous[1]
        if suffixes.isdisjoint(before) and _endings(suffixes) & _endings(before):
            for key, some in ((self._key, suffixes), self._previous):
                if self._in_doubt(some):
                    self._refuse_dots(key, some)

    def _refuse_dots(self, key: str, suffixes: Set[str]) -> None:
        raise SourceError(
            f"{key}.{min(suffixes)} in {self._file} would be the column {min(suffixes)!r} of the sample {key!r}, since "
            "a suffix starts at the first dot. Pass split_at='last' if the dots belong to the samples' names, or "
            "split_at='first' if this is right."
        )

    def _check_halves(self, stem: str, *halves: tuple[str, frozenset[str]]) -> None:
        first, second = (f"{folder}/{stem}.{min(suffixes)}".lstrip("/") for folder, suffixes in halves)
        if halves[0][0] == halves[1][0]:
            raise SourceError(
                f"{first} and {second} in {self._file} belong to one sample, but are not adjacent. Pack the files in "
                "the order of their names, as `tar --sort=name -cf shard.tar folder` does."
            )
        if any(a <= _NOTES and b.isdisjoint(_NOTES) for (_, a), (_, b) in (halves, halves[::-1])):
            raise SourceError(
                f"{first} and {second} in {self._file} are in different folders, so each would be half a sample. Put "
                "them in one folder and pack it so that they are adjacent, as `tar --sort=name` does."
            )


def _endings(suffixes: Set[str]) -> set[str]:
    return {suffix.rpartition(".")[2] for suffix in suffixes}
