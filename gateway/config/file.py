"""Tenants and upstreams: the TOML file and the settings, checked and put together."""

import hashlib
import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from gateway.config import query, values
from gateway.config.profiles import Profile, profile_for
from gateway.config.settings import (
    BATCH_SIZES,
    COMPOSITE_MODES,
    PREFIX,
    QUEUE_TIMEOUTS_MS,
    UPSTREAM_KINDS,
    WAITS_MS,
    SettingError,
    Settings,
    did_you_mean,
    read_secret,
    read_text,
)
from gateway.config.values import Kind, number, one_of, whole

DEFAULT = "default"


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
    upstreams: tuple[str, ...] | None = None


@dataclass(frozen=True, slots=True)
class Upstream:
    name: str
    url: str
    kind: str = "auto"
    models: tuple[str, ...] = ()
    api_key_env: str | None = None
    api_key: str | None = field(default=None, repr=False)
    rpm: float | None = None
    tpm: int | None = None
    max_in_flight: int | None = None
    reserved_high: int = 0
    max_batch_size: int = 256
    max_batch_tokens: int | None = None
    max_wait_ms: float = 20
    fallback: str | None = None
    keep_warm_s: float | None = None
    keep_warm_model: str | None = None
    keep_warm_route: str = "chat"

    @property
    def profile(self) -> Profile:
        return profile_for(self.kind, urlsplit(self.url).hostname or "")

    @property
    def holds_key(self) -> bool:
        return bool(self.api_key) or query.holds_key(self.url)

    @property
    def shown_url(self) -> str:
        """Without its query, which may hold a key."""
        return self.url.partition("?")[0]


@dataclass(frozen=True, slots=True)
class Config:
    tenants: Mapping[str, Tenant]
    # The default upstream is last, so the first whose models match takes a request.
    upstreams: Mapping[str, Upstream]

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
        named += [upstream.api_key_env for upstream in self.upstreams.values()]
        return {name for name in named if name}


def _matching(pattern: str, allowed: str) -> Kind:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError
        return text

    return Kind(allowed, parse)


_VARIABLE = _matching(r"[A-Za-z_]\w*", "the name of an environment variable, not the key itself")
_DIGEST = _matching(r"[0-9a-fA-F]{64}", "64 hex digits, as `batchgate keygen` prints them")
_NAME = _matching(r".+", "a name")

# For each key: what it takes, and its TOML type. A tuple is a list of strings.
_Keys = Mapping[str, tuple[Kind, type]]
_TENANT_KEYS: _Keys = {
    "key_env": (_VARIABLE, str),
    "key_sha256": (_DIGEST, tuple),
    "weight": (number(0.001, 100_000), float),
    "priority": (one_of("high", "normal", "low"), str),
    "max_priority": (one_of("high", "normal", "low"), str),
    "queue_timeout_ms": (QUEUE_TIMEOUTS_MS, int),
    "rpm": (number(0.01), float),
    "tpm": (whole(1), int),
    "max_in_flight": (whole(1), int),
    "max_queued": (whole(1), int),
    "latency_ms": (number(1), float),
    "isolate": (values.BOOLEAN, bool),
    "composite": (COMPOSITE_MODES, str),
    "upstreams": (_NAME, tuple),
}
_UPSTREAM_KEYS: _Keys = {
    "url": (values.HTTP_URL, str),
    "models": (_NAME, tuple),
    "api_key_env": (_VARIABLE, str),
    "kind": (UPSTREAM_KINDS, str),
    "rpm": (number(0.01), float),
    "tpm": (whole(1), int),
    "max_in_flight": (whole(1), int),
    "reserved_high": (whole(0), int),
    "max_batch_size": (BATCH_SIZES, int),
    "max_batch_tokens": (whole(1), int),
    "max_wait_ms": (WAITS_MS, float),
    "fallback": (_NAME, str),
    "keep_warm_s": (number(0.1), float),
    "keep_warm_model": (_NAME, str),
    "keep_warm_route": (one_of("chat", "completions", "embeddings", "messages"), str),
}
# A key pasted into one of these must not be echoed.
_UNSHOWN = ("key_env", "key_sha256", "api_key_env", "url")


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def load_config(settings: Settings, environ: Mapping[str, str]) -> Config:
    """Raises SettingError."""
    default = Upstream(
        DEFAULT,
        settings.upstream_url,
        settings.upstream_kind,
        api_key=settings.upstream_api_key,
        rpm=settings.upstream_rpm,
        tpm=settings.upstream_tpm,
        max_in_flight=settings.max_in_flight,
        reserved_high=settings.reserved_high,
        max_batch_size=settings.max_batch_size,
        max_batch_tokens=settings.max_batch_tokens,
        max_wait_ms=settings.max_wait_ms,
    )
    if not _leaves_a_slot(default):
        raise SettingError(
            f"{PREFIX}RESERVED_HIGH={settings.reserved_high} is not allowed: "
            f"it must be less than {PREFIX}MAX_IN_FLIGHT, which must be set"
        )
    config = Config({}, {DEFAULT: default})
    if settings.config:
        config = _File(settings.config, environ).read(default)
    holds_key = any(upstream.holds_key for upstream in config.upstreams.values())
    guarded = config.has_keys or settings.listen.is_loopback or settings.allow_anonymous
    if holds_key and not guarded:
        raise SettingError(
            f"{PREFIX}LISTEN={settings.listen} would let anyone who reaches it spend the upstream "
            f"key: give tenants keys, listen on loopback, or set {PREFIX}ALLOW_ANONYMOUS=true"
        )
    return config


