"""The one send path. It makes a call, merged or not, and returns what happened as a value."""

import time
from collections.abc import Mapping, Sequence

import msgspec
import structlog

from gateway.apis.usage import UsageReader
from gateway.batching.base import BatchInput, MergedCall, SplitError, StreamChunk
from gateway.batching.usage import Usage, read_usage
from gateway.config.profiles import Profile
from gateway.errors import Code, GatewayError
from gateway.pipeline.accounting import CallOutcome, ObservedUsage, Payer
from gateway.pipeline.learned_limits import SizeRefusal, size_refusal
from gateway.pipeline.pacing import DEFAULT_PAUSE_MS
from gateway.pipeline.redaction import MAX_SHARED_ERROR_BYTES, redacted, shareable
from gateway.pipeline.response import Mode, Response
from gateway.pipeline.retry import Cause, Failure
from gateway.pipeline.streams import Pipe, Relay, observed_by
from gateway.pipeline.target import Target
from gateway.scheduling.adaptive.controller import Controller
from gateway.scheduling.adaptive.latency import Sample
from gateway.scheduling.model import Permit
from gateway.upstream.client import Body, UpstreamResponse, is_drop
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.faults import OUTAGE_STATUSES, Fault, classify, retry_after_ms
from gateway.upstream.headers import Header, for_rebuilt_body

log = structlog.get_logger()

# An upstream too old to have a batch route answers as it would for any unknown path.
_NO_SUCH_ROUTE = (404, 405, 501)


class Call(msgspec.Struct):
    """One HTTP request to an upstream. A request that passes through is a call of one."""

    batch_id: str
    target: Target
    model: str
    requests: Sequence[Payer]
    # Beyond the target's own.
    headers: Sequence[Header]
    body: Body
    # One for each request, unless no batcher took it.
    inputs: Sequence[BatchInput] = ()
    # Set when it carries several requests.
    merged: MergedCall | None = None
    mode: Mode = Mode.DIRECT
    # One for each request of a merged stream.
    pipes: Sequence[Pipe] = ()
    # A lone request's response may be handed over before it has ended.
    relay: bool = False
    # The longest pause after a 429 that its requests would wait out. Negative: none.
    max_pause_ms: float = -1
    # None where no limit applies.
    permit: Permit | None = None
    # The adaptive controller that is to learn from it, and then what it learned.
    controller: Controller | None = None
    sample: Sample | None = None


class Result(msgspec.Struct):
    outcome: CallOutcome
    # The upstream's. The status is 0 if it sent none.
    status: int = 0
    headers: Mapping[str, str] = {}
    # For each request, its response or None. Empty if the call answered none of them.
    responses: Sequence[Response | None] = ()
    # Why the others have none.
    failure: Failure | None = None
    # The upstream took a call of this size and answered it, or refused it perhaps for its size.
    accepted: bool = False
    size_refusal: SizeRefusal | None = None
    # Usage: for each request, and for the whole call if that has not been divided among them.
    observations: Sequence[ObservedUsage] = ()
    total: Usage | None = None
    # The call goes on until this is closed.
    relay: Relay | None = None
    response_bytes: int = 0


async def send(endpoint: Endpoint, call: Call, traceparent: str = "") -> Result:
    """Returns when the upstream's response has ended, or has been handed over as a relay."""
    target, source, result = call.target, None, None
    path = target.path
    if call.merged and call.merged.path_suffix:
        route, mark, query = path.partition("?")
        path = route.removesuffix("/") + call.merged.path_suffix + mark + query
    url = endpoint.url.join(path)
    headers = endpoint.authorised(target.api, (*target.headers, *call.headers))
    if traceparent:
        headers = [each for each in headers if each[0].lower() != "traceparent"]
        headers.append(("traceparent", traceparent))
    # An upload cannot be read a second time.
    native = target.api.native
    idempotent = native is not None and native.idempotent and isinstance(call.body, bytes)
    try:
        source = await endpoint.client.send(
            target.method, url, headers, call.body, idempotent=idempotent
        )
        if call.merged:
            result = await _read_merged(call, call.merged, source, endpoint.profile)
        else:
            result = await _read_lone(call, source, endpoint.profile)
        return result
    except GatewayError as error:
        return _failed(call, error, source, idempotent=idempotent)
    finally:
        if source and not (result and result.relay):
            source.close()


def _outcome_of(status: int) -> CallOutcome:
    if status < 300:
        return CallOutcome.PROCESSED
    return CallOutcome.RATE_LIMITED if status == 429 else CallOutcome.REFUSED


def _failed(
    call: Call, error: GatewayError, source: UpstreamResponse | None, *, idempotent: bool
) -> Result:
    if call.inputs:
        log.warning("call_failed", batch_id=call.batch_id, error=error.code.name)
    # One item may be what brings the connection down.
    may_retry = call.merged and idempotent and source is None and is_drop(error.__cause__)
    failure = Failure(Cause.OUTAGE if may_retry else Cause.FINAL, Response.of(error))
    if source:
        return Result(_outcome_of(source.status), source.status, failure=failure)
    unreachable = error.code is Code.upstream_unreachable
    return Result(CallOutcome.REFUSED if unreachable else CallOutcome.UNKNOWN, failure=failure)


def _observe(call: Call, source: UpstreamResponse, decoded: bytes) -> ObservedUsage:
    usage_format = call.target.api.usage
    if usage := read_usage(usage_format.counts_in(decoded)):
        return ObservedUsage(usage)
    reader = UsageReader(usage_format, source.headers)
    reader.feed(decoded)
    return observed_by(reader)


