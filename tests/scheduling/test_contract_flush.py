"""The contract, for every scheduler: when a batch is flushed, and what is in it."""

import pytest

from gateway.clock import now_ms
from gateway.scheduling.model import Feedback, FlushPolicy, Limits, Probe, Tuning
from tests.scheduling.peers import HIGH, NEVER_MS, flow, group
from tests.support.waiting import until


async def test_flush_on_items_counts_items_not_requests(site):
    peer, key = await site.join(), group(5, NEVER_MS)
    first = peer.submit_many(2, key, items=2)
    assert await peer.has_nothing()
    last = peer.submit(key)
    permit = await peer.next()
    assert (permit.members, permit.reason, permit.group) == ([*first, last], "full", key)


async def test_flush_on_tokens_stays_under_the_cap(site):
    peer, key = await site.join(), group(100, NEVER_MS, tokens=100)
    first = peer.submit_many(2, key, tokens=40)
    assert await peer.has_nothing()
    peer.submit(key, tokens=40)
    permit = await peer.next()
    assert (permit.members, permit.reason, permit.backlog) == (first, "full", 1)


async def test_flush_on_wait(site):
    peer = await site.join()
    members = peer.submit_many(2, group(10, 40))
    permit = await peer.next()
    assert (permit.members, permit.reason) == (members, "waited")
    assert peer.granted_ms[permit] - members[0].arrived_ms >= 38


async def test_the_wait_counts_from_the_oldest_which_goes_first(site):
    peer, key = await site.join(), group(10, NEVER_MS)
    young = peer.submit(key)
    assert await peer.has_nothing()
    old = peer.submit(key, arrived_ms=now_ms() - NEVER_MS)
    assert (await peer.next()).members == [old, young]


async def test_a_high_request_goes_at_once_and_takes_the_others_along(site):
    peer, key = await site.join(), group(10, NEVER_MS)
    waiting = peer.submit(key)
    assert await peer.has_nothing()
    high = peer.submit(key, flow("b", HIGH), urgent=True)
    permit = await peer.next()
    assert (permit.members, permit.reason, permit.high) == ([high, waiting], "priority", True)


async def test_batch_keys_never_mix(site):
    peer, one, other = await site.join(), group(2, NEVER_MS), group(2, NEVER_MS)
    members = [peer.submit(key) for key in (one, other, one, other)]
    batches = {permit.group: permit.members for permit in await peer.serve(2)}
    assert batches == {one: members[::2], other: members[1::2]}


async def test_leftovers_wait_for_their_own_batch_to_fill(site):
    peer, key = await site.join(), group(3, NEVER_MS)
    members = peer.submit_many(7, key)
    assert [permit.members for permit in await peer.serve(2)] == [members[:3], members[3:6]]
    assert await peer.has_nothing()
    members += peer.submit_many(2, key)
    assert (await peer.next()).members == members[6:]


async def test_a_request_over_the_caps_goes_alone(site):
    peer, key = await site.join(), group(4, tokens=10)
    members = [peer.submit(key), peer.submit(key, items=9, tokens=2**40), peer.submit(key)]
    assert [permit.members for permit in await peer.serve(3)] == [[member] for member in members]


async def test_a_lone_caller_never_waits(site):
    peer, key = (
        await site.join(),
        group(10, NEVER_MS, flush=FlushPolicy.ADAPTIVE, return_wait_ms=NEVER_MS),
    )
    for _ in range(3):
        member = peer.submit(key)
        [permit] = await peer.serve(1, lambda _: Feedback(answered=1))
        assert (permit.members, permit.reason, permit.overlap) == ([member], "idle", 0)


async def test_requests_gather_behind_a_call_in_flight(site):
    peer, key = await site.join(), group(10, NEVER_MS, flush=FlushPolicy.ADAPTIVE)
    peer.submit(key)
    running = await peer.next()
    members = peer.submit_many(3, key)
    assert await peer.has_nothing()
    peer.finish(running)
    assert (await peer.next()).members == members


async def test_callers_just_answered_are_waited_for(site):
    peer, key = (
        await site.join(),
        group(10, NEVER_MS, flush=FlushPolicy.ADAPTIVE, return_wait_ms=NEVER_MS),
    )
    peer.submit_many(3, key)
    await peer.serve(1, lambda _: Feedback(answered=3))
    members = peer.submit_many(2, key)
    assert await peer.has_nothing()
    members.append(peer.submit(key))
    assert (await peer.next()).members == members


