"""The one send path. It makes a call, merged or not, and returns what happened as a value."""

import structlog

from gateway.apis.usage import UsageReader
from gateway.batching.base import BrokenResult, MergedCall, SplitError
from gateway.batching.usage import Usage, read_usage
from gateway.errors import Code, GatewayError
from gateway.pipeline.accounting import ObservedUsage
from gateway.pipeline.budget import LONG_PASS_BYTES
from gateway.pipeline.call import Call, Result, outcome_of
from gateway.pipeline.learned_limits import SizeRefusal
from gateway.pipeline.reading import announced_bytes, read_body
from gateway.pipeline.redaction import MAX_SHARED_ERROR_BYTES
from gateway.pipeline.refusals import (
    final_unless_temporary,
    judge_error,
    merged_refusal,
    no_response,
)
from gateway.pipeline.request import Request
from gateway.pipeline.response import MAX_HELD_BYTES, Mode, Response
from gateway.pipeline.retry import Cause, Failure
from gateway.pipeline.shared_stream import demultiplex
from gateway.pipeline.streams import Relay, observed_by
from gateway.upstream.client import UpstreamResponse
from gateway.upstream.encodings import decode_body
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.faults import classify
from gateway.upstream.headers import Header, for_rebuilt_body

log = structlog.get_logger()

_PARSED_BYTES = 2**18
# Holding a batch's lone response frees its slot sooner, and shows the size of its rows.
_MAX_OPTIONAL_BYTES = 2**22
# How long a response waits for room. The members of a merged call can still be sent alone.
_MERGED_WAIT_MS, _LONE_WAIT_MS = 5000, 30_000


async def send(endpoint: Endpoint, call: Call, traceparent: str = "") -> Result:
    """Returns when the upstream's response has ended, or has been handed over as a relay."""
    target, source, result = call.target, None, None
    path = target.path
    if call.merged and call.merged.reroute:
        route, mark, query = path.partition("?")
        path = call.merged.reroute(route.removesuffix("/")) + mark + query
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
            result = await _read_merged(call, call.merged, source, endpoint)
        else:
            result = await _read_lone(call, source, endpoint)
        return result
    except GatewayError as error:
        return no_response(call, error, source, idempotent=idempotent)
    finally:
        if source and not (result and result.relay):
            source.close()


def _observe(call: Call, source: UpstreamResponse, decoded: bytes) -> ObservedUsage:
    usage_format = call.target.api.usage
    # The reader looks only at the ends of a large document, whatever its middle would cost.
    if len(decoded) <= _PARSED_BYTES and (usage := read_usage(usage_format.counts_in(decoded))):
        return ObservedUsage(usage)
    reader = UsageReader(usage_format, source.headers)
    reader.feed(decoded)
    return observed_by(reader)


async def _read_lone(call: Call, source: UpstreamResponse, endpoint: Endpoint) -> Result:
    """A request that had the call to itself gets the upstream's own bytes, whatever they say."""
    status = source.status
    response = Response(status, source.relayed_headers)
    result = Result(outcome_of(status), status, source.headers, [response], accepted=status == 200)
    body, claim = source.whole(), None
    is_whole = body is not None
    if body is None and not _may_relay(call):
        body, is_whole, claim = await read_body(call, source, MAX_HELD_BYTES, _LONE_WAIT_MS)
        if not is_whole:
            raise GatewayError(Code.upstream_unreachable, "The upstream's reply is too large.")
    elif body is None and _is_worth_holding(call, status):
        body, is_whole, claim = await read_body(call, source, _MAX_OPTIONAL_BYTES, 0)
    if body is None or not is_whole or call.target.method == "HEAD":
        response.stream = result.relay = Relay(source, call.target.api.usage, body or b"", claim)
        if call.inputs and "Content-Encoding" not in source.headers:
            result.response_bytes = announced_bytes(source)
        if status >= 400:
            judge_error(result, endpoint, b"")
        return result
    response.body = body
    if status < 300:
        if call.target.api.runs_model:
            decoded = _decoded(source, body)
            result.observations, result.response_bytes = (
                [_observe(call, source, decoded)],
                len(decoded),
            )
        return result
    text = _decoded(source, body)[:_PARSED_BYTES]
    judge_error(result, endpoint, text)
    fault = classify(status, text, endpoint.profile)
    result.responses, result.failure = (), final_unless_temporary(call, source, fault, response)
    return result


def _is_worth_holding(call: Call, status: int) -> bool:
    if status == 429 or (status >= 400 and call.holds_errors):
        return True
    return bool(call.inputs) and not call.inputs[0].stream


def _may_relay(call: Call) -> bool:
    """Whether the response may be handed over before it has ended."""
    request = call.requests[0]
    return isinstance(request, Request) and not request.buffered


async def _read_merged(
    call: Call, merged: MergedCall, source: UpstreamResponse, endpoint: Endpoint
) -> Result:
    result = Result(outcome_of(source.status), source.status, source.headers)
    profile = endpoint.profile
    if source.status != 200:
        body = await source.read_some(MAX_SHARED_ERROR_BYTES)
        result.failure, result.size_refusal = merged_refusal(call, merged, source, body, profile)
        judge_error(result, endpoint, source.decoded(body))
        return result
    try:
        if call.pipes:
            for pipe, request in zip(call.pipes, call.requests, strict=True):
                if isinstance(request, Request) and request.claim:
                    pipe.claim = request.claim.another()
            await demultiplex(call, merged, source, profile, result)
        else:
            _split(call, merged, source, await _read_to_split(call, source), result)
    except SplitError as error:
        log.warning("unsplittable_reply", batch_id=call.batch_id, problem=str(error))
        if call.mode is Mode.NATIVE and not isinstance(error, BrokenResult):
            result.size_refusal = SizeRefusal(doubtful=True)
    streamed = call.pipes and all(pipe.opened or pipe.ended for pipe in call.pipes)
    if not (streamed or (result.responses and all(result.responses))):
        result.failure = Failure(Cause.UNUSABLE, Response.of(GatewayError(Code.upstream_error)))
    return result


async def _read_to_split(call: Call, source: UpstreamResponse) -> bytes:
    body = source.whole()
    if body is None:
        body, is_whole, claim = await read_body(call, source, MAX_HELD_BYTES, _MERGED_WAIT_MS)
        if max(len(body), announced_bytes(source)) > MAX_HELD_BYTES:
            raise SplitError("the reply is too large")
        if not is_whole:
            raise BrokenResult("there is no room for the reply")
        if claim and len(body) > LONG_PASS_BYTES:
            await claim.budget.take_turn()
    return _decoded(source, body)


def _decoded(source: UpstreamResponse, raw: bytes) -> bytes:
    """b"" if it cannot be read."""
    decoded = decode_body(raw, source.headers.get("Content-Encoding", ""), MAX_HELD_BYTES)
    return decoded if decoded is not None and len(decoded) <= MAX_HELD_BYTES else b""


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