def _leaves_a_slot(upstream: Upstream) -> bool:
    return upstream.reserved_high < (upstream.max_in_flight or 1)


class _File:
    def __init__(self, path: str, environ: Mapping[str, str]) -> None:
        self._path, self._environ = path, environ

    def _refuse(self, problem: str) -> NoReturn:
        raise SettingError(f"{PREFIX}CONFIG={self._path}: {problem}") from None

    def read(self, default: Upstream) -> Config:
        try:
            document = tomllib.loads(read_text(Path(self._path)))
        except tomllib.TOMLDecodeError as error:
            self._refuse(f"is not valid TOML: {error}")
        except RecursionError:
            self._refuse("is not valid TOML: it is nested too deeply")
        except ValueError as error:
            self._refuse(str(error))
        sections = ("tenants", "upstreams")
        for name, section in document.items():
            if name not in sections or type(section) is not dict:
                hint = did_you_mean(name, set(sections) - {name})
                self._refuse(
                    f"{name!r} is not allowed: use [tenants.NAME] or [upstreams.NAME]{hint}"
                )
        upstreams = {
            name: self._upstream(name, table, default)
            for name, table in document.get("upstreams", {}).items()
        }
        tenants = {
            name: self._tenant(name, table) for name, table in document.get("tenants", {}).items()
        }
        config = Config(tenants, upstreams | {DEFAULT: default})
        self._check_references(config)
        return config

    def _table(self, where: str, table: Any, keys: _Keys) -> dict[str, Any]:
        if type(table) is not dict:
            self._refuse(f"{where} must be a table, written [{where}]")
        for key in table:
            if key not in keys:
                allowed = ", ".join(keys)
                self._refuse(
                    f"{where}.{key} is not a key. Allowed: {allowed}{did_you_mean(key, keys)}"
                )
        return {key: self._value(where, key, value, *keys[key]) for key, value in table.items()}

    def _value(self, where: str, key: str, value: Any, kind: Kind, wanted: type) -> Any:
        try:
            if wanted is tuple:
                entries = [value] if type(value) is str else value
                # An empty list of keys would quietly leave the gateway open.
                if type(entries) is list and set(map(type, entries)) == {str}:
                    return tuple(map(kind.parse, entries))
            elif type(value) is wanted or (type(value), wanted) == (int, float):
                return kind.parse(str(value))
        except ValueError:
            pass
        shown = "" if key in _UNSHOWN else f" = {value!r}"
        allowed = (
            f"a list of one or more strings, each {kind.allowed}"
            if wanted is tuple
            else kind.allowed
        )
        quotes = ", without quotes" if type(value) is str and wanted in (int, float, bool) else ""
        return self._refuse(f"{where}.{key}{shown} is not allowed: it must be {allowed}{quotes}")

    def _secret(self, where: str, variable: str) -> str:
        secret = read_secret(self._environ, variable)
        # Variables are upper case by custom. Anything else may be a pasted key.
        named = variable if variable.isupper() else "the variable that it names"
        if not secret:
            self._refuse(f"{where}: {named} is not set")
        try:
            return str(values.KEY.parse(secret))
        except ValueError:
            self._refuse(f"{where}: {named} must be {values.KEY.allowed}")

    def _tenant(self, name: str, table: Any) -> Tenant:
        where = f"tenants.{name}"
        fields = self._table(where, table, _TENANT_KEYS)
        tenant = Tenant(**{"max_priority": "normal", **fields})
        digests = [digest.lower() for digest in tenant.key_sha256]
        if tenant.key_env:
            digests.append(key_digest(self._secret(f"{where}.key_env", tenant.key_env)))
        return replace(tenant, key_sha256=tuple(dict.fromkeys(digests)))

    def _upstream(self, name: str, table: Any, default: Upstream) -> Upstream:
        where = f"upstreams.{name}"
        if name == DEFAULT:
            self._refuse(f"{where} is {PREFIX}UPSTREAM_URL: choose another name")
        fields = self._table(where, table, _UPSTREAM_KEYS)
        if "url" not in fields:
            self._refuse(f"{where}.url is missing: it must be {values.HTTP_URL.allowed}")
        inherited: dict[str, Any] = {
            "max_batch_size": default.max_batch_size,
            "max_wait_ms": default.max_wait_ms,
        }
        upstream = Upstream(name, **(inherited | fields))
        if bool(upstream.keep_warm_s) != bool(upstream.keep_warm_model):
            self._refuse(f"{where}: keep_warm_s and keep_warm_model must be set together")
        if not _leaves_a_slot(upstream):
            self._refuse(
                f"{where}.reserved_high must be less than max_in_flight, which must be set"
            )
        if upstream.api_key_env:
            key = self._secret(f"{where}.api_key_env", upstream.api_key_env)
            upstream = replace(upstream, api_key=key)
        return upstream

    def _check_references(self, config: Config) -> None:
        for name, upstream in config.upstreams.items():
            others = [other for other in config.upstreams if other != name]
            if upstream.fallback not in (None, *others):
                self._refuse(
                    f"upstreams.{name}.fallback = {upstream.fallback!r} is not allowed: "
                    f"it must be one of {', '.join(others)}"
                )
        owners: dict[str, str] = {}
        for name, tenant in config.tenants.items():
            for unknown in set(tenant.upstreams or ()) - set(config.upstreams):
                self._refuse(
                    f"tenants.{name}.upstreams names {unknown!r}: "
                    f"each must be one of {', '.join(config.upstreams)}"
                )
            for digest in tenant.key_sha256:
                if owners.setdefault(digest, name) != name:
                    self._refuse(
                        f"tenants.{name} needs its own key, not that of tenants.{owners[digest]}"
                    )
