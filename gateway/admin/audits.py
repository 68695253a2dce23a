"""The audits' part of /stats."""

import heapq
import math
from typing import Any

from gateway.batching.drift import AuditResult
from gateway.pipeline.audit_records import AuditRecord, Subject
from gateway.pipeline.auditor import Auditor
from gateway.telemetry.metrics import Metrics

_SHOWN_SUBJECTS = 50


def audits(auditor: Auditor, metrics: Metrics, now_ms: float) -> dict[str, Any]:
    results = dict.fromkeys(map(str, AuditResult), 0.0)
    for (_, result), cell in metrics.audits.series.items():
        results[result] += cell.value

    def importance(item: tuple[Subject, AuditRecord]) -> tuple[bool, int]:
        return now_ms < item[1].drift_until_ms, item[1].results.total()

    shown = heapq.nlargest(_SHOWN_SUBJECTS, auditor.records.by_subject.items(), key=importance)
    return {
        "rate": auditor.rate,
        "pending": len(auditor.tasks),
        "results": {name: int(count) for name, count in results.items()},
        "skipped": dict(auditor.skipped),
        "subjects": [_subject(subject, record, now_ms) for subject, record in shown],
    }


def _subject(subject: Subject, record: AuditRecord, now_ms: float) -> dict[str, Any]:
    left_ms = max(0, record.drift_until_ms - now_ms)
    return {
        **subject._asdict(),
        **{str(result): record.results[result] for result in AuditResult},
        "state": "merging" if not left_ms else "stopped" if record.is_enforced else "drifting",
        "evidence": 1 if left_ms else round(record.test.evidence, 2),
        "drifts": record.drifts,
        "drift_ends_in_s": math.ceil(left_ms / 1000) if left_ms else None,
    }
