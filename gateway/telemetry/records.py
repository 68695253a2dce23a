"""The flat records that telemetry takes. They hold no prompt and no credential.

Like other values that are made for every request, they are msgspec structs, which are several
times quicker to make than dataclasses.
"""

from typing import NamedTuple

from msgspec import Struct

# The status, by nginx's custom, when the caller left before there was a response.
CLIENT_CLOSED = 499


class RequestRecord(Struct):
    """A request that has ended."""

    upstream: str
    # "" if it was refused before its tenant was known.
    tenant: str
    priority: int
    status: int
    # The name of the gateway's own error code, or "".
    error: str
    mode: str
    reason: str
    batch_id: str
    batch_size: int
    queue_ms: float
    took_ms: float


class UsageRecord(Struct):
    """One request's part of one call."""

    tenant: str
    model: str
    # Includes the cached ones.
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    estimated: bool


class Peer(NamedTuple):
    """Where calls go."""

    upstream: str
    kind: str
    host: str
    port: int
    # Its label among the upstream's endpoints.
    endpoint: str


class CallStart(Struct):
    peer: Peer
    method: str
    # "" for a route that the GenAI conventions do not name.
    operation: str
    model: str
    batch_id: str
    mode: str
    size: int


class CallEnd(Struct):
    status: int
    # The name of the gateway's own error code, if the upstream gave no whole response.
    error: str
    took_ms: float
    # As the upstream reported them. None if it did not.
    input_tokens: int | None
    output_tokens: int
    # Negative for a call that was wasted.
    calls_saved: int
    tokens_saved: float
