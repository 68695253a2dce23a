"""The contract, for every scheduler: who goes first, and how fast the upstream is called."""

from collections import Counter

import pytest

from gateway.clock import now_ms
from gateway.scheduling.model import Feedback, Limits, Pace
from tests.scheduling.peers import HIGH, LOW, NEVER_MS, NORMAL, flow, group

# Late timers may be made up for by this much, and Redis keeps whole milliseconds.
SLACK_MS = 7


def tokens_by_flow(permits):
    totals = Counter()
    for permit in permits:
        for member in permit.members:
            totals[member.flow] += member.tokens
    return totals


async def test_higher_priorities_go_first_and_each_tenant_oldest_first(site):
    peer, now = await site.join(slots=1), now_ms()
    low, young, old, high = (
        peer.submit(group(), flow("a", priority), arrived_ms=now - age_ms)
        for priority, age_ms in ((LOW, 400), (NORMAL, 100), (NORMAL, 200), (HIGH, 0))
    )
    assert [permit.members[0] for permit in await peer.serve(4)] == [high, old, young, low]


async def test_backlogged_lower_priorities_keep_five_percent(site):
    peer, key = await site.join(slots=1), group()
    for priority in (HIGH, NORMAL, LOW):
        peer.submit_many(60, key, flow("a", priority))
    served = Counter(permit.members[0].flow.priority for permit in await peer.serve(60))
    assert served == {HIGH: 54, NORMAL: 3, LOW: 3}


async def test_reserved_slots_are_for_high_alone(site):
    peer, key = await site.join(slots=2, reserved=1), group(10)
    running = await peer.occupy()
    normal = peer.submit(key)
    assert await peer.has_nothing()
    high = peer.submit(key, flow("b", HIGH), urgent=True)
    quick = await peer.next()
    assert quick.members == [high]
    peer.finish(quick)
    assert await peer.has_nothing()
    peer.finish(running)
    assert (await peer.next()).members == [normal]


async def test_high_may_use_every_slot(site):
    peer = await site.join(slots=3, reserved=1)
    peer.submit_many(4, group(), flow("a", HIGH))
    await peer.settle()
    assert len(peer.permits) == 3


async def test_reserving_never_shuts_the_others_out(site):
    peer = await site.join(slots=1, reserved=1)
    member = peer.submit(group())
    assert (await peer.next()).members == [member]


async def test_tenants_share_by_weight_in_tokens_not_requests(site):
    peer, heavy, light = await site.join(slots=1), flow("a", weight=3), flow("b")
    peer.submit_many(40, group(), heavy, tokens=60)
    peer.submit_many(40, group(), light, tokens=10)
    assert tokens_by_flow(await peer.serve(30)) == {heavy: 600, light: 200}


async def test_a_batch_is_filled_across_tenants_by_weight(site):
    peer, key, heavy, light = await site.join(slots=1), group(80), flow("a", weight=3), flow("b")
    peer.submit_many(100, key, light, tokens=12)
    peer.submit_many(100, key, heavy, tokens=12)
    assert tokens_by_flow(await peer.serve(1)) == {heavy: 60 * 12, light: 20 * 12}


async def test_shares_are_settled_on_real_usage(site):
    peer, wordy, honest = await site.join(slots=1), flow("a"), flow("b")
    for sender in (wordy, honest):
        peer.submit_many(30, group(), sender, tokens=10)
    permits = await peer.serve(25, lambda _: Feedback({wordy.id: 40}))
    assert tokens_by_flow(permits) == {wordy: 50, honest: 200}


async def test_idling_earns_nothing(site):
    peer, busy, idle = await site.join(slots=1), flow("a"), flow("b")
    peer.submit(group(), idle, tokens=10)
    peer.submit_many(40, group(), busy, tokens=10)
    await peer.serve(20)
    peer.submit_many(20, group(), idle, tokens=10)
    assert 40 <= tokens_by_flow(await peer.serve(10))[idle] <= 60


async def test_calls_are_evenly_spaced_with_no_burst(site):
    peer = await site.join(call_ms=25)
    began_ms = peer.submit_many(5, group())[0].arrived_ms
    for index, permit in enumerate(await peer.serve(5)):
        assert peer.granted_ms[permit] - began_ms >= index * 25 - SLACK_MS


async def test_a_large_request_borrows_tokens_from_the_future(site):
    peer, key = await site.join(token_ms=1), group(base_tokens=100)
    large, _ = peer.submit(key, tokens=960), peer.submit(key)
    first, second = await peer.serve(2)
    assert first.members == [large]
    # A second's worth was at hand.
    assert peer.granted_ms[second] - large.arrived_ms >= 60 - SLACK_MS


