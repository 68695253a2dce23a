"""Recording upstream calls: their metrics, what they saved, and their spans."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import structlog

from gateway.clock import now_ms
from gateway.config.file import Upstream
from gateway.errors import GatewayError
from gateway.pipeline.member import Member
from gateway.pipeline.request import Request, Response
from gateway.pipeline.savings import saved_by_composite
from gateway.telemetry import metrics as names
from gateway.telemetry.recorder import LEFT, Recorder
from gateway.telemetry.series import shown
from gateway.telemetry.traces import CallSpan, operation_of
from gateway.upstream.client import join_url
from gateway.upstream.headers import Header

if TYPE_CHECKING:
    from gateway.pipeline.groups import MergeableGroup

log = structlog.get_logger()

# Where the GenAI conventions' name for a provider is not our name for its kind.
_PROVIDERS = {"azure": "azure.ai.openai", "gemini": "gcp.gemini", "mistral": "mistral_ai"}
_SIZE_CLASSES = ((1, "1"), (4, "2-4"), (16, "5-16"), (64, "17-64"))


def _size_class(size: int) -> str:
    for most, name in _SIZE_CLASSES:
        if size <= most:
            return name
    return "65+"


class Calls:
    """Makes the records of one upstream's calls."""

    def __init__(self, recorder: Recorder, upstream: Upstream) -> None:
        self.recorder, self.name = recorder, upstream.name
        url, kind = join_url(upstream.url, "/"), upstream.profile.kind
        self.peer = _PROVIDERS.get(kind, kind), url.host or "", url.port or 0
        self.in_flight = recorder.metrics.in_flight[upstream.name]

    def of_batch(
        self, batch_id: str, family: "MergeableGroup", members: Sequence[Member]
    ) -> "CallRecord":
        record = CallRecord(self, batch_id, family.route.url.raw_path, family.model, members)
        if len(members) > 1:
            record.mode = family.form.mode
        if self.recorder.tracer:
            record.trace(self.recorder, [member.waiter.trace for member in members])
        return record

    def of_request(self, reply: Response, request: Request) -> "CallRecord":
        path = request.route.url.raw_path if request.method == "POST" else ""
        record = CallRecord(self, reply.batch_id, path, request.model, ())
        record.put_off = reply.reason == "warm"
        if self.recorder.tracer:
            record.trace(self.recorder, [request.trace], request.method)
        return record


class CallRecord:
    """One call. Whoever makes it sets `status` and `tokens` as they are known, and must end it."""

    __slots__ = (
        *("_batch_id", "_began_ms", "_body_bytes", "_calls", "_error", "_members", "_model"),
        *("_operation", "_span", "mode", "put_off", "status", "tokens"),
    )

    def __init__(
        self, calls: Calls, batch_id: str, path: str, model: str, members: Sequence[Member]
    ) -> None:
        self._calls, self._batch_id, self._members, self._model = calls, batch_id, members, model
        self._operation, self._began_ms = operation_of(path), now_ms()
        self._span: CallSpan | None = None
        self._body_bytes, self._error = 0, ""
        self.mode, self.status = "direct", LEFT
        # It settles no request: they will be sent again, or there were none.
        self.put_off = False
        # Each member's input and output.
        self.tokens: Sequence[tuple[int | None, int]] = ()
        calls.in_flight.value += 1

    def trace(self, recorder: Recorder, traces: Sequence[str], method: str = "POST") -> None:
        calls, model = self._calls, shown(self._model)
        provider, host, port = calls.peer
        attributes: dict[str, Any] = {
            "http.request.method": method,
            "server.address": host,
            "server.port": port,
            "batchgate.upstream": calls.name,
            "batchgate.mode": self.mode,
            "batchgate.batch_id": self._batch_id,
            "batchgate.batch_size": len(traces),
        }
        name = method
        if self._operation:
            name = f"{self._operation} {model}".rstrip()
            attributes |= {names.OPERATION: self._operation, names.PROVIDER: provider}
            attributes |= {names.MODEL: model} if model else {}
        self._span = recorder.tracer.call(name, traces, attributes) if recorder.tracer else None

    def sending(self, headers: list[Header], body: bytes) -> list[Header]:
        """The headers to send: these, with the call's own trace context if it has one."""
        self._body_bytes = len(body)
        return self._span.propagate(headers) if self._span else headers

    def failed(self, error: GatewayError) -> None:
        self.status, self._error = error.status, error.code.name

    def end(self) -> None:
        calls, size, status = self._calls, len(self._members) or 1, self.status
        metrics, took_s = calls.recorder.metrics, (now_ms() - self._began_ms) / 1000
        calls.in_flight.value -= 1
        metrics.calls[calls.name, self.mode, status].value += 1
        metrics.batch_size[calls.name].add(size)
        metrics.call_duration[calls.name, _size_class(size)].add(took_s)
        given, made = self._usage()
        error = self._error or ("" if status < 400 else "cancelled" if status == LEFT else status)
        if self._operation:
            about = (self._operation, *calls.peer, self._model)
            metrics.gen_ai_duration[(*about, error)].add(took_s)
            if given is not None:
                metrics.gen_ai_usage[(*about, "input")].add(given)
            if made:
                metrics.gen_ai_usage[(*about, "output")].add(made)
        if self.put_off:
            metrics.calls_saved.value -= 1
        elif size > 1:
            self._count_merged(given)
        if self._span:
            usage = {names.INPUT_TOKENS: given, names.OUTPUT_TOKENS: made or None}
            self._span.end(None if self._error or status == LEFT else status, str(error), usage)
        if calls.recorder.debug:
            facts = {"upstream": calls.name, "mode": self.mode, "size": size, "status": status}
            log.debug("call", batch_id=self._batch_id, **facts, took_ms=round(took_s * 1000, 1))

    def _usage(self) -> tuple[int | None, int]:
        given, made = None, 0
        for each_given, each_made in self.tokens:
            made += each_made
            if each_given is not None:
                given = (given or 0) + each_given
        return given, made

    def _count_merged(self, given: int | None) -> None:
        metrics, members = self._calls.recorder.metrics, self._members
        answered = [member.job for member in members if member.status == 200]
        # A call that failed for good, or that everyone left, saved nothing and wasted nothing.
        if answered or not all(member.done for member in members):
            metrics.calls_saved.value += len(answered) - 1
            if self.status == 200 and self.mode == "composite":
                metrics.tokens_saved.value += saved_by_composite(answered, self._body_bytes, given)
            elif self.status == 200 and not answered:
                metrics.tokens_saved.value -= given or sum(sum(m.job.sizes) for m in members)
        # A shared stream's usage comes after its members' own streams have ended.
        if members[0].job.stream:
            for member, counts in zip(members, self.tokens, strict=False):
                for kind, count in zip(("input", "output"), counts, strict=True):
                    if count and member.waiter.terms:
                        metrics.tokens[member.waiter.terms.tenant, kind].value += count
