"""From a request's head to who is calling, on what terms, and what is forwarded.

A client sends the same head over and over, so the result is remembered by the headers that matter.
"""

import hashlib
import re
from dataclasses import dataclass, field
from enum import Enum, auto
from fnmatch import fnmatchcase

from multidict import CIMultiDictProxy

from gateway.batching.composite.table import composite_format
from gateway.batching.table import native_format
from gateway.config.file import Config, Tenant, Upstream
from gateway.config.settings import Settings
from gateway.errors import Code, GatewayError
from gateway.pipeline.groups import remember
from gateway.pipeline.planner import BatchingOptions
from gateway.pipeline.request import Target, TenantPolicy, make_route
from gateway.scheduling.model import Flow, Priority, spacing_ms
from gateway.server.access import Keyring, bare_key, may_use_held_key
from gateway.upstream.headers import (
    CREDENTIAL_HEADERS,
    HOP_BY_HOP,
    PAYER_HEADERS,
    Header,
    named_in_connection,
)

# Headers that differ from request to request without changing the answer.
NOISE = (
    *("accept*", "user-agent", "content-encoding", "x-stainless-*"),
    *("request-id", "*-request-id", "x-correlation-id", "x-amzn-requestid"),
    *("traceparent", "tracestate", "baggage", "b3", "x-b3-*", "x-datadog-*", "sentry-trace"),
    *("x-amzn-trace-id", "x-cloud-trace-context", "cf-ray"),
    *("forwarded", "x-forwarded-*", "x-real-ip", "x-envoy-*"),
)
_OURS = "x-batchgate-"
_METHOD_OVERRIDES = ("x-http-method-override", "x-http-method", "x-method-override")
_NEVER_NOISE = PAYER_HEADERS | {"content-type", "origin", *_METHOD_OVERRIDES}
_LONGEST_NAME = 256
_LONGEST_REMEMBERED = 4096
_UNDECODED = re.compile("[\udc80-\udcff]")
_UNLISTED = Tenant()


class _Role(Enum):
    MATTERS = auto()
    NOISE = auto()
    DROPPED = auto()


@dataclass(slots=True)
class Caller:
    terms: TenantPolicy
    ways: BatchingOptions
    target: str
    headers: list[Header]
    credentials: list[Header]
    # The upstreams that it may use; None for all.
    upstreams: tuple[str, ...] | None
    # Why it may not use a key that the gateway holds, if it may not.
    refusal: str
    routes: dict[str, Target] = field(default_factory=dict)


