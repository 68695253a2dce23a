"""Sending a plan's calls to the upstream, and keeping what came back."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from gateway.batching.base import Part, SplitError
from gateway.batching.lists import TOKENS_HEADER
from gateway.cli.compare.agreement import answer_in
from gateway.cli.compare.plan import Plan, Round
from gateway.config.settings import Settings
from gateway.errors import GatewayError
from gateway.upstream.client import Client, join_url
from gateway.upstream.faults import Fault, classify, retry_after_ms
from gateway.upstream.headers import Header
from gateway.upstream.meter import Meter

_MAX_ATTEMPTS = 4
_MAX_PAUSE_S = 60
_SHOWN_ERROR_CHARS = 300
_CACHED = re.compile(
    rb'"(?:cached_tokens|cache_read_input_tokens|prompt_cache_hit_tokens)"\s{0,8}:\s{0,8}(\d{1,9})'
)


class UpstreamFailure(Exception):
    """The upstream answers nothing, so there is nothing to compare. One line for the user."""


class Outcome(NamedTuple):
    # None: the request failed.
    answer: Any
    # Time spent in its calls, without any wait for a turn.
    latency_ms: float
    merged: bool = False
    fell_back: bool = False
    error: str = ""


@dataclass(slots=True)
class Tally:
    size: int
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    calls: int = 0
    # With the cached ones. None until a reply gives a count.
    input_tokens: int | None = None
    cached_tokens: int = 0
    output_tokens: int = 0
    wall_s: float = 0

    @property
    def answered_nobody(self) -> bool:
        return all(outcome.answer is None for outcome in self.outcomes.values())


class _Reply(NamedTuple):
    # 0: there was none.
    status: int
    headers: Mapping[str, str]
    raw: bytes
    latency_ms: float


class Replay:
    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        headers: Sequence[Header],
        concurrency: int,
        on_answer: Callable[[], None],
    ) -> None:
        self._plan, self._settings, self._headers = plan, settings, headers
        self._on_answer = on_answer
        self._slots = asyncio.Semaphore(concurrency)
        self._client = Client(settings.upstream_url, settings.upstream_timeout_s)
        self._next_call_s = 0.0
        # The upstream refused a schema, and answered without one.
        self.plain = False

    async def run(self) -> list[Tally]:
        try:
            first, *rest = self._plan.rounds
            tallies = [await self._reference(first)]
            for round_ in rest:
                tallies.append(Tally(round_.size))
                await self._play(round_.batches, tallies[-1])
                if tallies[-1].answered_nobody:
                    break
            return tallies
        finally:
            await self._client.close()

    async def _reference(self, round_: Round) -> Tally:
        """One call goes ahead: it finds a wrong key cheaply, and warms the prefix cache."""
        tally = Tally(round_.size)
        reply = await self._alone(0, tally)
        tally.wall_s = reply.latency_ms / 1000
        hopeless = reply.status != 200 and self._fault(reply) in (Fault.SHARED, Fault.BILLING)
        if not hopeless:
            await self._play(round_.batches[1:], tally)
        if tally.answered_nobody:
            line = self._plan.samples[0].line
            raise UpstreamFailure(f"no request was answered. Line {line}: {self._error(reply)}")
        return tally

    async def _play(self, batches: Sequence[Sequence[int]], tally: Tally) -> None:
        started_s = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for batch in batches:
                merged = len(batch) > 1
                tasks.create_task(
                    self._together(batch, tally) if merged else self._alone(batch[0], tally)
                )
        tally.wall_s += time.perf_counter() - started_s

    async def _alone(self, place: int, tally: Tally, lost_ms: float | None = None) -> _Reply:
        reply = await self._call(msgspec.json.encode(self._plan.samples[place].body), "", tally)
        answer = answer_in(reply.raw) if reply.status == 200 else None
        tally.outcomes[place] = Outcome(
            answer,
            reply.latency_ms + (lost_ms or 0),
            fell_back=lost_ms is not None,
            error=self._error(reply) if answer is None else "",
        )
        self._on_answer()
        return reply

    async def _together(self, batch: Sequence[int], tally: Tally) -> None:
        parts, latency_ms = await self._merged_call(batch, tally)
        async with asyncio.TaskGroup() as resends:
            for place, part in zip(batch, parts, strict=True):
                if part is None or (answer := answer_in(part.body)) is None:
                    resends.create_task(self._alone(place, tally, latency_ms))
                else:
                    tally.outcomes[place] = Outcome(answer, latency_ms, merged=True)
                    self._on_answer()

    async def _merged_call(
        self, batch: Sequence[int], tally: Tally
    ) -> tuple[Sequence[Part | None], float]:
        merged = self._plan.merge(batch, minimal=self.plain)
        reply = await self._call(merged.body, merged.path_suffix, tally)
        latency_ms = reply.latency_ms
        if reply.status != 200 and merged.refuses_optional_fields(reply.status, reply.raw):
            merged = self._plan.merge(batch, minimal=True)
            reply = await self._call(merged.body, merged.path_suffix, tally)
            latency_ms += reply.latency_ms
            self.plain |= reply.status == 200
        if reply.status == 200:
            with suppress(SplitError):
                return merged.split(reply.raw, reply.headers), latency_ms
        return [None] * len(batch), latency_ms

    async def _call(self, body: bytes, path_suffix: str, tally: Tally) -> _Reply:
        async with self._slots:
            for attempt in range(1, _MAX_ATTEMPTS + 1):
                await self._pace()
                tally.calls += 1
                reply = await self._send(body, path_suffix)
                if reply.status == 200:
                    _count(reply, tally)
                    break
                busy = self._fault(reply) is Fault.RATE or reply.status in (503, 529)
                if not busy or attempt == _MAX_ATTEMPTS:
                    break
                pause_ms = retry_after_ms(reply.headers, time.time())
                pause_s = 2**attempt if pause_ms is None else pause_ms / 1000
                await asyncio.sleep(min(pause_s, _MAX_PAUSE_S))
        return reply

    async def _pace(self) -> None:
        if rpm := self._settings.upstream_rpm:
            now_s = time.monotonic()
            due_s = max(now_s, self._next_call_s)
            self._next_call_s = due_s + 60 / rpm
            await asyncio.sleep(due_s - now_s)

    async def _send(self, body: bytes, path_suffix: str) -> _Reply:
        path, mark, query = self._plan.path.partition("?")
        url = join_url(self._settings.upstream_url, path + path_suffix + mark + query)
        started_s = time.perf_counter()
        try:
            answer = await self._client.send("POST", url, self._headers, body)
            try:
                raw = answer.decoded(await answer.read_all())
            finally:
                answer.close()
        except GatewayError as error:
            return _Reply(0, {}, str(error).encode(), (time.perf_counter() - started_s) * 1000)
        return _Reply(answer.status, answer.headers, raw, (time.perf_counter() - started_s) * 1000)

    def _fault(self, reply: _Reply) -> Fault:
        return classify(reply.status, reply.raw, self._plan.profile)

    def _error(self, reply: _Reply) -> str:
        text = reply.raw[: 16 * _SHOWN_ERROR_CHARS].decode(errors="replace")
        if key := self._settings.upstream_api_key:
            text = text.replace(key, "<key>")
        text = " ".join(text.split())[:_SHOWN_ERROR_CHARS]
        return f"HTTP {reply.status} {text}" if reply.status else text


def _count(reply: _Reply, tally: Tally) -> None:
    """Whole calls are counted, so a merged reply that was thrown away is still paid for."""
    meter = Meter()
    meter.feed(reply.raw)
    used, made = meter.tokens
    if used is None and reply.headers.get(TOKENS_HEADER, "").isdecimal():
        used = int(reply.headers[TOKENS_HEADER])
    if used is not None:
        tally.input_tokens = (tally.input_tokens or 0) + used
        tally.cached_tokens += min(used, max(map(int, _CACHED.findall(reply.raw)), default=0))
    tally.output_tokens += made
