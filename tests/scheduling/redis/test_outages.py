"""Redis goes away in each of its ways. No request may depend on it."""

import asyncio

import pytest

from gateway.scheduling.redis.link import LinkError
from gateway.scheduling.redis.scripts import CACHE_PUT
from tests.scheduling.peers import NEVER_MS, answer_to, group
from tests.scheduling.redis.deployments import USER, Sentinel
from tests.support.waiting import until

OUTAGES = {
    "killed": (lambda server: asyncio.to_thread(server.kill), lambda server: server.start()),
    "frozen": (
        lambda server: asyncio.to_thread(server.freeze),
        lambda server: asyncio.to_thread(server.thaw),
    ),
    "full": (
        lambda server: server.command("CONFIG", "SET", "maxmemory", 1),
        lambda server: server.command("CONFIG", "SET", "maxmemory", 0),
    ),
    "denied": (
        lambda server: server.command("ACL", "SETUSER", USER, "-zadd"),
        lambda server: server.command("ACL", "SETUSER", USER, "+zadd"),
    ),
}


async def assert_shares_a_batch(one, other):
    key = group(2, NEVER_MS)
    member = one.submit(key)
    await one.settle()
    other.submit(key)
    await other.serve(1)
    await until(lambda: (member, answer_to(member)) in one.answers)


@pytest.mark.parametrize("outage", OUTAGES)
async def test_it_batches_alone_and_rejoins_with_its_calls_and_queue(fragile, outage):
    (begin, end), server = OUTAGES[outage], fragile.deployment.servers[0]
    fragile.corrupted = outage == "denied"
    peer, key = await fragile.join(slots=1), group(2, NEVER_MS)
    before = peer.submit(key)
    await peer.settle()
    await begin(server)
    during = peer.submit(key)
    running = await peer.next()
    assert (running.members, peer.scheduler.state) == ([before, during], "alone")
    with pytest.raises(LinkError):
        await peer.scheduler.ask(("PING",))
    queued = peer.submit(group())
    await end(server)
    await peer.reaches("shared")
    assert await peer.has_nothing()
    peer.finish(running)
    assert (await peer.next()).members == [queued]


async def test_alone_each_replica_keeps_to_its_share_counting_its_running_calls(fragile):
    # The others are idle, and have written nothing since they joined.
    peer, *_ = [await fragile.join(slots=6) for _ in range(3)]
    await until(lambda: peer.scheduler.replicas == 3)
    running = await peer.occupy()
    fragile.deployment.kill()
    await peer.reaches("alone")
    peer.submit_many(5, group())
    await peer.next()
    assert await peer.has_nothing()
    peer.finish(running)
    await peer.next()
    assert await peer.has_nothing()


async def test_replicas_on_another_database_are_not_counted(fragile, open_site):
    neighbour = open_site(fragile.deployment)
    neighbour.url, neighbour.prefix = fragile.url.replace("?", "/1?"), fragile.prefix
    await neighbour.join()
    peer = await fragile.join()
    await peer.settle()
    assert peer.scheduler.replicas == 1


async def test_a_slot_released_during_an_outage_is_free_after_it(fragile):
    (begin, end), server = OUTAGES["full"], fragile.deployment.servers[0]
    peer = await fragile.join(slots=1)
    bisecting = await peer.occupy()
    await begin(server)
    peer.scheduler.release(bisecting)
    await peer.reaches("alone")
    await end(server)
    await peer.reaches("shared")
    further = peer.submit(group())
    assert (await peer.next()).members == [further]


async def test_it_starts_without_redis_and_joins_when_it_comes(fragile):
    fragile.deployment.kill()
    peers = [await fragile.join(state="alone") for _ in range(2)]
    member = peers[0].submit(group())
    assert (await peers[0].serve(1))[0].members == [member]
    await fragile.deployment.servers[0].start()
    for peer in peers:
        await peer.reaches("shared")
    await assert_shares_a_batch(*peers)


async def test_it_stops_while_redis_is_frozen(fragile):
    peer = await fragile.join()
    fragile.deployment.servers[0].freeze()
    await peer.scheduler.stop()
    assert not peer.scheduler.healthy


@pytest.mark.parametrize(
    "command", ["SCRIPT FLUSH", "FUNCTION FLUSH", "FLUSHALL", "CLIENT KILL TYPE normal"]
)
async def test_a_flush_or_a_closed_connection_loses_no_request(fragile, command):
    peer, key = await fragile.join(), group(2, NEVER_MS)
    first = peer.submit(key)
    await peer.settle()
    await fragile.deployment.servers[0].command(*command.split())
    second = peer.submit(key)
    assert (await peer.next()).members == [first, second]
    await peer.reaches("shared")
    assert await peer.has_nothing()


async def test_the_cache_script_is_loaded_again_after_a_flush(fragile):
    peer, keys = await fragile.join(), [fragile.prefix + name for name in ("cache", "cache-order")]
    await fragile.deployment.servers[0].command("SCRIPT", "FLUSH")

    async def is_stored():
        peer.scheduler.tell(("EVALSHA", CACHE_PUT.sha, 2, *keys, 9000, 9000, "name", "value"))
        return await fragile.command("HEXISTS", "cache", "name")

    await until(is_stored)


async def test_a_migrated_slot_is_followed(cluster, open_site):
    site, key = open_site(cluster), group(9, NEVER_MS)
    busy, idle = await site.join(), await site.join()
    waiting = busy.submit(key)
    await busy.settle()
    # A step that runs in mid-move can find some of its keys gone.
    site.corrupted = True
    await cluster.migrate(site.prefix)
    await until(lambda: site.are_present(2), 30)
    for peer in (busy, idle):
        await peer.reaches("shared")
    await until(lambda: site.command("HEXISTS", "entries", waiting.id))
    idle.submit(key, urgent=True)
    await idle.serve(1)
    assert await until(lambda: busy.answers) == [(waiting, answer_to(waiting))]


async def test_a_dead_primary_is_replaced_and_the_running_call_counted(deploy, open_site):
    site = open_site(sentinel := await deploy(Sentinel))
    peer = await site.join(slots=1)
    running, waiting = await peer.occupy(), peer.submit(group())
    await peer.settle()
    await sentinel.lose_primary()
    await until(lambda: site.are_present(1), 30)
    await peer.reaches("shared")
    assert await peer.has_nothing()
    peer.finish(running)
    assert (await peer.next()).members == [waiting]
