"""The document at /stats: what the status page shows."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from gateway import __version__
from gateway.admin.advice import explain
from gateway.admin.audits import audits
from gateway.admin.controllers import controllers
from gateway.admin.history import Snapshot
from gateway.admin.jobs import jobs
from gateway.admin.state import GatewayState
from gateway.clock import now_ms
from gateway.telemetry.metrics import LAGS_S, PRIORITIES, SIZES, WAITS_S
from gateway.telemetry.series import Number, Table, quantile, total

Json = dict[str, Any]

_RECENT_S = 60


def stats(gateway: GatewayState) -> Json:
    metrics, history = gateway.recorder.metrics, gateway.history
    now, snapshots = history.now(), list(history.snapshots)
    start = next((each for each in snapshots if now.at_s - each.at_s <= _RECENT_S), snapshots[-1])
    failed = [cell.value for key, cell in metrics.requests.series.items() if key[2][0] == "5"]
    listen, has_redis = gateway.settings.listen, bool(gateway.settings.redis_url)
    if gateway.ready and not listen.port:
        listen = gateway.addresses[0]
    return {
        "version": __version__,
        "ready": gateway.ready,
        "uptime_s": round(now.at_s - history.began_s),
        "listen": str(listen),
        "totals": {
            "requests": now.requests,
            "failed": sum(failed),
            "rejected": total(metrics.rejections),
            "calls": now.calls,
            "calls_saved": metrics.calls_saved.value,
            "tokens_saved": round(metrics.tokens_saved.value),
            "flushes": _by_label(metrics.flushes),
            "fallbacks": _by_label(metrics.fallbacks),
            "cache": _by_label(metrics.cache_lookups),
        },
        "recent": _recent(start, now),
        "history": [
            _between(before, after)
            | {"ago_s": round(now.at_s - after.at_s, 1), "queued": after.queued}
            for before, after in pairwise(snapshots)
        ],
        "upstreams": [_upstream(gateway, name) for name in gateway.pipeline.planners],
        "tenants": _tenants(gateway),
        "audits": audits(gateway.pipeline.auditor, metrics, now_ms()),
        "jobs": jobs(gateway.jobs) if gateway.jobs else None,
        "not_merged": explain(gateway.pipeline.diagnostics, now_ms(), has_redis=has_redis),
    }


def _by_label(table: Table[Number]) -> Json:
    return {value: cell.value for (value,), cell in table.series.items() if cell.value}


def _added(before: Sequence[int], after: Sequence[int]) -> list[int]:
    return [new - old for old, new in zip(before, after, strict=True)]


def _quantile_ms(share: float, counts: Sequence[int], bounds_s: Sequence[float]) -> float | None:
    value_s = quantile(share, counts, bounds_s)
    return None if value_s is None else round(value_s * 1000, 1)


def _between(before: Snapshot, after: Snapshot) -> Json:
    seconds, waits = max(after.at_s - before.at_s, 0.1), _added(before.waits, after.waits)
    return {
        "requests_per_s": round((after.requests - before.requests) / seconds, 2),
        "calls_per_s": round((after.calls - before.calls) / seconds, 2),
        "wait_ms": {f"p{rank}": _quantile_ms(rank / 100, waits, WAITS_S) for rank in (50, 95, 99)},
    }


def _recent(before: Snapshot, after: Snapshot) -> Json:
    sizes, calls = _added(before.sizes, after.sizes), after.calls - before.calls
    return _between(before, after) | {
        "seconds": round(after.at_s - before.at_s),
        "mean_batch_size": round((after.carried - before.carried) / calls, 1) if calls else None,
        "batch_sizes": [
            {"from": low + 1, "to": high, "calls": count}
            for low, high, count in zip((0, *SIZES), (*SIZES, None), sizes, strict=True)
        ],
        "loop_lag_p99_ms": _quantile_ms(0.99, _added(before.lags, after.lags), LAGS_S),
    }


def _upstream(gateway: GatewayState, name: str) -> Json:
    planner = gateway.pipeline.planners[name]
    dispatcher, redis = planner.dispatcher, planner.dispatcher.redis
    return {
        "name": name,
        "url": dispatcher.upstream.shown_url,
        "kind": dispatcher.upstream.profile.kind,
        "in_flight": dispatcher.sender.in_flight,
        "queue": dispatcher.scheduler.state,
        "replicas": redis.replicas if redis else 1,
        "dropped": redis.dropped if redis else 0,
        "controllers": controllers(planner),
    }


def _tenants(gateway: GatewayState) -> list[Json]:
    metrics = gateway.recorder.metrics
    rows: dict[str, Json] = {}

    def row(name: str) -> Json:
        counts = {"input_tokens": 0, "output_tokens": 0, "rejected": 0}
        return rows.setdefault(
            name, {"name": name, "queued": dict.fromkeys(PRIORITIES, 0), **counts}
        )

    for (name, kind), cell in metrics.tokens.series.items():
        row(name)["output_tokens" if kind == "output" else "input_tokens"] += cell.value
    for (name, _), cell in metrics.rejections.series.items():
        row(name)["rejected"] += cell.value
    for (name, priority), count in gateway.history.waiting().items():
        row(name)["queued"][priority] = count
    return sorted(rows.values(), key=lambda row: -row["input_tokens"] - row["output_tokens"])
