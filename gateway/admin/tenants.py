"""The part of /stats about tenants."""

from collections import defaultdict
from typing import Any

from gateway.admin import failures
from gateway.admin.state import GatewayState
from gateway.admin.waiting import oldest_waits, unanswered
from gateway.errors import Code
from gateway.telemetry.activity import Activity
from gateway.telemetry.metrics import PRIORITIES
from gateway.telemetry.records import CLIENT_CLOSED
from gateway.telemetry.series import shown

Json = dict[str, Any]

_COUNTS = ("input_tokens", "output_tokens", "estimated_tokens", "rejected", "requests", "errors")
_MAX_FAILURES = 4


def tenants(gateway: GatewayState, recent: Activity, now_ms: float) -> list[Json]:
    """Those that have used the most come first."""
    metrics, history = gateway.recorder.metrics, gateway.history
    rows: defaultdict[str, Json] = defaultdict(
        lambda: {
            "queued": dict.fromkeys(PRIORITIES, 0),
            **dict.fromkeys(_COUNTS, 0),
            "unanswered": 0,
            "oldest_wait_ms": None,
            "waiting_for": [],
        }
    )
    for name, tenant in history.since_start().tenants.items():
        errors = sum(n for (status, _), n in tenant.failures.items() if status != CLIENT_CLOSED)
        rows[name] |= {"requests": tenant.requests, "errors": errors}
    for (name, kind), cell in metrics.tokens.series.items():
        rows[name]["output_tokens" if kind == "output" else "input_tokens"] += cell.value
    for (name, _, _, source), cell in metrics.usage.series.items():
        rows[name]["estimated_tokens"] += cell.value if source == "estimated" else 0
    for (name, code), cell in metrics.rejections.series.items():
        rows[name]["rejected"] += cell.value if is_rejection(code) else 0
    for (name, priority), count in history.waiting().items():
        rows[name]["queued"][priority] = count
    dispatchers = [planner.dispatcher for planner in gateway.pipeline.planners.values()]
    for name, count in unanswered(dispatchers, metrics.tenant).items():
        rows[name]["unanswered"] = count
    for name, wait in oldest_waits(dispatchers, metrics.tenant, now_ms).items():
        rows[name] |= {"oldest_wait_ms": round(wait.waited_ms), "waiting_for": wait.causes}
    entries = {shown(name): entry for name, entry in gateway.config.tenants.items()}
    for name, row in rows.items():
        entry, lately = entries.get(name), recent.tenants[name]
        row |= {"name": name, "latency_ms": entry and entry.latency_ms}
        row["quotas"] = {key: getattr(entry, key, None) for key in ("rpm", "tpm", "max_in_flight")}
        row["recent"] = {
            "requests": lately.requests,
            "failures": [
                {key: each[key] for key in ("status", "code", "requests", "what")}
                for each in failures.listed(lately.failures)[:_MAX_FAILURES]
            ],
            "longest_wait_ms": round(lately.longest_wait_ms),
            "met": lately.met,
            "missed": lately.missed,
        }
    return sorted(rows.values(), key=lambda row: -row["input_tokens"] - row["output_tokens"])


def is_rejection(code: str) -> bool:
    """A queue timeout is a 503, which /stats counts as a failure and not also as a rejection."""
    return code != Code.queue_timeout.name
