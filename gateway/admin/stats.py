"""The document at /stats: what the status page shows."""

from collections.abc import Sequence
from typing import Any

from gateway import __version__
from gateway.admin import failures
from gateway.admin.advice import explain
from gateway.admin.audits import audits
from gateway.admin.health import health
from gateway.admin.history import RECENT_S, History, Snapshot, rates
from gateway.admin.jobs import jobs
from gateway.admin.state import GatewayState
from gateway.admin.tenants import is_rejection, tenants
from gateway.admin.upstreams import upstream
from gateway.clock import now_ms
from gateway.telemetry.activity import Activity
from gateway.telemetry.metrics import LAGS_S, SIZES, Metrics
from gateway.telemetry.series import Number, Table, quantile

Json = dict[str, Any]

# Health is judged on the shortest of these times that had enough requests, or else on a minute.
_LATEST_S, _ENOUGH_REQUESTS = (5, 10, 20, 40), 10


def stats(gateway: GatewayState) -> Json:
    settings, pipeline, history = gateway.settings, gateway.pipeline, gateway.history
    metrics, now, at_ms = gateway.recorder.metrics, history.now(), now_ms()
    start, recent = history.last(RECENT_S, now)
    listen, has_redis = settings.listen, bool(settings.redis_url)
    if gateway.ready and not listen.port:
        listen = gateway.addresses[0]
    document = {
        "version": __version__,
        "ready": gateway.ready,
        "uptime_s": round(now.at_s - history.began_s),
        "listen": str(listen),
        "tls": bool(settings.tls_cert_file),
        # A model has answered some request.
        "used": bool(metrics.usage.series),
        "adaptive": settings.adaptive,
        "high_latency_ms": settings.high_latency_ms,
        "totals": _totals(metrics, now),
        "recent": _recent(start, now, recent),
        "history": [each | {"ago_s": round(now.at_s - at_s, 1)} for at_s, each in history.seconds],
        "upstreams": [upstream(planner, at_ms) for planner in pipeline.planners.values()],
        "tenants": tenants(gateway, recent, at_ms),
        "audits": audits(pipeline.auditor, metrics, at_ms),
        "jobs": jobs(gateway.jobs) if gateway.jobs else None,
        "not_merged": explain(pipeline.diagnostics, start.alone, at_ms, has_redis=has_redis),
    }
    latest = _latest(history, now, recent)
    return {"health": health(document, latest, is_healthy=gateway.healthy)} | document


def _latest(history: History, now: Snapshot, recent: Activity) -> Activity:
    shorter = (history.last(seconds, now)[1] for seconds in _LATEST_S)
    return next((each for each in shorter if each.requests >= _ENOUGH_REQUESTS), recent)


def _totals(metrics: Metrics, now: Snapshot) -> Json:
    requests, rejections = metrics.requests.series.items(), metrics.rejections.series.items()
    return {
        "requests": now.requests,
        "failed": sum(cell.value for (_, _, status), cell in requests if status[0] == "5"),
        "rejected": sum(cell.value for (_, code), cell in rejections if is_rejection(code)),
        "calls": now.calls,
        "calls_saved": metrics.calls_saved.value,
        "tokens_saved": round(metrics.tokens_saved.value),
        "flushes": _by_label(metrics.flushes),
        "fallbacks": _by_label(metrics.fallbacks),
        "cache": _by_label(metrics.cache_lookups),
    }


def _by_label(table: Table[Number]) -> Json:
    return {value: cell.value for (value,), cell in table.series.items() if cell.value}


def _added(before: Sequence[int], after: Sequence[int]) -> list[int]:
    return [new - old for old, new in zip(before, after, strict=True)]


def _recent(before: Snapshot, after: Snapshot, activity: Activity) -> Json:
    sizes, calls = _added(before.sizes, after.sizes), after.calls - before.calls
    answered = after.answered - before.answered
    lag_s = quantile(0.99, _added(before.lags, after.lags), LAGS_S)
    return rates(before, after, activity) | {
        "seconds": round(after.at_s - before.at_s),
        "requests": activity.requests,
        "failures": failures.listed(activity.failures),
        "answered": answered,
        "calls": calls,
        "requests_per_call": round(answered / calls, 2) if calls else None,
        "mean_batch_size": round((after.carried - before.carried) / calls, 1) if calls else None,
        "batch_sizes": [
            {"from": low + 1, "to": high, "calls": count}
            for low, high, count in zip((0, *SIZES), (*SIZES, None), sizes, strict=True)
        ],
        "loop_lag_p99_ms": None if lag_s is None else round(lag_s * 1000, 1),
    }
