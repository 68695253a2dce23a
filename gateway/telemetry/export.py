"""Sending traces and metrics over OTLP, if the standard OTEL_* variables ask for it."""

import asyncio
import os
from collections.abc import Callable, Mapping
from threading import Thread

import structlog
from opentelemetry.sdk.metrics.export import Metric

from gateway.telemetry.recorder import Recorder

log = structlog.get_logger()

_PROTOCOL = "http/protobuf"
_LAST_EXPORT_S = 1.5


def is_wanted(signal: str, environ: Mapping[str, str]) -> bool:
    """`signal` is TRACES or METRICS. Warns of what is asked for and cannot be done."""

    def first(*names: str) -> tuple[str, str]:
        found = ((name, environ.get(name, "").strip().lower()) for name in names)
        return next((pair for pair in found if pair[1]), ("", ""))

    if first("OTEL_SDK_DISABLED")[1] == "true":
        return False
    name, listed = first(f"OTEL_{signal}_EXPORTER")
    exporters = {each.strip() for each in listed.split(",")} - {""}
    # /metrics is always served.
    if exporters - {"otlp", "none", "prometheus"}:
        log.warning("setting", problem=f"{name}={listed} is not supported: it must be otlp or none")
    _, endpoint = first(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    if not ("otlp" in exporters if exporters else endpoint):
        return False
    name, protocol = first(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in ("", _PROTOCOL):
        log.warning(
            "setting",
            problem=f"{name}={protocol} is not supported, so no {signal.lower()} are exported: "
            f"set it to {_PROTOCOL}, and use the collector's HTTP port (usually 4318)",
        )
        return False
    return True


class Export:
    """The SDK reads the process's own environment, so this does too."""

    def __init__(self, recorder: Recorder, collect: Callable[[], list[Metric]]) -> None:
        self._recorder, self._collect = recorder, collect
        # Each starts an exporter's last export.
        self._finishers: list[Callable[[], Thread]] = []

    def start(self) -> None:
        for signal in ("TRACES", "METRICS"):
            if not is_wanted(signal, os.environ):
                continue
            # Not at the top: most gateways export nothing, and need not hold protobuf in memory.
            from gateway.telemetry import otlp

            try:
                if signal == "TRACES":
                    self._finishers.append(otlp.SpanSender(self._recorder).finish)
                else:
                    self._finishers.append(otlp.MetricSender(self._collect).finish)
            except Exception:
                problem = f"an OTEL_* variable is not valid, so no {signal.lower()} are exported"
                log.warning("setting", problem=problem, exc_info=True)
            else:
                log.info("exporting", signal=signal.lower())

    async def stop(self) -> None:
        """Sends what is left, unless the collector is slow to take it."""
        finishers, self._finishers = self._finishers, []
        threads = [finish() for finish in finishers]
        deadline_s = asyncio.get_running_loop().time() + _LAST_EXPORT_S
        for thread in threads:
            await asyncio.to_thread(thread.join, deadline_s - asyncio.get_running_loop().time())
