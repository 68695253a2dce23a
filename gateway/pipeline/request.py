"""A request on its way to an upstream, and the reply on its way back."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import msgspec
import orjson
from yarl import URL

from gateway.batching.base import BatchInput, Json
from gateway.config import query
from gateway.config.file import DEFAULT, Upstream
from gateway.errors import Code, GatewayError
from gateway.scheduling.model import Entry, Flow
from gateway.upstream.client import join_url
from gateway.upstream.headers import Header, credential_header, may_name_payer


class Digest(NamedTuple):
    key: str
    secret: bytes


@dataclass(slots=True, eq=False)
class Target:
    """Where requests go, and the headers that could change their answers or who pays."""

    url: URL
    headers: tuple[Header, ...]
    # Keyed hashes, to be continued: of all the above, and of who pays.
    identity: hashlib.blake2b
    payer: hashlib.blake2b

    def digest(self, purpose: str, fields: Json) -> Digest | None:
        """Names these body fields on this route. None if they would not survive re-encoding."""
        try:
            # Only the top level is sorted: the order of a schema's keys changes the answer.
            material = orjson.dumps((purpose, sorted(fields.items())))
        except orjson.JSONEncodeError:
            return None
        hasher = self.identity.copy()
        hasher.update(material)
        digest = hasher.digest()
        return Digest(digest[:16].hex(), digest[16:48])

    def scope(self, model: str) -> str:
        """What an upstream's rate limit applies to: a credential and a model."""
        hasher = self.payer.copy()
        # Azure names the model in the path.
        hasher.update((model or self.url.raw_path).encode())
        return hasher.hexdigest()[:32]


def make_route(
    upstream: Upstream,
    target: str,
    headers: Sequence[Header],
    own_credentials: Sequence[Header],
    fleet_key: bytes,
) -> Target:
    """A held key replaces the caller's own, which goes to the default upstream only."""
    credentials = own_credentials if upstream.name == DEFAULT else ()
    if upstream.holds_key or upstream.name != DEFAULT:
        target = query.without_keys(target)
    if upstream.api_key:
        credentials = [credential_header(upstream.profile, upstream.api_key)]
    url, sent = join_url(upstream.url, target), (*headers, *credentials)
    # The sort is stable, so a repeated header keeps the order of its values.
    named = sorted(((name.lower(), value) for name, value in sent), key=itemgetter(0))
    paying = [header for header in named if may_name_payer(header[0])], query.keys_in(target)
    identity = hashlib.blake2b(ascii((str(url), named)).encode(), key=fleet_key, person=b"route")
    payer = hashlib.blake2b(ascii(paying).encode(), key=fleet_key, person=b"payer")
    return Target(url, sent, identity, payer)


@dataclass(slots=True)
class TenantPolicy:
    """Whose a request is, and how long it may wait."""

    tenant: str
    flow: Flow
    timeout_ms: float
    max_queued: int
    isolate: bool = False


@dataclass(slots=True)
class Request:
    terms: TenantPolicy
    method: str
    route: Target
    # Per-request headers. They go upstream only when the request goes alone.
    noise: Sequence[Header]
    # The body as it came, and without its content encoding.
    raw: bytes
    plain: bytes
    # The `traceparent` of its span here; "" with tracing off.
    trace: str = ""
    model: str = ""
    # The gateway itself needs to read the reply, so it must come whole.
    buffered: bool = False

    def with_body(self, body: bytes) -> "Request":
        """A request of the gateway's own making, on this one's behalf."""
        noise = [header for header in self.noise if not header[0].lower().endswith("-encoding")]
        return replace(self, noise=noise, raw=body, plain=body, buffered=True)


class Stream(Protocol):
    """The rest of a reply. Whoever holds it must close it."""

    async def read(self) -> bytes:
        """The next bytes, or b"" at a clean end. Raises GatewayError if it broke."""

    def close(self) -> None: ...


class Response(msgspec.Struct, array_like=True):
    """Crosses Redis when another replica led the batch, so add fields only at the end."""

    status: int
    headers: Sequence[Header] = ()
    body: bytes = b""
    mode: str = "direct"
    reason: str = ""
    batch_id: str = ""
    batch_size: int = 1
    # The size of the batch that it was first put in.
    first_size: int = 1
    # From the cut to the outcome.
    call_ms: float = 0
    queue_ms: float = 0
    input_tokens: int | None = None
    output_tokens: int = 0
    # The name of a gateway error, to be written in the caller's own error shape; the body is
    # then its message.
    error: str = ""
    # A temporary 429: the request should queue again, if it can wait this long.
    retry_ms: float | None = None
    # A Stream, for a caller on this replica.
    stream: Any = None
    # Its call's Sample, for the origin's controller. One that is unreadable costs no answer.
    sample: Any = None

    @classmethod
    def of(cls, error: GatewayError) -> "Response":
        return cls(error.status, error.advice, str(error).encode(), error=error.code.name)

    def as_error(self) -> GatewayError:
        code = Code.__members__.get(self.error, Code.upstream_error)
        return GatewayError(code, self.body.decode(), status=self.status, advice=self.headers)

    def header(self, name: str) -> str:
        return next((value for key, value in self.headers if key.lower() == name), "")


class Holder(Protocol):
    def leave(self, waiter: "Waiter") -> None: ...


@dataclass(slots=True, eq=False)
class Waiter(Entry):
    """A request from when it queues until it has its outcome. One with no job is a ticket."""

    terms: TenantPolicy | None = None
    request: Request | None = None
    job: BatchInput | None = None
    trace: str = ""
    # Gives a ticket its Grant, and others their Reply. A guest has none.
    outcome: "asyncio.Future[Any] | None" = field(default=None, repr=False)
    deadline_ms: float = 0
    queued: bool = False
    batch: Holder | None = None
    # Its reply is too large to be held, or is a stream.
    relayed: bool = False
    # How often the scheduler lost it, and the upstream put it off.
    losses: int = 0
    refusals: int = 0