@pytest.mark.parametrize("payer", ["upstream", "tenant"])
async def test_token_debt_follows_real_usage(site, payer):
    peer = await site.join(token_ms=int(payer == "upstream"))
    key, sender = group(), flow(token_ms=int(payer == "tenant"))
    peer.submit(key, sender, tokens=NEVER_MS)
    peer.submit(key, sender)
    overestimated = await peer.next()
    assert await peer.has_nothing()
    peer.scheduler.release(overestimated, Feedback({sender.id: 1}))
    await peer.serve(1, lambda _: Feedback({sender.id: NEVER_MS}))
    peer.submit(key, sender)
    assert await peer.has_nothing()


@pytest.mark.parametrize("quota", [{"request_ms": NEVER_MS}, {"token_ms": NEVER_MS}])
async def test_a_tenant_over_its_quota_holds_up_nobody_else(site, quota):
    peer, key = await site.join(), group(10)
    allowed, _, _ = peer.submit_many(3, key, flow("a", **quota))
    assert (await peer.next()).members == [allowed]
    peer.submit(key, flow("a", HIGH, **quota))
    others = peer.submit_many(2, key, flow("b"))
    assert (await peer.next()).members == others
    assert await peer.has_nothing()


async def test_a_tenant_resumes_when_its_quota_allows(site):
    peer = await site.join()
    members = peer.submit_many(53, group(100), flow(request_ms=20))
    served = []
    while len(served) < len(members):
        [permit] = await peer.serve(1)
        served += permit.members
    assert served == members
    assert peer.granted_ms[permit] - members[0].arrived_ms >= 60 - SLACK_MS


async def test_a_pause_stops_its_scope_and_no_other(site):
    peer = await site.join()
    peer.submit(group(scope="model"))
    await peer.serve(1, lambda _: Feedback(pace=Pace(pause_ms=NEVER_MS)))
    peer.submit(group(scope="model"), flow("b", HIGH), urgent=True)
    peer.submit(group(scope="model"))
    free = {peer.submit(group(scope="other")), peer.submit(group())}
    assert {permit.members[0] for permit in await peer.serve(2)} == free
    assert await peer.has_nothing()


async def test_requests_go_together_when_a_pause_ends(site):
    peer, key = await site.join(), group(10, scope="model")
    refused = peer.submit(key)
    began_ms = now_ms()
    await peer.serve(1, lambda _: Feedback(pace=Pace(pause_ms=50)))
    later = peer.submit(key, arrived_ms=now_ms() + 20)
    peer.scheduler.submit(refused)
    permit = await peer.next()
    assert permit.members == [refused, later]
    assert peer.granted_ms[permit] - began_ms >= 50 - SLACK_MS


async def test_a_learned_pace_spaces_the_calls_of_its_scope(site):
    peer, key = await site.join(), group(scope="model")
    began_ms = peer.submit(key).arrived_ms
    await peer.serve(1, lambda _: Feedback(pace=Pace(call_ms=25)))
    peer.submit_many(3, key)
    permits = await peer.serve(3)
    assert [(permit.learned_ms, permit.recent_calls) for permit in permits] == [
        (25, calls) for calls in (2, 3, 4)
    ]
    assert peer.granted_ms[permits[-1]] - began_ms >= 75 - SLACK_MS


async def test_a_guessed_pace_fades(site):
    peer, key = await site.join(), group(scope="model")
    peer.submit(key)
    await peer.serve(1, lambda _: Feedback(pace=Pace(call_ms=20, fades=True)))
    peer.submit_many(2, key)
    first, second = await peer.serve(2)
    assert 0 < second.learned_ms < first.learned_ms <= 20


async def test_a_learned_token_limit_applies(site):
    peer, key = await site.join(), group(scope="model")
    peer.submit(key)
    await peer.serve(1, lambda _: Feedback(pace=Pace(token_ms=1)))
    large, _ = peer.submit_many(2, key, tokens=NEVER_MS)
    assert (await peer.next()).members == [large]
    assert await peer.has_nothing()


@pytest.mark.parametrize("payer", ["upstream", "tenant"])
async def test_a_debt_is_paid_off_at_the_new_rate_when_a_limit_is_raised(site, payer):
    slow, quick = {"token_ms": 1000}, {"token_ms": 0.001}
    peer = await site.join(**slow if payer == "upstream" else {})
    peer.submit(group(), flow(**slow if payer == "tenant" else {}), tokens=1000)
    await peer.serve(1)
    peer.submit(group(), flow(**slow if payer == "tenant" else {}))
    assert await peer.has_nothing()
    peer.scheduler.set_limits(Limits(**quick))
    peer.submit(group(), flow(**quick))
    assert len(await peer.serve(2)) == 2


async def test_far_more_tenants_than_fit_in_a_batch_are_served_by_priority(site):
    peer, key, other = await site.join(slots=1), group(4), group(4)
    running = await peer.occupy()
    tenants = [f"t{number}" for number in range(24)]
    for name in tenants:
        peer.submit_many(2, key, flow(name))
        peer.submit(key, flow(name, LOW))
        peer.submit(other, flow(f"o{name}", LOW))
    peer.finish(running)
    served = [member.flow for permit in await peer.serve(12) for member in permit.members]
    assert set(served[:24]) == set(served[24:]) == set(map(flow, tenants))
