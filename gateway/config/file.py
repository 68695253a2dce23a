"""Tenants and upstreams: the TOML file and the settings, checked and put together."""

import hashlib
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gateway.config import values
from gateway.config.endpoints import EndpointConfig, conflict_among
from gateway.config.profiles import Profile
from gateway.config.settings import (
    PREFIX,
    SettingError,
    Settings,
    did_you_mean,
    read_secret,
    read_text,
)
from gateway.config.tables import (
    ENDPOINT_KEYS,
    PRIORITIES,
    TENANT_KEYS,
    UPSTREAM_KEYS,
    Mistake,
    read_table,
)

DEFAULT = "default"
# The keys of an upstream that, for the default one, are settings.
_SETTINGS = {
    **{key: f"upstream_{key}" for key in ("url", "kind", "rpm", "tpm")},
    **{key: key for key in ("max_in_flight", "endpoint_max_in_flight", "reserved_high", "retries")},
    **{key: key for key in ("max_batch_size", "max_batch_tokens", "max_wait_ms", "batch_api")},
    "api_key_env": "upstream_api_key",
}
_BATCH_API_OF_KIND = {"openai": "openai", "azure": "openai", "anthropic": "anthropic"}
_INHERITED = ("max_batch_size", "max_wait_ms", "retries")


@dataclass(frozen=True, slots=True)
class Tenant:
    """A tenant's policy. The defaults are those of a tenant with no entry."""

    key_env: str | None = None
    key_sha256: tuple[str, ...] = field(default=(), repr=False)
    weight: float = 1
    priority: str | None = None
    max_priority: str = "high"
    queue_timeout_ms: int | None = None
    rpm: float | None = None
    tpm: int | None = None
    max_in_flight: int | None = None
    max_queued: int | None = None
    latency_ms: float | None = None
    isolate: bool = False
    composite: str | None = None
    defer: str | None = None
    upstreams: tuple[str, ...] | None = None
    models: tuple[str, ...] | None = None


