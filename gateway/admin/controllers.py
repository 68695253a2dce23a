"""The adaptive controllers' state, as /stats and /metrics show it."""

from typing import Any

from gateway.pipeline.planner import Planner
from gateway.telemetry.metrics import Metrics

# For each upstream.
_MAX_SHOWN = 20


def controllers(planner: Planner) -> list[dict[str, Any]]:
    """The busiest come first. /stats shows no value from a request, so it names no model."""
    return [
        {"kind": route.kind, "calls": route.controller.calls} | estimates._asdict()
        for route in planner.groups.busiest_routes(_MAX_SHOWN)
        if (estimates := route.controller.estimates)
    ]


def set_gauges(metrics: Metrics, planners: dict[str, Planner]) -> None:
    gauges = metrics.controller
    for table in gauges:
        table.clear()
        table.series.clear()
    for name, planner in planners.items():
        # Where two credentials or prompts share these labels, the busier is set last.
        for route in reversed(planner.groups.busiest_routes(_MAX_SHOWN)):
            if estimates := route.controller.estimates:
                labels = name, route.model, route.kind
                gauges.fixed_cost[labels].value = estimates.fixed_ms / 1000
                gauges.token_cost[labels].value = estimates.token_ms / 1000
                gauges.workers[labels].value = estimates.workers or 0
                gauges.max_calls[labels].value = estimates.max_calls
                gauges.steps_aside[labels].value = int(estimates.steps_aside)
