"""Plays a case through the gateway's own pipeline: its planner, queue, controller and runner.

Two things are replaced: the clock, which jumps to the next timer, and the HTTP client, which hands
each call to the simulated upstream. So the gateway's own work takes no time.
"""

import asyncio
import selectors
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import orjson
from multidict import CIMultiDict

from gateway.apis.registry import find_route
from gateway.batching.tokens import BYTES_PER_TOKEN
from gateway.config.file import Tenant, load_config
from gateway.config.settings import PREFIX, load_settings
from gateway.pipeline.request import Request, RequestHead
from gateway.pipeline.submit import Pipeline
from gateway.pipeline.tenants import tenant_policy
from gateway.telemetry.recorder import Recorder
from gateway.upstream.client import Client
from loadtest.generated.case import DRAIN_MS, Case, Outcome, Play
from loadtest.generated.timeline import Action

_PATH = "/v1/embeddings"
_ROW = b'{"object":"embedding","index":%d,"embedding":[0.5]}'
_LIST = b'{"object":"list","data":[%s],"model":"m","usage":{"prompt_tokens":%d,"total_tokens":%d}}'
_REFUSAL = b'{"error":{"message":"Rate limit reached","code":"rate_limit_exceeded"}}'


def through_gateway(case: Case, **settings: Any) -> Outcome:
    """`settings` are named as in the environment, without their prefix."""
    if case.limit_is_configured and (calls_per_s := case.phases[0].upstream.calls_per_s):
        settings.setdefault("UPSTREAM_RPM", 60 * calls_per_s)
    clock = _LoopClock()
    play = Play(case, clock)
    with (
        patch("time.monotonic", lambda: clock.now_ms / 1000),
        patch.object(Client, "send", staticmethod(partial(_send, play))),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner,
    ):
        runner.run(_play(play, {"UPSTREAM_URL": "http://simulated.invalid"} | settings))
    return play.outcome


class _LoopClock(selectors.SelectSelector):
    """The event loop's selector. Where it would sleep, the time moves on instead."""

    now_ms = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        assert timeout is not None, "nothing is left that could wake the loop"
        self.now_ms += 1000 * timeout
        return []

    def at(self, at_ms: float, action: Action) -> None:
        asyncio.get_running_loop().call_at(at_ms / 1000, action)


async def _play(play: Play, values: dict[str, Any]) -> None:
    settings = load_settings({PREFIX + name: str(value) for name, value in values.items()})
    pipeline, tasks, count = Pipeline(settings, Recorder()), set(), 0
    tenant = tenant_policy(settings, "default", Tenant())
    head = RequestHead(tenant, find_route("POST", _PATH), "POST", _PATH, ())

    async def ask(text: str, answer: Action) -> None:
        body = orjson.dumps({"model": "m", "input": text})
        if (await pipeline.submit(Request(head, body, body, buffered=True))).status == 200:
            answer()

    def submit(tokens: int, answer: Action) -> None:
        nonlocal count
        count += 1
        task = asyncio.create_task(ask(str(count).ljust(BYTES_PER_TOKEN * tokens - 1, "x"), answer))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    await pipeline.configure(load_config(settings, {}))
    play.start(submit)
    await asyncio.sleep((play.case.duration_ms + DRAIN_MS) / 1000)
    await pipeline.stop()


async def _send(play: Play, _method: str, _url: Any, _headers: Any, body: bytes, **_: Any) -> Any:
    texts, answered = orjson.loads(body)["input"], asyncio.Event()
    texts = [texts] if isinstance(texts, str) else texts
    lengths = [len(text) // BYTES_PER_TOKEN + 1 for text in texts]
    headers = [("Content-Type", "application/json")]
    if (upstream := play.server.upstream).calls_per_s and upstream.reports_limit:
        headers.append(("x-ratelimit-limit-requests", str(60 * upstream.calls_per_s)))
    if not play.call(lengths, answered.set):
        await asyncio.sleep(0.001)
        return _Response(429, [*headers, ("Retry-After", "1")], _REFUSAL)
    await answered.wait()
    rows = b",".join(_ROW % index for index in range(len(texts)))
    return _Response(200, headers, _LIST % (rows, sum(lengths), sum(lengths)))


class _Response:
    """As much of an UpstreamResponse as one that has arrived whole needs."""

    def __init__(self, status: int, headers: Sequence[tuple[str, str]], body: bytes) -> None:
        self.status, self.relayed_headers, self._body = status, list(headers), body
        self.headers = CIMultiDict(headers)

    def whole(self) -> bytes:
        return self._body

    async def read_some(self, _max_bytes: int) -> bytes:
        return self._body

    def decoded(self, raw: bytes) -> bytes:
        return raw

    def close(self) -> None:
        pass
