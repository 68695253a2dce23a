"""What a call costs and who pays for it, with no sockets."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.batching.usage import Usage
from gateway.pipeline.accounting import (
    CallOutcome,
    ObservedUsage,
    allocate,
    cost,
    follow_up_flow,
    retry_flow,
    usage_of,
    usages_of,
)
from gateway.scheduling.model import Debit, Flow

ESTIMATE = Usage(100, 256, estimated=True)
FLOWS = [Flow(f"{priority}{name * 16}", 2, 50, 5) for priority in (0, 1) for name in "abc"]
COUNTS = st.integers(0, 10**6)


@pytest.mark.parametrize(
    ("observed", "usage"),
    [
        (ObservedUsage(), ESTIMATE),
        (ObservedUsage(Usage(7, 3), 50), Usage(7, 3)),
        (ObservedUsage(Usage(0, 0)), Usage(0, 0)),
        (ObservedUsage(None, 50), Usage(100, 50, estimated=True)),
        (ObservedUsage(None, 0), Usage(100, 0, estimated=True)),
        (ObservedUsage(Usage(7, 1, 4), 50, complete=False), Usage(7, 50, 4, estimated=True)),
        (ObservedUsage(Usage(7, 60), 50, complete=False), Usage(7, 60)),
    ],
)
def test_reported_usage_is_preferred_then_relayed_text_then_the_estimate(observed, usage):
    assert usage_of(observed, ESTIMATE) == usage


def test_a_calls_input_is_divided_by_input_and_its_output_by_what_each_was_sent():
    observations, estimates = (
        [ObservedUsage(None, 30), ObservedUsage(None, 10)],
        [Usage(1, 9), Usage(3, 9)],
    )
    assert usages_of(observations, estimates, Usage(400, 80, 40)) == [
        Usage(100, 60, 10),
        Usage(300, 20, 30),
    ]


def test_a_request_that_asked_for_its_usage_does_not_pay_for_one_that_did_not():
    observations = [ObservedUsage(Usage(400, 8), 2), ObservedUsage(None, 2)]
    assert usages_of(observations, [ESTIMATE] * 2, Usage(800, 16)) == [Usage(400, 8)] * 2


def test_without_a_total_each_request_keeps_its_own_usage():
    observations = [ObservedUsage(Usage(5, 2)), ObservedUsage()]
    assert usages_of(observations, [ESTIMATE] * 2, None) == [Usage(5, 2), ESTIMATE]


@given(st.lists(st.tuples(COUNTS, COUNTS), min_size=1), st.tuples(COUNTS, COUNTS, COUNTS), COUNTS)
def test_shares_add_up_to_the_total_and_each_is_consistent(estimates, inputs, output):
    exempt, cached, whole = sorted(inputs)
    total = Usage(whole, output, cached, exempt)
    shares = usages_of([ObservedUsage()] * len(estimates), [Usage(*e) for e in estimates], total)
    assert tuple(map(sum, zip(*shares, strict=True))) == total
    assert all(0 <= s.exempt_tokens <= s.cached_tokens <= s.input_tokens for s in shares)


@pytest.mark.parametrize(
    ("outcome", "usage", "tokens"),
    [
        (CallOutcome.PROCESSED, Usage(1000, 20, cached_tokens=900), 1020),
        (CallOutcome.PROCESSED, Usage(1000, 20, cached_tokens=900, exempt_tokens=900), 120),
        (CallOutcome.REFUSED, ESTIMATE, 64),
        (CallOutcome.REFUSED, Usage(5), 5),
        (CallOutcome.RATE_LIMITED, ESTIMATE, 0),
        (CallOutcome.UNKNOWN, ESTIMATE, 356),
    ],
)
def test_a_call_costs_what_the_upstream_may_have_processed(outcome, usage, tokens):
    assert cost(outcome, usage) == tokens


def test_a_follow_up_keeps_priority_and_weight_but_has_no_request_quota():
    for flow in FLOWS:
        follow_up = follow_up_flow(flow)
        assert (follow_up.priority, follow_up.weight, len(follow_up.id)) == (
            flow.priority,
            2,
            len(flow.id),
        )
        assert (follow_up.request_ms, follow_up.token_ms) == (0, flow.token_ms)
    assert len({flow.tenant for flow in (*FLOWS, *map(follow_up_flow, FLOWS))}) == 6


def test_a_retry_is_debited_to_each_tenant_in_it():
    a, b = FLOWS[:2]
    queued = retry_flow([a, b, a])
    assert (queued.request_ms, queued.token_ms) == (0, 0)
    assert queued.tenant not in (retry_flow([a]).tenant, retry_flow([b]).tenant)
    used, debits = allocate([queued], [a, b, a], [1, 20, 300])
    assert (used, set(debits)) == ({queued.id: 321}, {Debit(a, 301), Debit(b, 20)})


def test_a_member_that_left_before_the_call_gets_its_estimate_back():
    a, b = FLOWS[:2]
    assert allocate([a, b], [b], [9]) == ({a.id: 0, b.id: 9}, [])


@given(
    st.lists(st.tuples(st.sampled_from(FLOWS), COUNTS, st.booleans()), min_size=1), st.booleans()
)
def test_tokens_are_conserved_and_land_on_their_own_tenants(members, is_retry):
    payers, costs, _ = zip(*members, strict=True)
    queued = [follow_up_flow(flow) if requeued else flow for flow, _, requeued in members]
    queued = [retry_flow(payers)] if is_retry else queued
    used, debits = allocate(queued, payers, costs)
    assert (set(used), sum(used.values())) == ({flow.id for flow in queued}, sum(costs))
    charged = Counter({flow: used.get(flow.id, 0) for flow in FLOWS})
    for flow, tokens in debits:
        charged[flow] += tokens
    assert charged == {own: sum(n for flow, n, _ in members if flow == own) for own in FLOWS}
