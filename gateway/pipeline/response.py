"""A response, as `submit` returns it."""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Protocol

import msgspec

from gateway.batching.details import Detail
from gateway.batching.usage import Usage
from gateway.errors import Code, GatewayError
from gateway.upstream.encodings import decode_body
from gateway.upstream.headers import Header

# The largest response that is held whole. Splitting it holds three times as much for a moment.
MAX_HELD_BYTES = 24 * 2**20


class Mode(StrEnum):
    """The values of X-Batchgate-Mode, and of the metrics' `mode` label."""

    DIRECT = auto()
    NATIVE = auto()
    COMPOSITE = auto()
    CACHE = auto()
    DEFERRED = auto()
    # These two are only labels: a WebSocket, and a request that got no answer from a call.
    TUNNEL = auto()
    NONE = auto()


class Reason(StrEnum):
    """The values of X-Batchgate-Reason, which docs/requests.md explains."""

    # The scheduler's reasons for a flush.
    FULL = auto()
    WAITED = auto()
    IDLE = auto()
    COSTLY = auto()
    PRIORITY = auto()
    HURRIED = auto()
    LONG = auto()
    PACED = auto()
    # The pipeline's.
    UNBATCHABLE = auto()
    ASKED = auto()
    LOSING = auto()
    DRIFT = auto()
    NO_SAVING = auto()
    FALLBACK = auto()
    CUT = auto()
    CACHED = auto()
    DEFERRED = auto()
    # A keep-warm probe, which has no caller.
    WARM = auto()


class Stream(Protocol):
    """The rest of a response. Whoever holds it must close it."""

    async def read(self) -> bytes:
        """The next bytes, or b"" at a clean end. Raises GatewayError if it broke."""

    def close(self) -> None: ...


class Response(msgspec.Struct):
    status: int
    headers: Sequence[Header] = ()
    body: bytes = b""
    stream: Stream | None = None
    # In place of a body: it is written in the shape of the caller's API.
    error: GatewayError | None = None
    mode: Mode = Mode.NONE
    reason: Reason | None = None
    batch_id: str = ""
    batch_size: int = 1
    # The size of the batch that it was first put in.
    first_batch_size: int = 1
    queue_ms: float = 0
    # From the flush to the response, retries included.
    call_ms: float = 0
    # Its share of the call that answered it. A relayed stream has this once it has ended.
    usage: Usage | None = None
    # It failed alone while others of its batch succeeded, so it is what failed the merged call.
    failed_batch: bool = False
    # Why it could not merge, if its reason is `unbatchable`.
    detail: Detail | None = None

    @classmethod
    def of(cls, error: GatewayError) -> "Response":
        # A traceback would keep its frames alive, and the bodies in them.
        error = error.with_traceback(None)
        return cls(error.status, error.headers, error=error, queue_ms=error.queue_ms)

    @classmethod
    def cached(cls, body: bytes) -> "Response":
        headers = [("Content-Type", "application/json")]
        return cls(200, headers, body, mode=Mode.CACHE, reason=Reason.CACHED)

    @property
    def code(self) -> Code | None:
        return self.error.code if self.error else None

    def header(self, name: str) -> str:
        return next((value for key, value in self.headers if key.lower() == name), "")

    def decoded(self, max_bytes: int = MAX_HELD_BYTES) -> bytes | None:
        """The body without its content encoding."""
        return decode_body(self.body, self.header("content-encoding"), max_bytes)
