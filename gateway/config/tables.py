"""The keys of the config file's tables, and checking a table against them."""

import re
from collections.abc import Mapping
from typing import Any

from gateway.config import values
from gateway.config.settings import (
    BATCH_APIS,
    BATCH_SIZES,
    COMPOSITE_MODES,
    DEFER_MODES,
    QUEUE_TIMEOUTS_MS,
    RETRY_COUNTS,
    UPSTREAM_KINDS,
    WAITS_MS,
    did_you_mean,
)
from gateway.config.values import Kind, number, one_of, whole


class Mistake(Exception):
    """What is wrong in the file: the key, and what it allows. It shows no secret."""


def _matching(pattern: str, allowed: str) -> Kind:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError
        return text

    return Kind(allowed, parse)


_VARIABLE = _matching(r"[A-Za-z_]\w*", "the name of an environment variable, not the key itself")
_DIGEST = _matching(r"[0-9a-fA-F]{64}", "64 hex digits, as `batchgate keygen` prints them")
_NAME = _matching(r".+", "a name")
_MODEL = _matching(
    r"[^\x00-\x1f*]{1,256}", "a model's whole name, in quotes if it has a dot, a slash or a colon"
)
PRIORITIES = ("high", "normal", "low")
_PRIORITY = one_of(*PRIORITIES)
_WEIGHT = number(0.001, 100_000)

# For each key: what it takes, and its TOML type. A tuple is a list of strings, a dict is a table of
# strings, and a list is a list of tables.
Keys = Mapping[str, tuple[Kind, type]]
_LIMITS: Keys = {
    "rpm": (number(0.01), float),
    "tpm": (whole(1), int),
    "max_in_flight": (whole(1), int),
}
TENANT_KEYS: Keys = {
    "key_env": (_VARIABLE, str),
    "key_sha256": (_DIGEST, tuple),
    "weight": (_WEIGHT, float),
    "priority": (_PRIORITY, str),
    "max_priority": (_PRIORITY, str),
    "queue_timeout_ms": (QUEUE_TIMEOUTS_MS, int),
    **_LIMITS,
    "max_queued": (whole(1), int),
    "latency_ms": (number(1), float),
    "isolate": (values.BOOLEAN, bool),
    "composite": (COMPOSITE_MODES, str),
    "defer": (DEFER_MODES, str),
    "upstreams": (_NAME, tuple),
    "models": (_NAME, tuple),
}
UPSTREAM_KEYS: Keys = {
    "url": (values.UPSTREAM_URLS, str),
    "endpoints": (values.TEXT, list),
    "models": (_NAME, tuple),
    "aliases": (_MODEL, dict),
    "api_key_env": (_VARIABLE, str),
    "kind": (UPSTREAM_KINDS, str),
    **_LIMITS,
    "endpoint_max_in_flight": (whole(1), int),
    "reserved_high": (whole(0), int),
    "retries": (RETRY_COUNTS, int),
    "max_batch_size": (BATCH_SIZES, int),
    "max_batch_tokens": (whole(1), int),
    "max_wait_ms": (WAITS_MS, float),
    "batch_api": (BATCH_APIS, str),
    "fallback": (_NAME, str),
    "keep_warm_s": (number(0.1), float),
    "keep_warm_model": (_NAME, str),
    "keep_warm_route": (one_of("chat", "completions", "embeddings", "messages"), str),
}
ENDPOINT_KEYS: Keys = {
    "url": (values.ENDPOINT_URL, str),
    "api_key_env": (_VARIABLE, str),
    "weight": (_WEIGHT, float),
    **_LIMITS,
}
# A key pasted into one of these must not be echoed.
_UNSHOWN = ("key_env", "key_sha256", "api_key_env", "url", "endpoints")


def read_table(where: str, table: Any, keys: Keys) -> dict[str, Any]:
    """Its values, parsed. Raises Mistake."""
    if type(table) is not dict:
        raise Mistake(f"{where} must be a table, written [{where}]")
    for key in table:
        if key not in keys:
            hint = did_you_mean(key, keys)
            raise Mistake(f"{where}.{key} is not a key. Allowed: {', '.join(keys)}{hint}")
    return {key: _read_value(where, key, value, *keys[key]) for key, value in table.items()}


def _read_value(where: str, key: str, value: Any, kind: Kind, wanted: type) -> Any:
    try:
        return _parse(value, kind, wanted)
    except ValueError:
        pass
    containers: dict[type, str] = {
        tuple: f"a list of one or more strings, each {kind.allowed}",
        dict: f'a table such as {{ fast = "llama-3-8b" }}, with on each side {kind.allowed}',
        list: f"one or more tables, each written [[{where}.{key}]]",
    }
    allowed = containers.get(wanted, kind.allowed)
    shown = "" if key in _UNSHOWN else f" = {value!r}"
    quotes = ", without quotes" if type(value) is str and wanted in (int, float, bool) else ""
    raise Mistake(f"{where}.{key}{shown} is not allowed: it must be {allowed}{quotes}")


def _parse(value: Any, kind: Kind, wanted: type) -> Any:
    """Raises ValueError."""
    if wanted is tuple:
        entries = [value] if type(value) is str else value
        # An empty list of keys would quietly leave the gateway open.
        if type(entries) is list and set(map(type, entries)) == {str}:
            return tuple(map(kind.parse, entries))
    elif wanted is dict:
        if type(value) is dict and set(map(type, value.values())) <= {str}:
            return {kind.parse(name): kind.parse(text) for name, text in value.items()}
    elif wanted is list:
        if type(value) is list and set(map(type, value)) == {dict}:
            return value
    elif type(value) is wanted or (type(value), wanted) == (int, float):
        return kind.parse(str(value))
    raise ValueError
