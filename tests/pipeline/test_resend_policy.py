"""When a failed call is moved or retried, and the retry budget, in injected time."""

from hypothesis import given
from hypothesis import strategies as st

from gateway.pipeline.resend_policy import Action, Attempt, RetryBudget, backoff_ms, next_action
from gateway.pipeline.retry import Cause
from gateway.upstream.faults import Verdict

ATTEMPTS = st.builds(
    Attempt,
    st.sampled_from(Verdict),
    st.sampled_from(Cause),
    st.integers(0, 2),
    *[st.booleans()] * 6,
)


@given(ATTEMPTS)
def test_work_is_repeated_only_if_that_is_harmless_or_the_operator_asked(attempt):
    action, was_sent = next_action(attempt), attempt.verdict is not Verdict.NEVER_SENT
    if action is Action.RETRY:
        assert attempt.retries_left and attempt.verdict is not Verdict.SILENT
    if action is Action.MOVE:
        assert attempt.is_idempotent and attempt.has_ready if was_sent else attempt.has_untried
    if (attempt.is_upload and was_sent) or attempt.verdict in (Verdict.ANSWERED, Verdict.UNKNOWN):
        assert action is Action.STOP
    if attempt.has_untried and not was_sent:
        assert action is Action.MOVE


def test_the_backoff_doubles_up_to_a_bound():
    assert [backoff_ms(n, 1) for n in (0, 1, 2, 5, 100)] == [250, 500, 1000, 8000, 8000]
    assert backoff_ms(0, 0) == 125


def test_the_budget_is_ten_or_a_fifth_of_the_last_ten_seconds_calls():
    budget = RetryBudget()
    assert sum(budget.take("a", 0) for _ in range(100)) == 10
    for now_ms in range(200):
        budget.count_call(now_ms)
    assert sum(budget.take("a", 9000) for _ in range(100)) == 30
    assert sum(budget.take("a", 19_000) for _ in range(100)) == 10


def test_a_tenant_cannot_use_up_the_others_retries():
    budget = RetryBudget()
    assert sum(budget.take("noisy", 0) for _ in range(100)) == 10
    assert sum(budget.take("quiet", 1) for _ in range(100)) == 5


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 30)), max_size=100))
def test_however_many_tenants_retry_they_stay_within_twice_the_budget(bursts):
    budget, calls, retries = RetryBudget(), 0, 0
    for now_ms, (tenant, size) in enumerate(bursts):
        for _ in range(size):
            budget.count_call(now_ms)
            calls, retries = calls + 1, retries + budget.take(str(tenant), now_ms)
    assert retries <= 2 * max(10, calls / 5)
