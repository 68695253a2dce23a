"""Spans for requests and calls. A gateway with no exporter has no Tracer, and makes none."""

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanContext, SpanKind, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_W3C = TraceContextTextMapPropagator()


def _traceparent(span: Span) -> str:
    context = span.get_span_context()
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"


def _context(traceparent: str) -> SpanContext | None:
    try:
        _, trace_id, span_id, flags = (int(part, 16) for part in traceparent.split("-"))
    except ValueError:
        return None
    return SpanContext(trace_id, span_id, False, TraceFlags(flags))


def _end(span: Span, status: int | None, error: str, attributes: dict[str, Any]) -> None:
    if status:
        attributes["http.response.status_code"] = status
    if error:
        attributes["error.type"] = error
        span.set_status(StatusCode.ERROR)
    span.set_attributes(attributes)
    span.end()


class RequestSpan:
    __slots__ = ("_span", "sampled", "traceparent")

    def __init__(self, span: Span) -> None:
        self._span, self.sampled, self.traceparent = span, span.is_recording(), _traceparent(span)

    @property
    def trace_id(self) -> str:
        return self.traceparent[3:35]

    def end(self, status: int, error: str, facts: Mapping[str, Any]) -> None:
        attributes = {f"batchgate.{name}": value for name, value in facts.items()}
        if error:
            attributes["batchgate.error"] = error
        # To a server, a 4xx is the caller's error.
        _end(self._span, status, (error or str(status)) if status >= 500 else "", attributes)


class CallSpan:
    __slots__ = ("_span", "traceparent")

    def __init__(self, span: Span) -> None:
        self._span, self.traceparent = span, _traceparent(span)

    def end(self, status: int | None, error: str, counts: Mapping[str, int | None]) -> None:
        _end(self._span, status, error, {name: n for name, n in counts.items() if n is not None})


class Tracer:
    def __init__(self, sampling: trace.Tracer, always: trace.Tracer) -> None:
        """The sampler judges requests. A call is recorded exactly when one of its members is."""
        self._sampling, self._always = sampling, always

    def request(self, method: str, route: str, headers: Mapping[str, str]) -> RequestSpan:
        """`route` is a known ending, or "". The rest of a path is the caller's own text."""
        method = method if method in _METHODS else "_OTHER"
        parent = Context()
        if "traceparent" in headers:
            carrier = {name: headers.get(name, "") for name in ("traceparent", "tracestate")}
            parent = _W3C.extract({name: text for name, text in carrier.items() if text}, parent)
        attributes = {"http.request.method": method} | ({"http.route": route} if route else {})
        name = f"{method if method in _METHODS else 'HTTP'} {route}".rstrip()
        return RequestSpan(self._sampling.start_span(name, parent, SpanKind.SERVER, attributes))

    def call(
        self, name: str, members: Sequence[str], attributes: dict[str, Any]
    ) -> CallSpan | None:
        """`members` are the traceparents of its requests, wherever they came in."""
        contexts = [context for member in members if (context := _context(member))]
        sampled = [context for context in contexts if context.trace_flags.sampled]
        if len(members) == len(contexts) == 1:
            own = trace.NonRecordingSpan(contexts[0])
            if not sampled:
                return CallSpan(own)
            parent = trace.set_span_in_context(own, Context())
            return CallSpan(self._always.start_span(name, parent, SpanKind.CLIENT, attributes))
        if not sampled:
            return None
        # A trace of its own, so that the upstream is not told one member's trace for all.
        links = [Link(context) for context in sampled]
        return CallSpan(
            self._always.start_span(name, Context(), SpanKind.CLIENT, attributes, links)
        )
