"""The pauses and learned limits that operators are shown."""

from gateway.pipeline.pace_log import PaceLog
from gateway.scheduling.model import Pace


def test_a_pause_ends_and_a_guess_fades_while_calls_go_on():
    log = PaceLog()
    log.note("a", Pace(2000, 250, fades=True), 0)
    assert log.in_force(0, 0) == {"a": (2000, 250, 0, True)}
    assert log.in_force(150_000, 150_000) == {"a": (0, 125, 0, True)}
    assert log.in_force(150_000, 0) == log.in_force(900_000, 900_000) == {}


def test_a_reported_token_limit_does_not_hide_a_request_limit():
    log = PaceLog()
    log.note("a", Pace(0, 100), 0)
    log.note("a", Pace(0, 0, 2), 1000)
    assert log.in_force(2000, 1000) == {"a": (0, 100, 2, False)}
    assert log.in_force(60_000, 60_000) == {}
