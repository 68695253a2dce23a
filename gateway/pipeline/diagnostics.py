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
from gateway.upstream.headers import may_be_credential

# A per-request header makes a new key of every request, so only some keys are examined.
_BURST, _SAMPLE_MS = 32, 50
# A key that stays in use is examined again, so that what sets it apart stays current.
EXAMINE_EVERY_MS = 4000
# Keys that were in use within this time of each other may have kept requests apart.
TOGETHER_MS = 15_000
_COMPARED = 16
_MAX_PARTS = 128
_MAX_DIFFERENCES = 16
_MAX_FINDINGS = 32
_MAX_DETAILS = 64
# How a credential begins, whatever its header is called. A JSON web token begins with eyJ.
_CREDENTIAL_STARTS = ("Bearer ", "Basic ", "sk-", "eyJ")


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
        is_credential = may_be_credential(name) or value.startswith(_CREDENTIAL_STARTS)
        part = KeyPart("credential" if is_credential else "header", shown(name))
        parts[part] = hash((parts.get(part), value))
    for name, value in list(batchable.shared.items())[:_MAX_PARTS]:
        parts[KeyPart("field", shown(name))] = hash(msgspec.json.encode(value))
    return parts


def _differences(one: dict[KeyPart, int], other: dict[KeyPart, int]) -> set[KeyPart]:
    parts = {part for part, _ in one.items() ^ other.items()}
    parts -= {KeyPart("header", part.name) for part in parts if part.kind == "credential"}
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
        self._recent: dict[str, deque[tuple[dict[KeyPart, int], float]]] = {}
        self._next_ms, self._skipped = float("-inf"), 0

    def examine(
        self,
        upstream: str,
        target: Target,
        tenant: str,
        batcher: Batcher,
        batchable: BatchInput,
        now_ms: float,
        *,
        is_new: bool,
    ) -> None:
        """A request's batch key. `tenant` is "" unless the key is private to one."""
        if now_ms < self._next_ms:
            self._skipped += is_new
            return
        self._next_ms = max(self._next_ms, now_ms - _BURST * _SAMPLE_MS) + _SAMPLE_MS
        keys, self._skipped = self._skipped + is_new, 0
        try:
            parts = _fingerprint(upstream, target, tenant, batchable)
        except (ValueError, RecursionError):
            return
        recent = self._recent.setdefault(batcher.name, deque(maxlen=_COMPARED))
        others = [each for each in recent if each[0] != parts and now_ms - each[1] < TOGETHER_MS]
        recent.clear()
        recent.extend([*others, (parts, now_ms)])
        nearest = min(
            (_differences(parts, other) for other, _ in others),
            key=lambda differences: (_MODEL in differences, len(differences)),
            default=set(),
        )
        # Other models would keep these apart whatever else were changed.
        if _MODEL not in nearest or len(nearest) == 1:
            for part in sorted(nearest)[:_MAX_DIFFERENCES]:
                self._note(part, keys, now_ms)

    def _note(self, part: KeyPart, keys: int, now_ms: float) -> None:
        finding = self.findings[part] = self.findings.pop(part, Finding())
        finding.keys, finding.seen_ms = max(1, finding.keys + keys), now_ms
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
