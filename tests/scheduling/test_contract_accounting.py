"""The contract, for every scheduler: who is charged for tokens, and who waits for the debt."""

import pytest

from gateway.scheduling.model import Debit, Feedback
from tests.scheduling.peers import NEVER_MS, flow, group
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