async def _read_lone(call: Call, source: UpstreamResponse, profile: Profile) -> Result:
    """A request that had the call to itself gets the upstream's own bytes, whatever they say."""
    status = source.status
    response = Response(status, source.relayed_headers)
    result = Result(_outcome_of(status), status, source.headers, [response], accepted=status == 200)
    body = source.whole() if call.relay and status != 429 else await source.read_all()
    if body is None or call.target.method == "HEAD":
        response.stream = result.relay = Relay(source, call.target.api.usage)
        return result
    response.body = body
    if status < 300:
        if call.target.api.runs_model:
            decoded = source.decoded(body)
            result.observations, result.response_bytes = (
                [_observe(call, source, decoded)],
                len(decoded),
            )
        return result
    fault = classify(status, source.decoded(body), profile)
    result.responses, result.failure = (), _final_unless_temporary(call, source, fault, response)
    return result


def _final_unless_temporary(
    call: Call, source: UpstreamResponse, fault: Fault, response: Response
) -> Failure:
    if fault is Fault.RATE:
        pause_ms = retry_after_ms(source.headers, time.time())
        pause_ms = DEFAULT_PAUSE_MS if pause_ms is None else pause_ms
        if pause_ms <= call.max_pause_ms:
            log.info("paused", batch_id=call.batch_id, pause_ms=round(pause_ms))
            return Failure(Cause.RATE_LIMITED, response, pause_ms)
    elif response.status == 429 and not response.header("x-should-retry"):
        # SDKs retry every 429, but this one would only be refused again.
        response.headers = [*response.headers, ("X-Should-Retry", "false")]
    return Failure(Cause.FINAL, response)


async def _read_merged(
    call: Call, merged: MergedCall, source: UpstreamResponse, profile: Profile
) -> Result:
    result = Result(_outcome_of(source.status), source.status, source.headers)
    if source.status != 200:
        body = await source.read_some(MAX_SHARED_ERROR_BYTES)
        result.failure, result.size_refusal = _refusal(call, merged, source, body, profile)
        return result
    try:
        if call.pipes:
            await _demultiplex(call, merged, source, profile, result)
        else:
            _split(call, merged, source, source.decoded(await source.read_all()), result)
    except SplitError as error:
        log.warning("unsplittable_reply", batch_id=call.batch_id, problem=str(error))
        if call.mode is Mode.NATIVE:
            result.size_refusal = SizeRefusal()
    streamed = call.pipes and all(pipe.opened or pipe.ended for pipe in call.pipes)
    if not (streamed or (result.responses and all(result.responses))):
        result.failure = Failure(Cause.UNUSABLE, Response.of(GatewayError(Code.upstream_error)))
    return result


def _split(
    call: Call, merged: MergedCall, source: UpstreamResponse, body: bytes, result: Result
) -> None:
    try:
        parts = merged.split(body, source.headers)
    except SplitError:
        # It is paid for all the same.
        result.total = _observe(call, source, body).reported
        raise
    shared = for_rebuilt_body(source.relayed_headers)
    result.accepted, result.response_bytes = True, len(body)
    result.responses = [
        Response(200, _replacing(shared, part.headers), part.body) if part else None
        for part in parts
    ]
    # The shares of those who were answered add up to the whole call's usage.
    unanswered = ObservedUsage(Usage() if any(part and part.usage for part in parts) else None)
    result.observations = [ObservedUsage(part.usage) if part else unanswered for part in parts]


def _replacing(headers: list[Header], own: tuple[Header, ...]) -> list[Header]:
    if not own:
        return headers
    names = {name for name, _ in own}
    return [*(header for header in headers if header[0].lower() not in names), *own]


async def _demultiplex(
    call: Call, merged: MergedCall, source: UpstreamResponse, profile: Profile, result: Result
) -> None:
    demux, pipes = merged.demux(), call.pipes
    reader = UsageReader(call.target.api.usage, source.headers)
    headers = for_rebuilt_body(source.relayed_headers)

    def write(chunks: list[StreamChunk]) -> None:
        for member, data, last in chunks:
            pipes[member].write(headers, data, last=last)

    try:
        while chunk := await source.read():
            reader.feed(chunk)
            write(demux.feed(chunk))
            # With every stream ended there is only the usage left to read. But the upstream
            # should not go on writing for callers who have gone.
            if any(pipe.abandoned for pipe in pipes) and all(pipe.ended for pipe in pipes):
                return
        write(demux.end())
    finally:
        for pipe in pipes:
            if pipe.opened:
                pipe.abort()
    result.accepted, result.total = True, None if profile.choice_usage else reader.finish()


def _refusal(
    call: Call, merged: MergedCall, source: UpstreamResponse, body: bytes, profile: Profile
) -> tuple[Failure, SizeRefusal | None]:
    status, text = source.status, source.decoded(body)
    fault, error = classify(status, text, profile), Response(status, source.relayed_headers, body)
    log.info("merged_call_refused", batch_id=call.batch_id, status=status, fault=fault.name.lower())
    may_be_an_item = fault in (Fault.CONTENT, Fault.SERVER)
    if may_be_an_item and merged.refuses_optional_fields(status, text):
        return Failure(Cause.OPTION, redacted(error)), None
    if status < 300 or (merged.path_suffix and status in _NO_SUCH_ROUTE):
        return Failure(Cause.UNUSABLE, redacted(error)), SizeRefusal()
    if may_be_an_item:
        cause = Cause.CONTENT if fault is Fault.CONTENT else Cause.SERVER
        cause = Cause.OUTAGE if status in OUTAGE_STATUSES else cause
        return Failure(cause, redacted(error)), size_refusal(status, text)
    response = shareable(error, (item for each in call.inputs for item in each.items))
    if response is None and fault is not Fault.RATE:
        return Failure(Cause.CONTENT, redacted(error)), None
    return _final_unless_temporary(call, source, fault, response or redacted(error)), None
