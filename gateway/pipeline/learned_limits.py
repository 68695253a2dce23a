"""What an upstream's refusals teach about the size of calls. No I/O, no clock."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.scheduling.adaptive.controller import Controller
from gateway.upstream.faults import OUTAGE_STATUSES, is_about_bulk

# After this, the upstream is tried again: it may have been upgraded.
MEMORY_MS = 300_000
# What server errors teach lasts this long at first, and four times as long each time after.
DOUBTFUL_MEMORY_MS = 5000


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
    # Some were server errors, which may as well have been chance.
    doubtful: bool = False

    def note_refusal(self, size: Size, status: int, body: bytes) -> None:
        if status not in (*OUTAGE_STATUSES, 408, 409):
            self.refused.append(size)
            self.about_bulk |= is_about_bulk(status, body)
            self.doubtful |= status >= 500


@dataclass(slots=True, eq=False)
class LearnedLimits:
    """What is known about one route, credential and model."""

    controller: Controller
    max_items: int | None = None
    max_tokens: int | None = None
    # Leave out what is optional in a merged call.
    plain: bool = False
    # The size of one item's result, as seen.
    row_bytes: int = 0
    # Changes whenever rules that were made from it are out of date.
    edition: int = 0
    until_ms: float | None = None
    _strikes: int = 0
    _doubtful_ms: float = DOUBTFUL_MEMORY_MS

    def expire(self, now_ms: float) -> None:
        if self.until_ms is not None and now_ms >= self.until_ms:
            self.max_items = self.max_tokens = self.until_ms = None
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
            if self.until_ms is None:
                self._doubtful_ms = DOUBTFUL_MEMORY_MS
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
            self.max_items = accepted
        self._learned(now_ms, self._doubtful_ms if evidence.doubtful else MEMORY_MS)
        self._doubtful_ms = min(4 * self._doubtful_ms, MEMORY_MS)

    def _learned(self, now_ms: float, memory_ms: float = MEMORY_MS) -> None:
        self.until_ms = now_ms + memory_ms
        self.edition += 1
