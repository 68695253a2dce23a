"""The part of /stats about jobs. All but `waiting_callers` and `lines` covers the whole store."""

from typing import Any

import orjson

from gateway.jobs.engine import Engine
from gateway.jobs.records import Batch


def jobs(engine: Engine) -> dict[str, Any]:
    seen, store, ended = engine.overview, engine.store, engine.worker.recorder.metrics.job_lines
    return {
        "store": {
            "kind": store.kind,
            "up": not engine.problem,
            "problem": engine.problem or None,
            "held_bytes": seen.held_bytes,
            "max_bytes": store.max_bytes,
        },
        "lines_waiting": seen.lines_waiting,
        "deferred_waiting": seen.requests_waiting,
        "waiting_callers": engine.deferred.callers,
        "lines": [
            {"tenant": tenant, "via": via, "result": result, "count": cell.value}
            for (tenant, via, result), cell in ended.series.items()
        ],
        "provider_batches": dict(seen.provider_batches),
        "open_batches": seen.open_batches,
        "batches": [_batch(each, seen.now) for each in seen.batches],
    }


def _batch(batch: Batch, now: float) -> dict[str, Any]:
    """The admin port shows no metadata, which is the caller's own text."""
    running_s = (batch.ended_at or now) - (batch.started_at or now)
    rate = (batch.completed + batch.failed) / running_s if running_s > 0 else 0
    return {
        "id": batch.public_id,
        "tenant": batch.tenant,
        "endpoint": batch.endpoint,
        "status": batch.shown_status,
        "total": batch.total,
        "completed": batch.completed,
        "failed": batch.failed,
        "lines_per_s": round(rate, 2),
        "age_s": round(now - batch.created_at),
        "expires_in_s": None if batch.ended_at else round(batch.expires_at - now),
        "ended_ago_s": batch.ended_at and round(now - batch.ended_at),
        "error": next((each["code"] for each in orjson.loads(batch.errors)), None),
    }
