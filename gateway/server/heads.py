"""From a request's method, path and headers to its tenant, its route and what is forwarded.

A client sends the same head over and over, so the result is remembered by the headers that matter.
"""

import re
from collections.abc import Sequence
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import NamedTuple

from aiohttp import web

from gateway.apis.base import WEBSOCKET
from gateway.apis.registry import PREFLIGHT, UNKNOWN, Route, find_route, is_allowed_path
from gateway.bounded import remember
from gateway.config.file import Config, Tenant
from gateway.config.settings import Settings
from gateway.errors import Code, GatewayError
from gateway.jobs.templates import batching_options
from gateway.pipeline.request import RequestHead
from gateway.pipeline.tenants import TenantPolicy, fleet_key, keyed_digest, tenant_policy
from gateway.scheduling.model import Priority
from gateway.server.access import Keyring, bare_key
from gateway.server.job_heads import with_jobs
from gateway.upstream.headers import (
    CREDENTIAL_HEADERS,
    HOP_BY_HOP,
    PAYER_HEADERS,
    Header,
    named_in_connection,
    size_of,
)

# Headers that differ from request to request without changing the answer.
NOISE = (
    *("accept*", "user-agent", "content-encoding", "x-stainless-*"),
    *("x-fern-*", "x-goog-api-client", "x-server-timeout", "x-voyage-wrapper", "*-user-agent"),
    *("request-id", "*-request-id", "x-correlation-id", "x-amzn-requestid"),
    *("traceparent", "tracestate", "baggage", "b3", "x-b3-*", "x-datadog-*", "sentry-trace"),
    *("x-amzn-trace-id", "x-cloud-trace-context", "cf-ray"),
    *("forwarded", "x-forwarded-*", "x-real-ip", "x-envoy-*"),
)
_OURS = "x-batchgate-"
_METHOD_OVERRIDES = ("x-http-method-override", "x-http-method", "x-method-override")
_NEVER_NOISE = PAYER_HEADERS | {"content-type", "origin", *_METHOD_OVERRIDES}
_PREFLIGHT_HEADERS = ("Origin", "Access-Control-Request-Method", "Access-Control-Request-Headers")
_MAX_NAME_CHARS = 256
_MAX_REMEMBERED_CHARS = 4096
# Estimates of the objects behind a remembered head, and behind each of its headers.
_HEAD_BYTES, _HEADER_BYTES = 1024, 256
_UNDECODED = re.compile("[\udc80-\udcff]")
_UNLISTED = Tenant()


class _Role(Enum):
    KEYED = auto()
    NOISE = auto()
    DROPPED = auto()


class Identity(NamedTuple):
    head: RequestHead
    noise: Sequence[Header]
    # It holds only for as long as this has the current config.
    source: "Heads"


