"""What the status page shows while the upstream fails, or while requests wait."""

import asyncio
import contextlib
import itertools
import math
import re

import pytest

from tests.browser.test_page import MIN_CONTRAST, assert_sound
from tests.support.replica import embed_all, inputs
from tests.support.upstream import SimulatedUpstream, always
from tests.support.waiting import spawn, until


@contextlib.asynccontextmanager
async def load(replica, timeout_s=None):
    """Four callers, who each send one request after another."""
    numbers = itertools.count()

    async def call_on():
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await replica.embed(f"text {next(numbers)}", tenant="search")
            await asyncio.sleep(0.1)

    callers = spawn(*(call_on() for _ in range(4)))
    try:
        yield
    finally:
        await leave(callers)


async def leave(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_an_outage_and_its_recovery(launch, tab):
    async with contextlib.AsyncExitStack() as stack:
        first = await stack.enter_async_context(SimulatedUpstream())
        replica = await launch(upstream_url=first.url)
        await tab.visit(replica.admin)
        async with load(replica):
            await tab.shows("#state", "Working")
            await stack.aclose()
            await tab.shows("#state", "Failing")
            health = await tab.shows("#health", "is failing. No connection could be made")
            assert re.search(r"could be made\nfor \d+ s", health)
            assert "Failing for" in await tab.text(".endpoint")
            await tab.shows("#outcomes .legend", "502")
            assert "(502)" in await tab.text("#tenants")
            await tab.keep_picture("outage")
            async with SimulatedUpstream(port=first.port):
                await tab.shows("#state", "Working")
                assert "has recovered" in await tab.text("#health")
                assert "Last error: No connection could be made" in await tab.text(".endpoint")
                assert not await tab.count("#state.bad, #health .bad, #endpoints .bad")
                await tab.keep_picture("recovered")
                await assert_sound(tab, replica)


async def test_a_key_that_is_refused(launch, upstream, tab):
    upstream.behave, replica = always(401), await launch()
    await tab.visit(replica.admin)
    async with load(replica):
        await tab.shows("#state", "Failing")
        await tab.shows("#health", "is failing. The upstream refused the key (401)")
        await tab.shows("#outcomes .legend", "401")
        assert "(100%)" in await tab.text("#failures")
        await tab.keep_picture("401")
    await assert_sound(tab, replica)


async def test_a_rate_limit_that_never_lifts(launch, upstream, tab):
    upstream.behave, replica = always(429, headers={"Retry-After": "3"}), await launch()
    await tab.visit(replica.admin)
    async with load(replica):
        await tab.shows("#limits", "are paused for")
        await tab.shows("#tenants", "for the end of a pause after a 429")
        await tab.shows("#state", "Failing")
        assert "rate limit was reached (429)" in await tab.text("#health")
        await tab.keep_picture("429")
    await assert_sound(tab, replica)


@pytest.mark.parametrize("callers_timeout_s", [None, 2])
async def test_a_hang_shows_long_before_the_timeout(launch, upstream, tab, callers_timeout_s):
    replica = await launch()
    upstream.hold()
    await tab.visit(replica.admin)
    async with load(replica, callers_timeout_s):
        await tab.shows("#health", "is not answering")
        assert "Not answering for" in await tab.text(".endpoint")
        assert "search" in await tab.shows("#tenants", "for a reply from 127.0.0.1")
        assert await tab.text("#welcome") == ""
        await tab.keep_picture("hang")
        await tab.shows("#state", "Failing", timeout_s=45)
        upstream.release()
        await tab.shows("#state", "Working")
    await assert_sound(tab, replica)


async def test_troubled_tenants_come_first_on_a_phone(launch, tab):
    names = [f"customer-success-analytics-production-{number:02}" for number in range(30)]
    held, rejected = names[27:29], names[29]
    config = "".join(f"[tenants.{name}]\nrpm = 1\n" for name in held)
    replica = await launch(f'{config}[tenants.{rejected}]\nmodels = ["none"]')
    for name in names[:-1]:
        await embed_all(replica, ["short" if name in held else "long " * 50], tenant=name)
    waiting = spawn(*(replica.embed(text, tenant=name) for name in held for text in inputs(3)))
    assert (await replica.embed("a", tenant=rejected)).status == 403
    await tab.emulate(380, height=700)
    await tab.visit(replica.admin)
    await tab.shows("#tenants", "3 of 30 slowed or failing")
    rows = await tab.texts("#tenants tbody tr")
    assert [row.split()[0] for row in rows[:3]] == [rejected, *held]
    assert "may not use this model or route (403)" in rows[0]
    assert all("for its own rpm quota" in row and "3 normal" in row for row in rows[1:3])
    for name in held:
        await tab.shows("#depth .legend", f"{name} · normal 3")
    heading = "getComputedStyle(document.querySelector('#tenants .number[data-label]'), '::before')"
    assert await tab.value(f"{heading}.content") == '"Requests"'
    for scheme in ("dark", "light"):
        await tab.emulate(380, scheme, height=700)
        assert await tab.value(MIN_CONTRAST) >= 4.5
        await tab.keep_picture(f"tenants-{scheme}")
    await tab.point_at("#tenants button", click=True)
    assert sorted(await tab.texts("#tenants tbody bdi")) == names
    await assert_sound(tab, replica)
    await leave(waiting)


async def test_waits_agree_with_the_replies_headers_under_a_cap(launch, tab):
    replica = await launch(upstream_rpm=300)
    sent = spawn(*(replica.chat(text) for text in inputs(60)))
    await tab.visit(replica.admin)
    await tab.shows("#tenants", "for the upstream's request limit")
    assert "300 calls a minute" in await tab.text("#limits")
    waits = sorted(int(got.headers["X-Batchgate-Queue-Ms"]) for got in await asyncio.gather(*sent))
    await until(lambda: replica.is_idle)
    await tab.shows("#health", "60 requests")
    shown = re.findall(r"p(\d+) ([\d.]+) s", await tab.text("#wait .head"))
    wanted = {rank: waits[math.ceil(rank * 60 / 100) - 1] / 1000 for rank in (50, 95, 99)}
    assert wanted[99] > 8
    assert {int(rank): float(s) for rank, s in shown} == pytest.approx(wanted, rel=0.1)
    await tab.keep_picture("cap")
