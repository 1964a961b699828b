"""Sharing one stream among consumers, first come first served.

Every row before `next_row` is delivered, or in exactly one member's spans, or in `returned`.
"""

import dataclasses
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
        return sum(self._clip(span.stop) - self._clip(span.start) for span in self.returned)

    def hear(self, name: str, request: pb.LeaseRequest) -> None:
        if request.terms != self.terms:
            raise ConflictError(
                f"consumers with the trainer id {request.group!r} share one stream, so they need the same "
                f"batch size and starting point: theirs are {self.terms}, yours {request.terms}"
            )
        member = self.members.setdefault(name, Member())
        member.spans = [span for span in member.spans if span.serial >= request.done_serial]
        for span in member.spans:
            if span.serial == request.done_serial:
                span.done = max(span.done, request.done_row - span.start)
        if request.serial > member.asked:
            member.asked, member.rows = request.serial, max(1, request.rows)

    def follow(self, walk: Walk) -> None:
        """Notes the latest anchor before the rows to be dealt, and the stream's length once that is seen."""
        if (mark := walk.mark_before(self.next_row)) and self.anchor_row < mark.row <= self.next_row:
            self.anchor_row, self.anchor = mark.row, mark.anchor.cursor
        self.end = walk.row if walk.ended else self.end

    def answer(self, name: str, *, may_end: bool) -> bool:
        """Deals the lease last asked for, unless it has been dealt or must wait."""
        member = self.members[name]
        if member.answered >= member.asked or not ((span := self._next_span(member.rows)) or may_end):
            return False
        member.answered = member.asked
        member.spans += [dataclasses.replace(span, serial=member.asked)] if span else []
        return True

    def stretch(self, name: str, serial: int) -> Stretch | None:
        if (member := self.members.get(name)) is None or serial > member.answered:
            return None
        span = next((span for span in member.spans if span.serial == serial), Lease(0, 0, 0, ""))
        return Stretch(span.start, span.stop, pb.Anchor(row=span.anchor_row, cursor=span.anchor))

    def leave(self, name: str) -> None:
        for span in self.members.pop(name, Member()).spans:
            if span.start + span.done < self._clip(span.stop):
                self.returned.append(Lease(span.start + span.done, span.stop, span.anchor_row, span.anchor))
        self.returned.sort(key=lambda span: span.start)

    def _clip(self, row: int) -> int:
        return row if self.end is None else min(row, self.end)

    def _next_span(self, rows: int) -> Lease | None:
        self.returned = [span for span in self.returned if span.start < self._clip(span.stop)]
        if self.returned:
            return self.returned.pop(0)
        if self._clip(self.next_row + 1) <= self.next_row:
            return None
        self.next_row += rows
        return Lease(self.next_row - rows, self.next_row, self.anchor_row, self.anchor)
