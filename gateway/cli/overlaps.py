"""Warnings about upstreams that overlap: in the models that they claim, or in whose quota they use.

Such a config is valid, but seldom does what its author meant.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase

from gateway.apis import paths
from gateway.config.endpoints import EndpointConfig
from gateway.config.file import DEFAULT, Config, Upstream
from gateway.pipeline.routing import Router
from gateway.upstream.endpoint import BaseUrl

# A part of a pattern is a set in brackets, or one character.
_PART = re.compile(r"\[!?+.[^\]]*\]|.", re.DOTALL)
_LIMITS = ("rpm", "tpm", "max_in_flight")


def overlaps(config: Config) -> list[str]:
    return list(dict.fromkeys([*_shadowed(config), *_unshared_limits(config)]))


def _shadowed(config: Config) -> Iterator[str]:
    router, upstreams = Router(config), list(config.upstreams.values())
    for place, upstream in enumerate(upstreams):
        # What its primary claims still reaches a fallback.
        rivals = {
            each.name for each in upstreams if upstream.name not in (each.name, each.fallback)
        }
        where = f"upstreams.{upstream.name}"
        earlier = [(each.name, p) for each in upstreams[:place] for p in each.models]
        for pattern in upstream.models:
            taker, wider = next((each for each in earlier if covers(each[1], pattern)), ("", ""))
            if pattern in router.aliases:
                if router.aliases[pattern] in rivals:
                    yield (
                        f"{where}.models: {pattern!r} never selects it, because that is an alias "
                        f"of upstreams.{router.aliases[pattern]}: rename the alias"
                    )
            elif taker in rivals:
                # The default upstream is last wherever its table stands.
                reorder = "" if upstream.name == DEFAULT else f", or put {where} first"
                yield (
                    f"{where}.models: {pattern!r} never selects it, because {wider!r} of "
                    f"upstreams.{taker} matches first: narrow that pattern{reorder}"
                )
        for alias in upstream.aliases:
            if router.aliases[alias] in rivals:
                yield (
                    f"{where}.aliases: {alias!r} never selects it, because it selects "
                    f"upstreams.{router.aliases[alias]}: rename it"
                )


def covers(wider: str, pattern: str) -> bool:
    """Whether `wider` matches every name that `pattern` does. In doubt, it says no."""
    parts = _PART.findall(pattern)
    # How many of `parts` the parts of `wider` so far can stand for.
    counts = {0}
    for own in _PART.findall(wider):
        if own == "*" and counts:
            counts = set(range(min(counts), len(parts) + 1))
        else:
            counts = {n + 1 for n in counts if n < len(parts) and _covers_one(own, parts[n])}
    return len(parts) in counts


def _covers_one(own: str, part: str) -> bool:
    is_literal = len(part) == 1 and part not in "*?"
    return fnmatchcase(part, own) if is_literal else part != "*" and own in ("?", part)


def _unshared_limits(config: Config) -> Iterator[str]:
    users = defaultdict[tuple[object, ...], list[tuple[Upstream, EndpointConfig]]](list)
    for upstream in config.upstreams.values():
        for endpoint in upstream.endpoints:
            # By where a request goes, since one URL can be written in several ways.
            url = BaseUrl(endpoint.base_url).join(paths.MODEL_LIST)
            host = (url.raw_host or "").lower()
            users[host, url.port, url.raw_path_qs, endpoint.api_key].append((upstream, endpoint))
    for sharing in users.values():
        names = list(dict.fromkeys(f"upstreams.{upstream.name}" for upstream, _ in sharing))
        parties = [party for pair in sharing for party in pair]
        limits = [limit for limit in _LIMITS if any(getattr(each, limit) for each in parties)]
        if len(names) > 1 and limits:
            endpoint = sharing[0][1]
            key = " with the same key" if endpoint.holds_key else ""
            yield (
                f"{' and '.join(names)} call {endpoint.shown_url}{key}, but each keeps its own "
                f"{' and '.join(limits)}, so together they can send more than any one limit "
                "allows: make them one upstream, or divide the limit among them"
            )
