"""The contract, for every scheduler: a tenant's `max_in_flight`."""

import pytest

from gateway.config.file import load_config
from gateway.config.settings import Settings
from gateway.pipeline.tenants import tenant_policy
from gateway.scheduling.local.queue import Queue
from gateway.scheduling.model import Limits
from tests.scheduling.peers import HIGH, LOW, NEVER_MS, derived, entry, flow, group
from tests.support.waiting import until

CAPPED = flow("a", max_in_flight=1)


def test_the_config_key_reaches_the_flow(tmp_path):
    (path := tmp_path / "config.toml").write_text("[tenants.a]\nmax_in_flight = 4")
    settings = Settings(upstream_url="http://127.0.0.1:1", config=str(path))
    tenant = load_config(settings, {}).tenants["a"]
    assert tenant_policy(settings, "a", tenant).flow.max_in_flight == 4


async def test_a_tenant_at_its_cap_waits_for_its_own_call_and_blocks_nobody(site):
    peer = await site.join(slots=4)
    members = peer.submit_many(4, group(), flow("a", max_in_flight=2))
    first, _ = await peer.next(), await peer.next()
    other = peer.submit(group(), flow("b", LOW))
    assert (await peer.serve(1))[0].members == [other]
    assert await peer.has_nothing()
    peer.finish(first)
    assert (await peer.next()).members == [members[2]]
    assert await peer.has_nothing()


@pytest.mark.parametrize("other", [flow("a", HIGH, max_in_flight=1), derived(CAPPED)])
async def test_every_priority_and_derived_flow_shares_the_cap(site, other):
    peer = await site.join()
    running = await peer.occupy(CAPPED)
    for sender in (other, CAPPED):
        member = peer.submit(group(), sender)
        assert await peer.has_nothing()
        peer.finish(running)
        running = await peer.next()
        assert running.members == [member]


async def test_at_its_cap_it_takes_the_room_left_in_the_batch_of_another(site):
    peer, key = await site.join(), group(3)
    await peer.occupy(CAPPED)
    own = peer.submit_many(2, key, CAPPED)
    assert await peer.has_nothing()
    others = peer.submit_many(2, key, flow("b"), tokens=1000)
    assert (await peer.next()).members == [*others, own[0]]
    assert await peer.has_nothing()


async def test_a_shared_call_does_not_count(site):
    peer, key = await site.join(), group(2, NEVER_MS)
    members = [peer.submit(key, CAPPED), peer.submit(key, flow("b", max_in_flight=1))]
    assert (await peer.next()).members == members
    await peer.occupy(CAPPED)


async def test_a_raised_cap_applies_to_what_is_waiting(site):
    peer = await site.join()
    await peer.occupy(CAPPED)
    waiting = peer.submit(group(), CAPPED)
    assert await peer.has_nothing()
    peer.submit(group(9, NEVER_MS), flow("a", max_in_flight=2))
    assert (await peer.next()).members == [waiting]


@pytest.mark.parametrize("just_freed", [False, True])
async def test_an_expiry_names_the_cap(site, just_freed):
    peer = await site.join()
    running = await peer.occupy(CAPPED)
    member = peer.submit(group(), CAPPED)
    await peer.settle()
    if just_freed:
        peer.finish(running)
    peer.scheduler.expire(member)
    assert await until(lambda: peer.quota_waits) == {member: ("max_in_flight", 1000)}


@pytest.mark.parametrize("ending", ["finishes", "dies"])
async def test_the_cap_holds_over_all_replicas(fleet, ending):
    one, other = await fleet.join(), await fleet.join()
    running = await one.occupy(CAPPED)
    member = other.submit(group(), CAPPED)
    assert await other.has_nothing()
    if ending == "dies":
        await one.die()
    else:
        one.finish(running)
    assert (await other.serve(1))[0].members == [member]
    await other.settle()
    assert "c" + CAPPED.tenant not in await fleet.records()


async def test_a_running_call_counts_through_an_outage(fragile):
    peer, server = await fragile.join(), fragile.deployment.servers[0]
    running = await peer.occupy(CAPPED)
    server.kill()
    await peer.reaches("alone")
    member = peer.submit(group(), CAPPED)
    assert await peer.has_nothing()
    await server.start()
    await peer.reaches("shared")
    assert await peer.has_nothing()
    peer.finish(running)
    assert (await peer.next()).members == [member]


@pytest.mark.parametrize(("cap", "share"), [(7, 2), (1, 1)])
def test_a_replica_that_works_alone_keeps_to_its_share(cap, share):
    queue = Queue(Limits(), replicas=3)
    for _ in range(9):
        queue.add(entry(group(), flow("a", max_in_flight=cap), arrived_ms=0), 0)
    assert len(queue.flush(0)) == share
