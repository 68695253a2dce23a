"""The contract for deferred requests, on each kind of store."""

import pytest

from gateway.jobs.records import DAY_S, NewLine, NewRequest, Stage, Template
from gateway.jobs.store import lines, outcomes, provider_batches, requests, workers
from gateway.jobs.store.requests import Departure, InDoubt, Timing
from gateway.jobs.store.transaction import Full
from tests.jobs.store.steps import MAX_BYTES, PATH, count_rows, echoed, placed

TIMING = Timing(wait_s=10, deadline_s=100)
EVERYTHING = ("jobs", "lines", "bodies", "requests", "answers", "tenants")


def asking(caller, body=b"{}", placement=None):
    line = NewLine(body, placement=placement)
    return NewRequest(caller, str(hash(body)), Template("red", PATH), line)


async def apply(store, *events, worker_id=1):
    await store.write(workers.enrol, worker_id)
    return await store.write(requests.apply, worker_id, TIMING, events)


async def answer_all(store, status=200):
    """Returns how many lines there were."""
    [job] = await store.read(lines.jobs_to_run)
    claimed = await store.write(lines.claim, 1, job.id, 100, 10**6, 10**6)
    await store.write(outcomes.finish, echoed(claimed, status))
    return len(claimed)


async def test_equal_requests_that_are_open_together_are_separate_and_leave_nothing(store):
    await apply(store, asking("a"), asking("b"), asking("b"))
    assert await answer_all(store) == 2
    assert set(await store.read(requests.answered_callers, 1)) == {"a", "b"}
    assert (await store.read(requests.answer_for, "a")).body == b"{}"
    await apply(store, Departure("a", True), Departure("b", True))
    await store.write(requests.forget_old)
    assert await store.read(count_rows, *EVERYTHING) == 0


async def test_abandoned_work_is_taken_once_and_only_by_an_equal_request(store):
    await apply(store, asking("a"), Departure("a", False), asking("other", b"[]"), asking("b"))
    assert await answer_all(store) == 2
    await apply(store, Departure("b", False), asking("c"), asking("d"))
    assert set(await store.read(requests.answered_callers, 1)) == {"other", "c"}
    assert await answer_all(store) == 1


async def test_an_undelivered_error_is_not_handed_to_a_rerun(store):
    await apply(store, asking("a"), Departure("a", False))
    await answer_all(store, 404)
    await apply(store, asking("b"))
    assert await store.read(requests.answer_for, "b") is None
    assert await answer_all(store) == 1


async def test_an_undelivered_answer_lasts_a_day(store, clock):
    await apply(store, asking("a"), Departure("a", False))
    await answer_all(store)
    clock.now += DAY_S - 5
    await store.write(requests.forget_old)
    assert await store.read(count_rows, "answers") == 1
    clock.now += 10
    await store.write(requests.forget_old)
    assert await store.read(count_rows, *EVERYTHING) == 0


async def test_an_equal_request_elsewhere_is_in_doubt_until_its_replica_lives_or_dies(store, clock):
    await apply(store, asking("a"))
    [doubt] = await apply(store, asking("b"), worker_id=2)
    assert isinstance(doubt, InDoubt)
    await store.write(workers.renew, 1)
    assert await apply(store, asking("b")._replace(doubted_at=doubt.since), worker_id=2) == [None]
    assert await store.read(count_rows, "lines") == 2
    clock.now += workers.LEASE_S + 1
    await store.write(workers.renew, 2)
    await store.write(workers.retire_dead)
    assert await apply(store, asking("c"), worker_id=2) == [None]
    assert await store.read(count_rows, "lines") == 2
    assert await store.read(requests.callers, 2) == {"b", "c"}


async def test_requests_gather_and_at_their_deadline_go_to_the_queue(store, clock):
    await apply(store, asking("a", b"1", placed()))
    clock.now += 9
    await apply(store, asking("b", b"2", placed()))
    assert await store.write(provider_batches.claim_due, 1, [], 9) == []
    clock.now += 2
    [due] = await store.write(provider_batches.claim_due, 1, [], 9)
    assert await store.read(provider_batches.held, due.batch.id) == (2, 2)
    assert not await store.write(requests.apply_deadlines)
    for still_needed in (True, False):
        clock.now += 90 if still_needed else 9
        assert await store.write(requests.apply_deadlines)
        assert await answer_all(store) == 1
        [due] = await store.write(provider_batches.claim_due, 1, [], 9)
        assert due.is_needed == still_needed


@pytest.mark.parametrize(("deadline_s", "notice_s"), [(DAY_S, 900), (100, 10)])
async def test_a_running_batch_is_given_up_in_time_to_collect_it(
    store, clock, deadline_s, notice_s
):
    await store.write(requests.apply, 1, Timing(0, deadline_s), [asking("a", b"1", placed())])
    [due] = await store.write(provider_batches.claim_due, 1, [], 9)
    due.batch.stage = Stage.RUNNING
    await store.write(provider_batches.put_back, 1, due.batch, deadline_s)
    for seconds, needed in ((deadline_s - notice_s - 1, []), (2, [False])):
        clock.now += seconds
        assert not await store.write(requests.apply_deadlines)
        claimed = await store.write(provider_batches.claim_due, 1, [], 9)
        assert [each.is_needed for each in claimed] == needed


async def test_a_request_that_does_not_fit_fails_no_other(store):
    results = await apply(store, asking("a", bytes(MAX_BYTES // 2)), asking("b"))
    assert [type(each) for each in results] == [Full, type(None)]
    assert await answer_all(store) == 1