async def test_a_release_brings_the_next_tuning(site):
    peer = await site.join(slots=1)
    peer.submit_many(8, group(4), tokens=10)
    permits = await peer.serve(
        3, lambda _: Feedback(tuning=Tuning(0, free_tokens=20, backlog_tokens=20))
    )
    assert [len(permit.members) for permit in permits] == [4, 2, 2]


async def test_a_replica_that_knows_little_does_not_at_once_replace_the_tuning(site):
    peer = await site.join(slots=1)
    peer.submit_many(16, group(4, samples=3), tokens=10)
    permits = await peer.serve(
        5, lambda _: Feedback(tuning=Tuning(0, free_tokens=20, backlog_tokens=20, samples=1))
    )
    assert [len(permit.members) for permit in permits] == [4, 4, 4, 2, 2]


def adaptive(**tuning):
    return group(100, NEVER_MS, flush=FlushPolicy.ADAPTIVE, stall_ms=NEVER_MS, **tuning)


async def sizes(peer, count):
    return [len((await peer.next()).members) for _ in range(count)]


async def test_requests_too_costly_to_merge_go_alone_at_once(site):
    peer = await site.join()
    peer.submit_many(3, adaptive(max_calls=9, free_tokens=15), tokens=10)
    permits = [await peer.next() for _ in range(3)]
    assert [(len(permit.members), permit.reason) for permit in permits] == [(1, "costly")] * 3
    assert [permit.overlap_tokens for permit in permits] == [0, 10, 10]


async def test_a_backlog_is_divided_among_the_workers_or_the_slots(site):
    peer = await site.join()
    peer.submit_many(40, adaptive(max_calls=2, free_tokens=15), tokens=10)
    assert await sizes(peer, 2) == [20, 18]
    assert await peer.has_nothing()
    peer.scheduler.set_limits(Limits(slots=3))
    peer.submit_many(30, adaptive(max_calls=10, free_tokens=15), tokens=10)
    assert await sizes(peer, 1) == [10]


async def test_efficient_batches_are_not_held(site):
    peer = await site.join()
    peer.submit_many(
        11, adaptive(max_calls=1, free_tokens=0, backlog_tokens=50, efficient_tokens=50), tokens=10
    )
    assert await sizes(peer, 2) == [5, 5]
    assert await peer.has_nothing()


async def test_a_long_backlog_passes_the_limit_only_in_batches_that_are_at_the_caps(site):
    peer = await site.join()
    peer.submit_many(250, adaptive(max_calls=1, free_tokens=10, backlog_tokens=20), tokens=10)
    assert await sizes(peer, 1) == [2]
    assert await peer.has_nothing()
    peer.submit_many(250, adaptive(max_calls=1), tokens=10)
    assert await sizes(peer, 2) == [100, 100]
    assert await peer.has_nothing()


async def test_a_batch_ends_where_padding_would_cost_more_than_a_call(site):
    peer, key = await site.join(slots=1), group(10, max_padding=100)
    for tokens in (10, 12, 50, 500, 450, 10, 10):
        peer.submit(key, tokens=tokens)
    assert [len(permit.members) for permit in await peer.serve(3)] == [3, 2, 2]


async def test_under_a_request_limit_a_batch_takes_its_share_of_the_backlog(site):
    peer = await site.join()
    peer.submit_many(
        40,
        adaptive(max_calls=9, free_tokens=10, backlog_tokens=10, paced_share=0.5, paced_tokens=70),
        tokens=10,
    )
    assert await sizes(peer, 3) == [20, 10, 7]


async def test_a_probe_sends_one_request_alone(site):
    peer = await site.join(slots=1)
    peer.submit_many(5, adaptive(probe=Probe.ALONE))
    assert [len(permit.members) for permit in await peer.serve(2)] == [1, 4]


async def test_a_probe_pairs_two_requests_once_there_are_two(site):
    peer, key = await site.join(), adaptive(max_calls=9, free_tokens=1, probe=Probe.PAIR)
    peer.submit(key)
    assert await sizes(peer, 1) == [1]
    peer.submit_many(4, key)
    assert await sizes(peer, 3) == [2, 1, 1]


async def test_a_batch_is_flushed_only_when_a_slot_is_free(site):
    peer, key = await site.join(slots=1), group(10)
    running, members = await peer.occupy(), []
    for _ in range(4):
        members.append(peer.submit(key))
        assert await peer.has_nothing()
    peer.scheduler.release(running)
    assert (await peer.next()).members == members


