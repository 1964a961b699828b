"""Sharing one stream among consumers, first come first served.

Every row before `next_row` is delivered, or in exactly one member's spans, or in `returned`. A member that finds
nothing left has another's spans recalled. They change hands only when that one has said how far it came, or has left.
"""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from dataset_core.errors import ConflictError
from dataset_core.protos import service_pb2 as pb
from dispatcher.scheduling.readers import Stretch
from dispatcher.scheduling.walk import Walk


@dataclass
class Lease:
    start: int
    stop: int
    anchor_row: int
    anchor: str
    serial: int = 0
    done: int = 0


@dataclass
class Member:
    spans: list[Lease] = field(default_factory=list)
    answered: int = 0
    asked: int = 0
    rows: int = 0
    waiting_step: int = 0

    def delivered(self, serial: int, row: int) -> None:
        """All earlier leases, and this one up to that row."""
        self.spans = [span for span in self.spans if span.serial >= serial]
        for span in self.spans:
            if span.serial == serial:
                span.done = max(span.done, row - span.start)


@dataclass
class Book:
    terms: str
    next_row: int
    anchor_row: int
    anchor: str
    end: int | None = None
    returned: list[Lease] = field(default_factory=list)
    members: dict[str, Member] = field(default_factory=dict)

    @classmethod
    def opened_by(cls, request: pb.LeaseRequest, anchor: pb.Anchor) -> "Book":
        return cls(request.terms, anchor.row, anchor.row, anchor.cursor)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Book":
        members = {
            name: Member(**{**member, "spans": [Lease(**span) for span in member["spans"]]})
            for name, member in fields["members"].items()
        }
        return cls(**{**fields, "returned": [Lease(**span) for span in fields["returned"]], "members": members})

    @property
    def undelivered(self) -> int:
        return self._rows_in(self.returned)

    @property
    def first_undelivered(self) -> float:
        spans = (span for member in self.members.values() for span in member.spans)
        return min((span.start + span.done for span in (*self.returned, *spans)), default=math.inf)

    def hear(self, name: str, request: pb.LeaseRequest) -> None:
        if request.terms != self.terms:
            raise ConflictError(
                f"consumers with the trainer id {request.group!r} share one stream, so they need the same "
                f"batch size and starting point: theirs are {self.terms}, yours {request.terms}"
            )
        member = self.members.setdefault(name, Member())
        member.delivered(request.done_serial, request.done_row)
        self._take_back(member, request.released)
        member.answered = max(member.answered, request.released)
        if request.serial > member.asked:
            member.asked, member.rows, member.waiting_step = request.serial, max(1, request.rows), request.waiting_step

    def follow(self, walk: Walk) -> None:
        """Notes the latest anchor before the rows to be dealt, and the stream's length once that is seen."""
        if (mark := walk.mark_before(self.next_row)) and self.anchor_row < mark.row <= self.next_row:
            self.anchor_row, self.anchor = mark.row, mark.anchor.cursor
        self.end = walk.row if walk.ended else self.end

    def answer(self, name: str) -> bool:
        """Deals the lease last asked for, unless it has been dealt or must wait for `to_recall`."""
        member = self.members[name]
        if member.answered >= member.asked or (not (span := self._next_span(member)) and self.to_recall(name)):
            return False
        member.answered = member.asked
        member.spans += [dataclasses.replace(span, serial=member.asked)] if span else []
        return True

    def to_recall(self, name: str) -> str | None:
        """If this member's trainer waits for a lease, the member with the most rows that are not delivered."""
        if (member := self.members[name]).answered >= member.asked or not member.waiting_step:
            return None
        rows, holder = max((self._rows_in(each.spans), other) for other, each in self.members.items())
        return holder if rows else None

    def stretch(self, name: str, serial: int) -> Stretch | None:
        if (member := self.members.get(name)) is None or serial > member.answered:
            return None
        span = next((span for span in member.spans if span.serial == serial), Lease(0, 0, 0, ""))
        return Stretch(span.start, span.stop, pb.Anchor(row=span.anchor_row, cursor=span.anchor))

    def leave(self, name: str) -> None:
        self._take_back(self.members.pop(name, Member()), math.inf)

    def _take_back(self, member: Member, up_to: float) -> None:
        if spans := [span for span in member.spans if span.serial <= up_to]:
            del member.spans[: len(spans)]
            rests = (Lease(span.start + span.done, span.stop, span.anchor_row, span.anchor) for span in spans)
            self.returned = sorted([*self.returned, *rests], key=lambda span: span.start)

    def _rows_in(self, spans: list[Lease]) -> int:
        return sum(max(0, self._clip(span.stop) - span.start - span.done) for span in spans)

    def _clip(self, row: int) -> int:
        return row if self.end is None else min(row, self.end)

    def _next_span(self, member: Member) -> Lease | None:
        self.returned = [span for span in self.returned if span.start < self._clip(span.stop)]
        if self._clip(self.next_row + 1) <= self.next_row:
            return self._portion(member.waiting_step) if self.returned and member.waiting_step else None
        if self.returned:
            return self.returned.pop(0)
        self.next_row += member.rows
        return Lease(self.next_row - member.rows, self.next_row, self.anchor_row, self.anchor)

    def _portion(self, step: int) -> Lease:
        """The last rows go in ever smaller parts to trainers that wait, or they would be recalled back and forth."""
        first = self.returned[0]
        stop = min(first.stop, first.start + step * math.ceil(self.undelivered / step / len(self.members)))
        self.returned[0] = dataclasses.replace(first, start=stop)
        return dataclasses.replace(first, stop=stop)
