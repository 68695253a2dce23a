"""Classifying a call that failed: why, and what its members may be told."""

import time
from collections.abc import Mapping

import structlog

from gateway.batching.base import MergedCall
from gateway.config.profiles import Profile
from gateway.errors import Code, GatewayError, NeverSent
from gateway.pipeline.accounting import CallOutcome
from gateway.pipeline.call import Call, Result, outcome_of
from gateway.pipeline.learned_limits import SizeRefusal, size_refusal
from gateway.pipeline.pacing import DEFAULT_PAUSE_MS
from gateway.pipeline.redaction import MAX_SHARED_ERROR_BYTES, redacted, shareable
from gateway.pipeline.response import Response
from gateway.pipeline.retry import Cause, Failure
from gateway.upstream.client import UpstreamResponse, is_drop
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.faults import (
    OUTAGE_STATUSES,
    Fault,
    Verdict,
    classify,
    is_bad_key,
    judge,
    retry_after_ms,
)

log = structlog.get_logger()


def no_response(
    call: Call, error: GatewayError, source: UpstreamResponse | None, *, idempotent: bool
) -> Result:
    if call.inputs:
        log.warning("call_failed", batch_id=call.batch_id, error=error.code.name)
    cause = Cause.FINAL
    if call.merged and error.code is Code.upstream_timeout:
        cause = Cause.TIMEOUT
    elif call.merged and idempotent and source is None and is_drop(error.__cause__):
        # One item may be what brings the connection down.
        cause = Cause.OUTAGE
    verdict = _verdict_without_response(call, error)
    if verdict is Verdict.NEVER_SENT and call.was_sent:
        error = GatewayError(Code.upstream_unreachable)
    failure = Failure(cause, Response.of(_refused_upload(error) or error))
    if source:
        return Result(outcome_of(source.status), source.status, failure=failure, verdict=verdict)
    refused = error.code in (Code.upstream_unreachable, Code.queue_full)
    outcome = CallOutcome.REFUSED if refused else CallOutcome.UNKNOWN
    return Result(outcome, failure=failure, verdict=verdict)


def _verdict_without_response(call: Call, error: GatewayError) -> Verdict:
    if isinstance(error, NeverSent):
        return Verdict.NEVER_SENT
    # An error with no cause is one of the gateway's own bounds. An upload fails with its client.
    if not error.__cause__ or not (call.body is None or isinstance(call.body, bytes)):
        return Verdict.UNKNOWN
    verdicts = {Code.upstream_timeout: Verdict.SILENT, Code.upstream_unreachable: Verdict.LOST}
    return verdicts.get(error.code, Verdict.UNKNOWN)


def _refused_upload(error: BaseException) -> GatewayError | None:
    """The gateway's own refusal of the rest of an upload, which the HTTP client has wrapped."""
    cause = error.__cause__
    if isinstance(cause, GatewayError) and cause.code is Code.not_allowed:
        return cause
    return _refused_upload(cause) if cause else None


def judge_error(result: Result, endpoint: Endpoint, body: bytes) -> None:
    """Sets what an error status shows of the endpoint. `body` is decoded."""
    holds_key = endpoint.config.holds_key
    result.verdict = judge(result.status, body, endpoint.profile, holds_key=holds_key)
    if result.verdict is Verdict.RATE_LIMITED:
        result.pause_ms = _pause_ms(result.headers, body)


def _pause_ms(headers: Mapping[str, str], body: bytes) -> float:
    return retry_after_ms(headers, time.time(), body) or DEFAULT_PAUSE_MS


def final_unless_temporary(
    call: Call, source: UpstreamResponse, fault: Fault, response: Response, body: bytes = b""
) -> Failure:
    """`body` is the upstream's own, decoded, if `response` no longer has it."""
    if fault is Fault.RATE:
        body = body or response.decoded(MAX_SHARED_ERROR_BYTES) or b""
        pause_ms = _pause_ms(source.headers, body)
        if pause_ms <= call.max_pause_ms:
            log.info("paused", batch_id=call.batch_id, pause_ms=round(pause_ms))
            return Failure(Cause.RATE_LIMITED, response, pause_ms)
    elif response.status == 429 and not response.header("x-should-retry"):
        # SDKs retry every 429, but this one would only be refused again.
        response.headers = [*response.headers, ("X-Should-Retry", "false")]
    return Failure(Cause.FINAL, response)


def merged_refusal(
    call: Call, merged: MergedCall, source: UpstreamResponse, body: bytes, profile: Profile
) -> tuple[Failure, SizeRefusal | None]:
    status, text = source.status, source.decoded(body)
    fault, error = classify(status, text, profile), Response(status, source.relayed_headers, body)
    log.info("merged_call_refused", batch_id=call.batch_id, status=status, fault=fault.name.lower())
    may_be_an_item = fault in (Fault.CONTENT, Fault.SERVER)
    if may_be_an_item and merged.refuses_optional_fields(status, text):
        return Failure(Cause.OPTION, redacted(error)), None
    if status < 300 or (merged.reroute and status in merged.no_route_statuses):
        refusal = SizeRefusal(doubtful=status < 300, of_any_size=status >= 300)
        return Failure(Cause.UNUSABLE, redacted(error)), refusal
    if may_be_an_item:
        cause = Cause.CONTENT if fault is Fault.CONTENT else Cause.SERVER
        cause = Cause.OUTAGE if status in OUTAGE_STATUSES else cause
        return Failure(cause, redacted(error)), size_refusal(status, text)
    # Policies and firewalls answer 403 or 404 for one input's content, and may quote any of it.
    is_one_tenant = len({request.flow.tenant for request in call.requests}) == 1
    is_for_all = (
        is_bad_key(status, text, profile)
        or fault is not Fault.SHARED
        or (is_one_tenant and status not in (403, 404))
    )
    items = (item for each in call.inputs for item in each.items)
    response = shareable(error, items) if is_for_all else None
    if response is None and fault is not Fault.RATE:
        return Failure(Cause.CONTENT, redacted(error)), None
    return final_unless_temporary(call, source, fault, response or redacted(error), text), None
