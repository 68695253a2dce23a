import pytest

from gateway.pipeline.pacing import pace_after_429, reported_pace
from gateway.scheduling.model import Limits, Pace, Permit, spacing_ms

HEADERS = {"x-ratelimit-limit-requests": "600", "x-ratelimit-limit-tokens": "60000"}


def refused(recent_calls, recent_ms, learned_ms=0):
    return Permit(
        "", None, [], "", False, 0, 0, 0, 0, learned_ms, learned_ms, recent_calls, recent_ms
    )


def test_headers_set_the_pace_only_where_the_operator_has_not():
    assert reported_pace(HEADERS, Limits()) == Pace(0, spacing_ms(600), spacing_ms(60_000))
    assert reported_pace(HEADERS, Limits(call_ms=1)) == Pace(0, 0, spacing_ms(60_000))
    assert reported_pace(HEADERS, Limits(call_ms=1, token_ms=1)) is None
    assert reported_pace({}, Limits()) is None


def test_a_429_with_headers_pauses_and_guesses_nothing():
    pace = pace_after_429(HEADERS, 700, refused(11, 100), Limits())
    assert pace == Pace(700, spacing_ms(600), spacing_ms(60_000))


def test_a_bare_429_spreads_what_got_through_over_the_window():
    pace = pace_after_429({}, 800, refused(11, 200), Limits())
    assert pace == Pace(800, pytest.approx(100), fades=True)


def test_no_pace_is_learned_from_an_upstream_that_refuses_every_call():
    assert pace_after_429({}, 1000, refused(1, 0, learned_ms=100), Limits()) == Pace(1000)


def test_429s_at_any_pace_cannot_slow_it_without_end():
    learned_ms = 0
    for _ in range(50):
        learned_ms = pace_after_429({}, 1000, refused(2, learned_ms, learned_ms), Limits()).call_ms
    assert learned_ms == 1250


def test_headers_do_not_slow_what_is_getting_through():
    headers = {"x-ratelimit-limit-requests": "60"}
    burst, sustained, later = refused(20, 100), refused(100, 5000), refused(1, 0, learned_ms=50)
    assert reported_pace(headers, Limits(), permit=burst).call_ms == spacing_ms(60)
    assert reported_pace(headers, Limits(), permit=sustained).call_ms == 50
    assert reported_pace(headers, Limits(), permit=later) is None


def test_a_429_or_a_nearly_spent_limit_restores_the_reported_pace():
    headers, permit = {"x-ratelimit-limit-requests": "60"}, refused(100, 5000, learned_ms=50)
    assert pace_after_429(headers, 700, permit, Limits()).call_ms == spacing_ms(60)
    headers["x-ratelimit-remaining-requests"] = "3"
    assert reported_pace(headers, Limits(), permit=permit).call_ms == spacing_ms(60)
