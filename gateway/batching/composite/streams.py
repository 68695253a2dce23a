"""Turning one composite stream into a stream per member, whichever API's events carry it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from gateway.batching.base import SplitError, StreamChunk
from gateway.batching.composite.answers import AnswerReader, Delta, Done
from gateway.batching.composite.call import ReplyContext
from gateway.batching.sse import Event, EventReader


class CompositeDemux(ABC):
    def __init__(self, context: ReplyContext) -> None:
        self.context = context
        self.answers = AnswerReader(context.expected)
        # How much each member has been sent.
        self.sent_chars: dict[int, int] = {}
        # Members whose answer is complete, and whether it was truncated at their limit.
        self.answered: dict[int, bool] = {}
        # Those of them whose stream stays open for the upstream's token counts.
        self._waiting: list[int] = []
        self._events = EventReader()
        self._output: list[StreamChunk] = []
        self._fault: SplitError | None = None

    @abstractmethod
    def read(self, event: Event) -> None:
        """Pass the event's text to `write`, and call `release` if it is the last that matters."""

    @abstractmethod
    def opening(self, member: int) -> bytes: ...

    @abstractmethod
    def delta(self, member: int, text: str) -> bytes: ...

    @abstractmethod
    def finish(self, member: int) -> StreamChunk:
        """What follows a complete answer. Unless it is `last`, the member waits for `closings`."""

    @abstractmethod
    def closings(self, members: list[int]) -> list[bytes]: ...

    def feed(self, chunk: bytes) -> list[StreamChunk]:
        try:
            for event in self._events.feed(chunk):
                self.read(event)
        except SplitError as fault:
            self._fault = fault
            self.release()
        chunks = self._take_output()
        # Raising would lose these chunks, and break off those who only wait for their usage.
        if self._fault is not None and not chunks and not self._waiting:
            raise self._fault
        return chunks

    def end(self) -> list[StreamChunk]:
        self.release()
        return self._take_output()

    def write(self, text: str) -> None:
        self._follow(self.answers.feed(text))

    def hit_limit(self) -> None:
        """The upstream stopped at the call's output limit."""
        self._follow(self.answers.hit_limit())

    def _follow(self, steps: Iterator[Delta | Done]) -> None:
        if self._fault is not None:
            return
        try:
            for step in steps:
                if isinstance(step, Delta):
                    self._send(step.member, step.text)
                    continue
                self.answered[step.member] = step.truncated
                self._output.append(self.finish(step.member))
                if not self._output[-1].last:
                    self._waiting.append(step.member)
        except SplitError as fault:
            self._fault = fault

    def release(self) -> None:
        members, self._waiting = self._waiting, []
        if members:
            closings = zip(members, self.closings(members), strict=True)
            self._output += (StreamChunk(member, data, last=True) for member, data in closings)

    def _send(self, member: int, text: str) -> None:
        opening = b"" if member in self.sent_chars else self.opening(member)
        self.sent_chars[member] = self.sent_chars.get(member, 0) + len(text)
        self._output.append(StreamChunk(member, opening + self.delta(member, text)))

    def _take_output(self) -> list[StreamChunk]:
        chunks, self._output = self._output, []
        if self._fault is None:
            return chunks
        # The start of an answer that will never end would only stop it from being resent.
        return [chunk for chunk in chunks if chunk.member in self.answered]
