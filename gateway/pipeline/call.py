"""A call to an upstream, and its result."""

from collections.abc import Callable, Mapping, Sequence

import msgspec

from gateway.batching.base import BatchInput, MergedCall
from gateway.batching.usage import Usage
from gateway.pipeline.accounting import CallOutcome, ObservedUsage, Payer
from gateway.pipeline.learned_limits import SizeRefusal
from gateway.pipeline.response import Mode, Response
from gateway.pipeline.retry import Failure
from gateway.pipeline.streams import Pipe, Relay
from gateway.pipeline.target import Target
from gateway.scheduling.adaptive.controller import Controller
from gateway.scheduling.adaptive.sample import Sample
from gateway.scheduling.model import Permit
from gateway.upstream.client import Body
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.faults import Verdict
from gateway.upstream.headers import Header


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
    # The longest pause after a 429 that its requests would wait out. Negative: none.
    max_pause_ms: float = -1
    # False: a 429 is this one request's own business, and sets no pause or pace for others.
    shares_pause: bool = True
    # For a merged stream: told, with the response's headers, that the upstream is still at work.
    keep_alive: Callable[[Sequence[Header]], None] | None = None
    # None where no limit applies.
    permit: Permit | None = None
    # The adaptive controller that is to learn from it, and then what it learned.
    controller: Controller | None = None
    sample: Sample | None = None
    # The rest is set only where a call may be sent again, or to another endpoint.
    scope: str = ""
    # Its estimate, if the endpoint's own token limit was charged with it.
    tokens: int = 0
    # An error is read whole, and not relayed, so that the call can be given up.
    holds_errors: bool = False
    # The only endpoint that it may go to, if it keeps state there.
    among: tuple[Endpoint, ...] = ()
    # Of its requests' earlier attempts: where they failed, how many were retries, and whether any
    # may have reached the upstream.
    failed_on: tuple[Endpoint, ...] = ()
    retries: int = 0
    was_sent: bool = False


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
    verdict: Verdict = Verdict.ANSWERED
    # For a temporary 429: the wait that it asks for, and whether an earlier one's was not yet over.
    pause_ms: float = 0
    was_paused: bool = False
    # From the start of its last attempt until `send` returned.
    took_ms: float = 0


def outcome_of(status: int) -> CallOutcome:
    if status < 300:
        return CallOutcome.PROCESSED
    return CallOutcome.RATE_LIMITED if status == 429 else CallOutcome.REFUSED
