"""The retry policy against a model upstream, with no sockets and no clock."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from gateway.errors import Code, GatewayError
from gateway.pipeline.response import Response
from gateway.pipeline.retry import Cause, FailedCall, Failure, History, may_requeue, next_step

RETRIED = (Cause.CONTENT, Cause.SERVER, Cause.OUTAGE)
THROTTLED = (Cause.RATE_LIMITED, Cause.STILL_RATE_LIMITED)


@dataclass(eq=False)
class Member:
    tenant: str = "a"
    # How a call that holds it fails.
    fault: Cause | None = None


@dataclass
class Upstream:
    max_size: float = math.inf
    # How every call fails, and how every merged one does.
    always: Cause | None = None
    merged: Cause | None = None
    refuses_option: bool = False
    # The numbers of the calls that get a 429.
    throttled: frozenset = frozenset()

    def answer(self, members, number):
        if number in self.throttled:
            return THROTTLED[number % 2]
        if self.always:
            return self.always
        if len(members) > 1 and self.refuses_option:
            self.refuses_option = False
            return Cause.OPTION
        if len(members) > self.max_size:
            return Cause.CONTENT
        fault = next((member.fault for member in members if member.fault), None)
        return fault or (self.merged if len(members) > 1 else None)


@dataclass
class Run:
    # Each call's members and its fault, in the order in which they ended.
    calls: list = field(default_factory=list)
    ends: dict = field(default_factory=dict)

    def end(self, members, how):
        for member in members:
            assert member not in self.ends
            self.ends[member] = how


def drive(members, upstream, chance, *, streams=False, hang_ups=0):
    """Carries out the steps as the runner does. Calls end in any order, some of them together."""
    run, history, running, held = Run(), History(len(members), streams), [members], []
    while running:
        assert len(run.calls) <= 4 * len(members), "it does not end"
        chance.shuffle(running)
        for _ in range(chance.choice((1, 1, len(running)))):
            call = running.pop()
            cause = upstream.answer(call, len(run.calls))
            run.calls.append((call, cause))
            response = Response(429 if cause in THROTTLED else 500)
            if cause is Cause.TIMEOUT:
                response = Response.of(GatewayError(Code.upstream_timeout))
            if len(call) == 1 and cause in (*RETRIED, Cause.TIMEOUT):
                cause = Cause.FINAL
            failure = cause and Failure(cause, response)
            history.add(call, failure)
            left = [member for member in call if failure and chance.random() < hang_ups]
            run.end(left, "left")
            if not failure:
                run.end(call, "answered")
            elif waiting := [member for member in call if member not in left]:
                held.append(FailedCall(waiting, failure))
        history.in_flight = len(running)
        step = next_step(held, history)
        for how, calls in (("failed", step.fail), ("requeued", step.requeue)):
            run.end([member for call in calls for member in call.members], how)
        running, held = running + step.calls, step.hold
        assert all(running)
        places = [run.ends, *running, *(call.members for call in held)]
        assert Counter(member for place in places for member in place) == Counter(members)
    assert not held
    return run


def random_case(chance):
    tenants, bad_share = "abcd"[: chance.randint(1, 4)], chance.choice((0, 0.03, 0.3, 1))
    members = [
        Member(
            chance.choice(tenants),
            chance.choice((*RETRIED, Cause.TIMEOUT)) if chance.random() < bad_share else None,
        )
        for _ in range(chance.choice((2, 3, 8, 9, chance.randint(2, 70))))
    ]
    return members, Upstream(
        max_size=chance.choice((math.inf, math.inf, 1, 5, 16)),
        always=chance.choice((*[None] * 12, *RETRIED, Cause.TIMEOUT)),
        merged=chance.choice((None, None, None, Cause.UNUSABLE)),
        refuses_option=chance.random() < 0.2,
        throttled=frozenset(chance.sample(range(20), chance.choice((0, 0, 3)))),
    )


@pytest.mark.parametrize("first_seed", range(0, 2000, 500))
def test_every_member_ends_once_and_fairly_whatever_the_upstream_does(first_seed):
    for seed in range(first_seed, first_seed + 500):
        chance = random.Random(seed)
        members, upstream = random_case(chance)
        options = {"streams": chance.random() < 0.2, "hang_ups": chance.choice((0, 0, 0.1))}
        run = drive(members, upstream, chance, **options)
        # A full binary tree, and one call without the option.
        assert len(run.calls) <= 2 * len(members), seed
        alone = Counter(call[0] for call, cause in run.calls if len(call) == 1)
        assert set(alone.values()) <= {1}, seed
        probes = [call for call, cause in run.calls if len(call) == 1 and cause not in THROTTLED]
        is_outage = len(probes) >= 3 and all(cause for _, cause in run.calls)
        for member, how in run.ends.items():
            last, cause = [each for each in run.calls if member in each[0]][-1]
            assert (how == "answered") == (cause is None), seed
            assert how == "left" or (how == "requeued") == (cause in THROTTLED), seed
            if how == "failed" and len(last) > 1:
                is_silent = sum(each is Cause.TIMEOUT for _, each in run.calls) > 1
                assert all(each for _, each in run.calls), seed
                assert (is_outage and cause is Cause.OUTAGE) or is_silent, seed


@pytest.mark.parametrize("fault", RETRIED)
def test_one_bad_input_costs_calls_in_proportion_to_the_log_of_the_batch(fault):
    for position in range(64):
        members = [Member(fault=fault if at == position else None) for at in range(64)]
        run = drive(members, Upstream(), random.Random(position))
        assert [m for m, how in run.ends.items() if how != "answered"] == [members[position]]
        assert len(run.calls) <= 2 * 6 + 4


@pytest.mark.parametrize(
    ("cause", "max_calls"),
    [(Cause.CONTENT, 67), (Cause.SERVER, 65), (Cause.OUTAGE, 4), (Cause.FINAL, 1)],
)
def test_a_failure_that_is_everyones_is_not_multiplied(cause, max_calls):
    run = drive([Member() for _ in range(64)], Upstream(always=cause), random.Random(0))
    assert set(run.ends.values()) == {"failed"}
    assert len(run.calls) <= max_calls


def test_one_tenants_bad_inputs_do_not_pass_for_an_outage():
    members = [*(Member("a", Cause.OUTAGE) for _ in range(30)), Member("b"), Member("b")]
    run = drive(members, Upstream(), random.Random(0))
    assert [run.ends[member] for member in members] == ["failed"] * 30 + ["answered"] * 2


def test_probes_that_get_429_do_not_confirm_an_outage():
    members = [Member() for _ in range(20)]
    upstream = Upstream(merged=Cause.OUTAGE, throttled=frozenset({1, 2, 3}))
    run = drive(members, upstream, random.Random(0))
    assert Counter(run.ends.values()) == {"requeued": 3, "answered": 17}


@pytest.mark.parametrize(("cause", "streams"), [(Cause.UNUSABLE, False), (Cause.CONTENT, True)])
def test_streams_and_members_of_an_unusable_response_all_go_alone_at_once(cause, streams):
    members = [Member() for _ in range(5)]
    failed = FailedCall(members, Failure(cause, Response(500)))
    assert next_step([failed], History(5, streams)).calls == [[member] for member in members]


def test_a_refused_option_costs_one_more_call_and_keeps_the_batch_whole():
    members = [Member() for _ in range(20)]
    run = drive(members, Upstream(refuses_option=True), random.Random(0))
    assert run.calls == [(members, Cause.OPTION), (members, None)]


@pytest.mark.parametrize(
    ("pause_ms", "time_left_ms", "requeues", "waits"),
    [(100, 101, 0, True), (100, 100, 0, False), (0, 1000, 8, True), (0, 1000, 9, False)],
)
def test_a_429_is_waited_out_within_the_deadline_and_not_for_ever(
    pause_ms, time_left_ms, requeues, waits
):
    assert may_requeue(pause_ms, time_left_ms, requeues) is waits


def test_other_tenants_are_clear_of_a_bad_input_after_one_retry():
    members = [Member("good") for _ in range(40)]
    members[7:7] = [Member("bad", Cause.CONTENT), Member("bad")]
    run = drive(members, Upstream(), random.Random(0))
    assert [len(call) for call, _ in run.calls if members[0] in call] == [42, 40]


@pytest.mark.parametrize("size", [2, 9, 256])
def test_a_silent_upstream_costs_each_member_one_further_call(size):
    members = [Member("ab"[at % 2]) for at in range(size)]
    run = drive(members, Upstream(always=Cause.TIMEOUT), random.Random(size))
    assert set(Counter(member for call, _ in run.calls for member in call).values()) == {2}
