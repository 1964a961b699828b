"""Which workers a client may read, and which worker a block belongs on."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from dataset_core.errors import ConflictError
from dataset_core.protos import service_pb2 as pb
from dispatcher.scheduling.cluster import Worker

if TYPE_CHECKING:
    from dispatcher.scheduling.ledger import Entry

STATIC = (pb.FILE, pb.DATA, pb.FILE_OR_DATA, pb.HINT)


def zone_of(settings: pb.JobSettings, host: str, private: bool, workers: Iterable[Worker]) -> str:
    """The host whose own workers count for this client, or "". Clients of one zone share a ledger."""
    if settings.target_workers == "AUTO" and not settings.num_consumers:
        return host if private or any(w.colocated and w.info.host == host for w in workers) else ""
    return host if settings.target_workers == "LOCAL" else ""


def eligibility(settings: pb.JobSettings, zone: str) -> Callable[[Worker], bool]:
    tags = {tag.upper() for tag in settings.worker_tags}
    local_only = settings.target_workers == "LOCAL"
    skip_colocated = settings.target_workers == "AUTO" and not settings.num_consumers

    def eligible(worker: Worker) -> bool:
        if tags and not tags <= {tag.upper() for tag in worker.info.tags}:
            return False
        return not (local_only or (skip_colocated and worker.colocated)) or worker.info.host == zone

    return eligible


def describers(opening: pb.Open) -> Callable[[Worker], bool]:
    """The workers that may describe a dataset for this client."""
    return eligibility(opening.settings, opening.host)


class Seats:
    """Numbered places for workers. One that leaves vacates its seat for the next that fits."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = [_pattern(entry) for entry in patterns]
        self.taken: list[Worker | None] = [None] * len(patterns)

    def __getitem__(self, seat: int) -> Worker | None:
        worker = self.taken[seat] if seat < len(self.taken) else None
        return worker if worker and worker.usable else None

    def seat(self, workers: Iterable[Worker]) -> None:
        """Without patterns there is a seat for everyone."""
        seated = set(self.taken)
        for worker in (worker for worker in workers if worker.usable and worker not in seated):
            free = [seat for seat in range(len(self.taken)) if self[seat] is None]
            if self._patterns:
                address = _canonical(worker.info.address)
                free = [seat for seat in free if self._patterns[seat].fullmatch(address)]
                free.sort(key=lambda seat: self._patterns[seat].pattern.endswith("+"))  # exact ports first
            if free:
                self.taken[free[0]] = worker
            elif not self._patterns:
                self.taken.append(worker)

    def on_host(self, host: str) -> list[bool]:
        """For each seat, whether it is this host's. An empty one is if all the workers at its address are."""
        seated = [(pattern, worker) for pattern, worker in zip(self._patterns, self.taken, strict=True) if worker]

        def hosts_at(seat: int) -> set[str]:
            name = self._patterns[seat].pattern.rpartition(":")[0]
            return {worker.info.host for pattern, worker in seated if pattern.pattern.rpartition(":")[0] == name}

        return [({worker.info.host} if worker else hosts_at(seat)) == {host} for seat, worker in enumerate(self.taken)]


def _canonical(address: str) -> str:
    return re.sub(r"^localhost(?=:|$)", "127.0.0.1", address.lower())


def _pattern(entry: str) -> re.Pattern[str]:
    found = re.fullmatch(r"(\[[^]]+\]|[^:/\s]+)(?::(\d+)|:%port\w*%)?", _canonical(entry))
    if not found:
        raise ValueError(f"each of worker_addresses must be HOST, HOST:PORT or HOST:%port%, got {entry!r}")
    return re.compile(re.escape(found[1]) + ":" + (found[2] or r"\d+"))


def static_owner(
    mode: pb.Sharding.ValueType, scans: Sequence[pb.ScanInfo], roster: Seats
) -> Callable[["Entry"], Worker | None]:
    size, name = len(roster.taken), pb.Sharding.Name(mode)
    if not size:
        raise ConflictError(
            f"ShardingPolicy.{name} needs a roster: start the dispatcher with --worker-addresses, or use DYNAMIC"
        )
    files = [len(set(scan.split_files)) for scan in scans]
    if mode == pb.FILE and any(count < size and scan.split_rows for count, scan in zip(files, scans, strict=True)):
        raise ConflictError(
            f"ShardingPolicy.FILE needs a file for each of the roster's {size} workers, and the source has "
            f"{min(files)}. Use FILE_OR_DATA or DATA."
        )

    def owner(entry: "Entry") -> Worker | None:
        node, block = entry.node, entry.id
        if node.op != "scan":  # it goes where its first rows were read
            return owner(next(iter(entry.inputs))) if entry.inputs else roster[entry.turn % size]
        if mode != pb.DATA and files[node.count or 0] >= size:
            split = entry.ledger.stream.spans(node).spans[block.split].splits[0]
            return roster[(block.split if node.sizes.bundle else scans[node.count or 0].split_files[split]) % size]
        return roster[(block.split + block.part) % size]

    return owner
