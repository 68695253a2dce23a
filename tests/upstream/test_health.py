"""Ejection and recovery, in injected time."""

from hypothesis import given
from hypothesis import strategies as st

from gateway.upstream.health import FIRST_EJECTION_MS, MAX_AVOIDED_MS, MAX_EJECTION_MS, Health


def ejected_at(now_ms, health=None):
    health = health or Health()
    for _ in range(3):
        health.failed(now_ms, now_ms)
    return health


def test_it_takes_three_failures_in_a_row():
    health = Health()
    for now_ms in range(1, 30):
        (health.failed if now_ms % 3 else health.succeeded)(now_ms, now_ms)
        assert health.is_up(now_ms)
    health.failed(30, 30)
    assert not health.is_up(30)


def test_ejections_double_from_five_seconds_to_five_minutes_and_start_over_after_recovery():
    health, lengths_s = ejected_at(0), [5]
    assert health.back_at_ms == 5000
    for _ in range(7):
        now_ms = health.back_at_ms
        health.failed(now_ms, now_ms)
        lengths_s.append((health.back_at_ms - now_ms) / 1000)
    assert lengths_s == [5, 10, 20, 40, 80, 160, 300, 300]
    now_ms = health.back_at_ms
    health.succeeded(now_ms, now_ms)
    assert ejected_at(now_ms + 61_000, health).back_at_ms == now_ms + 66_000


def test_calls_from_before_an_ejection_neither_extend_nor_end_it():
    health = ejected_at(10)
    health.succeeded(5, 20)
    assert not health.is_up(20)
    health.failed(5, 6000)
    assert health.is_up(6000)


def test_an_ejected_endpoint_that_is_used_anyway_is_restored_by_a_success():
    health = ejected_at(10)
    health.succeeded(20, 30)
    assert health.is_up(30)


def test_errors_count_once_several_tenants_have_had_one_or_the_request_succeeded_elsewhere():
    shared, confirmed = Health(), Health()
    for now_ms, tenant in enumerate("aab"):
        assert shared.is_up(now_ms) and confirmed.is_up(now_ms)
        shared.erred(tenant, now_ms, now_ms)
        confirmed.erred("a", now_ms, now_ms)
        confirmed.confirm("a", now_ms, now_ms)
    assert not (shared.is_up(3) or confirmed.is_up(3))


def test_silence_counts_only_while_nothing_else_is_answered():
    busy, hung = Health(), Health()
    busy.succeeded(1, 2)
    for health in (busy, hung) * 3:
        health.was_silent("a", 0, 10)
    assert (busy.needs_check, hung.needs_check) == (False, True)


def test_suspected_failures_eject_only_if_a_check_fails_with_no_success_meanwhile():
    for has_failed, has_succeeded in ((True, False), (False, False), (True, True)):
        health = Health()
        for now_ms in range(3):
            assert not health.needs_check
            health.suspect("a", now_ms, now_ms)
        assert health.needs_check and health.is_up(3)
        if has_succeeded:
            health.succeeded(3, 4)
        health.checked(3, 5, has_failed=has_failed)
        assert health.is_up(5) == (has_succeeded or not has_failed)
        assert not health.needs_check


GAPS_MS = st.floats(0.1, 20_000)


@given(st.lists(st.tuples(st.sampled_from(["a", "", None]), GAPS_MS), max_size=60))
def test_one_tenants_errors_eject_nothing_and_turn_away_only_that_tenant_and_briefly(events):
    health, now_ms = Health(), 0
    for tenant, gap_ms in events:
        now_ms += gap_ms
        if tenant is None:
            health.succeeded(now_ms, now_ms)
        else:
            health.erred(tenant, now_ms, now_ms)
        assert health.is_up(now_ms)
        assert not health.is_avoided_by("b", now_ms)
        assert not health.is_avoided_by("a", now_ms + MAX_AVOIDED_MS)


@given(st.lists(st.tuples(st.sampled_from("sfqab"), GAPS_MS, GAPS_MS), max_size=80))
def test_an_ejection_is_always_within_its_bounds(events):
    health, now_ms = Health(), 0
    for event, gap_ms, took_ms in events:
        now_ms += gap_ms
        was_up, times = health.is_up(now_ms), (now_ms - took_ms, now_ms)
        if event in "ab":
            health.erred(event, *times)
        elif event == "q":
            health.was_silent("a", *times)
            health.checked(*times, has_failed=True)
        else:
            {"s": health.succeeded, "f": health.failed}[event](*times)
        assert health.is_up(now_ms + MAX_EJECTION_MS)
        if was_up and not health.is_up(now_ms):
            assert event != "s" and not health.is_up(now_ms + FIRST_EJECTION_MS - 1)
