"""A request, as `submit` takes it."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from gateway.apis.registry import Route
from gateway.batching.base import Json
from gateway.batching.details import Detail
from gateway.batching.usage import Usage
from gateway.config.file import Upstream
from gateway.errors import Code, GatewayError
from gateway.pipeline.budget import LONG_PASS_BYTES, Claim
from gateway.pipeline.target import Target, make_target
from gateway.pipeline.tenants import TenantPolicy
from gateway.scheduling.model import Flow
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.headers import Header


class BatchingOptions(NamedTuple):
    """How a request may be merged, going by its headers and its tenant."""

    # Whether it may join a composite prompt: "off", "auto" or "always".
    composite: str = "off"
    # The caller asked for no merging and no cache.
    direct: bool = False
    # It merges even if its answer may be long, which would otherwise go alone to finish sooner.
    merge_long_answers: bool = False


class Affinity(NamedTuple):
    """What ties a request to one endpoint of a pool."""

    # The key of its conversation, which it keeps to while that endpoint is not overloaded.
    conversation: bytes = b""
    # It goes to its tenant's own endpoint, however busy that is.
    keeps_state: bool = False
    # It is meant for this one.
    endpoint: Endpoint | None = None


@dataclass(slots=True)
class RequestHead:
    """All of a request that its client repeats from one to the next, so that it is read once."""

    tenant: TenantPolicy
    route: Route
    method: str
    # With its query.
    path: str = field(repr=False)
    # Those that could change the answer.
    headers: Sequence[Header] = field(repr=False)
    credentials: Sequence[Header] = field(default=(), repr=False)
    batching: BatchingOptions = field(default_factory=BatchingOptions)
    # Why it may not use a key that the gateway holds; "" if it may.
    held_key_refusal: str = ""
    _targets: dict[str, Target] = field(default_factory=dict)

    def header(self, name: str) -> str:
        return next((value for key, value in self.headers if key.lower() == name), "")

    def changed(self, **fields: Any) -> "RequestHead":
        return replace(self, _targets={}, **fields)

    def target_on(self, upstream: Upstream, fleet_key: bytes) -> Target:
        """Raises GatewayError if it may not go there."""
        if target := self._targets.get(upstream.name):
            return target
        if self.tenant.upstreams is not None and upstream.name not in self.tenant.upstreams:
            raise GatewayError(
                Code.not_allowed, "This tenant may not use the upstream for this request."
            )
        if upstream.holds_key and self.held_key_refusal:
            raise GatewayError(Code.not_allowed, self.held_key_refusal)
        sent = self.method, self.path, self.headers, self.credentials
        api = self.route.api.on(upstream.profile, self.route.model)
        target = self._targets[upstream.name] = make_target(upstream, api, *sent, fleet_key)
        return target


class Request(msgspec.Struct):
    head: RequestHead
    # The body as it came, and without its content encoding (b"" if that could not be removed).
    raw: bytes = b""
    body: bytes = b""
    # Headers that differ from request to request. They go upstream only if it goes alone.
    noise: Sequence[Header] = ()
    # The `traceparent` of its span; "" with tracing off.
    traceparent: str = ""
    # In place of `raw`, for a body that is passed on as it arrives.
    upload: AsyncIterator[bytes] | None = None
    # Its X-Batchgate-Session, which keeps a conversation on one endpoint.
    session: str = ""
    # The model that it names. `submit` looks in the body and the path, unless this is set.
    model: str = ""
    # It may name a model, in a part of its body that could not be read.
    hides_model: bool = False
    # Its response must come whole, and not as a stream.
    buffered: bool = False
    # Its response will be held until earlier ones in its session have been written.
    ordered: bool = False
    # It has already been counted against its tenant's request quota.
    rpm_charged: bool = False
    # `submit` sets these: the parsed body, and the name of the upstream that it went to last.
    fields: Json | None = None
    upstream: str = "none"
    # Its bytes in the memory budget, and those of `fields`. None for the gateway's own requests.
    claim: Claim | None = None
    parsed: Claim | None = None
    # All that is needed of its body has been read, without keeping `fields`.
    unparsed: bool = False
    # Why its body could not be parsed whole, if that was tried.
    unparsable: Detail | None = None
    # None until a pool has needed it.
    affinity: Affinity | None = None
    _estimate: Usage | None = None

    @property
    def flow(self) -> Flow:
        return self.head.tenant.flow

    @property
    def queue_timeout_ms(self) -> float:
        return self.head.tenant.queue_timeout_ms

    def estimate(self) -> Usage:
        """Made when it is first needed, since it takes a pass over the body."""
        if self._estimate is None:
            self._estimate = self.head.route.api.estimate(self.body, self.fields)
        return self._estimate

    async def take_turn(self) -> None:
        """Before a pass over its body, so that no two long ones hold the event loop together."""
        if self.claim and len(self.body) > LONG_PASS_BYTES:
            await self.claim.budget.take_turn()

    def drop_body(self, *, estimate: bool = True) -> None:
        """For a request whose response has begun, and may stream for minutes."""
        if estimate:
            self.estimate()
        self.raw, self.body, self.fields = b"", b"", None

    def with_body(self, body: bytes) -> "Request":
        """A request that the gateway makes on this one's behalf."""
        noise = [header for header in self.noise if not header[0].lower().endswith("-encoding")]
        return msgspec.structs.replace(
            self, noise=noise, raw=body, body=body, buffered=True, _estimate=None
        )
