"""The jobs part of `make chaos`: replicas die, the store restarts, and providers misbehave."""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import openai
import orjson
from aiohttp import web
from openai.types import Batch

from loadtest.client import fetch, post
from loadtest.command import Figure
from loadtest.job_rig import ENDED, JobStore, check_results, input_line, job_store, sdk
from loadtest.processes import Gateway
from loadtest.questions import CHAT_PATH, EMBEDDINGS_PATH
from loadtest.rig import Rig
from tests.support.batch_api import SimulatedProvider
from tests.support.upstream import Seen, text_for, vector_of

T = TypeVar("T")

REPLICAS, BATCHES, DEFERRED_REQUESTS = 3, 50, 300
# Work arrives evenly over this time, so that faults meet it at every stage.
ARRIVAL_S = 90.0
MAX_RUN_S, CLEAN_UP_S = 900.0, 90.0
# Between two faults of the gateway or its store. Every fifth is the store's.
PAUSE_S, STORE_EVERY = (1.0, 6.0), 5
STORE_DOWN_S = (0.5, 5.0)
CALL_S, PROVIDER_BATCH_S, LOST_CALL_SHARE = 0.1, 3, 0.002
MESSAGES_PATH = "/v1/messages"
# Each provider's batches meet these in turn. tests/support/batch_api.py describes them.
PROVIDER_FAULTS = {
    "openai": ("lost_reply", "queue_full", "expires", None, "lost_create", "loses", "busy", None),
    "anthropic": ("lost_reply", "busy", "expires", None, "lost_create", "loses", None),
}
CONFIG = """
[upstreams.{kind}]
url = "{url}"
kind = "{kind}"
models = ["{kind}"]
api_key_env = "BATCHGATE_UPSTREAM_API_KEY"
max_in_flight = 16
"""


class Route(NamedTuple):
    # It chooses the upstream. `local` has no Batch API.
    model: str
    path: str

    def body(self, text: str) -> dict[str, Any]:
        if self.path == EMBEDDINGS_PATH:
            return {"model": self.model, "input": text}
        messages = [{"role": "user", "content": text}]
        return {"model": self.model, "messages": messages, "max_tokens": 8}

    def is_answer(self, text: str, body: Any) -> bool:
        if self.path == EMBEDDINGS_PATH:
            return [row["embedding"] for row in body["data"]] == [vector_of(text)]
        if self.path == MESSAGES_PATH:
            return [block["text"] for block in body["content"]] == [text_for(text)]
        return [choice["message"]["content"] for choice in body["choices"]] == [text_for(text)]


ROUTES = (
    *itertools.starmap(Route, itertools.product(("local", "openai"), (CHAT_PATH, EMBEDDINGS_PATH))),
    Route("anthropic", MESSAGES_PATH),
)


class FaultyProvider(SimulatedProvider):
    def __init__(self, kind: str, rng: random.Random, faults: Counter[str]) -> None:
        super().__init__()
        self.batch_s, self.behave, self.next_fault = PROVIDER_BATCH_S, self._call, self._next_fault
        self._cycle = itertools.cycle(PROVIDER_FAULTS.get(kind, [None]))
        self._rng, self._faults = rng, faults

    def _next_fault(self) -> str | None:
        if fault := next(self._cycle):
            self._faults[fault] += 1
        return fault

    async def _call(self, call: Seen) -> web.Response:
        """It is billed as it begins, so a call that is broken off has been paid for."""
        response = await self.answer_ordinary(call)
        try:
            await asyncio.sleep(CALL_S)
        except asyncio.CancelledError:
            self._faults.update(broken_call=1, interrupted_lines=len(call.items))
            raise
        if self._rng.random() < LOST_CALL_SHARE and call.http.transport:
            self._faults.update(lost_call=1, interrupted_lines=len(call.items))
            call.http.transport.abort()
        return response


