"""The contract for provider batches, on each kind of store."""

import pytest

from gateway.jobs.records import DAY_S, Stage
from gateway.jobs.store import batches, workers
from gateway.jobs.store import provider_batches as stored
from gateway.jobs.store.provider_batches import Retry
from gateway.jobs.store.transaction import Unavailable
from tests.jobs.store.steps import ROOMY, claim, create, new_lines, placed, started


async def claim_due(store, worker_id=1):
    await store.write(workers.enrol, worker_id)
    return [due.batch for due in await store.write(stored.claim_due, worker_id, [], 100)]


async def sizes(store, claimed):
    return sorted([(await store.read(stored.held, batch.id))[0] for batch in claimed])


@pytest.mark.parametrize("limit", [{"lines": 4}, {"bytes": 45}, {"items": 12}])
async def test_lines_fill_as_many_batches_as_each_limit_needs(store, limit):
    await started(store, new_lines(10, placed(ROOMY._replace(**limit), size=10, items=3)))
    assert await sizes(store, await claim_due(store)) == [2, 4, 4]


async def test_only_lines_with_one_destination_share_a_batch(store):
    others = ({}, {"model": "n"}, {"tenant": "red"}, {"headers": '[["a","b"]]'}, {"upstream": "u"})
    await started(store, [line for each in others for line in new_lines(2, placed(**each))])
    assert await sizes(store, await claim_due(store)) == [2] * 5


async def test_a_batch_waits_for_its_jobs_validation(store):
    job_id = (await create(store)).job_id
    await store.write(batches.add_lines, job_id, 0, new_lines(2, placed(job_id=job_id)))
    assert await claim_due(store) == []
    await store.write(batches.end_validation, job_id, None)
    assert len(await claim_due(store)) == 1


async def test_a_tenants_quota_spreads_its_batches_even_when_they_end_at_once(store, clock):
    await started(store, new_lines(9, placed(quota_s=14, tenant="red")))
    [first] = await claim_due(store)
    assert await sizes(store, [first]) == [5]
    first.token = "submitted"
    await store.write(stored.delete, 1, first)
    await started(store, new_lines(2, placed(quota_s=14, tenant="red")))
    clock.now += 69
    assert await claim_due(store) == []
    clock.now += 2
    assert await sizes(store, await claim_due(store)) == [0, 5]


async def test_another_worker_goes_on_from_the_stored_stage_and_the_first_is_locked_out(
    store, clock
):
    await started(store, new_lines(1, placed()))
    [batch] = await claim_due(store)
    batch.stage, batch.token, batch.remote_file = Stage.CREATING, "token", "file-1"
    await store.write(stored.save, 1, batch)
    assert await claim_due(store, 2) == []
    clock.now += workers.LEASE_S + 1
    await store.write(workers.retire_dead)
    assert await claim_due(store, 2) == [batch]
    with pytest.raises(Unavailable):
        await store.write(stored.save, 1, batch)


async def test_a_retry_deals_the_lines_out_after_its_delay(store, clock):
    job = await started(store, new_lines(7, placed()))
    [batch] = await claim_due(store)
    await store.write(stored.hand_to_new, 1, batch, Retry(30, parts=3))
    await store.write(stored.delete, 1, batch)
    assert (await claim_due(store), await claim(store, job)) == ([], None)
    clock.now += 31
    parts = await claim_due(store)
    assert (await sizes(store, parts), {each.failures for each in parts}) == ([1, 3, 3], {1})
    assert await store.write(stored.hand_to_queue, 1, parts[0]) == len(await claim(store, job))


async def test_the_providers_ids_outlast_their_batch(store, clock):
    await started(store, new_lines(1, placed()))
    [batch] = await claim_due(store)
    batch.remote_file, batch.remote_id, batch.remote_results = "in", "batch", "out err"
    await store.write(stored.delete, 1, batch)
    asked = ["in", "batch", "out", "err", "other", "", "\0"]
    for passed_s, known in ((30 * DAY_S, set(asked[:4])), (8 * DAY_S, set())):
        clock.now += passed_s
        await store.write(stored.forget_old)
        assert await store.read(stored.known_among, asked) == known
