"""Turning one composite stream into a stream per member, whichever API's events carry it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from gateway.batching.base import Piece, SplitError
from gateway.batching.composite.answers import AnswerReader, Delta, Done
from gateway.batching.composite.call import Roster
from gateway.batching.sse import Event, EventReader


class CompositeDemux(ABC):
    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.answers = AnswerReader(roster.expected)
        # How much each member has been sent.
        self.sent_chars: dict[int, int] = {}
        # Members whose answer is complete, and whether it was cut at their limit.
        self.answered: dict[int, bool] = {}
        # Those of them whose stream stays open for the upstream's token counts.
        self._waiting: list[int] = []
        self._events = EventReader()
        self._pieces: list[Piece] = []
        self._fault: SplitError | None = None

    @abstractmethod
    def read(self, event: Event) -> None:
        """Pass the event's text to `write`, and call `release` if it is the last that matters."""

    @abstractmethod
    def opening(self, member: int) -> bytes: ...

    @abstractmethod
    def delta(self, member: int, text: str) -> bytes: ...

    @abstractmethod
    def finish(self, member: int) -> Piece:
        """What follows a complete answer. Unless it is `last`, the member waits for `closings`."""

    @abstractmethod
    def closings(self, members: list[int]) -> list[bytes]: ...

    def feed(self, chunk: bytes) -> list[Piece]:
        try:
            for event in self._events.feed(chunk):
                self.read(event)
        except SplitError as fault:
            self._fault = fault
            self.release()
        pieces = self._take_pieces()
        # Raising would lose these pieces, and break off those who only wait for their usage.
        if self._fault is not None and not pieces and not self._waiting:
            raise self._fault
        return pieces

    def end(self) -> list[Piece]:
        self.release()
        return self._take_pieces()

    def write(self, text: str) -> None:
        self._follow(self.answers.feed(text))

    def ran_out(self) -> None:
        """The upstream stopped at the call's output limit."""
        self._follow(self.answers.ran_out())

    def _follow(self, steps: Iterator[Delta | Done]) -> None:
        if self._fault is not None:
            return
        try:
            for step in steps:
                if isinstance(step, Delta):
                    self._send(step.member, step.text)
                    continue
                self.answered[step.member] = step.cut
                self._pieces.append(self.finish(step.member))
                if not self._pieces[-1].last:
                    self._waiting.append(step.member)
        except SplitError as fault:
            self._fault = fault

    def release(self) -> None:
        members, self._waiting = self._waiting, []
        if members:
            closings = zip(members, self.closings(members), strict=True)
            self._pieces += (Piece(member, data, last=True) for member, data in closings)

    def _send(self, member: int, text: str) -> None:
        opening = b"" if member in self.sent_chars else self.opening(member)
        self.sent_chars[member] = self.sent_chars.get(member, 0) + len(text)
        self._pieces.append(Piece(member, opening + self.delta(member, text)))

    def _take_pieces(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        if self._fault is None:
            return pieces
        # The start of an answer that will never end would only stop it from being resent.
        return [piece for piece in pieces if piece.member in self.answered]
