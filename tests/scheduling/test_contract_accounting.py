"""The contract, for every scheduler: who is charged for tokens, and who waits for the debt."""

import pytest

from gateway.scheduling.constants import BURST_MS, LEARNED_BURST_MS
from gateway.scheduling.model import Debit, Feedback, Limits, Pace
from tests.scheduling.peers import HIGH, LOW, NEVER_MS, flow, group
from tests.support.waiting import until


async def debit(peer, *debits):
    peer.submit(group(scope="model"), flow("retries"))
    await peer.serve(1, lambda _: Feedback(debits=debits))


async def expiry_of(peer, member):
    peer.scheduler.expire(member)
    await until(lambda: member in peer.expiries)
    return peer.quota_waits[member]


@pytest.mark.parametrize("known", [True, False])
async def test_a_debit_spends_its_tenants_token_quota_and_no_other_limit(site, known):
    peer, payer = await site.join(token_ms=1), flow("a", token_ms=1)
    if known:
        peer.submit(group(), payer)
        await peer.serve(1)
    await debit(peer, Debit(payer, NEVER_MS))
    peer.submit(group(), payer)
    other = peer.submit(group(scope="model"), flow("b"))
    assert (await peer.next()).members == [other]
    assert await peer.has_nothing()


async def test_a_debit_is_not_a_request(site):
    peer, payer = await site.join(), flow("a", request_ms=NEVER_MS)
    await debit(peer, Debit(payer, 10))
    member = peer.submit(group(), payer)
    assert (await peer.next()).members == [member]


async def test_a_debit_advances_virtual_time_by_weight_even_for_an_idle_flow(site):
    peer, payer, busy = await site.join(slots=1), flow("a", weight=2), flow("b")
    peer.submit_many(20, group(), busy, tokens=10)
    await peer.serve(20)
    await debit(peer, Debit(payer, 110))
    peer.submit(group(), payer)
    peer.submit_many(9, group(), busy, tokens=10)
    assert [permit.members[0].flow for permit in await peer.serve(10)].index(payer) == 5


@pytest.mark.parametrize(
    ("request_ms", "tokens", "quota"), [(NEVER_MS, 9000, "rpm"), (9000, NEVER_MS, "tpm")]
)
async def test_an_expiry_names_the_quota_with_the_longer_wait(site, request_ms, tokens, quota):
    peer, limited = await site.join(), flow("a", request_ms=request_ms, token_ms=1)
    peer.submit(group(), limited, tokens=tokens)
    await peer.serve(1)
    quota_wait = await expiry_of(peer, peer.submit(group(), limited))
    assert quota_wait == (quota, pytest.approx(NEVER_MS, rel=0.1))


async def test_an_expiry_within_the_quota_names_none(site):
    peer, limited = await site.join(slots=1), flow("a", request_ms=1, token_ms=1)
    await peer.occupy(limited)
    assert await expiry_of(peer, peer.submit(group(), limited)) is None


BULK, LIVE = flow("bulk", LOW), flow("live", HIGH)


@pytest.fixture(params=["upstream", "scope"])
async def limited(request, site):
    """A peer whose shared limit is a token a millisecond, and the tokens of its burst."""
    if request.param == "upstream":
        return await site.join(token_ms=1), BURST_MS
    peer = await site.join()
    peer.submit(group(scope="model"))
    await peer.serve(1, lambda _: Feedback(pace=Pace(token_ms=1)))
    return peer, LEARNED_BURST_MS


async def start_call(peer, sender, tokens):
    member = peer.submit(group(scope="model"), sender, tokens=tokens)
    permit = await peer.next()
    assert permit.members == [member]
    return permit


@pytest.mark.parametrize("estimate", [1, 10**8])
async def test_one_call_is_charged_a_minute_at_most_but_its_tenant_in_full(limited, estimate):
    (peer, burst), greedy = limited, flow("greedy", token_ms=1)
    other = await start_call(peer, BULK, burst - 1)
    huge = await start_call(peer, greedy, estimate)
    peer.scheduler.release(huge, Feedback({greedy.id: 10**9}))
    peer.scheduler.release(other)
    assert (await expiry_of(peer, peer.submit(group(), greedy))).wait_ms > 0.99 * 10**9
    # At a thousand times the rate, a minute's debt takes 60 ms. The full one would take 17 minutes.
    peer.submit(group(scope="model"), LIVE)
    await peer.serve(1, lambda _: Feedback(pace=Pace(token_ms=0.001)))
    peer.scheduler.set_limits(Limits(token_ms=0.001))
    await start_call(peer, BULK, 1)


async def test_a_refund_is_no_larger_than_the_capped_charge(limited):
    peer, _ = limited
    earlier = await start_call(peer, BULK, 1)
    overestimated = await start_call(peer, BULK, 10**9)
    peer.scheduler.release(earlier, Feedback({BULK.id: 60_000}))
    peer.scheduler.release(overestimated, Feedback({BULK.id: 1}))
    peer.submit(group(scope="model"), BULK)
    assert await peer.has_nothing()


async def test_high_spends_a_tenth_of_a_minute_during_a_lower_debt_and_takes_nobody_along(limited):
    (peer, _), key = limited, group(10, scope="model")
    await start_call(peer, BULK, 60_000)
    peer.submit(key, BULK)
    assert await peer.has_nothing()
    first = peer.submit(key, LIVE, tokens=3000)
    assert (await peer.next()).members == [first]
    more = peer.submit_many(5, key, LIVE, tokens=1000)
    assert (await peer.next()).members == more[:3]
    assert await peer.has_nothing()


async def test_what_high_spends_is_added_to_the_debt(limited):
    peer, burst = limited
    bulk = await start_call(peer, BULK, 60_000)
    await start_call(peer, LIVE, burst + 20_000)
    peer.scheduler.release(bulk, Feedback({BULK.id: 0}))
    peer.submit(group(scope="model"), BULK)
    assert await peer.has_nothing()


async def test_high_waits_for_its_own_debt(limited):
    peer, burst = limited
    await start_call(peer, LIVE, burst + 5000)
    peer.submit(group(scope="model"), LIVE)
    assert await peer.has_nothing()


@pytest.mark.parametrize("obstacle", ["slots", "spacing", "pause", "quota"])
async def test_the_allowance_lifts_no_other_limit(site, obstacle):
    limits = {"slots": {"slots": 1}, "spacing": {"call_ms": NEVER_MS}}.get(obstacle, {})
    peer, quota = await site.join(token_ms=1, **limits), {"token_ms": int(obstacle == "quota")}
    bulk = await start_call(peer, flow("a", LOW, **quota), 60_000)
    if obstacle == "pause":
        peer.scheduler.release(bulk, Feedback(pace=Pace(pause_ms=NEVER_MS)))
    peer.submit(group(scope="model"), flow("a", HIGH, **quota))
    assert await peer.has_nothing()
