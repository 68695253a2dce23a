"""The part of /stats about upstreams: their endpoints, and the limits and pauses in force."""

import heapq
import math
from typing import Any

from gateway.admin.controllers import controllers
from gateway.admin.failures import meaning_of_call
from gateway.pipeline.planner import Planner
from gateway.scheduling.model import PACE_MARGIN
from gateway.upstream.endpoint import Endpoint

Json = dict[str, Any]

_MAX_PACES = 5


def upstream(planner: Planner, now_ms: float) -> Json:
    dispatcher, redis = planner.dispatcher, planner.dispatcher.redis
    sender, target_ms = dispatcher.sender, planner.targets.tightest_ms(now_ms)
    paces = sender.paces.in_force(now_ms, sender.last_call_ms).values()
    is_pool = len(sender.pool.endpoints) > 1
    return {
        "name": dispatcher.upstream.name,
        "url": dispatcher.upstream.shown_url,
        "kind": dispatcher.upstream.profile.kind,
        "fallback": planner.upstream.fallback or None,
        "in_flight": sender.in_flight,
        "queue": dispatcher.scheduler.state,
        "replicas": redis.replicas if redis else 1,
        "dropped": redis.dropped if redis else 0,
        "endpoints": [_endpoint(each, now_ms, is_pool=is_pool) for each in sender.pool.endpoints],
        "limits": {
            "max_in_flight": sender.limits.slots or None,
            "reserved_high": sender.limits.reserved,
            "rpm": _configured(sender.limits.call_ms),
            "tpm": _configured(sender.limits.token_ms),
            "latency_target_ms": target_ms if target_ms < math.inf else None,
        },
        # Each is for one credential and model, which /stats does not name.
        "learned": [
            {
                "paused_s": math.ceil(pace.paused_ms / 1000),
                "rpm": _guessed(pace.call_ms) if pace.is_guess else _configured(pace.call_ms),
                "tpm": _configured(pace.token_ms),
                "guessed": pace.is_guess,
            }
            for pace in heapq.nlargest(_MAX_PACES, paces)
        ],
        "controllers": controllers(planner),
    }


def _configured(spacing_ms: float) -> float | None:
    """The limit a minute that this spacing keeps to."""
    return round(60_000 / spacing_ms / PACE_MARGIN, 1) if spacing_ms else None


def _guessed(spacing_ms: float) -> int | None:
    return round(60_000 / spacing_ms) if spacing_ms else None


def _endpoint(endpoint: Endpoint, now_ms: float, *, is_pool: bool) -> Json:
    def ago_s(at_ms: float) -> int | None:
        return round((now_ms - at_ms) / 1000) if at_ms > -math.inf else None

    calls = endpoint.recent_calls
    (state, since_ms), error, outage = calls.state(now_ms), calls.last_error, calls.last_outage
    paused_ms = max((endpoint.paused_ms(scope, now_ms) for scope in endpoint.learned), default=0)
    # A lone endpoint gets every call, whatever its health says.
    ejected_ms = max(0, endpoint.health.back_at_ms - now_ms) if is_pool else 0
    return {
        "name": endpoint.label,
        "state": state,
        "since_s": ago_s(since_ms),
        "in_flight": endpoint.in_flight,
        "max_in_flight": endpoint.max_in_flight or None,
        "last_call_s": 0 if calls.open else ago_s(calls.ended_ms),
        "max_silence_s": round(calls.max_silence_ms / 1000),
        "ejected_s": math.ceil(ejected_ms / 1000),
        "paused_s": math.ceil(paused_ms / 1000) if is_pool else 0,
        "last_error": error
        and {"status": error.status or None, "ago_s": ago_s(error.at_ms)}
        | meaning_of_call(error)._asdict(),
        "last_outage": outage
        and {
            "what": meaning_of_call(outage.error).what,
            "lasted_s": round((outage.ended_ms - outage.began_ms) / 1000),
            "ended_ago_s": ago_s(outage.ended_ms),
        },
    }
