"""An endpoint's state, as its recent calls show it."""

from gateway.upstream.faults import Verdict
from gateway.upstream.recent_calls import RecentCalls

OK, DOWN, BAD_KEY = (Verdict.ANSWERED, 200), (Verdict.NEVER_SENT, 0), (Verdict.ANSWERED, 401)
LEFT, TIMEOUT = (Verdict.UNKNOWN, 499), (Verdict.SILENT, 0)


def after(*calls):
    """Each is its start in seconds, its result, and perhaps the seconds that it took."""
    recent = RecentCalls()
    for at_s, result, *took_s in calls:
        recent.began(1000 * at_s)
        recent.ended(*result, 1000 * at_s, 1000 * (at_s + sum(took_s)))
    return recent


def test_an_outage_dates_from_its_first_error_and_ends_with_a_success():
    calls = [(1, OK), *((at_s, DOWN) for at_s in range(5, 10))]
    assert RecentCalls().state(0)[0] == "unused"
    assert after(*calls).state(9000) == after(*calls).state(900_000) == ("failing", 5000)
    recovered = after(*calls, (12, OK))
    assert recovered.state(12_000) == ("working", 12_000)
    assert recovered.last_outage[:2] == (5000, 12_000)


def test_errors_among_successes_degrade_it_until_they_stop():
    recent = after(*((at / 10, OK if at % 5 == 0 else BAD_KEY) for at in range(101)))
    assert recent.state(10_000) == ("degraded", 100)
    assert recent.state(30_000) == ("working", 0) and not recent.last_outage


def test_a_rare_error_does_not():
    recent = after(*((at / 10, OK if at % 100 else DOWN) for at in range(1, 301)))
    assert recent.state(30_000)[0] == "working"


def test_a_hang_shows_before_any_timeout():
    recent = after((1, OK))
    recent.began(50_000)
    assert recent.state(55_000)[0] == "working"
    assert recent.state(61_000) == ("silent", 50_000)


def test_callers_that_give_up_do_not_hide_a_hang():
    recent = after((1, OK), *((at_s, LEFT, 2) for at_s in range(2, 14, 2)))
    assert recent.state(14_000) == ("silent", 2000)


def test_a_caller_that_left_long_ago_is_no_hang():
    recent = after((1, OK), (2, LEFT, 9))
    recent.began(500_000)
    assert recent.state(505_000)[0] == "working"


def test_an_endpoint_that_is_known_to_be_slow_gets_more_time():
    recent = after((0, OK, 40))
    recent.began(50_000)
    assert [recent.state(at_ms)[0] for at_ms in (120_000, 140_000)] == ["working", "silent"]


def test_timeouts_date_from_when_the_calls_began():
    recent = after((1, OK), *((at_s, TIMEOUT, 5) for at_s in (10, 15, 20)))
    assert recent.state(25_000) == ("failing", 10_000)
