"""What a call costs and who pays for it, with no sockets."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.batching.usage import Usage
from gateway.pipeline.accounting import (
    Billing,
    Reading,
    allocate,
    cost,
    follow_up_flow,
    usage_of,
    usages_of,
)
from gateway.scheduling.model import Debit, Flow

ESTIMATE = Usage(100, 256, estimated=True)
FLOWS = [Flow(f"{priority}{name * 16}", 2, 50, 5) for priority in (0, 1) for name in "abc"]
COUNTS = st.integers(0, 10**6)


@pytest.mark.parametrize(
    ("reading", "usage"),
    [
        (Reading(), ESTIMATE),
        (Reading(Usage(7, 3), 50), Usage(7, 3)),
        (Reading(Usage(0, 0)), Usage(0, 0)),
        (Reading(None, 50), Usage(100, 50, estimated=True)),
        (Reading(None, 0), Usage(100, 0, estimated=True)),
        (Reading(Usage(7, 1, 4), 50, complete=False), Usage(7, 50, 4, estimated=True)),
        (Reading(Usage(7, 60), 50, complete=False), Usage(7, 60)),
    ],
)
def test_reported_usage_is_preferred_then_relayed_text_then_the_estimate(reading, usage):
    assert usage_of(reading, ESTIMATE) == usage


def test_a_calls_input_is_divided_by_input_and_its_output_by_what_each_was_sent():
    readings, estimates = [Reading(None, 30), Reading(None, 10)], [Usage(1, 9), Usage(3, 9)]
    assert usages_of(readings, estimates, Usage(400, 80, 40)) == [
        Usage(100, 60, 10),
        Usage(300, 20, 30),
    ]


def test_a_request_that_asked_for_its_usage_does_not_pay_for_one_that_did_not():
    readings = [Reading(Usage(400, 8), 2), Reading(None, 2)]
    assert usages_of(readings, [ESTIMATE] * 2, Usage(800, 16)) == [Usage(400, 8)] * 2


def test_without_a_total_each_request_keeps_its_own_usage():
    readings = [Reading(Usage(5, 2)), Reading()]
    assert usages_of(readings, [ESTIMATE] * 2, None) == [Usage(5, 2), ESTIMATE]


@given(st.lists(st.tuples(COUNTS, COUNTS), min_size=1), st.tuples(COUNTS, COUNTS, COUNTS), COUNTS)
def test_shares_add_up_to_the_total_and_each_is_consistent(estimates, inputs, output):
    exempt, cached, whole = sorted(inputs)
    total = Usage(whole, output, cached, exempt)
    shares = usages_of([Reading()] * len(estimates), [Usage(*e) for e in estimates], total)
    assert tuple(map(sum, zip(*shares, strict=True))) == total
    assert all(0 <= s.exempt_tokens <= s.cached_tokens <= s.input_tokens for s in shares)


@pytest.mark.parametrize(
    ("billing", "usage", "tokens"),
    [
        (Billing.PROCESSED, Usage(1000, 20, cached_tokens=900), 1020),
        (Billing.PROCESSED, Usage(1000, 20, cached_tokens=900, exempt_tokens=900), 120),
        (Billing.REFUSED, ESTIMATE, 64),
        (Billing.REFUSED, Usage(5), 5),
        (Billing.RATE_LIMITED, ESTIMATE, 0),
        (Billing.UNKNOWN, ESTIMATE, 356),
    ],
)
def test_a_call_costs_what_the_upstream_may_have_processed(billing, usage, tokens):
    assert cost(billing, usage) == tokens


def test_a_follow_up_keeps_priority_and_weight_but_has_no_quota():
    for flow in FLOWS:
        twin = follow_up_flow(flow)
        assert (twin.priority, twin.weight, len(twin.id)) == (flow.priority, 2, len(flow.id))
        assert (twin.request_ms, twin.token_ms) == (0, 0)
    assert len({flow.tenant for flow in (*FLOWS, *map(follow_up_flow, FLOWS))}) == 6


def test_a_retry_is_debited_to_each_tenant_in_it():
    a, b = FLOWS[:2]
    used, debits = allocate([follow_up_flow(a)], [a, b, a], [1, 20, 300])
    assert (used, set(debits)) == ({follow_up_flow(a).id: 321}, {Debit(a, 301), Debit(b, 20)})


def test_a_member_that_left_before_the_call_gets_its_estimate_back():
    a, b = FLOWS[:2]
    assert allocate([a, b], [b], [9]) == ({a.id: 0, b.id: 9}, [])


@given(
    st.lists(st.tuples(st.sampled_from(FLOWS), COUNTS, st.booleans()), min_size=1), st.booleans()
)
def test_tokens_are_conserved_and_land_on_their_own_tenants(members, is_retry):
    payers, costs, _ = zip(*members, strict=True)
    queued = [follow_up_flow(flow) if requeued else flow for flow, _, requeued in members]
    queued = [follow_up_flow(payers[0])] if is_retry else queued
    used, debits = allocate(queued, payers, costs)
    assert (set(used), sum(used.values())) == ({flow.id for flow in queued}, sum(costs))
    charged = Counter({flow: used.get(flow.id, 0) for flow in FLOWS})
    for flow, tokens in debits:
        charged[flow] += tokens
    assert charged == {own: sum(n for flow, n, _ in members if flow == own) for own in FLOWS}
