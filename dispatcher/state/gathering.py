"""Rounds in which N hosts each give a small payload and all receive every one."""

from dataclasses import dataclass, field

from dataset_core import limits
from dataset_core.errors import ConflictError, DataServiceError, DeadlineError, LimitError
from dataset_core.protos import service_pb2 as pb


@dataclass(eq=False)
class Round:
    size: int
    deadline: float
    calls: dict[int, pb.GatherRequest] = field(default_factory=dict)
    error: DataServiceError | None = None

    @property
    def complete(self) -> bool:
        return len(self.calls) >= self.size

    @property
    def payloads(self) -> list[bytes]:
        return [self.calls[index].payload for index in range(self.size)]


class Gatherings:
    """A failed round stays until its deadline, so that hosts still on their way learn why."""

    def __init__(self) -> None:
        self._rounds: dict[str, Round] = {}

    def join(self, call: pb.GatherRequest, now: float) -> Round:
        if len(call.payload) > limits.GATHER_PAYLOAD_BYTES:
            raise LimitError(f"a payload of {len(call.payload):,} bytes is over {limits.GATHER_PAYLOAD_BYTES:,}")
        if not 0 <= call.index < call.size:
            raise ConflictError(f"index {call.index} is not among {call.size} hosts")
        round = self._rounds.get(call.name)
        rival = round and round.calls.get(call.index)
        if round and rival and rival.caller == call.caller:
            return round
        if round is None or round.complete or (round.error and rival):
            round = self._rounds[call.name] = Round(call.size, now + call.timeout_seconds)
            rival = None
        if rival:
            round.error = ConflictError(f"in {call.name!r}, {rival.host} and {call.host} both claim index {call.index}")
        elif call.size != round.size and not round.error:
            first = next(iter(round.calls.values()))
            round.error = ConflictError(
                f"in {call.name!r}, {first.host} expects {round.size} hosts and {call.host} expects {call.size}"
            )
        round.calls[call.index] = call
        return round

    def expire(self, now: float) -> None:
        for name, round in list(self._rounds.items()):
            if now < round.deadline:
                continue
            del self._rounds[name]
            if not round.complete and not round.error:
                missing = [index for index in range(round.size) if index not in round.calls]
                present = ", ".join(f"{index} ({call.host})" for index, call in sorted(round.calls.items()))
                round.error = DeadlineError(
                    f"in {name!r}, hosts {missing} of {round.size} did not arrive in time; present: {present}"
                )
