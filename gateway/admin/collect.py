"""The metrics as OpenTelemetry's data, made when they are scraped or exported."""

import time
from typing import Any

from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    Gauge,
    Histogram,
    HistogramDataPoint,
    Metric,
    NumberDataPoint,
    Sum,
)

from gateway.admin.controllers import set_gauges
from gateway.admin.state import GatewayState
from gateway.config.settings import MB
from gateway.telemetry.logs import dropped_lines
from gateway.telemetry.series import Table

_CUMULATIVE = AggregationTemporality.CUMULATIVE


def collect(gateway: GatewayState) -> list[Metric]:
    """A copy that another thread may read. Call it on the gateway's loop."""
    _read_states(gateway)
    metrics, now_ns = gateway.recorder.metrics, time.time_ns()
    return [
        Metric(table.name, table.about, table.unit, _data(table, metrics.began_ns, now_ns))
        for table in metrics.tables
        if table.series
    ]


def _read_states(gateway: GatewayState) -> None:
    metrics = gateway.recorder.metrics
    metrics.held[()].value = gateway.pipeline.admission.held_bytes
    metrics.budget_used[()].value = gateway.pipeline.budget.used_bytes
    metrics.budget_limit[()].value = gateway.pipeline.budget.max_bytes
    if gateway.jobs:
        metrics.job_store_limit[()].value = int(gateway.settings.job_store_mb * MB)
    metrics.logs_dropped[()].value = dropped_lines()
    set_gauges(metrics, gateway.pipeline.planners)
    for cell in metrics.queue_depth.series.values():
        cell.value = 0
    for flow, count in (gateway.history.waiting() or {("default", "normal"): 0}).items():
        metrics.queue_depth[flow].value += count
    # An upstream that has left the config must not go on reporting its last state.
    for table in (metrics.redis_up, metrics.redis_replicas, metrics.redis_dropped):
        table.clear()
        table.series.clear()
    for name, planner in gateway.pipeline.planners.items():
        if redis := planner.dispatcher.redis:
            metrics.redis_up[name].value = int(redis.state == "shared")
            metrics.redis_replicas[name].value = redis.replicas
            metrics.redis_dropped[name].value += redis.dropped


def _data(table: Table[Any], began_ns: int, now_ns: int) -> Sum | Gauge | Histogram:
    rows = [(_attributes(table, values), cell) for values, cell in table.series.items()]
    if table.kind == "histogram":
        return Histogram(
            [
                HistogramDataPoint(
                    *(attributes, began_ns, now_ns, sum(cell.counts), cell.sum),
                    *(tuple(cell.counts), cell.bounds, None, None),
                )
                for attributes, cell in rows
            ],
            _CUMULATIVE,
        )
    digits = 9 if table.unit == "s" else None
    points = [
        NumberDataPoint(each, began_ns, now_ns, round(cell.value, digits)) for each, cell in rows
    ]
    return Sum(points, _CUMULATIVE, True) if table.kind == "counter" else Gauge(points)


def _attributes(table: Table[Any], values: tuple[str, ...]) -> dict[str, str | int]:
    return {
        label.name: int(value) if label.name == "server.port" and value.isdecimal() else value
        for label, value in zip(table.labels, values, strict=True)
        if value
    }
