"""Whose calls a refusal for size may limit, and for how long."""

import math

from gateway.pipeline.learned_limits import (
    NO_LIMIT,
    LearnedLimits,
    Size,
    SizedCall,
    SizeLimit,
    SizeRefusal,
    size_refusal,
)

REFUSED = SizeRefusal()


def call(items, refusal=None, at_ms=math.inf, **longest):
    return SizedCall(Size(items, items * max(longest.values())), longest, refusal, at_ms)


def test_a_limit_learned_from_500s_expires_soon_but_ever_later():
    learned, now_ms, error = LearnedLimits(), 0, size_refusal(500, b"")
    for ttl_s in (5, 20, 30, 30):
        learned.update_from([call(4, error, a=1), call(2, error, a=1), call(1, a=1)], now_ms)
        now_ms += ttl_s * 1000
        assert learned.limit_for("a", now_ms - 1) == SizeLimit(items=1)
        assert learned.limit_for("a", now_ms) is NO_LIMIT


def test_a_tenant_that_fails_by_itself_explains_the_mixed_calls():
    learned = LearnedLimits()
    mixed, own = call(4, REFUSED, bulk=9, search=9), call(3, REFUSED, bulk=9)
    for now_ms in (0, 1):
        learned.update_from([mixed, call(1, search=9), own, call(2, bulk=9)], now_ms)
    assert learned.limit_for("bulk", 2) == SizeLimit(items=2)
    assert learned.limit_for("search", 2) is NO_LIMIT
    assert learned.limit_for("bulk", 30_001) is NO_LIMIT


def test_a_cap_that_only_mixed_calls_meet_is_learned_but_not_for_much_shorter_items():
    learned, tenants = LearnedLimits(), {"a": 100, "b": 60, "short": 5}
    batch = [call(40, REFUSED, **tenants), call(30, a=100), call(10, b=60, short=5)]
    learned.update_from(batch, 0)
    assert learned.limit_for("a", 1) is NO_LIMIT
    learned.update_from(batch, 1)
    limits = [learned.limit_for(name, 2) for name in (*tenants, "absent")]
    assert limits == [SizeLimit(items=30), SizeLimit(items=30), NO_LIMIT, NO_LIMIT]


def test_a_large_call_that_succeeds_in_between_clears_the_suspicion():
    batch = [call(8, REFUSED, a=1), call(4, a=1)]
    for between, limit in ((8, NO_LIMIT), (4, SizeLimit(items=4))):
        learned = LearnedLimits()
        for calls in (batch, [call(between, a=1)], batch):
            learned.update_from(calls, 0)
        assert learned.limit_for("a", 0) == limit


def test_refusals_far_apart_or_with_no_success_set_no_limit():
    learned = LearnedLimits()
    for now_ms in (0, 40_000):
        learned.update_from([call(8, REFUSED, a=1), call(4, a=1)], now_ms)
        learned.update_from([call(8, REFUSED, a=1), call(4, REFUSED, a=1)], now_ms)
    assert learned.limit_for("a", 40_000) is NO_LIMIT


def test_batches_that_were_refused_together_count_once():
    learned = LearnedLimits()
    for now_ms in (10, 11):
        learned.update_from([call(8, REFUSED, at_ms=5, a=1), call(4, a=1)], now_ms)
    assert learned.limit_for("a", 11) is NO_LIMIT
