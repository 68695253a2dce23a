"""A running gateway as its operator changes its config file and shuts it down."""

import asyncio
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from gateway.config.file import key_digest
from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.upstream import SimulatedUpstream
from tests.support.waiting import spawn, until


def keyed(key):
    return f'[tenants.a]\nkey_sha256 = "{key_digest(key)}"\n'


async def rewrite(replica, text):
    before = replica.gateway.config
    Path(replica.gateway.settings.config).write_text(text)
    await until(lambda: replica.gateway.config is not before)


async def status_of(replica, path):
    async with replica.http.get(replica.admin + path) as reply:
        return reply.status


async def test_changed_key_takes_effect_without_a_restart(launch):
    replica = await launch(keyed("old"))
    await chat_all(replica, ["a"], key="old")
    await rewrite(replica, keyed("new"))
    await chat_all(replica, ["a"], key="new")
    assert (await replica.chat("a", key="old")).status == 401


@pytest.mark.parametrize("text", ["[tenants.a", "", "x = " + "[" * 5000])
async def test_bad_or_emptied_file_is_logged_and_the_old_one_kept(launch, text):
    replica = await launch(keyed("old"))
    with capture_logs() as logs:
        Path(replica.gateway.settings.config).write_text(text)
        await until(lambda: any(line["event"] == "config_rejected" for line in logs))
    await chat_all(replica, ["a"], key="old")
    assert (await replica.chat("a", key=None)).status == 401
    assert await status_of(replica, "/healthz") == 200


async def test_upstream_can_be_changed_and_removed_under_load(launch, upstream, queue):
    async with SimulatedUpstream() as second:
        entry = f'[upstreams.b]\nurl = "{second.url}"\nmodels = ["m"]\nmax_in_flight = '
        replica = await launch(entry + "1", **queue)
        second.hold()
        [calls] = spawn(chat_all(replica, inputs(3)))
        await until(lambda: replica.waiting == 2)
        await rewrite(replica, entry + "2")
        await until(lambda: len(second.calls) == 2)
        await rewrite(replica, "")
        await chat_all(replica, ["new"])
        second.release()
        await calls
        assert (len(second.calls), upstream.items) == (3, ["new"])


async def test_drain_flushes_keeps_answering_and_ends(launch, upstream, queue):
    replica = await launch(**queue, **when_full(8))
    upstream.hold()
    calls = spawn(embed_all(replica, inputs(2)))
    await until(lambda: replica.waiting == 2)
    [drain] = spawn(replica.gateway.drain())
    await until(lambda: len(upstream.items) == 2)
    assert [await status_of(replica, path) for path in ("/readyz", "/healthz")] == [503, 200]
    calls += spawn(embed_all(replica, ["late"]))
    await until(lambda: len(upstream.items) == 3)
    assert not drain.done()
    upstream.release()
    _, [late], _ = await asyncio.gather(*calls, drain)
    assert late.headers["Connection"] == "close"


async def test_drain_gives_up_in_time(launch, upstream):
    replica = await launch(drain_timeout_s=0.1)
    upstream.hold()
    [stuck] = spawn(replica.chat("a"))
    await until(lambda: upstream.calls)
    await replica.gateway.drain()
    assert not stuck.done()
    stuck.cancel()


async def test_a_leader_that_stops_in_mid_call_fails_no_remote_member(
    launch, upstream, redis_server
):
    settings = {"redis_url": redis_server.url, "adaptive": "false", "max_wait_ms": 1000}
    origin, leader = [await launch(**settings, max_batch_size=2) for _ in range(2)]
    upstream.hold()
    [remote] = spawn(embed_all(origin, ["remote"]))
    await until(lambda: origin.waiting)
    [own] = spawn(leader.embed("own"))
    await until(lambda: leader.dispatcher.batches and upstream.calls)
    await leader.dispatcher.stop()
    upstream.release()
    await remote
    assert (await own).status == 500


async def test_a_body_that_straddles_a_reload_goes_by_the_new_file(launch, upstream):
    async with SimulatedUpstream() as old:
        entry = '[upstreams.b]\nurl = "{}"\nmodels = ["m"]'
        replica = await launch(entry.format(old.url))
        await replica.chat("known")

        async def body():
            yield b'{"model": "m", '
            await until(lambda: replica.gateway.handler.open)
            await rewrite(replica, entry.format(upstream.url))
            yield b'"messages": [{"role": "user", "content": "straddler"}]}'

        await replica.send("/v1/chat/completions", body())
        assert (old.items, upstream.items) == (["known"], ["straddler"])