async def test_a_slot_is_freed_only_once(site):
    peer = await site.join(slots=2)
    peer.submit_many(5, group())
    first, _ = await peer.next(), await peer.next()
    for end in (peer.scheduler.release, peer.scheduler.close) * 2:
        end(first)
    assert (await peer.next()).overlap == 1
    assert await peer.has_nothing()


async def test_new_limits_apply_to_those_waiting(site):
    peer = await site.join(slots=1)
    await peer.occupy()
    member = peer.submit(group())
    assert await peer.has_nothing()
    peer.scheduler.set_limits(Limits(slots=2))
    assert not await peer.has_nothing()
    assert (await peer.next()).members == [member]


async def test_long_answers_go_one_by_one(site):
    peer = await site.join()
    members = peer.submit_many(3, group(10, NEVER_MS, flush=FlushPolicy.WHEN_PACED))
    permits = await peer.serve(3)
    assert [(permit.members, permit.reason) for permit in permits] == [
        ([m], "long") for m in members
    ]


async def test_long_answers_merge_when_a_request_limit_holds_them_up(site):
    peer = await site.join(call_ms=400)
    members = peer.submit_many(5, group(10, NEVER_MS, flush=FlushPolicy.WHEN_PACED))
    permit = await peer.next()
    assert (permit.members, permit.reason, permit.call_ms) == (members, "paced", 400)


@pytest.mark.parametrize(
    ("lengths", "batches"),
    [
        ([10, 90, 11, 91], [[10, 11], [90, 91]]),
        ([90, 10, 91, 11], [[90, 91], [10, 11]]),
        ([10, 14, 11, 13], [[10, 14], [11, 13]]),
        # Those skipped go next, however well later ones would fit.
        ([10, 90, 11, 12, 91, 13], [[10, 11], [90, 12], [91, 13]]),
    ],
)
async def test_similar_lengths_go_together_at_a_cost_of_one_batch(site, lengths, batches):
    peer, key = await site.join(slots=1), group(2, by_length=True)
    for length in lengths:
        peer.submit(key, tokens=length)
    permits = await peer.serve(len(batches))
    assert [[member.tokens for member in permit.members] for permit in permits] == batches


async def test_an_urgent_request_is_not_skipped_for_its_length(site):
    peer, key = await site.join(), group(2, by_length=True)
    members = [peer.submit(key, tokens=n, urgent=n == 90) for n in (10, 90, 11, 91)]
    assert (await peer.next()).members == members[:2]


async def test_withdrawn_requests_are_never_sent_or_counted(site):
    peer, key = await site.join(), group(3, NEVER_MS)
    head, staying = peer.submit_many(2, key)
    await peer.settle()
    peer.scheduler.withdraw(head)
    peer.scheduler.withdraw(peer.submit(key, urgent=True))
    second = peer.submit(key)
    assert await peer.has_nothing()
    third = peer.submit(key)
    assert (await peer.next()).members == [staying, second, third]
    assert not peer.expiries


async def test_expiry_is_reported_once_and_only_for_those_waiting(site):
    peer, key = await site.join(slots=1), group(10)
    running = await peer.occupy()
    late, gone, staying = peer.submit_many(3, key)
    await peer.settle()
    fresh = peer.submit(key)
    for member in (late, late, gone, fresh, running.members[0]):
        peer.scheduler.expire(member)
    peer.scheduler.withdraw(gone)
    await until(lambda: fresh in peer.expiries)
    peer.finish(running)
    permit = await peer.next()
    assert (peer.expiries, permit.members, permit.backlog) == ([late, fresh], [staying], 0)


async def test_draining_ends_the_wait_for_other_requests_but_not_for_a_slot(site):
    peer, key = await site.join(slots=1), group(10, NEVER_MS)
    members = peer.submit_many(2, key)
    await peer.settle()
    peer.scheduler.drain()
    permit = await peer.next()
    assert (permit.members, permit.reason) == (members, "hurried")
    later = peer.submit(key)
    assert await peer.has_nothing()
    peer.finish(permit)
    assert (await peer.next()).members == [later]


async def test_idle_state_is_forgotten_and_busy_state_is_not(site):
    peer = await site.join()
    for tenant in "abc":
        peer.submit(group(scope=tenant), flow(tenant))
    key = group(2, NEVER_MS)
    waiting = peer.submit(key, flow("patient"))
    await peer.serve(3)
    assert await site.remembered() > 2

    async def only_its_group_and_tenant_remain():
        return await site.remembered() == 2

    await until(only_its_group_and_tenant_remain)
    partner = peer.submit(key, flow("a"))
    assert set((await peer.next()).members) == {waiting, partner}