class Caller:
    """A careful client of a fleet: after a failure it tries again, on any replica."""

    def __init__(self, gateways: Sequence[Gateway], rng: random.Random) -> None:
        self._gateways, self._rng = gateways, rng
        self._sdks = list(map(sdk, gateways))
        self.lines, self.deferred = Counter[str](), Counter[str]()
        self.sound_batches = 0

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._sdks))

    async def _persist(self, call: Callable[[openai.AsyncOpenAI], Awaitable[T]]) -> T:
        while True:
            try:
                return await call(self._rng.choice(self._sdks))
            except openai.APIStatusError as error:
                if error.status_code != 503:
                    raise
            except openai.APIConnectionError:
                pass
            await asyncio.sleep(0.5)

    async def run_batch(self, route: Route, texts: Sequence[str], delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        content = b"".join(input_line(text, route.path, route.body(text)) for text in texts)
        upload = {"file": ("input.jsonl", content), "purpose": "batch"}
        file = await self._persist(lambda client: client.files.create(**upload))

        async def create(client: openai.AsyncOpenAI) -> Batch:
            # An attempt whose reply was lost may have made it.
            async for each in client.batches.list(limit=100):
                if each.input_file_id == file.id:
                    return each
            order = {"endpoint": route.path, "completion_window": "24h"}
            return await client.batches.create(input_file_id=file.id, **order)

        batch = await self._persist(create)
        batch_id, rows = batch.id, []
        while batch.status not in ENDED:
            await asyncio.sleep(2)
            batch = await self._persist(lambda client: client.batches.retrieve(batch_id))
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            download = await self._persist(lambda client, x=file_id: client.files.content(x))
            rows += download.content.splitlines()
        self.lines += check_results(texts, rows, route.is_answer)
        counts = batch.request_counts
        shown = batch.status, counts.total, counts.completed + counts.failed
        self.sound_batches += shown == ("completed", len(texts), len(texts))

    async def defer(self, route: Route, text: str, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        headers = {"X-Batchgate-Mode": "deferred", "anthropic-version": "2023-06-01"}
        request = post(route.path, route.body(text), headers)
        while True:
            try:
                response = await fetch(self._rng.choice(self._gateways).port, request, MAX_RUN_S)
                if response.status != 503:
                    break
            except OSError:
                pass
            await asyncio.sleep(0.5)
        if response.status != 200:
            self.deferred["failed"] += 1
        else:
            is_right = route.is_answer(text, orjson.loads(response.body))
            self.deferred["right" if is_right else "wrong"] += 1


@dataclass
class FaultInjector:
    gateways: Sequence[Gateway]
    store: JobStore
    rng: random.Random
    faults: Counter[str]

    async def inject_until(self, work: asyncio.Future[Any]) -> None:
        for turn in itertools.count(1):
            if (await asyncio.wait([work], timeout=self.rng.uniform(*PAUSE_S)))[0]:
                return
            if turn % STORE_EVERY:
                await self._kill([self.rng.choice(self.gateways)])
            else:
                await self._restart_store()

    async def _kill(self, gateways: Sequence[Gateway]) -> None:
        for gateway in gateways:
            gateway.kill()
            self.faults["kill"] += 1
        await asyncio.gather(*(gateway.start() for gateway in gateways))

    async def _restart_store(self) -> None:
        self.faults["store_restart"] += 1
        if self.store.server:
            await self.store.server.restart(self.rng.uniform(*STORE_DOWN_S))
        else:
            # SQLite has no server. It recovers its log when every process that had it open is gone.
            await self._kill(self.gateways)


def judge_results(caller: Caller, lines: int, elapsed_s: float) -> list[Figure]:
    def all_right(name: str, verdicts: Counter[str], count: int) -> Figure:
        rest = verdicts + Counter(unfinished=count - verdicts.total())
        right = rest.pop("right", 0)
        value = f"{right:,} of {count:,}" + (f", and {dict(rest)}" if rest else "")
        return Figure(name, value, "all", right == count and not rest)

    return [
        all_right("lines that appear exactly once, with their own answer", caller.lines, lines),
        all_right("deferred requests with their own answer", caller.deferred, DEFERRED_REQUESTS),
        Figure(
            "batches completed, with counts that add up",
            f"{caller.sound_batches} of {BATCHES} in {elapsed_s:.0f} s",
            f"all, within {MAX_RUN_S:g} s",
            caller.sound_batches == BATCHES,
        ),
    ]


def judge_bills(providers: Sequence[SimulatedProvider], faults: Counter[str]) -> list[Figure]:
    in_batches = Counter(text for each in providers for text in each.half_price)
    in_all = in_batches + Counter(text for each in providers for text in each.full_price)
    twice = sum(count > 1 for count in in_all.values())
    # Only an ordinary call that was in flight may be repeated.
    wasted = sum(in_all[text] > 1 for text in in_batches)
    left = sum(len(each.files) for each in providers)
    return [
        Figure(
            "billed more than once",
            f"{twice:,} of {len(in_all):,} ({twice / max(1, len(in_all)):.1%}); calls that were "
            f"broken off, or whose reply was lost, held {faults['interrupted_lines']:,} lines",
        ),
        Figure(
            "billed in a provider's batch and then again",
            f"{wasted:,} of {len(in_batches):,}",
            "none",
            bool(in_batches) and not wasted,
        ),
        Figure("files left at the providers", str(left), "none", not left),
    ]


def judge_faults(faults: Counter[str]) -> Figure:
    kinds = ["kill", "store_restart", "broken_call", "lost_call"]
    kinds += dict.fromkeys(filter(None, itertools.chain(*PROVIDER_FAULTS.values())))
    value = ", ".join(f"{faults[kind]} {kind}" for kind in kinds)
    target = "some of each, or the run shows nothing"
    return Figure("faults", value, target, all(faults[kind] for kind in kinds))


async def _send_work(caller: Caller, lines: int) -> None:
    texts = [f"line {number}" for number in range(lines)]
    async with asyncio.timeout(MAX_RUN_S), asyncio.TaskGroup() as group:
        for at, route in zip(range(BATCHES), itertools.cycle(ROUTES)):
            group.create_task(caller.run_batch(route, texts[at::BATCHES], ARRIVAL_S * at / BATCHES))
        for at, route in zip(range(DEFERRED_REQUESTS), itertools.cycle(ROUTES)):
            delay_s = ARRIVAL_S * at / DEFERRED_REQUESTS
            group.create_task(caller.defer(route, f"deferred {at}", delay_s))


async def _wait_for_clean_up(providers: Sequence[SimulatedProvider]) -> None:
    deadline_s = monotonic() + CLEAN_UP_S
    while any(each.files for each in providers) and monotonic() < deadline_s:  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    for each in providers:
        each.end_batches()


async def job_faults(store_kind: str, lines: int, seed: int) -> list[Figure]:
    lines, faults = max(lines, BATCHES), Counter[str]()
    rig, rng = Rig.named(f"chaos-jobs-{store_kind}"), random.Random(seed)
    async with AsyncExitStack() as stack:
        store = stack.enter_context(job_store(store_kind, rig.folder))
        by_kind = {
            kind: await stack.enter_async_context(FaultyProvider(kind, rng, faults))
            for kind in ("local", *PROVIDER_FAULTS)
        }
        stack.enter_context(rig)
        config = rig.folder / "upstreams.toml"
        config.write_text(
            "".join(CONFIG.format(kind=kind, url=by_kind[kind].url) for kind in PROVIDER_FAULTS)
        )
        settings = {"JOB_STORE": store.location, "CONFIG": config, "UPSTREAM_API_KEY": "simulated"}
        settings |= {"MAX_IN_FLIGHT": 8, "DEFER_WAIT_S": 5}
        gateways = [await rig.gateway(by_kind["local"], **settings) for _ in range(REPLICAS)]
        print(f"Jobs on {store_kind}: {REPLICAS} replicas, simulated upstreams. Logs: {rig.folder}")
        caller, start_s = Caller(gateways, rng), monotonic()
        stack.push_async_callback(caller.close)
        work = asyncio.create_task(_send_work(caller, lines))
        stack.callback(work.cancel)
        await FaultInjector(gateways, store, random.Random(seed), faults).inject_until(work)
        with suppress(TimeoutError):
            await work
        figures = judge_results(caller, lines, monotonic() - start_s)
        providers = list(by_kind.values())
        await _wait_for_clean_up(providers)
        return [*figures, *judge_bills(providers, faults), judge_faults(faults)]
