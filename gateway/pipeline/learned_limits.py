"""Limits on the size of a call, learned from an upstream's refusals. No I/O, no clock."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.scheduling.adaptive.controller import Controller
from gateway.upstream.faults import OUTAGE_STATUSES, is_about_tokens

# A learned limit expires, since the upstream may have been upgraded.
TTL_MS = 300_000
# A limit learned from 500s expires sooner, and lasts four times as long each time it is relearned.
DOUBTFUL_TTL_MS = 5000


class Size(NamedTuple):
    items: int
    tokens: int


class SizeLimit(NamedTuple):
    items: int | None = None
    tokens: int | None = None


NO_LIMIT = SizeLimit()


class SizeRefusal(NamedTuple):
    """A refusal that the size of its call may have caused."""

    # It spoke of tokens or bytes, and not of the number of items.
    about_tokens: bool = False
    # It was a server error, which may as well have been chance.
    doubtful: bool = False


def size_refusal(status: int, body: bytes) -> SizeRefusal | None:
    if status in (*OUTAGE_STATUSES, 408, 409):
        return None
    return SizeRefusal(is_about_tokens(status, body), status >= 500)


@dataclass(slots=True)
class Evidence:
    """The calls that it took to answer one batch."""

    refused: list[Size] = field(default_factory=list)
    accepted: list[Size] = field(default_factory=list)
    # Whether any refusal was so.
    about_tokens: bool = False
    doubtful: bool = False

    def note_refusal(self, size: Size, refusal: SizeRefusal) -> None:
        self.refused.append(size)
        self.about_tokens |= refusal.about_tokens
        self.doubtful |= refusal.doubtful


@dataclass(slots=True, eq=False)
class LearnedLimits:
    """What is known about one route, credential and model."""

    controller: Controller
    max_items: int | None = None
    max_tokens: int | None = None
    # Leave out what is optional in a merged call.
    minimal: bool = False
    # The size of one item's result, as seen.
    row_bytes: int = 0
    # Changes whenever rules that were made from it are out of date.
    version: int = 0
    until_ms: float | None = None
    _refusals: int = 0
    _doubtful_ttl_ms: float = DOUBTFUL_TTL_MS

    def expire(self, now_ms: float) -> None:
        if self.until_ms is not None and now_ms >= self.until_ms:
            self.max_items = self.max_tokens = self.until_ms = None
            self.minimal = False
            self.version += 1

    def saw_rows(self, row_bytes: int) -> None:
        if not 0.8 * self.row_bytes <= row_bytes <= 1.25 * self.row_bytes:
            self.row_bytes = row_bytes
            self.version += 1

    def learn_minimal(self, now_ms: float) -> None:
        self.minimal = True
        self._learned(now_ms)

    def update_from(self, evidence: Evidence, now_ms: float) -> None:
        """Only for a batch whose every member was answered well in the end.

        Then no input was bad. Size is to blame if all that was refused was larger than all that
        was accepted, and it happened more than once.
        """
        if not evidence.refused:
            self._refusals = 0
            if self.until_ms is None:
                self._doubtful_ttl_ms = DOUBTFUL_TTL_MS
            return
        measure = 1 if evidence.about_tokens else 0
        accepted = max(size[measure] for size in evidence.accepted)
        refused = min(size[measure] for size in evidence.refused)
        self._refusals = self._refusals + len(evidence.refused) if accepted < refused else 0
        if self._refusals < 2:
            return
        self._refusals = 0
        if evidence.about_tokens:
            self.max_tokens = accepted
        else:
            self.max_items = accepted
        self._learned(now_ms, self._doubtful_ttl_ms if evidence.doubtful else TTL_MS)
        self._doubtful_ttl_ms = min(4 * self._doubtful_ttl_ms, TTL_MS)

    def _learned(self, now_ms: float, ttl_ms: float = TTL_MS) -> None:
        self.until_ms = now_ms + ttl_ms
        self.version += 1