class Heads:
    def __init__(self, settings: Settings, config: Config) -> None:
        self._settings, self._config = settings, config
        self._keyring = Keyring(config) if config.has_keys else None
        self._noise = (*NOISE, *(name.lower() for name in settings.ignore_headers or ()))
        self._fleet_key = fleet_key(settings)
        self._roles: dict[str, _Role] = {}
        self._known: dict[tuple[object, ...], RequestHead] = {}

    def identify(self, http: web.BaseRequest, *, is_upgrade: bool) -> Identity:
        """Raises GatewayError."""
        headers, path = http.headers, http.raw_path
        if not path.startswith("/"):
            # The absolute form names a host, which is not the caller's to choose.
            path = "/" + http.rel_url.raw_path_qs.removeprefix("/")
        keyed, noise, roles = [], [], self._roles
        for header in headers.items():
            role = roles.get(header[0]) or self._role(header[0])
            if role is _Role.KEYED:
                keyed.append(header)
            elif role is _Role.NOISE:
                noise.append(header)
        connection = headers.get("Connection", "keep-alive")
        if connection != "keep-alive":
            hops = named_in_connection(connection) - _NEVER_NOISE
            keyed = [header for header in keyed if header[0].lower() not in hops]
            noise = [header for header in noise if header[0].lower() not in hops]
        signature = (http.method, path, is_upgrade, *keyed)
        head = self._known.get(signature)
        if head is None:
            if (
                http.method == "OPTIONS"
                and not is_upgrade
                and (head := self._preflight(http, path))
            ):
                return Identity(head, (), self)
            head = self._read(http.method, path, keyed, is_upgrade=is_upgrade)
            if (chars := len(path) + size_of(keyed)) < _MAX_REMEMBERED_CHARS:
                size = _HEAD_BYTES + 4 * chars + _HEADER_BYTES * len(keyed)
                remember(self._known, signature, head, size=size)
        return Identity(head, noise, self)

    def _preflight(self, http: web.BaseRequest, path: str) -> RequestHead | None:
        """A browser never puts a key in a preflight, so this is the one request that needs none.

        It must ask about a request that a tenant could make. Only that question goes upstream:
        no query, no body, and no header that could turn it into another request.
        """
        headers = [
            (name, http.headers[name]) for name in _PREFLIGHT_HEADERS if name in http.headers
        ]
        method = http.headers.get("Access-Control-Request-Method")
        if not (self._keyring and method and "Origin" in http.headers) or http.body_exists:
            return None
        bare_path = path.partition("?")[0]
        asked = find_route(method, bare_path)
        if not self._is_open(asked, bare_path) or not all(value.isascii() for _, value in headers):
            return None
        tenant = tenant_policy(self._settings, "(preflight)", _UNLISTED)
        return RequestHead(
            tenant, Route(PREFLIGHT, asked.model, True), "OPTIONS", bare_path, headers
        )

    def _is_open(self, route: Route, bare_path: str) -> bool:
        return route.open_to_tenants or is_allowed_path(bare_path, self._settings.allow_paths or ())

    def _role(self, name: str) -> _Role:
        lower = name.lower()
        if lower in HOP_BY_HOP or lower in ("host", "content-length", "expect", _OURS + "session"):
            role = _Role.DROPPED
        elif lower in _NEVER_NOISE or lower.startswith(_OURS):
            role = _Role.KEYED
        else:
            noisy = any(fnmatchcase(lower, pattern) for pattern in self._noise)
            role = _Role.NOISE if noisy else _Role.KEYED
        if len(name) <= _MAX_NAME_CHARS:
            remember(self._roles, name, role)
        return role

    def _read(
        self, method: str, path: str, keyed: list[Header], *, is_upgrade: bool
    ) -> RequestHead:
        options, headers, credentials = {}, [], []
        for name, value in keyed:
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
        entry, bare_path = self._config.tenants.get(name, _UNLISTED), path.partition("?")[0]
        names = {name.lower() for name, _ in headers}
        route = find_route(WEBSOCKET if is_upgrade else method, bare_path)
        is_overridden = not names.isdisjoint(_METHOD_OVERRIDES)
        if is_overridden and not route.api.runs_model:
            # The upstream may take it for any method, so it gets no exemption from the limits.
            route = Route(UNKNOWN, route.model, False)
        refusal = ""
        if not self._keyring:
            if "origin" in names:
                refusal = "A web page may not use the key that this gateway holds."
        elif is_overridden or not self._is_open(route, bare_path):
            refusal = (
                "Tenants may use only inference routes, and the paths in BATCHGATE_ALLOW_PATHS."
            )
        settings, mode = (
            self._settings,
            _choice("Mode", options, ("direct", "composite", "deferred")),
        )
        policy, batching = (
            self._policy(name, entry, options),
            batching_options(settings, entry, mode),
        )
        head = RequestHead(policy, route, method, path, headers, credentials, batching, refusal)
        if settings.job_store:
            claimed = None if self._keyring else options.get("tenant", "")
            return with_jobs(head, entry.defer or settings.defer, mode, claimed)
        if mode == "deferred":
            raise GatewayError(
                Code.invalid_header, "X-Batchgate-Mode: deferred needs BATCHGATE_JOB_STORE."
            )
        return head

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
        return "key-" + keyed_digest(self._fleet_key, ascii(keys)), credentials

    def _policy(self, name: str, entry: Tenant, options: dict[str, str]) -> TenantPolicy:
        priority = _choice("Priority", options, ("high", "normal", "low"))
        timeout = options.get("queue-timeout-ms", "")
        if timeout and not (timeout.isascii() and timeout.isdecimal() and len(timeout) < 16):
            raise GatewayError(
                Code.invalid_header,
                "X-Batchgate-Queue-Timeout-Ms must be a whole number of milliseconds.",
            )
        timeout_ms = int(timeout) if timeout else None
        asked = Priority[priority.upper()] if priority else None
        return tenant_policy(self._settings, name, entry, asked, timeout_ms)


def _choice(header: str, options: dict[str, str], choices: tuple[str, ...]) -> str:
    value = options.get(header.lower(), "").lower()
    if value and value not in choices:
        raise GatewayError(
            Code.invalid_header, f"X-Batchgate-{header} must be one of {', '.join(choices)}."
        )
    return value


def checked_name(header: str, value: str) -> str:
    if len(value) > _MAX_NAME_CHARS or not value.isprintable():
        raise GatewayError(
            Code.invalid_header,
            f"X-Batchgate-{header} must be printable UTF-8 "
            f"of at most {_MAX_NAME_CHARS} characters.",
        )
    return value