@dataclass(frozen=True, slots=True)
class Upstream:
    name: str
    endpoints: tuple[EndpointConfig, ...]
    # Replicas that agree on this and on the name share a queue, and a reload keeps it. It is the
    # URL, except for a pool in the file, whose endpoints may change.
    identity: str = field(repr=False)
    kind: str = "auto"
    models: tuple[str, ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    api_key_env: str | None = None
    retries: int = 0
    endpoint_max_in_flight: int | None = None
    rpm: float | None = None
    tpm: int | None = None
    max_in_flight: int | None = None
    reserved_high: int = 0
    max_batch_size: int = 256
    max_batch_tokens: int | None = None
    max_wait_ms: float = 20
    batch_api: str = "auto"
    fallback: str | None = None
    keep_warm_s: float | None = None
    keep_warm_model: str | None = None
    keep_warm_route: str = "chat"
    ignored_fields: frozenset[str] = frozenset()

    @property
    def profile(self) -> Profile:
        return replace(self.endpoints[0].profile(self.kind), ignored_fields=self.ignored_fields)

    @property
    def resolved_batch_api(self) -> str:
        """One of "openai", "anthropic" and "off"."""
        if self.batch_api != "auto":
            return self.batch_api
        return _BATCH_API_OF_KIND.get(self.profile.kind, "off")

    @property
    def is_pool(self) -> bool:
        return len(self.endpoints) > 1 or self.endpoints[0].uses_dns

    @property
    def holds_key(self) -> bool:
        return any(endpoint.holds_key for endpoint in self.endpoints)

    @property
    def takes_callers_key(self) -> bool:
        return self.name == DEFAULT and not self.endpoints[0].api_key

    @property
    def lowest_tpm(self) -> int | None:
        """Of the token limits that one call may count against."""
        return min(filter(None, (self.tpm, *(each.tpm for each in self.endpoints))), default=None)

    @property
    def shown_url(self) -> str:
        return ",".join(endpoint.shown_url for endpoint in self.endpoints)


@dataclass(frozen=True, slots=True)
class Config:
    tenants: Mapping[str, Tenant]
    # The default upstream is last, so the first whose models match takes a request.
    upstreams: Mapping[str, Upstream]
    # What it was read from.
    text: str = field(default="", compare=False, repr=False)
    # The setting, as its file last had it.
    admin_token: str | None = field(default=None, repr=False)

    @property
    def has_keys(self) -> bool:
        return any(tenant.key_sha256 for tenant in self.tenants.values())

    def tightest_latency_ms(self, upstream: str) -> float:
        """Among the tenants that may use this upstream. Infinite if none has a target."""
        users = (t for t in self.tenants.values() if t.upstreams is None or upstream in t.upstreams)
        return min((tenant.latency_ms or math.inf for tenant in users), default=math.inf)

    @property
    def variables(self) -> set[str]:
        """The environment variables that the file names."""
        named = [tenant.key_env for tenant in self.tenants.values()]
        for upstream in self.upstreams.values():
            named += [upstream.api_key_env, *(each.api_key_env for each in upstream.endpoints)]
        return {name for name in named if name}


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def load_config(settings: Settings, environ: Mapping[str, str], text: str | None = None) -> Config:
    """`text` is used in place of what the config file holds now. Raises SettingError."""
    config = Config({}, {DEFAULT: _default_upstream(settings)})
    if settings.config:
        try:
            config = _File(environ, config.upstreams[DEFAULT]).read(Path(settings.config), text)
        except Mistake as mistake:
            raise SettingError(f"{PREFIX}CONFIG={settings.config}: {mistake}") from None
    if not _leaves_a_slot(config.upstreams[DEFAULT]):
        raise SettingError(
            f"{PREFIX}RESERVED_HIGH={settings.reserved_high} is not allowed: it must be less than "
            f"{PREFIX}MAX_IN_FLIGHT or the endpoints' limits together, one of which must be set"
        )
    holds_key = any(upstream.holds_key for upstream in config.upstreams.values())
    guarded = config.has_keys or settings.listen.is_loopback or settings.allow_anonymous
    if holds_key and not guarded:
        raise SettingError(
            f"{PREFIX}LISTEN={settings.listen} would let anyone who reaches it spend the upstream "
            f"key: give tenants keys, listen on loopback, or set {PREFIX}ALLOW_ANONYMOUS=true"
        )
    if settings.job_store:
        _require_keys_for_jobs(config)
    elif {settings.defer, *(each.defer for each in config.tenants.values())} & {"low", "all"}:
        raise SettingError(
            f"{PREFIX}DEFER, or a tenant's defer, is low or all, which needs {PREFIX}JOB_STORE"
        )
    return replace(config, admin_token=settings.admin_token)


def _require_keys_for_jobs(config: Config) -> None:
    for name, upstream in config.upstreams.items():
        if upstream.resolved_batch_api != "off" and not upstream.holds_key:
            key, api = f"{PREFIX}UPSTREAM_API_KEY", f"{PREFIX}BATCH_API"
            if name != DEFAULT:
                key, api = f"upstreams.{name}.api_key_env, its own {key},", "its batch_api"
            raise SettingError(
                f"{PREFIX}JOB_STORE never holds a caller's key, so jobs can use a provider's Batch "
                f"API only with a key that the gateway holds: set {key} or set {api} to off"
            )


def _default_upstream(settings: Settings) -> Upstream:
    fields = {key: getattr(settings, setting) for key, setting in _SETTINGS.items()}
    urls, key = values.split_urls(fields.pop("url")), fields.pop("api_key_env")
    limit = settings.endpoint_max_in_flight
    endpoints = tuple(EndpointConfig(url, api_key=key, max_in_flight=limit) for url in urls)
    if conflict := conflict_among(endpoints, settings.upstream_kind, f"{PREFIX}UPSTREAM_KIND"):
        raise SettingError(f"{PREFIX}UPSTREAM_URL {conflict}")
    fields["ignored_fields"] = settings.ignore_fields or frozenset()
    return Upstream(DEFAULT, endpoints, ",".join(sorted(url.rstrip("/") for url in urls)), **fields)


def _leaves_a_slot(upstream: Upstream) -> bool:
    # DNS may give any number of endpoints.
    limits = [
        each.max_in_flight * (math.inf if each.uses_dns else 1)
        for each in upstream.endpoints
        if each.max_in_flight
    ]
    summed = sum(limits) if len(limits) == len(upstream.endpoints) else None
    return upstream.reserved_high < min(filter(None, (upstream.max_in_flight, summed)), default=1)


class _File:
    """Its methods raise Mistake."""

    def __init__(self, environ: Mapping[str, str], default: Upstream) -> None:
        self._environ, self._default = environ, default

    def read(self, path: Path, text: str | None) -> Config:
        try:
            text = read_text(path) if text is None else text
            document = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise Mistake(f"is not valid TOML: {error}") from None
        except RecursionError:
            raise Mistake("is not valid TOML: it is nested too deeply") from None
        except ValueError as error:
            raise Mistake(str(error)) from None
        sections = ("tenants", "upstreams")
        for name, section in document.items():
            if name not in sections or type(section) is not dict:
                hint = did_you_mean(name, set(sections) - {name})
                raise Mistake(
                    f"{name!r} is not allowed: use [tenants.NAME] or [upstreams.NAME]{hint}"
                )
        tables = document.get("upstreams", {})
        default = self._default_with(tables.pop(DEFAULT, {}))
        upstreams = {name: self._upstream(name, table) for name, table in tables.items()}
        tenants = {
            name: self._tenant(name, table) for name, table in document.get("tenants", {}).items()
        }
        config = Config(tenants, upstreams | {DEFAULT: default}, text)
        _check_references(config)
        return config

    def _secret(self, where: str, variable: str) -> str:
        secret = read_secret(self._environ, variable)
        # Variables are upper case by custom. Anything else may be a pasted key.
        named = variable if variable.isupper() else "the variable that it names"
        if not secret:
            raise Mistake(f"{where}: {named} is not set")
        try:
            return str(values.KEY.parse(secret))
        except ValueError:
            raise Mistake(f"{where}: {named} must be {values.KEY.allowed}") from None

    def _tenant(self, name: str, table: Any) -> Tenant:
        where = f"tenants.{name}"
        tenant = Tenant(**{"max_priority": "normal", **read_table(where, table, TENANT_KEYS)})
        digests = [digest.lower() for digest in tenant.key_sha256]
        if tenant.key_env:
            digests.append(key_digest(self._secret(f"{where}.key_env", tenant.key_env)))
        highest = min(tenant.max_priority, tenant.priority or "low", key=PRIORITIES.index)
        return replace(tenant, key_sha256=tuple(dict.fromkeys(digests)), max_priority=highest)

    def _upstream(self, name: str, table: Any) -> Upstream:
        where, default = f"upstreams.{name}", self._default
        fields = {key: getattr(default, key) for key in _INHERITED}
        fields |= read_table(where, table, UPSTREAM_KEYS)
        url, tables = fields.pop("url", None), fields.pop("endpoints", None)
        if url and tables:
            raise Mistake(f"{where} has both url and endpoints: it must have one of them")
        if not (url or tables):
            raise Mistake(
                f"{where}.url is missing: it must be {values.UPSTREAM_URLS.allowed}, "
                f"unless there are [[{where}.endpoints]]"
            )
        variable, limit = fields.get("api_key_env"), fields.get("endpoint_max_in_flight")
        key = variable and self._secret(f"{where}.api_key_env", variable)
        shared = EndpointConfig("", variable, key, max_in_flight=limit)
        tables = tables or [{"url": each} for each in values.split_urls(url)]
        endpoints = self._endpoints(where, tables, shared)
        identity = url if url and len(endpoints) == 1 else f"a pool beside {default.identity}"
        fields["ignored_fields"] = default.ignored_fields
        upstream = _checked(Upstream(name, endpoints, identity, **fields), f"{where}.kind")
        if not _leaves_a_slot(upstream):
            raise Mistake(
                f"{where}.reserved_high must be less than max_in_flight or the endpoints' limits "
                "together, one of which must be set"
            )
        return upstream

    def _default_with(self, table: Any) -> Upstream:
        where, default = f"upstreams.{DEFAULT}", self._default
        for key in table if type(table) is dict else ():
            if key in _SETTINGS:
                own = ", ".join(each for each in UPSTREAM_KEYS if each not in _SETTINGS)
                variable = PREFIX + _SETTINGS[key].upper()
                raise Mistake(f"{where}.{key} is not allowed: set {variable}. Allowed: {own}")
        fields = read_table(where, table, UPSTREAM_KEYS)
        if "endpoints" in fields:
            endpoints = self._endpoints(where, fields["endpoints"], default.endpoints[0])
            listed = {each.identity[0] for each in endpoints}
            if any(each.identity[0] not in listed for each in default.endpoints):
                raise Mistake(f"{where}.endpoints must include each URL of {PREFIX}UPSTREAM_URL")
            if len({bool(each.api_key) for each in endpoints}) > 1:
                raise Mistake(
                    f"{where}.endpoints must all have an api_key_env, or none: "
                    "a caller's own key goes to all of them or to none"
                )
            fields["endpoints"] = endpoints
        return _checked(replace(default, **fields), f"{PREFIX}UPSTREAM_KIND")

    def _endpoints(
        self, upstream: str, tables: list[Any], shared: EndpointConfig
    ) -> tuple[EndpointConfig, ...]:
        """`shared` has the key and the limit of those that set none."""
        endpoints = []
        for place, table in enumerate(tables, 1):
            where = f"{upstream}.endpoints[{place}]"
            fields = read_table(where, table, ENDPOINT_KEYS)
            if "url" not in fields:
                raise Mistake(f"{where}.url is missing: it must be {values.ENDPOINT_URL.allowed}")
            if variable := fields.get("api_key_env"):
                fields["api_key"] = self._secret(f"{where}.api_key_env", variable)
            endpoints.append(replace(shared, **fields))
        return tuple(endpoints)


def _checked(upstream: Upstream, kind_key: str) -> Upstream:
    where = f"upstreams.{upstream.name}"
    if conflict := conflict_among(upstream.endpoints, upstream.kind, kind_key):
        raise Mistake(f"{where} {conflict}")
    if bool(upstream.keep_warm_s) != bool(upstream.keep_warm_model):
        raise Mistake(f"{where}: keep_warm_s and keep_warm_model must be set together")
    return upstream


def _check_references(config: Config) -> None:
    for name, upstream in config.upstreams.items():
        others = [other for other in config.upstreams if other != name]
        if upstream.fallback not in (None, *others):
            allowed = f"one of {', '.join(others)}" if others else "another upstream in this file"
            raise Mistake(
                f"upstreams.{name}.fallback = {upstream.fallback!r} is not allowed: "
                f"it must be {allowed}"
            )
    owners: dict[str, str] = {}
    for name, tenant in config.tenants.items():
        for unknown in set(tenant.upstreams or ()) - set(config.upstreams):
            raise Mistake(
                f"tenants.{name}.upstreams names {unknown!r}: "
                f"each must be one of {', '.join(config.upstreams)}"
            )
        for digest in tenant.key_sha256:
            if owners.setdefault(digest, name) != name:
                raise Mistake(
                    f"tenants.{name} needs its own key, not that of tenants.{owners[digest]}"
                )
