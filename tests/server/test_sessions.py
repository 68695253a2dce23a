import asyncio

from tests.support.replica import chat_all
from tests.support.upstream import refusal
from tests.support.waiting import spawn, until


async def in_turn(replica, *calls):
    """Starts each once the one before has arrived."""
    tasks, handler = [], replica.gateway.handler
    for count, call in enumerate(calls, handler.begun + 1):
        tasks += spawn(call)
        await until(lambda count=count: handler.begun == count)
    return tasks


async def test_failed_and_abandoned_requests_neither_block_nor_let_others_jump(launch, upstream):
    go = asyncio.Event()

    async def behave(call):
        if call.items == ["slow"]:
            await go.wait()
        return refusal(500) if call.items == ["fails"] else None

    upstream.behave, replica = behave, await launch()
    texts = ("slow", "leaves", "fails", "last")
    slow, leaves, fails, last = await in_turn(
        replica, *(replica.chat(x, session="s") for x in texts)
    )
    leaves.cancel()
    await chat_all(replica, ["another tenant"], session="s", tenant="other")
    await asyncio.sleep(0.1)
    assert not (fails.done() or last.done())
    go.set()
    assert [(await call).status for call in (slow, fails, last)] == [200, 500, 200]
    await until(lambda: replica.is_idle)


async def test_later_stream_does_not_keep_the_slot_that_an_earlier_request_needs(launch, upstream):
    async def pauses_in_mid_stream(call):
        response = await call.open_stream()
        for part in (b"one ", b"two"):
            await asyncio.sleep(0.02)
            await response.write(part)
        return response

    upstream.behave, replica = pauses_in_mid_stream, await launch(max_in_flight=1)
    upstream.hold()
    calls = await in_turn(
        replica,
        replica.chat("blocker"),
        replica.chat("early", session="s", priority="low", queue_timeout_ms=5000),
        replica.chat("late", session="s", priority="high"),
    )
    await until(lambda: replica.waiting == 2)
    upstream.release()
    assert [reply.raw for reply in await asyncio.gather(*calls)] == [b"one two"] * 3
    assert upstream.items == ["blocker", "late", "early"]
