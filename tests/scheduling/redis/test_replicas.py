"""Replicas that share a Redis: one batch, one limit, and each other's departures."""

import asyncio

from gateway.scheduling.model import Feedback, Pace
from tests.scheduling.peers import NEVER_MS, answer_to, flow, group
from tests.support.waiting import until


async def shared_batch(fleet, **limits):
    """A leader, another replica, the leader's permit, and the other's request in it."""
    leader, origin, key = await fleet.join(**limits), await fleet.join(**limits), group(2, NEVER_MS)
    member = origin.submit(key)
    await origin.settle()
    leader.submit(key)
    return leader, origin, await leader.next(), member


async def test_replicas_fill_one_batch_and_each_gets_its_own_answers(fleet):
    peers, key = [await fleet.join() for _ in range(3)], group(5, NEVER_MS)
    members = {peer: peer.submit_many(2, key) for peer in peers[:2]}
    for peer in members:
        await peer.settle()
    own = peers[2].submit(key)
    [permit] = await peers[2].serve(1)
    assert [member for member in permit.members if not member.remote] == [own]
    for peer, submitted in members.items():
        await until(lambda peer=peer: len(peer.answers) == 2)
        assert dict(peer.answers) == {member: answer_to(member) for member in submitted}
        assert not peer.permits


async def test_redis_is_sent_no_prompt_answer_or_secret(fragile):
    server = fragile.deployment.servers[0]
    await server.command("CONFIG", "SET", "slowlog-log-slower-than", 0, "slowlog-max-len", 10**5)
    leader, origin, permit, member = await shared_batch(fragile)
    leader.finish(permit)
    await until(lambda: origin.answers)
    log = await server.command("SLOWLOG", "GET", -1)
    # The log truncates arguments at 128 bytes, which these bodies are well within.
    seen = b"".join(word for row in log for word in row[3])
    assert b"XADD" in seen
    assert member.id.encode() in seen
    assert b"private" not in seen
    assert member.group.secret not in seen


async def test_requests_without_a_payload_merge_only_within_their_replica(fleet):
    one, other, key = await fleet.join(), await fleet.join(), group(2, NEVER_MS)
    first = one.submit(key, shared=False)
    other.submit(key, shared=False)
    other.submit(key)
    assert await other.has_nothing()
    assert await one.has_nothing()
    second = one.submit(key, shared=False)
    assert (await one.next()).members == [first, second]


async def test_slots_are_shared_and_a_freed_one_reaches_the_other_replica(fleet):
    one, other = await fleet.join(slots=1), await fleet.join(slots=1)
    running = await one.occupy()
    member = other.submit(group())
    assert await other.has_nothing()
    one.finish(running)
    assert (await other.next()).members == [member]


async def test_pauses_and_quotas_are_shared(fleet):
    one, other, limited = await fleet.join(), await fleet.join(), flow("a", request_ms=NEVER_MS)
    one.submit(group(scope="model"), limited)
    await one.serve(1, lambda _: Feedback(pace=Pace(pause_ms=NEVER_MS)))
    await one.settle()
    other.submit(group(scope="model"), flow("b"))
    other.submit(group(), limited)
    assert await other.has_nothing()


async def test_a_remote_members_hang_up_reaches_the_leader(fleet):
    leader, origin, permit, member = await shared_batch(fleet)
    origin.scheduler.withdraw(member)
    assert await until(lambda: leader.departures) == [(permit.id, member.id)]


async def test_a_leader_whose_own_member_left_hands_the_remote_members_back(fleet):
    leader, origin = await fleet.join(), await fleet.join()
    key = group(2, NEVER_MS)
    member = origin.submit(key)
    await origin.settle()
    own = leader.submit(key)
    # The caller leaves after the step has been put together, and before its reply.
    while own in leader.scheduler._outbox.unsent:
        await asyncio.sleep(0)
    leader.scheduler.withdraw(own)
    assert await until(lambda: origin.losses) == [member]
    partner = origin.submit(key)
    assert (await origin.next()).members == [member, partner]
    assert not leader.permits


async def test_a_remote_member_that_its_leader_never_answered_is_resubmitted(fleet):
    leader, origin, permit, member = await shared_batch(fleet)
    leader.scheduler.close(permit)
    assert await until(lambda: origin.losses) == [member]


async def test_a_dead_leaders_slot_and_remote_members_pass_on_while_a_live_ones_do_not(fleet):
    patient = await fleet.join(slots=2)
    await patient.occupy()
    leader, origin, permit, member = await shared_batch(fleet, slots=2)
    orphan = leader.submit(permit.group)
    await leader.settle()
    await leader.die()
    assert await until(lambda: origin.losses) == [member]
    origin.scheduler.drain()
    assert (await origin.next()).members == [member]
    assert not await fleet.command("HEXISTS", "entries", orphan.id)
    # The first call is now older than a lease, and still has the other slot.
    origin.submit(group())
    assert await origin.has_nothing()


async def test_a_draining_replica_leaves_the_leading_to_others(fleet):
    staying, leaving, key = await fleet.join(), await fleet.join(), group(10, NEVER_MS)
    staying.submit(key)
    await staying.settle()
    member = leaving.submit(key)
    await leaving.settle()
    leaving.scheduler.drain()
    leaving.scheduler.drain()
    await staying.serve(1)
    assert await until(lambda: leaving.answers) == [(member, answer_to(member))]
    staying.submit(key)
    assert await staying.has_nothing()


async def test_a_stopping_replica_sends_its_last_answers_and_frees_its_slot(fleet):
    leader, origin, permit, member = await shared_batch(fleet, slots=1)
    leader.finish(permit)
    await leader.scheduler.stop()
    assert (await fleet.records())["root"]["in_flight"] == 0
    assert await until(lambda: origin.answers) == [(member, answer_to(member))]


async def test_more_than_one_step_can_carry(fleet):
    peer, key = await fleet.join(), group(9000, NEVER_MS)
    members = peer.submit_many(4500, key)
    for member in members[-2100:]:
        peer.scheduler.expire(member)
    await until(lambda: len(peer.expiries) == 2100)
    peer.scheduler.drain()
    assert set((await peer.next()).members) == set(members[:-2100])
