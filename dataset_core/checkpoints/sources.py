"""What a checkpoint holds of one source, and the editions that it stands for in the source as it is now."""

from dataclasses import replace
from typing import Any

import numpy as np

from dataset_core.checkpoints import sketches
from dataset_core.order.blocks import Spans
from dataset_core.order.editions import Ints, estimates, members
from dataset_core.order.outline import Edition, Node, Runs, Sizes
from dataset_core.order.scan import count_windows
from dataset_core.plan.catalog import Files
from dataset_core.protos import service_pb2 as pb

Record = dict[str, Any]


class Source:
    def __init__(self, scan: Node, info: pb.ScanInfo, files: Files | None) -> None:
        self._scan, self._info = scan, info
        self._files = files if files and files.edges[-1] else None  # if it tells them apart

    def record(self) -> Record:
        scan, info = self._scan, self._info
        return {
            "fingerprint": info.fingerprint,
            "contents": info.contents,
            "rows": sum(info.split_rows),
            "windows": count_windows(Spans(scan, info).blocks, scan.sizes),
            "editions": list(map(self._saved, scan.editions or [self._now(0, 0, scan.sizes)])),
        }

    def is_as_it_was(self, record: Record) -> bool:
        rewritten = self._info.contents and record.get("contents") and record["contents"] != self._info.contents
        return bool(record["fingerprint"] == self._info.fingerprint and not rewritten)

    def editions(self, record: Record, sizes: Sizes, era: int) -> list[Edition] | None:
        """The saved ones, then one from `era` on if it has grown. None if it has changed in any other way."""
        if "editions" not in record:
            return [self._now(0, 0, sizes)] if self.is_as_it_was(record) else None
        *earlier, last = record["editions"]
        among = np.arange(len(self._files.names) if self._files else 0)
        if self.is_as_it_was(record):
            found = [replace(self._now(last["number"], last["era"], sizes), stop=last["stop"])]
        elif (edition := self._found(last, among)) and len(members(edition.files)) < len(among):
            found = [replace(edition, sizes=sizes)]
        else:
            return None
        for each in reversed(earlier):
            if (edition := self._found(each, members(found[0].files))) is None:
                return None
            found.insert(0, edition)
        if self.is_as_it_was(record) and last["stop"] == self._scan.stop:
            return found
        # Whether the level above cuts its groups at the blocks' ends is the same for all editions.
        fits = (self._scan.sizes.window_blocks > 1) == (sizes.window_blocks > 1)
        return [*found, self._now(last["number"] + 1, era, self._scan.sizes if fits else sizes)]

    def difference(self, record: Record) -> str:
        count = record.get("editions", [{}])[-1].get("files", {}).get("count")
        had = f"{record['rows']:,} rows" + (f" in {count:,} files" if count else "")
        text = f"the input has changed: it had {had}, and now has {self._info.summary}"
        if count and self._files and len(self._files.names) > count:
            text += (
                ". Files were added, but the earlier ones cannot all be found as they were. If none was removed or "
                "rewritten, read the list that dataset.files or pipeline.files gave, and make the rest another input"
            )
        return text

    def _now(self, number: int, era: int, sizes: Sizes) -> Edition:
        scan, info, files = self._scan, self._info, self._files
        units = sum(info.split_rows) if scan.indexed else len(info.split_rows)
        edition = Edition(number, era, [[0, len(files.names)]] if files else [], [[0, units]], scan.stop, sizes)
        if info.counted or not files:
            return edition
        rows = np.array(info.split_rows)
        odd = np.unique(files.edges.searchsorted(np.flatnonzero(rows != estimates(info, info.density)), "right") - 1)
        sampled = [[*files.edges[i : i + 2].tolist(), int(rows[files.edges[i]])] for i in odd]
        return replace(edition, density=info.density, sampled=sampled)

    def _saved(self, edition: Edition) -> Record:
        record = {"number": edition.number, "era": edition.era, "stop": edition.stop}
        extra: Record = {"sizes": edition.sizes.as_dict()} if edition in self._scan.editions[:-1] else {}
        if files := self._files:
            chosen = members(edition.files)
            extra["files"] = sketches.sketch(files, chosen)
            if not self._info.counted:
                places = chosen.searchsorted(files.edges.searchsorted([run[0] for run in edition.sampled], "right") - 1)
                sampled = [[place, run[2]] for place, run in zip(places.tolist(), edition.sampled, strict=True)]
                extra |= {"density": edition.density, "sampled": sampled}
        return record | extra

    def _found(self, record: Record, among: Ints) -> Edition | None:
        edition = self._now(record["number"], record["era"], Sizes(**record.get("sizes", {})))
        if not (files := self._files) or "files" not in record:
            return None if files or "files" in record else replace(edition, stop=record["stop"])
        if (chosen := sketches.find(record["files"], files, among)) is None:
            return None
        runs = _runs(chosen)
        return replace(
            edition,
            files=runs,
            units=[files.edges[run].tolist() for run in runs],
            stop=record["stop"],
            density=record.get("density", 0),
            sampled=[
                [*files.edges[chosen[place] : chosen[place] + 2].tolist(), rows]
                for place, rows in record.get("sampled", ())
            ],
        )


def _runs(numbers: Ints) -> Runs:
    parts = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return [[int(part[0]), int(part[-1]) + 1] for part in parts if len(part)]