class Callers:
    def __init__(self, settings: Settings, config: Config) -> None:
        self._settings, self._config = settings, config
        self._keyring = Keyring(config) if config.has_keys else None
        self._noise = (*NOISE, *(name.lower() for name in settings.ignore_headers or ()))
        secret = (settings.fleet_secret or "").encode(errors="surrogateescape")
        self._fleet_key = hashlib.blake2b(secret, person=b"batchgate").digest()
        self._roles: dict[str, _Role] = {}
        self._known: dict[tuple[object, ...], Caller] = {}

    def identify(
        self, method: str, target: str, headers: CIMultiDictProxy[str], *, websocket: bool
    ) -> tuple[Caller, list[Header]]:
        """The caller, and the request's noise headers. Raises GatewayError."""
        matters, noise, roles = [], [], self._roles
        for header in headers.items():
            role = roles.get(header[0]) or self._role(header[0])
            if role is _Role.MATTERS:
                matters.append(header)
            elif role is _Role.NOISE:
                noise.append(header)
        connection = headers.get("Connection", "keep-alive")
        if connection != "keep-alive":
            hops = named_in_connection(connection) - _NEVER_NOISE
            matters = [header for header in matters if header[0].lower() not in hops]
            noise = [header for header in noise if header[0].lower() not in hops]
        signature = (method, target, websocket, *matters)
        caller = self._known.get(signature)
        if caller is None:
            caller = self._read(method, target, matters, websocket=websocket)
            if len(target) + sum(len(n) + len(value) for n, value in matters) < _LONGEST_REMEMBERED:
                remember(self._known, signature, caller)
        return caller, noise

    def route(self, caller: Caller, upstream: Upstream) -> Target:
        """Raises GatewayError if this caller may not go there."""
        route = caller.routes.get(upstream.name)
        if route:
            return route
        if caller.upstreams is not None and upstream.name not in caller.upstreams:
            raise GatewayError(
                Code.not_allowed, "This tenant may not use the upstream for this request."
            )
        if upstream.holds_key and caller.refusal:
            raise GatewayError(Code.not_allowed, caller.refusal)
        route = make_route(
            upstream, caller.target, caller.headers, caller.credentials, self._fleet_key
        )
        caller.routes[upstream.name] = route
        return route

    def _role(self, name: str) -> _Role:
        lower = name.lower()
        if lower in HOP_BY_HOP or lower in ("host", "content-length", "expect", _OURS + "session"):
            role = _Role.DROPPED
        elif lower in _NEVER_NOISE or lower.startswith(_OURS):
            role = _Role.MATTERS
        else:
            noisy = any(fnmatchcase(lower, pattern) for pattern in self._noise)
            role = _Role.NOISE if noisy else _Role.MATTERS
        if len(name) <= _LONGEST_NAME:
            remember(self._roles, name, role)
        return role

    def _read(self, method: str, target: str, matters: list[Header], *, websocket: bool) -> Caller:
        options, headers, credentials = {}, [], []
        for name, value in matters:
            lower = name.lower()
            if _UNDECODED.search(value):
                # The HTTP client would drop those bytes without a word.
                raise GatewayError(Code.invalid_header, f"The header {name[:64]!a} is not UTF-8.")
            if lower.startswith(_OURS):
                options[lower.removeprefix(_OURS)] = value.strip()
            elif lower in CREDENTIAL_HEADERS:
                credentials.append((name, value))
            else:
                headers.append((name, value))
        name, credentials = self._tenant(options.get("tenant"), credentials)
        policy, path = self._config.tenants.get(name, _UNLISTED), target.partition("?")[0]
        names = {name.lower() for name, _ in headers}
        refusal = ""
        if not self._keyring:
            if "origin" in names:
                refusal = "A web page may not use the key that this gateway holds."
        elif names.intersection(_METHOD_OVERRIDES) or not may_use_held_key(
            method, path, self._settings.allow_paths or (), websocket=websocket
        ):
            refusal = (
                "Tenants may use only inference routes, and the paths in BATCHGATE_ALLOW_PATHS."
            )
        terms, ways = self._terms(name, policy, options), self._ways(method, path, policy, options)
        return Caller(terms, ways, target, headers, credentials, policy.upstreams, refusal)

    def _tenant(self, claimed: str | None, credentials: list[Header]) -> tuple[str, list[Header]]:
        """The tenant's name, and those credentials that are not tenant keys."""
        if self._keyring:
            owners = [self._keyring.owner(value) for _, value in credentials]
            name = next((owner for owner in owners if owner is not None), None)
            if name is None:
                raise GatewayError(Code.invalid_api_key)
            return name, [
                sent for sent, owner in zip(credentials, owners, strict=True) if owner is None
            ]
        if claimed:
            return checked_name("Tenant", claimed), credentials
        if not credentials:
            return "default", credentials
        keys = sorted({bare_key(value) for _, value in credentials})
        return "key-" + self._digest(ascii(keys)), credentials

    def _digest(self, text: str) -> str:
        return hashlib.blake2b(text.encode(), key=self._fleet_key, digest_size=8).hexdigest()

    def _terms(self, name: str, policy: Tenant, options: dict[str, str]) -> TenantPolicy:
        settings = self._settings
        asked = _choice("Priority", options, ("high", "normal", "low")) or "normal"
        priority = max(Priority[asked.upper()], Priority[policy.max_priority.upper()])
        timeout = options.get("queue-timeout-ms") or str(settings.queue_timeout_ms)
        if not (timeout.isascii() and timeout.isdecimal() and len(timeout) < 16):
            raise GatewayError(
                Code.invalid_header,
                "X-Batchgate-Queue-Timeout-Ms must be a whole number of milliseconds.",
            )
        quota = spacing_ms(policy.rpm, margin=1), spacing_ms(policy.tpm, margin=1)
        return TenantPolicy(
            name,
            Flow(f"{priority:d}{self._digest(name)}", policy.weight, *quota),
            min(int(timeout), settings.queue_timeout_ms),
            policy.max_queued or settings.max_queued_per_tenant,
            policy.isolate,
        )

    def _ways(
        self, method: str, path: str, policy: Tenant, options: dict[str, str]
    ) -> BatchingOptions:
        mode = _choice("Mode", options, ("direct", "composite"))
        if method != "POST":
            return BatchingOptions()
        composing = policy.composite or self._settings.composite
        if composing != "off" and mode == "composite":
            composing = "always"
        composing = "off" if composing == "request" else composing
        return BatchingOptions(
            native_format(path), composite_format(path), composing, mode == "direct"
        )


def _choice(header: str, options: dict[str, str], choices: tuple[str, ...]) -> str:
    value = options.get(header.lower(), "").lower()
    if value and value not in choices:
        raise GatewayError(
            Code.invalid_header, f"X-Batchgate-{header} must be one of {', '.join(choices)}."
        )
    return value


def checked_name(header: str, value: str) -> str:
    if len(value) > _LONGEST_NAME or not value.isprintable():
        raise GatewayError(
            Code.invalid_header,
            f"X-Batchgate-{header} must be printable UTF-8 of at most {_LONGEST_NAME} characters.",
        )
    return value
