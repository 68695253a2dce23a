"""What audits have found of each tenant's prompts and models, and which of those have drifted."""

import math
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.batching.drift import AuditResult, DriftTest

DRIFT_MS = 600_000
MAX_SUBJECTS = 2048


class Subject(NamedTuple):
    """What is judged as one. It is a tenant's own, so that none can stop another's merging."""

    upstream: str
    tenant: str
    model: str
    mode: str
    # The name of its batcher.
    kind: str
    # A digest of a composite call's shared prompt and parameters; "" for a native batch.
    prompt: str


@dataclass(slots=True)
class AuditRecord:
    results: Counter[AuditResult] = field(default_factory=Counter)
    test: DriftTest = field(default_factory=DriftTest)
    # How often drift has been found, and until when the latest finding holds.
    drifts: int = 0
    drift_until_ms: float = -math.inf
    # False if its latest audited request would have been merged in spite of drift.
    is_enforced: bool = True


class AuditRecords:
    def __init__(self) -> None:
        # The one used longest ago comes first.
        self.by_subject: OrderedDict[Subject, AuditRecord] = OrderedDict()
        # After this, no subject has drifted.
        self.drift_until_ms = -math.inf

    def has_drifted(self, subject: Subject, now_ms: float) -> bool:
        record = self.by_subject.get(subject)
        if record is None or now_ms >= record.drift_until_ms:
            return False
        self.by_subject.move_to_end(subject)
        return True

    def add(
        self, subject: Subject, result: AuditResult, now_ms: float, *, is_enforced: bool = True
    ) -> bool:
        """True if this result is the one that shows drift. The test then starts afresh."""
        record = self.by_subject[subject] = self.by_subject.get(subject) or AuditRecord()
        self.by_subject.move_to_end(subject)
        if len(self.by_subject) > MAX_SUBJECTS:
            self.by_subject.popitem(last=False)
        record.results[result] += 1
        record.is_enforced = is_enforced
        had_drifted = now_ms < record.drift_until_ms
        # Audits that were under way when merging stopped must not lengthen the stop.
        if had_drifted and is_enforced:
            return False
        record.test.add(result)
        if not record.test.found_drift:
            return False
        record.test, record.drifts = DriftTest(), record.drifts + (not had_drifted)
        self.drift_until_ms = record.drift_until_ms = now_ms + DRIFT_MS
        return not had_drifted
