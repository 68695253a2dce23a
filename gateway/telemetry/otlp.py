"""The OTLP exporters. They send from daemon threads, which neither requests nor exit wait for."""

import asyncio
import logging
import os
import uuid
from collections.abc import Callable
from functools import cache
from threading import Thread

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics.export import Metric, MetricsData, ResourceMetrics, ScopeMetrics
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from gateway import __version__
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.traces import Tracer

_NAME = "batchgate"
_USUAL_INTERVAL_MS = 60_000
# The SDK's 128 is less than a default batch.
_MAX_LINKS = 1024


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
    def __init__(self, recorder: Recorder) -> None:
        # With its queue full, the SDK would make a log record on the loop for every span.
        logging.getLogger("opentelemetry.sdk._shared_internal").setLevel(logging.ERROR)
        self._processor = BatchSpanProcessor(OTLPSpanExporter())
        links = None if os.environ.get("OTEL_SPAN_LINK_COUNT_LIMIT") else _MAX_LINKS
        limits, tracers = SpanLimits(max_links=links), []
        # With no sampler given, the SDK takes that of OTEL_TRACES_SAMPLER.
        for sampler in (None, ALWAYS_ON):
            provider = TracerProvider(
                sampler, _resource(), shutdown_on_exit=False, span_limits=limits
            )
            provider.add_span_processor(self._processor)
            tracers.append(provider.get_tracer(_NAME, __version__))
        recorder.tracer = Tracer(*tracers)

    def finish(self) -> Thread:
        return _in_background(self._processor.shutdown)


class MetricSender:
    def __init__(self, collect: Callable[[], list[Metric]]) -> None:
        self._collect, self._exporter = collect, OTLPMetricExporter()
        interval_ms = float(os.environ.get("OTEL_METRIC_EXPORT_INTERVAL") or _USUAL_INTERVAL_MS)
        if not 0 < interval_ms < 2**31:
            raise ValueError("the interval is out of range")
        self._interval_s = interval_ms / 1000
        self._sending: Thread | None = None
        self._timer = asyncio.get_running_loop().call_later(self._interval_s, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._interval_s, self._on_timer)
        # The sums are cumulative, so an export that is skipped loses nothing.
        if not (self._sending and self._sending.is_alive()):
            self._sending = self._send()

    def _send(self) -> Thread:
        scope = ScopeMetrics(InstrumentationScope(_NAME, __version__), self._collect(), "")
        data = MetricsData([ResourceMetrics(_resource(), [scope], "")])
        return _in_background(lambda: self._exporter.export(data))

    def finish(self) -> Thread:
        self._timer.cancel()
        return self._send()
