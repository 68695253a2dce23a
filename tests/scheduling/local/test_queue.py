"""The in-process queue in simulated time, where moments can be checked exactly."""

import math
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.scheduling.constants import FADE_MS, IDLE_MS, PACE_MEMORY_MS
from gateway.scheduling.local.queue import Queue
from gateway.scheduling.local.ranking import Ranking
from gateway.scheduling.model import (
    NO_FEEDBACK,
    Feedback,
    FlushPolicy,
    Limits,
    Pace,
    Permit,
    spacing_ms,
)
from tests.scheduling.peers import HIGH, NEVER_MS, entry, flow, group


class Driver:
    """Drives a queue as its scheduler does: it flushes only when the queue asks to be woken."""

    def __init__(self, replicas=1, **limits):
        self.queue, self.now = Queue(Limits(**limits), replicas), 0

    def add(self, count, *arguments, **details):
        members = [entry(*arguments, arrived_ms=self.now, **details) for _ in range(count)]
        for member in members:
            self.queue.add(member, self.now)
        return members

    def release(self, permit, feedback=NO_FEEDBACK):
        self.queue.release(permit, feedback, self.now)

    def run(self, until_ms):
        """The moment of each flush up to then, with its permit."""
        flushes = []
        while True:
            flushes += [(self.now, permit) for permit in self.queue.flush(self.now)]
            wake_ms = self.queue.wake_at_ms(self.now)
            assert wake_ms > self.now, "it would spin"
            if wake_ms > until_ms:
                self.now = until_ms
                return flushes
            self.now = wake_ms

    def moments(self, until_ms):
        return [moment for moment, _ in self.run(until_ms)]


def test_the_wait_ends_exactly_and_leftovers_keep_their_own():
    driver, key = Driver(), group(3, 20)
    driver.add(2, key)
    assert driver.moments(15) == []
    driver.add(2, key)
    assert driver.moments(100) == [15, 35]


def test_a_minute_of_backlog_stays_just_under_the_request_limit():
    driver = Driver(call_ms=spacing_ms(600))
    driver.add(700, group())
    moments = driver.moments(60_000)
    assert 582 <= len(moments) <= 583
    gaps = [after - before for before, after in pairwise(moments[1:])]
    assert gaps == pytest.approx([spacing_ms(600)] * len(gaps))


def test_idling_saves_up_one_second_of_tokens_and_no_more():
    driver = Driver(token_ms=1)
    driver.run(3_600_000)
    driver.add(5, group(), tokens=400)
    assert [moment - 3_600_000 for moment in driver.moments(4_000_000)] == [0, 0, 0, 200, 600]


def test_a_tenant_gets_a_burst_and_then_its_rate():
    driver = Driver()
    driver.add(6, group(), flow(request_ms=250))
    assert driver.moments(10_000) == [0, 0, 0, 0, 250, 500]


def test_a_tenant_in_debt_is_remembered_until_it_has_paid():
    driver, sender = Driver(), flow(token_ms=1)
    driver.add(1, group(), sender, tokens=61_000)
    driver.release(driver.run(0)[0][1])
    driver.run(30_000)
    driver.add(1, group(), sender)
    assert driver.moments(100_000) == [60_000]


@pytest.mark.parametrize(("estimate", "used"), [(10**9, 10**9), (1, 10**9), (10**9, 60_000)])
def test_one_call_holds_up_the_upstream_for_a_minute_at_most(estimate, used):
    driver = Driver(token_ms=1)
    driver.add(1, group(), tokens=estimate)
    driver.release(driver.run(0)[0][1], Feedback({flow().id: used}))
    driver.add(1, group())
    assert driver.moments(100_000) == [59_000]


def test_once_the_lower_debt_is_paid_high_waits_for_what_it_spent():
    driver = Driver(token_ms=1)
    driver.add(1, group(), tokens=11_000)
    driver.run(9999)
    driver.add(1, group(), flow("b", HIGH), tokens=2000)
    assert driver.moments(10_000) == [9999]
    driver.add(1, group(), flow("b", HIGH))
    assert driver.moments(100_000) == [12_000]


def test_a_guessed_pace_fades_slowly_at_first():
    driver, key = Driver(), group(scope="model")
    driver.add(1, key)
    driver.release(driver.run(0)[0][1], Feedback(pace=Pace(call_ms=100, fades=True)))
    spacings_ms = []
    for tenth in range(1, 11):
        driver.run(tenth * FADE_MS / 10)
        driver.add(1, key)
        [(_, permit)] = driver.run(driver.now)
        driver.release(permit)
        spacings_ms.append(permit.learned_ms)
    assert spacings_ms == sorted(spacings_ms, reverse=True)
    assert spacings_ms[2] > 97
    assert spacings_ms[-1] == pytest.approx(50)


