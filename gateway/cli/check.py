"""`batchgate check`: show what is configured, and test the way to Redis and each endpoint."""

import asyncio
import dataclasses
from collections.abc import Iterator
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Any

from gateway.apis import paths
from gateway.config.certificate import Certificate, shown_time
from gateway.config.endpoints import EndpointConfig
from gateway.config.file import Config, Upstream
from gateway.config.redis_url import RedisAddress
from gateway.config.settings import DEFINITIONS, PREFIX, Settings
from gateway.errors import GatewayError
from gateway.scheduling.model import Limits
from gateway.scheduling.redis.link import LinkError
from gateway.scheduling.redis.membership import Membership
from gateway.scheduling.redis.scripts import key_prefix
from gateway.upstream.checks import ask_for_models
from gateway.upstream.discovery import addresses_of
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.faults import is_bad_key
from gateway.upstream.headers import PAYER_HEADERS, may_be_credential

_TIMEOUT_S = 10
# A pattern such as `ocp-*` has no telling word, so it is tried on those of common API gateways.
_KNOWN_CREDENTIALS = (
    *("ocp-apim-subscription-key", "cf-aig-authorization", "cf-access-client-secret"),
    *("helicone-auth", "x-portkey-api-key", "x-amz-security-token", "apikey", "cookie"),
)


class Verdict(StrEnum):
    OK = "ok"
    # It answers, but perhaps not as the operator meant. This does not fail the check.
    WARNING = "warning:"
    FAILED = "FAILED"


Result = tuple[Verdict, str]


def ignored_credentials(settings: Settings) -> Iterator[str]:
    """Warnings only, since a name is no proof: X-Session-Id may be just a label."""
    for entry in settings.ignore_headers or ():
        where, pattern = f"{PREFIX}IGNORE_HEADERS has {entry!r}", entry.lower()
        known = next((name for name in _KNOWN_CREDENTIALS if fnmatchcase(name, pattern)), "")
        if pattern in PAYER_HEADERS:
            yield f"{where}, which decides who pays and so is never ignored: remove it"
        elif known or may_be_credential(pattern):
            what = "looks like" if may_be_credential(pattern) else f"matches {known},"
            yield (
                f"{where}, which {what} a credential: callers with different ones would share a "
                "call, and it would carry none, so remove it unless the upstream does not need it"
            )


def describe(settings: Settings, config: Config, certificate: Certificate | None) -> list[str]:
    """The effective configuration, without secrets."""
    lines = ["Settings"]
    for setting in DEFINITIONS:
        value = getattr(settings, setting.name)
        if setting.name == "upstream_url":
            value = config.upstreams["default"].shown_url
        hidden = setting.secret and isinstance(value, str)
        lines.append(f"  {setting.variable:<32} {'(set, not shown)' if hidden else _shown(value)}")
    if certificate:
        names, expires = ", ".join(certificate.names) or "no name", shown_time(certificate.expires)
        lines += ["Certificate", f"  for {names}, until {expires}"]
    lines.append("Upstreams")
    for name, upstream in config.upstreams.items():
        lines += _describe_upstream(name, upstream)
    lines.append(
        "Tenants (every request needs a key)"
        if config.has_keys
        else "Tenants (no keys: the tenant header is trusted)"
    )
    for name, tenant in config.tenants.items():
        fields = dataclasses.asdict(tenant) | {"key_sha256": None, "keys": len(tenant.key_sha256)}
        lines.append(f"  {name!r}: {_fields(fields)}")
    return lines


def _describe_upstream(name: str, upstream: Upstream) -> list[str]:
    fields = {"url": upstream.shown_url} | dataclasses.asdict(upstream)
    fields |= dict.fromkeys(("name", "identity", "endpoints")) | {
        "kind": upstream.profile.kind,
        "api_key": any(each.api_key for each in upstream.endpoints) and "held",
        "aliases": tuple(f"{alias}:{model}" for alias, model in upstream.aliases.items()),
        "keep_warm_route": upstream.keep_warm_s and upstream.keep_warm_route,
    }
    lines = [f"  {name!r}: {_fields(fields)}"]
    for place, each in enumerate(upstream.endpoints if upstream.is_pool else (), 1):
        own = dataclasses.asdict(each) | {"url": each.shown_url, "api_key": each.api_key and "held"}
        lines.append(f"    endpoint {place}: {_fields(own)}")
    return lines


def _shown(value: Any) -> str:
    if value is None:
        return "unset"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}"
    return ",".join(value) if type(value) is tuple else str(value)


def _fields(fields: dict[str, Any]) -> str:
    return " ".join(f"{name}={_shown(value)}" for name, value in fields.items() if value)


async def try_connections(settings: Settings, config: Config) -> list[Result]:
    configured = [(u, each) for u in config.upstreams.values() for each in u.endpoints]
    found = await asyncio.gather(*(_addresses(each) for _, each in configured))
    unknown = [
        (Verdict.FAILED, f"Upstream {each.shown_url}: its name has no address")
        for (_, each), addresses in zip(configured, found, strict=True)
        if not addresses
    ]
    tries = [
        _try_endpoint(upstream, each, address)
        for (upstream, each), addresses in zip(configured, found, strict=True)
        for address in addresses
    ]
    if settings.redis_url:
        tries.append(_try_redis(settings.redis_url))
    return unknown + await asyncio.gather(*tries)


async def _addresses(config: EndpointConfig) -> list[str]:
    return await addresses_of(config.host) if config.uses_dns else [""]


async def _try_redis(address: RedisAddress) -> Result:
    membership = Membership(address, key_prefix("check", ""))
    try:
        await membership.open(Limits(), (), None)
    except (LinkError, TimeoutError) as error:
        return Verdict.FAILED, f"Redis {address}: {str(error) or 'no answer'}"
    finally:
        await membership.close()
    return Verdict.OK, f"Redis {address}: runs the queue's script"


async def _try_endpoint(upstream: Upstream, config: EndpointConfig, address: str) -> Result:
    """Asks for the model list, which costs nothing."""
    endpoint = Endpoint(upstream, config, _TIMEOUT_S, address)
    client, label = endpoint.client, f"Upstream {config.shown_url}"
    label += f" at {address}" if address else ""
    label += f" with {config.api_key_env}" if upstream.is_pool and config.api_key_env else ""
    try:
        status, body = await ask_for_models(endpoint)
    except GatewayError as error:
        return Verdict.FAILED, f"{label}: {error} ({type(error.__cause__).__name__})"
    finally:
        await client.close()
    if config.api_key and is_bad_key(status, body, upstream.profile):
        return Verdict.FAILED, f"{label}: refuses the key ({status} for the model list)"
    line = f"{label}: answers {status} for the model list"
    if status == 404:
        asked = endpoint.url.join(paths.MODEL_LIST).raw_path
        return Verdict.WARNING, f"{line}; if this server has one, the URL's path is wrong ({asked})"
    if 300 <= status < 400:
        return Verdict.WARNING, f"{line}; no redirect is followed, so set the URL that it leads to"
    if status in (401, 403) and not config.api_key:
        if not (upstream.takes_callers_key or config.holds_key):
            return Verdict.WARNING, f"{line}; it is sent no caller's key, so set its api_key_env"
        line += "; callers bring their own keys"
    return Verdict.OK if status < 500 or status == 501 else Verdict.FAILED, line
