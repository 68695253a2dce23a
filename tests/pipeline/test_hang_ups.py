"""Callers that leave, at any moment, cost nobody else an answer and leave nothing behind."""

import asyncio
import random

import pytest

from tests.support.replica import embed_all, inputs, when_full
from tests.support.upstream import listed, refusal, vector_of
from tests.support.waiting import spawn, until


def gateway_tasks():
    """Tasks that belong to a request or a batch."""
    files = [task.get_coro().cr_code.co_filename for task in asyncio.all_tasks()]
    ours = [name for name in files if "gateway/pipeline" in name or "gateway/server" in name]
    return [name for name in ours if not name.endswith(("listener.py", "keep_warm.py"))]


async def assert_nothing_left(replicas):
    await until(lambda: all(replica.is_idle for replica in replicas) and not gateway_tasks())
    # With one slot, this would wait for ever behind a slot that had leaked.
    for replica in replicas:
        assert (await replica.chat("after", queue_timeout_ms=3000)).status == 200


async def fleet_of(launch, queue, **settings):
    return [await launch(**queue, **settings) for _ in range(3 if queue else 1)]


@pytest.mark.parametrize("seed", range(6))
async def test_each_caller_gets_its_own_items_whatever_the_mix(launch, upstream, queue, seed):
    chance = random.Random(seed)

    async def dawdles(call):
        await asyncio.sleep(chance.random() / 100)
        return refusal(400) if "bad" in call.items else None

    async def caller(replica, number):
        texts = [chance.choice(["common", f"{number}-{i}"]) for i in range(chance.randint(1, 5))]
        value = chance.choice([texts[0], texts, [number, 1], [[number], [2, number]]])
        value = "bad" if seed % 3 == 2 and chance.random() < 0.05 else value
        options = {
            "tenant": chance.choice("abc"),
            "priority": chance.choice(["high", "normal", "low"]),
        }
        timeout_s = chance.random() / 20 if seed % 3 and chance.random() < 0.3 else None
        await asyncio.sleep(chance.random() / 10)
        try:
            reply = await asyncio.wait_for(replica.embed(value, **options), timeout_s)
        except TimeoutError:
            return 0
        if value == "bad":
            assert reply.status == 400
            return 0
        assert reply.vectors == list(map(vector_of, listed(value)))
        return reply.json["usage"]["prompt_tokens"]

    upstream.behave = dawdles
    replicas = await fleet_of(launch, queue, max_batch_size=12, max_in_flight=1 + seed % 2)
    used = await asyncio.gather(*(caller(chance.choice(replicas), number) for number in range(120)))
    billed = sum(call.tokens for call in upstream.calls)
    # The shares of those who left go with them.
    assert sum(used) <= billed if seed % 3 else sum(used) == billed
    assert max(len(call.items) for call in upstream.calls) > 5
    await assert_nothing_left(replicas)


async def test_leaving_at_each_phase_empties_redis(launch, upstream, redis_server):
    replicas = await fleet_of(
        launch, {"redis_url": redis_server.url}, **when_full(3), max_in_flight=1
    )
    never = asyncio.Event()

    async def leave_when(condition, *calls):
        tasks = spawn(*calls)
        await until(condition)
        for task in tasks:
            task.cancel()
        await until(lambda: all(replica.is_idle for replica in replicas))

    def one_each():
        return [replica.embed(text) for replica, text in zip(replicas, inputs(3), strict=True)]

    async def half_a_body():
        yield b'{"input":'
        await never.wait()

    async def refuses_then_stalls(call):
        return refusal(400) if len(call.items) == 3 else await never.wait()

    async def stalls_in_mid_stream(call):
        await (await call.open_stream()).write(b": hello\n\n")
        await never.wait()

    first = replicas[0]
    await leave_when(
        lambda: first.admission.held_bytes, first.send("/v1/embeddings", half_a_body())
    )
    await leave_when(lambda: first.waiting, first.embed("queued"))
    upstream.hold()
    await leave_when(lambda: upstream.calls, *one_each())
    await leave_when(
        lambda: len(upstream.calls) == 2 and first.waiting, first.chat("a"), first.chat("b")
    )
    upstream.calls[2:], upstream.behave = [], refuses_then_stalls
    upstream.release()
    await leave_when(lambda: len(upstream.calls) >= 4, *one_each())
    upstream.behave, before = stalls_in_mid_stream, len(upstream.calls)
    streams = [first.complete(text, {"stream": True}) for text in inputs(3)]
    await leave_when(lambda: len(upstream.calls) > before, *streams)

    assert "queued" not in upstream.items
    await until(lambda: sum(not call.cancelled for call in upstream.calls) == 1)
    upstream.behave = None
    await assert_nothing_left(replicas)

    async def is_empty():
        await asyncio.sleep(0.25)
        return not await redis_server.command("DBSIZE")

    await until(is_empty, 30)


async def test_call_goes_on_until_its_last_member_has_left(launch, upstream, queue):
    replicas = await fleet_of(launch, queue, **when_full(3))
    upstream.hold()
    calls = spawn(*(embed_all(replicas[i % len(replicas)], [x]) for i, x in enumerate(inputs(3))))
    await until(lambda: upstream.calls)
    # Across replicas, the leader's own caller is among those who leave.
    leader = next(i for i, replica in enumerate(replicas) if replica.dispatcher.batches)
    stays = calls.pop((leader + 1) % 3)
    for call in calls:
        call.cancel()
    await until(lambda: sum(replica.gateway.handler.open for replica in replicas) == 1)
    upstream.release()
    await stays
    assert len(upstream.calls) == 1
