"""Sharing one stream among consumers, first come first served.

Every row before `next_row` is delivered, or in exactly one member's spans, or in `returned`.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from dataset_core.errors import ConflictError
from dataset_core.protos import service_pb2 as pb


@dataclass
class Span:
    start: int
    stop: int
    anchor_row: int
    anchor: str
    serial: int = 0
    done: int = 0


@dataclass
class Member:
    spans: list[Span] = field(default_factory=list)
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
    returned: list[Span] = field(default_factory=list)
    members: dict[str, Member] = field(default_factory=dict)

    @classmethod
    def opened_by(cls, request: pb.LeaseRequest) -> "Book":
        return cls(request.terms, request.anchor.row, request.anchor.row, request.anchor.cursor)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Book":
        members = {
            name: Member(**{**member, "spans": [Span(**span) for span in member["spans"]]})
            for name, member in fields["members"].items()
        }
        return cls(**{**fields, "returned": [Span(**span) for span in fields["returned"]], "members": members})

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
                span.done = max(span.done, request.done_rows)
        if request.serial > member.asked:
            member.asked, member.rows = request.serial, max(1, request.rows)
        if self.anchor_row < request.anchor.row <= self.next_row:
            self.anchor_row, self.anchor = request.anchor.row, request.anchor.cursor
        if request.HasField("end"):
            self.end = request.end

    def answer(self, name: str, *, may_end: bool) -> pb.Lease | None:
        """The lease last asked for, the same however often it is asked. None if that must wait."""
        member = self.members[name]
        if member.answered < member.asked:
            span = self._next_span(member.rows)
            if span is None and not may_end:
                return None
            member.answered = member.asked
            member.spans += [dataclasses.replace(span, serial=member.asked)] if span else []
        span = next((span for span in member.spans if span.serial == member.answered), None)
        if span is None:
            return pb.Lease(serial=member.answered)
        anchor = pb.Anchor(row=span.anchor_row, cursor=span.anchor)
        return pb.Lease(serial=span.serial, start=span.start, stop=span.stop, anchor=anchor)

    def leave(self, name: str) -> None:
        for span in self.members.pop(name, Member()).spans:
            if span.start + span.done < self._clip(span.stop):
                self.returned.append(Span(span.start + span.done, span.stop, span.anchor_row, span.anchor))
        self.returned.sort(key=lambda span: span.start)

    def _clip(self, row: int) -> int:
        return row if self.end is None else min(row, self.end)

    def _next_span(self, rows: int) -> Span | None:
        self.returned = [span for span in self.returned if span.start < self._clip(span.stop)]
        if self.returned:
            return self.returned.pop(0)
        if self._clip(self.next_row + 1) <= self.next_row:
            return None
        self.next_row += rows
        return Span(self.next_row - rows, self.next_row, self.anchor_row, self.anchor)
