"""Why requests did not merge: what tells merge keys apart, and why others went alone.

Only names are kept. Of a value there is just a hash, which never leaves the process.
"""

from collections import Counter, deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from gateway.batching.base import Batcher, BatchInput
from gateway.pipeline.request import Request
from gateway.telemetry.series import shown
from gateway.upstream.headers import PAYER_HEADERS

if TYPE_CHECKING:
    from gateway.pipeline.planner import BatchingOptions

# A per-request header makes a new key of every request, so only some keys are examined.
_BURST, _SAMPLE_MS = 32, 50
_COMPARED = 16
_MOST_PARTS = 128
# Requests that differ in more than this are simply different requests.
_MOST_DIFFERENCES = 3
_MOST_FINDINGS = 32
_MOST_REASONS = 100


class Part(NamedTuple):
    """Something in the merge key."""

    # header, credential, field, query, path, tenant or shape.
    kind: str
    name: str


@dataclass(slots=True)
class Finding:
    # New merge keys that it accounts for. Each sampled key stands for those skipped before it.
    keys: int = 0
    seen_ms: float = 0


_MODEL = Part("field", "model")
_SHAPE = Part("shape", "")


def _fingerprint(request: Request, form: Batcher, job: BatchInput) -> dict[Part, int]:
    url, terms = request.route.url, request.terms
    parts = {
        Part("path", ""): hash((url.raw_host, url.port, url.raw_path)),
        Part("query", ""): hash(url.raw_query_string),
        Part("tenant", ""): hash(terms.tenant if terms.isolate or form.mode == "composite" else ""),
        _SHAPE: hash((job.variant, job.stream, job.short)),
    }
    for name, value in request.route.headers[:_MOST_PARTS]:
        name = name.lower()
        part = Part("credential" if name in PAYER_HEADERS else "header", shown(name))
        parts[part] = hash((parts.get(part), value))
    for name, value in list(job.shared.items())[:_MOST_PARTS]:
        parts[Part("field", shown(name))] = hash(msgspec.json.encode(value))
    return parts


def _differences(one: dict[Part, int], other: dict[Part, int]) -> set[Part]:
    parts = {part for part, _ in one.items() ^ other.items()}
    # A field such as `stream` or `max_tokens` changes the shape too, and is the better name for it.
    return parts - {_SHAPE} if any(part.kind == "field" for part in parts) else parts


class Diagnostics:
    def __init__(self) -> None:
        # The one seen longest ago comes first.
        self.findings: dict[Part, Finding] = {}
        self.alone: Counter[str] = Counter()
        self._recent: dict[str, deque[dict[Part, int]]] = {}
        self._next_ms, self._skipped = float("-inf"), 0

    def new_key(self, request: Request, form: Batcher, job: BatchInput, now_ms: float) -> None:
        if now_ms < self._next_ms:
            self._skipped += 1
            return
        self._next_ms = max(self._next_ms, now_ms - _BURST * _SAMPLE_MS) + _SAMPLE_MS
        keys, self._skipped = self._skipped + 1, 0
        try:
            parts = _fingerprint(request, form, job)
        except (ValueError, RecursionError):
            return
        recent = self._recent.setdefault(form.name, deque(maxlen=_COMPARED))
        nearest = min((_differences(parts, other) for other in recent), key=len, default=set())
        recent.appendleft(parts)
        # Other models would keep these apart whatever else were changed.
        if len(nearest) <= (1 if _MODEL in nearest else _MOST_DIFFERENCES):
            for part in sorted(nearest):
                self._note(part, keys, now_ms)

    def _note(self, part: Part, keys: int, now_ms: float) -> None:
        finding = self.findings[part] = self.findings.pop(part, Finding())
        finding.keys, finding.seen_ms = finding.keys + keys, now_ms
        if len(self.findings) > _MOST_FINDINGS:
            del self.findings[next(iter(self.findings))]

    def went_alone(self, reason: str, ways: "BatchingOptions") -> None:
        """`reason` is that of X-Batchgate-Reason."""
        if reason == "unbatchable":
            if ways.composite and ways.composing == "off":
                reason = "composite_off"
            else:
                reason = "body" if ways.native or ways.composite else "route"
        if reason in self.alone or len(self.alone) < _MOST_REASONS:
            self.alone[reason] += 1
