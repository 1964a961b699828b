"""The readers that one executor keeps between blocks. Nobody says when one is no longer needed, so it goes stale."""

from collections.abc import Callable

from dataset_core.compute.reading import SplitReader, SpreadReader

Reader = SplitReader | SpreadReader
Name = tuple[int, ...]  # starts as a block's id does, with the scan, the copy and the lap
REMEMBERED_LAPS = 256


class OpenReaders:
    """Time is counted in blocks."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._readers: dict[Reader, tuple[Name, int]] = {}  # each one's name, and when it was kept
        self._laps: dict[Name, tuple[int, int]] = {}  # when each was first and last read
        self._now = 0

    def take(self, name: Name, row: int) -> Reader | None:
        """Removes and returns the reader of this name that is nearest before `row`."""
        self._now += 1
        self._note_lap(name[:3])
        usable = [reader for reader, (its, _) in self._readers.items() if its == name and reader.row <= row]
        if best := max(usable, key=lambda reader: reader.row, default=None):
            _, turn = self._readers.pop(best)
            if isinstance(best, SpreadReader):  # runs come round in turn, so earlier ones went to other executors
                self._close_if(lambda its, kept: kept < turn and its[:3] == name[:3])
        oldest = self._now - 2 * self._capacity - 64
        self._close_if(lambda _, kept: kept < oldest or len(self._readers) >= self._capacity)
        return best

    def keep(self, name: Name, reader: Reader) -> None:
        self._readers[reader] = (name, self._now)

    def close(self) -> None:
        self._close_if(lambda *_: True)

    def _note_lap(self, lap: Name) -> None:
        """When a lap begins, those that have not been read since the one before began were left unfinished."""
        if lap not in self._laps:
            others = {each: times for each, times in self._laps.items() if each[:2] == lap[:2]}
            latest = max((first for first, _ in others.values()), default=0)
            self._close_if(lambda its, _: its[:3] in others and others[its[:3]][1] < latest)
            self._laps = dict([*self._laps.items(), (lap, (self._now, self._now))][-REMEMBERED_LAPS:])
        self._laps[lap] = (self._laps[lap][0], self._now)

    def _close_if(self, stale: Callable[[Name, int], bool]) -> None:
        for reader, (name, kept) in list(self._readers.items()):
            if stale(name, kept):
                del self._readers[reader]
                reader.close()
