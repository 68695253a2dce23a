"""Why requests did not merge: what tells batch keys apart, and why others went alone.

Only names are kept. Of a value there is just a hash, which never leaves the process.
"""

from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from gateway.batching.base import Batcher, BatchInput
from gateway.batching.details import COMPOSITE_OFF, Detail, Obstacle
from gateway.pipeline.response import Reason
from gateway.pipeline.target import Target
from gateway.telemetry.series import shown
from gateway.upstream.headers import PAYER_HEADERS

# A per-request header makes a new key of every request, so only some keys are examined.
_BURST, _SAMPLE_MS = 32, 50
_COMPARED = 16
_MAX_PARTS = 128
# Requests that differ in more than this are simply different requests.
_MAX_DIFFERENCES = 3
_MAX_FINDINGS = 32
_MAX_DETAILS = 64


class KeyPart(NamedTuple):
    """Something in the batch key."""

    # header, credential, field, query, path, tenant or shape.
    kind: str
    name: str


@dataclass(slots=True)
class Finding:
    # New batch keys that it accounts for. Each sampled key stands for those skipped before it.
    keys: int = 0
    seen_ms: float = 0


_MODEL = KeyPart("field", "model")
_SHAPE = KeyPart("shape", "")


def _fingerprint(
    upstream: str, target: Target, tenant: str, batchable: BatchInput
) -> dict[KeyPart, int]:
    path, _, query = target.path.partition("?")
    parts = {
        KeyPart("path", ""): hash((upstream, path)),
        KeyPart("query", ""): hash(query),
        KeyPart("tenant", ""): hash(tenant),
        _SHAPE: hash((batchable.variant, batchable.stream, batchable.short)),
    }
    for name, value in target.headers[:_MAX_PARTS]:
        name = name.lower()
        part = KeyPart("credential" if name in PAYER_HEADERS else "header", shown(name))
        parts[part] = hash((parts.get(part), value))
    for name, value in list(batchable.shared.items())[:_MAX_PARTS]:
        parts[KeyPart("field", shown(name))] = hash(msgspec.json.encode(value))
    return parts


def _differences(one: dict[KeyPart, int], other: dict[KeyPart, int]) -> set[KeyPart]:
    parts = {part for part, _ in one.items() ^ other.items()}
    # A field such as `stream` or `max_tokens` changes the shape too, and is the better name for it.
    return parts - {_SHAPE} if any(part.kind == "field" for part in parts) else parts


def cause_of(detail: Detail) -> str:
    """The key of `Diagnostics.alone` under which this detail is counted."""
    if detail == COMPOSITE_OFF:
        return "composite_off"
    return "route" if detail.obstacle is Obstacle.ROUTE else "body"


class Diagnostics:
    def __init__(self) -> None:
        # The one seen longest ago comes first.
        self.findings: dict[KeyPart, Finding] = {}
        self.alone: Counter[str] = Counter()
        # Requests by detail. The one seen longest ago comes first.
        self.details: dict[Detail, int] = {}
        self._recent: dict[str, deque[dict[KeyPart, int]]] = {}
        self._next_ms, self._skipped = float("-inf"), 0

    def new_key(
        self,
        upstream: str,
        target: Target,
        tenant: str,
        batcher: Batcher,
        batchable: BatchInput,
        now_ms: float,
    ) -> None:
        """`tenant` is "" unless the key is private to one."""
        if now_ms < self._next_ms:
            self._skipped += 1
            return
        self._next_ms = max(self._next_ms, now_ms - _BURST * _SAMPLE_MS) + _SAMPLE_MS
        keys, self._skipped = self._skipped + 1, 0
        try:
            parts = _fingerprint(upstream, target, tenant, batchable)
        except (ValueError, RecursionError):
            return
        recent = self._recent.setdefault(batcher.name, deque(maxlen=_COMPARED))
        nearest = min((_differences(parts, other) for other in recent), key=len, default=set())
        recent.appendleft(parts)
        # Other models would keep these apart whatever else were changed.
        if len(nearest) <= (1 if _MODEL in nearest else _MAX_DIFFERENCES):
            for part in sorted(nearest):
                self._note(part, keys, now_ms)

    def _note(self, part: KeyPart, keys: int, now_ms: float) -> None:
        finding = self.findings[part] = self.findings.pop(part, Finding())
        finding.keys, finding.seen_ms = finding.keys + keys, now_ms
        if len(self.findings) > _MAX_FINDINGS:
            del self.findings[next(iter(self.findings))]

    def went_alone(self, reason: Reason, detail: Detail | None) -> None:
        self.alone[cause_of(detail) if detail else str(reason)] += 1
        if not detail:
            return
        count = self.details.pop(detail, 0)
        if len(self.details) >= _MAX_DETAILS:
            # Callers choose the names, so the common ones must outlast a flood of others.
            del self.details[min(self.details, key=self.details.__getitem__)]
        self.details[detail] = count + 1
