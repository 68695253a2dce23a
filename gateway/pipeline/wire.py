"""Requests and their results as they cross Redis, encrypted, between an origin and a leader.

These structs are part of the Redis format: a change to them needs a new format number.
"""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from gateway.batching.usage import Usage
from gateway.errors import Code, GatewayError
from gateway.pipeline.request import Request
from gateway.pipeline.response import Mode, Reason, Response
from gateway.scheduling.adaptive.sample import Sample
from gateway.scheduling.model import Flow
from gateway.upstream.headers import Header, portable

_MAX_USER_AGENT_CHARS = 1024


@dataclass(slots=True)
class RemoteRequest:
    """What a leader knows of a request that came in at another replica."""

    flow: Flow
    queue_timeout_ms: float
    traceparent: str
    user_agent: str
    # The temporary 429s that it has waited out.
    requeues: int
    body: bytes = field(repr=False)
    # What each of its calls has used, for its origin to record.
    usages: list[Usage] = field(default_factory=list)


_encode = msgspec.msgpack.Encoder().encode
_decode_request = msgspec.msgpack.Decoder(tuple[Flow, float, str, str, int, bytes]).decode


def user_agent_of(request: Request | RemoteRequest) -> str:
    if isinstance(request, RemoteRequest):
        return request.user_agent
    agent = next((value for name, value in request.noise if name.lower() == "user-agent"), "")
    return agent if agent.isascii() and len(agent) <= _MAX_USER_AGENT_CHARS else ""


def pack_request(request: Request, requeues: int = 0) -> bytes:
    head = request.flow, request.queue_timeout_ms, request.traceparent, user_agent_of(request)
    return _encode((*head, requeues, request.body))


def unpack_request(payload: bytes) -> RemoteRequest:
    return RemoteRequest(*_decode_request(payload))


class RemoteResult(msgspec.Struct, array_like=True):
    status: int
    headers: list[Header]
    body: bytes
    # The name of the gateway's error code, if the body is the message of one.
    error: str
    mode: Mode
    reason: Reason | None
    batch_id: str
    batch_size: int
    first_batch_size: int
    call_ms: float
    failed_batch: bool
    usages: list[Usage]
    # After a temporary 429, how long the upstream asks for.
    pause_ms: float | None
    # The call's Sample, for the origin's controller. It is read apart, so it can cost no answer.
    sample: Any

    @classmethod
    def of(
        cls,
        request: RemoteRequest,
        response: Response,
        pause_ms: float | None,
        sample: Sample | None,
    ) -> "RemoteResult":
        error = response.error
        return cls(
            response.status,
            portable(error.retry_headers if error else response.headers),
            str(error).encode() if error else response.body,
            error.code.name if error else "",
            response.mode,
            response.reason,
            response.batch_id,
            response.batch_size,
            response.first_batch_size,
            response.call_ms,
            response.failed_batch,
            request.usages,
            pause_ms,
            sample,
        )

    def response(self) -> Response:
        response = Response(self.status, self.headers, self.body)
        if self.error:
            code, message = Code[self.error], self.body.decode(errors="replace")
            error = GatewayError(code, message, status=self.status, retry_headers=self.headers)
            response = Response.of(error)
        response.mode, response.reason, response.batch_id = self.mode, self.reason, self.batch_id
        response.batch_size, response.first_batch_size = self.batch_size, self.first_batch_size
        response.call_ms, response.usage = self.call_ms, self.usages[-1] if self.usages else None
        response.failed_batch = self.failed_batch
        return response
