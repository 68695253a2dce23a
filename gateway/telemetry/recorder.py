"""The recorder turns records and events into metrics, spans and debug logs."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import structlog
from msgspec.structs import astuple

from gateway.errors import Code
from gateway.telemetry import metrics as names
from gateway.telemetry.activity import WAIT_EDGES_MS, Activity
from gateway.telemetry.metrics import PRIORITIES, Metrics
from gateway.telemetry.records import CLIENT_CLOSED, CallEnd, CallStart, RequestRecord, UsageRecord
from gateway.telemetry.series import shown
from gateway.telemetry.traces import CallSpan, RequestSpan, Tracer

log = structlog.get_logger()

_NO_TENANT = "(unknown)"
_REJECTIONS = {code.name for code in Code if code.status < 500 or code is Code.queue_timeout}
# Where the GenAI conventions' name for a provider is not our name for its kind.
_PROVIDERS = {"azure": "azure.ai.openai", "gemini": "gcp.gemini", "mistral": "mistral_ai"}
_SIZE_CLASSES = ((1, "1"), (4, "2-4"), (16, "5-16"), (64, "17-64"))


def _size_class(size: int) -> str:
    for largest, name in _SIZE_CLASSES:
        if size <= largest:
            return name
    return "65+"


class Recorder:
    def __init__(self, *, debug: bool = False) -> None:
        self.metrics, self.debug = Metrics(), debug
        self.tracer: Tracer | None = None
        self.activity = Activity(self.metrics.tenant)

    def take_activity(self) -> Activity:
        """What has happened since it was last taken."""
        taken, self.activity = self.activity, Activity(self.metrics.tenant)
        return taken

    def request_ended(self, record: RequestRecord) -> None:
        metrics, waited_ms = self.metrics, record.queue_ms
        tenant = self.activity[record.tenant or _NO_TENANT]
        tenant.requests += 1
        if record.status >= 400:
            failure = record.status, record.error
            tenant.failures[failure] = tenant.failures.get(failure, 0) + 1
        if not record.reason:
            if record.error in _REJECTIONS:
                metrics.rejections[record.tenant or _NO_TENANT, record.error].value += 1
            # Leaving out those that waited in vain would flatter the percentiles.
            if record.error == Code.queue_timeout.name:
                waited_ms = waited_ms or record.took_ms
        if record.reason or waited_ms:
            metrics.queue_wait[PRIORITIES[record.priority]].add(waited_ms / 1000)
            self.activity.waits[bisect(WAIT_EDGES_MS, waited_ms)] += 1
            if waited_ms > tenant.longest_wait_ms:
                tenant.longest_wait_ms = waited_ms
        metrics.requests[record.upstream, record.mode, record.status].value += 1
        metrics.request_duration[record.mode].add(record.took_ms / 1000)

    def describe(self, record: RequestRecord, request_id: str, span: RequestSpan | None) -> None:
        """Ends a request's span, and logs the request at debug level."""
        facts: dict[str, Any] = {"request_id": request_id, "upstream": record.upstream}
        if record.tenant:
            facts |= {"tenant": record.tenant, "priority": PRIORITIES[record.priority]}
        facts |= {"mode": str(record.mode), "queue_ms": round(float(record.queue_ms), 1)}
        if record.batch_id:
            facts |= {"batch_id": record.batch_id, "batch_size": record.batch_size}
        if record.reason:
            facts["reason"] = str(record.reason)
        if span:
            span.end(record.status, record.error, facts)
            facts["trace_id"] = span.trace_id
        if self.debug:
            if record.error:
                facts["error"] = record.error
            log.debug("request", **facts, status=record.status, took_ms=round(record.took_ms, 1))

    def used(self, record: UsageRecord) -> None:
        tenant, model, input_tokens, cached_tokens, output_tokens, estimated = astuple(record)
        metrics, source = self.metrics, "estimated" if estimated else "reported"
        if input_tokens > cached_tokens:
            metrics.usage[tenant, model, "input", source].value += input_tokens - cached_tokens
        if cached_tokens:
            metrics.usage[tenant, model, "cached", source].value += cached_tokens
        if output_tokens:
            metrics.usage[tenant, model, "output", source].value += output_tokens
        if input_tokens and not estimated:
            metrics.tokens[tenant, "input"].value += input_tokens
        if output_tokens and not estimated:
            metrics.tokens[tenant, "output"].value += output_tokens

    def call_started(self, start: CallStart, traceparents: Sequence[str]) -> CallSpan | None:
        peer = start.peer
        self.metrics.in_flight[peer.upstream].value += 1
        self.metrics.endpoint_calls[peer.upstream, peer.endpoint].value += 1
        if not self.tracer:
            return None
        attributes: dict[str, Any] = {
            "http.request.method": start.method,
            "server.address": peer.host,
            "server.port": peer.port,
            "batchgate.upstream": peer.upstream,
            "batchgate.endpoint": peer.endpoint,
            "batchgate.mode": str(start.mode),
            "batchgate.batch_id": start.batch_id,
            "batchgate.batch_size": start.size,
        }
        name, model = start.method, shown(start.model)
        if start.operation:
            name, provider = (
                f"{start.operation} {model}".rstrip(),
                _PROVIDERS.get(peer.kind, peer.kind),
            )
            attributes |= {names.OPERATION: start.operation, names.PROVIDER: provider}
            attributes |= {names.MODEL: model} if model else {}
        return self.tracer.call(name, traceparents, attributes)

    def call_ended(self, start: CallStart, end: CallEnd, span: CallSpan | None) -> None:
        metrics, (upstream, kind, host, port, endpoint) = self.metrics, start.peer
        status, took_s = end.status, end.took_ms / 1000
        metrics.in_flight[upstream].value -= 1
        metrics.calls[upstream, start.mode, status].value += 1
        metrics.batch_size[upstream].add(start.size)
        metrics.call_duration[upstream, _size_class(start.size)].add(took_s)
        metrics.calls_saved.value += end.calls_saved
        metrics.tokens_saved.value += end.tokens_saved
        cancelled = status == CLIENT_CLOSED
        error = end.error or ("" if status < 400 else "cancelled" if cancelled else str(status))
        if start.operation:
            labels = (start.operation, _PROVIDERS.get(kind, kind), host, port, start.model)
            metrics.gen_ai_duration[(*labels, error)].add(took_s)
            if end.input_tokens is not None:
                metrics.gen_ai_usage[(*labels, "input")].add(end.input_tokens)
            if end.output_tokens:
                metrics.gen_ai_usage[(*labels, "output")].add(end.output_tokens)
        if span:
            usage = {
                names.INPUT_TOKENS: end.input_tokens,
                names.OUTPUT_TOKENS: end.output_tokens or None,
            }
            span.end(None if end.error or cancelled else status, error, usage)
        if self.debug:
            facts = {
                "upstream": upstream,
                "endpoint": endpoint,
                "mode": str(start.mode),
                "size": start.size,
                "status": status,
            }
            log.debug("call", batch_id=start.batch_id, **facts, took_ms=round(end.took_ms, 1))

    def endpoints_changed(self, is_up: Mapping[tuple[str, str], bool]) -> None:
        """Takes every endpoint, by upstream and label. Those that have gone free their labels."""
        metrics = self.metrics
        calls = {key: metrics.endpoint_calls[key].value for key in metrics.endpoint_calls}
        metrics.endpoint.forget()
        for table in (metrics.endpoint_up, metrics.endpoint_calls):
            table.clear()
            table.series.clear()
        for key, up in is_up.items():
            metrics.endpoint_up[key].value += up
            metrics.endpoint_calls[key].value += calls.get(key, 0)

    def flushed(self, reason: str) -> None:
        self.metrics.flushes[reason].value += 1

    def fell_back(self, reason: str, wasted_calls: int = 0) -> None:
        self.metrics.fallbacks[reason].value += 1
        self.metrics.calls_saved.value -= wasted_calls

    def probed(self) -> None:
        """A keep-warm probe is a call that answers no request."""
        self.metrics.calls_saved.value -= 1

    def audit_called(self, input_tokens: int) -> None:
        """An audit's call answers no request, so it comes off the savings."""
        self.metrics.calls_saved.value -= 1
        self.metrics.tokens_saved.value -= input_tokens

    def audited(self, mode: str, result: str) -> None:
        self.metrics.audits[mode, result].value += 1

    def drifted(self, mode: str) -> None:
        self.metrics.drifts[mode].value += 1

    def timed_out(self, priority: int) -> None:
        self.metrics.queue_timeouts[PRIORITIES[priority]].value += 1

    def over_quota(self, upstream: str, tenant: str, quota: str) -> None:
        self.metrics.quota_timeouts[upstream, tenant, quota].value += 1

    def judged(self, tenant: str, is_met: bool) -> None:
        self.metrics.latency_targets[tenant, "met" if is_met else "missed"].value += 1
        activity = self.activity[tenant]
        activity.met += is_met
        activity.missed += not is_met

    def looked_up(self, hits: int, misses: int, tokens_saved: int) -> None:
        """For one request's items."""
        metrics = self.metrics
        metrics.cache_lookups["hit"].value += hits
        metrics.cache_lookups["miss"].value += misses
        metrics.calls_saved.value += not misses
        metrics.tokens_saved.value += tokens_saved

    def reloaded(self, result: str) -> None:
        self.metrics.config_reloads[result].value += 1
