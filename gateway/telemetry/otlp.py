"""The OTLP exporters. They send from daemon threads, which neither requests nor exit wait for."""

import asyncio
import logging
import os
import uuid
from collections.abc import Callable
from functools import cache
from threading import Thread
from typing import TYPE_CHECKING, Protocol

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics, ScopeMetrics
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from gateway import __version__
from gateway.admin.collect import collect
from gateway.telemetry.traces import Tracer

if TYPE_CHECKING:
    from gateway.app import Gateway

_NAME = "batchgate"
_USUAL_INTERVAL_MS = 60_000
# The SDK's 128 is less than a default batch.
_MOST_LINKS = 1024


class Sender(Protocol):
    def finish(self) -> Thread:
        """Starts the last export."""


@cache
def _resource() -> Resource:
    # Replicas that share an instance id would overwrite each other's series.
    ours = {
        "service.name": _NAME,
        "service.version": __version__,
        "service.instance.id": str(uuid.uuid4()),
    }
    return Resource.create(ours).merge(OTELResourceDetector().detect())


def _in_background(work: Callable[[], object]) -> Thread:
    thread = Thread(target=work, daemon=True)
    thread.start()
    return thread


class SpanSender:
    def __init__(self, gateway: "Gateway") -> None:
        # With its queue full, the SDK would make a log record on the loop for every span.
        logging.getLogger("opentelemetry.sdk._shared_internal").setLevel(logging.ERROR)
        self._processor = BatchSpanProcessor(OTLPSpanExporter())
        links = None if os.environ.get("OTEL_SPAN_LINK_COUNT_LIMIT") else _MOST_LINKS
        limits, tracers = SpanLimits(max_links=links), []
        # With no sampler given, the SDK takes that of OTEL_TRACES_SAMPLER.
        for sampler in (None, ALWAYS_ON):
            provider = TracerProvider(
                sampler, _resource(), shutdown_on_exit=False, span_limits=limits
            )
            provider.add_span_processor(self._processor)
            tracers.append(provider.get_tracer(_NAME, __version__))
        gateway.recorder.tracer = Tracer(*tracers)

    def finish(self) -> Thread:
        return _in_background(self._processor.shutdown)


class MetricSender:
    def __init__(self, gateway: "Gateway") -> None:
        self._gateway, self._exporter = gateway, OTLPMetricExporter()
        interval_ms = float(os.environ.get("OTEL_METRIC_EXPORT_INTERVAL") or _USUAL_INTERVAL_MS)
        if not 0 < interval_ms < 2**31:
            raise ValueError("the interval is out of range")
        self._interval_s = interval_ms / 1000
        self._sending: Thread | None = None
        self._timer = asyncio.get_running_loop().call_later(self._interval_s, self._ring)

    def _ring(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._interval_s, self._ring)
        # The sums are cumulative, so a turn that is skipped loses nothing.
        if not (self._sending and self._sending.is_alive()):
            self._sending = self._send()

    def _send(self) -> Thread:
        scope = ScopeMetrics(InstrumentationScope(_NAME, __version__), collect(self._gateway), "")
        data = MetricsData([ResourceMetrics(_resource(), [scope], "")])
        return _in_background(lambda: self._exporter.export(data))

    def finish(self) -> Thread:
        self._timer.cancel()
        return self._send()