def test_a_stalled_call_holds_the_next_batch_only_so_long():
    driver = Driver()
    key = group(10, 20, flush=FlushPolicy.ADAPTIVE, max_calls=1, stall_ms=500)
    driver.add(1, key)
    assert driver.moments(10) == [0]
    driver.add(1, key)
    [(moment, second)] = driver.run(1000)
    driver.release(second)
    driver.add(1, key)
    # The stalled call no longer counts, so the third waits only for others to join it.
    assert [moment, *driver.moments(2000)] == [500, 1020]


def test_the_stall_timeout_doubles_while_nothing_is_answered():
    driver = Driver()
    key = group(
        10, flush=FlushPolicy.ADAPTIVE, max_calls=1, stall_ms=100, free_tokens=1, backlog_tokens=1
    )
    driver.add(4, key)
    assert driver.moments(1000) == [0, 100, 300, 700]


@pytest.mark.parametrize(
    ("replicas", "limits", "expected"),
    [
        (3, {"slots": 7}, [0, 0]),
        (3, {"slots": 1}, [0]),
        (2, {"slots": 6, "reserved": 1}, [0, 0]),
        (4, {"slots": 4, "reserved": 3}, [0]),
        (3, {"call_ms": 100}, [0, 295, 595, 895]),
        (2, {"token_ms": 4}, [0, 0, 600]),
    ],
)
def test_alone_it_keeps_to_its_share(replicas, limits, expected):
    driver = Driver(replicas, **limits)
    driver.add(9, group(), tokens=100)
    assert driver.moments(1000) == expected


def test_alone_it_shares_out_tenant_quotas_too():
    driver = Driver(2)
    driver.add(4, group(), flow(request_ms=250))
    assert driver.moments(10_000) == [0, 0, 500, 1000]


def test_an_adopted_call_holds_a_slot():
    driver, running = Driver(slots=1), Permit("1", group(), [], "idle", False, *[0] * 8)
    driver.queue.adopt(running)
    driver.add(1, group())
    assert driver.moments(50) == []
    driver.release(running)
    assert driver.moments(100) == [50]


def test_many_batch_keys_or_parallel_calls_win_a_tenant_no_more():
    driver, spread, single = Driver(slots=20), flow("a"), flow("b")
    for _ in range(50):
        driver.add(1, group(), spread, tokens=10)
    driver.add(50, group(), single, tokens=10)
    assert Counter(permit.members[0].flow for _, permit in driver.run(0)) == {
        spread: 10,
        single: 10,
    }


def test_draining_twice_leaves_later_requests_their_wait():
    driver, key = Driver(slots=1), group(2, NEVER_MS)
    members = driver.add(1, key) + driver.add(1, key, flow("a", HIGH), urgent=True)
    driver.queue.drain()
    driver.queue.drain()
    [(_, permit)] = driver.run(0)
    driver.release(permit)
    driver.add(1, key)
    assert (set(permit.members), driver.run(100)) == (set(members), [])


@pytest.mark.parametrize(
    ("pace", "memory_ms"), [(None, IDLE_MS), (Pace(call_ms=5), PACE_MEMORY_MS)]
)
def test_everything_is_forgotten_and_then_it_sleeps(pace, memory_ms):
    driver = Driver()
    for index in range(100):
        driver.add(1, group(scope=str(index)), flow(str(index)))
    driver.queue.remove(driver.add(1, group(), flow("gone"))[0], 0)
    for _, permit in driver.run(0):
        driver.release(permit, Feedback(pace=pace))
    driver.run(memory_ms - 1)
    assert driver.queue.records >= 100
    driver.run(memory_ms + 2 * IDLE_MS)
    assert (driver.queue.records, driver.queue.wake_at_ms(driver.now)) == (0, math.inf)


@given(st.lists(st.tuples(st.integers(0, 4), st.none() | st.integers(0, 50)), max_size=200))
def test_a_ranking_always_knows_its_lowest(changes):
    ranking, scores = Ranking(), {}
    for member, score in changes:
        if score is None:
            ranking.discard(member)
            scores.pop(member, None)
        else:
            ranking.set(member, score)
            scores[member] = score
        assert len(ranking) == len(scores)
        if scores:
            lowest, first = ranking.first()
            assert lowest == scores[first] == min(scores.values())
