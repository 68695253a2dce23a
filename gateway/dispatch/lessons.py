"""What an upstream's refusals teach about the size of calls. No I/O, no clock."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.scheduling.controller import Controller

# After this, the upstream is tried again: it may have been upgraded.
MEMORY_MS = 300_000


class Size(NamedTuple):
    items: int
    tokens: int


@dataclass(slots=True)
class Evidence:
    """The calls that it took to answer one batch."""

    refused: list[Size] = field(default_factory=list)
    accepted: list[Size] = field(default_factory=list)
    # The refusals spoke of tokens or bytes.
    about_bulk: bool = False


@dataclass(slots=True, eq=False)
class Lesson:
    """What is known about one route, credential and model."""

    controller: Controller
    max_items: int | None = None
    max_tokens: int | None = None
    # The fewest items that were refused for their number.
    refused_items: int | None = None
    # Leave out what is optional in a merged call.
    plain: bool = False
    # The size of one item's result, as seen.
    row_bytes: int = 0
    # Changes whenever rules that were made from it are out of date.
    edition: int = 0
    until_ms: float | None = None
    _strikes: int = 0

    def expire(self, now_ms: float) -> None:
        if self.until_ms is not None and now_ms >= self.until_ms:
            self.max_items = self.max_tokens = self.refused_items = self.until_ms = None
            self.plain = False
            self.edition += 1

    def saw_rows(self, row_bytes: int) -> None:
        if not 0.8 * self.row_bytes <= row_bytes <= 1.25 * self.row_bytes:
            self.row_bytes = row_bytes
            self.edition += 1

    def learn_plain(self, now_ms: float) -> None:
        self.plain = True
        self._learned(now_ms)

    def weigh(self, evidence: Evidence, now_ms: float) -> None:
        """Only for a batch whose every member was answered well in the end.

        Then no input was bad. Size is to blame if all that was refused was larger than all that
        was accepted, and it happened more than once.
        """
        if not evidence.refused:
            self._strikes = 0
            return
        measure = 1 if evidence.about_bulk else 0
        accepted = max(size[measure] for size in evidence.accepted)
        refused = min(size[measure] for size in evidence.refused)
        self._strikes = self._strikes + len(evidence.refused) if accepted < refused else 0
        if self._strikes < 2:
            return
        self._strikes = 0
        if evidence.about_bulk:
            self.max_tokens = accepted
        else:
            self.max_items, self.refused_items = accepted, refused
        self._learned(now_ms)

    def _learned(self, now_ms: float) -> None:
        self.until_ms = now_ms + MEMORY_MS
        self.edition += 1
