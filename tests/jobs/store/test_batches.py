"""The contract for batches, their lines and leases, on each kind of store."""

import asyncio

from gateway.batching.usage import Usage
from gateway.jobs.records import DAY_S, RETENTION_S, Ended, NewLine, Problem, Status, Via
from gateway.jobs.store import batches, files, lines, outcomes, workers
from gateway.jobs.store.database import Store
from gateway.jobs.store.overview import overview
from tests.jobs.store.steps import (
    BLUE,
    MAX_BYTES,
    RED,
    claim,
    count_rows,
    create,
    current,
    echoed,
    exhaust,
    new_lines,
    placed,
    rows,
    started,
)

EVERYTHING = ("jobs", "batches", "lines", "bodies", "files", "chunks", "tenants")


async def test_results_appear_with_the_final_status_and_all_is_forgotten_in_time(store, clock):
    batch = await started(store, new_lines(3))
    first, *rest = echoed(await claim(store, batch))
    first.status, rest[0].usage = 400, Usage(7, 2, 3)
    await store.write(outcomes.finish, rest)
    seen = await current(store, batch)
    assert (seen.status, seen.completed, seen.output_file) == ("in_progress", 2, None)
    assert (await store.read(overview)).lines_waiting == 1
    finished = await store.write(outcomes.finish, [first])
    assert finished.counts == {Ended("red", Via.QUEUE, Status.FAILED): 1}
    seen = await current(store, batch)
    assert (seen.status, seen.total, seen.completed, seen.failed) == ("completed", 3, 2, 1)
    assert (seen.input_tokens, seen.output_tokens, seen.cached_tokens) == (7, 2, 3)
    good = await rows(store, seen.output_file)
    assert {name: row["response"]["body"]["n"] for name, row in good.items()} == {"1": 1, "2": 2}
    assert (await rows(store, seen.error_file))["0"]["response"]["status_code"] == 400
    assert await store.read(count_rows, "lines", "bodies") == 0
    clock.now += RETENTION_S + 1
    await store.write(batches.forget_old)
    await exhaust(store, files.purge)
    assert await store.read(count_rows, *EVERYTHING) == 0


async def test_lines_are_claimed_in_their_order_and_within_both_bounds(store):
    batch = await started(store, [NewLine(b"%010d" % n, b'"%d"' % n, -n) for n in range(9)])
    assert [int(line.body) for line in await claim(store, batch, count=3)] == [8, 7, 6]
    assert [int(line.body) for line in await claim(store, batch, max_bytes=25)] == [5, 4]
    assert len(await claim(store, batch, max_bytes=1)) == 1
    assert await store.write(lines.claim, 1, batch.job_id, 9, 1, 9) == []
    assert len(await claim(store, batch)) == 3
    assert await claim(store, batch) is None


async def test_replicas_that_claim_at_once_never_share_a_line(store, location):
    batch = await started(store, new_lines(600))
    others = [Store(location, MAX_BYTES) for _ in range(3)]

    async def take_all(own, worker_id):
        taken = []
        while claimed := await claim(own, batch, worker_id, 20):
            taken += claimed
            await own.write(outcomes.finish, echoed(claimed))
        await own.close()
        return taken

    taken = await asyncio.gather(*(take_all(each, n) for n, each in enumerate(others, 1)))
    assert sum(map(len, taken)) == len(set().union(*taken)) == 600
    assert len(await rows(store, (await current(store, batch)).output_file)) == 600


async def test_a_dead_workers_lines_are_freed_and_only_the_first_result_counts(store, clock):
    batch = await started(store, new_lines(4))
    dead, alive = await claim(store, batch, 1, 2), await claim(store, batch, 2, 2)
    for _ in range(2):
        assert await claim(store, batch, 2) is None
        clock.now += workers.LEASE_S * 0.6
        await store.write(workers.renew, 2)
        await store.write(workers.retire_dead)
    assert await claim(store, batch, 2) == dead
    await store.write(outcomes.finish, echoed(dead))
    late = await store.write(outcomes.finish, echoed(dead, 500) + echoed(alive))
    assert late.counts.total() == 2
    seen = await current(store, batch)
    assert (seen.status, seen.completed, seen.error_file) == ("completed", 4, None)


async def test_validation_is_resumed_and_nothing_runs_before_its_end(store, clock):
    batch, new = await create(store), new_lines(5)
    await store.write(workers.enrol, 1)
    assert (await store.write(batches.claim_validation, 1)).added == 0
    assert await store.write(batches.add_lines, batch.job_id, 0, new[:2])
    assert await store.write(batches.claim_validation, 2) is None
    assert await store.read(lines.jobs_to_run) == []
    clock.now += workers.LEASE_S + 1
    await store.write(workers.retire_dead)
    assert (await store.write(batches.claim_validation, 2)).added == 2
    assert await store.write(batches.add_lines, batch.job_id, 2, new[2:])
    assert not await store.write(batches.add_lines, batch.job_id, 2, new[2:])
    await store.write(batches.end_validation, batch.job_id, None)
    assert [job.id for job in await store.read(lines.jobs_to_run)] == [batch.job_id]
    assert len(await claim(store, batch)) == 5


async def test_a_bad_file_leaves_no_lines_and_no_results(store):
    batch = await create(store)
    await store.write(batches.add_lines, batch.job_id, 0, new_lines(2) + new_lines(2, placed()))
    await store.write(batches.end_validation, batch.job_id, Problem("invalid_json_line", "Bad", 5))
    assert await claim(store, batch) is None
    await exhaust(store, outcomes.wind_up)
    seen = await current(store, batch)
    assert (seen.status, seen.total, seen.error_file) == ("failed", 0, None)
    assert await store.read(count_rows, "lines", "bodies") == 0


async def test_a_cancelled_batch_waits_for_claimed_lines_and_names_the_rest(store):
    batch = await started(store, new_lines(2500))
    out = await claim(store, batch, count=3)
    assert (await store.write(batches.cancel, RED, batch.public_id)).shown_status == "cancelling"
    assert await claim(store, batch) is None
    await exhaust(store, outcomes.wind_up)
    await store.write(lines.release, 1, [line.id for line in out[:2]])
    await exhaust(store, outcomes.wind_up)
    assert (await current(store, batch)).shown_status == "cancelling"
    await store.write(outcomes.finish, echoed(out[:2]))
    seen = await store.write(batches.cancel, RED, batch.public_id)
    bad = await rows(store, seen.error_file)
    assert (seen.status, seen.completed, seen.failed, len(bad)) == ("cancelled", 2, 2498, 2498)
    assert {row["error"]["code"] for row in bad.values()} == {"batch_cancelled"}


async def test_a_batch_that_is_cancelled_while_validating_still_names_every_line(store):
    batch = await create(store)
    await store.write(batches.cancel, RED, batch.public_id)
    await exhaust(store, outcomes.wind_up)
    await store.write(batches.add_lines, batch.job_id, 0, new_lines(3))
    await store.write(batches.end_validation, batch.job_id, None)
    await exhaust(store, outcomes.wind_up)
    seen = await current(store, batch)
    assert (seen.status, list(await rows(store, seen.error_file))) == ("cancelled", ["0", "1", "2"])


async def test_a_batch_expires_even_if_its_provider_never_answers(store, clock):
    batch = await started(store, new_lines(2, placed()))
    for passed_s, status in ((DAY_S - 9, "in_progress"), (10, "finalizing"), (1801, "expired")):
        clock.now += passed_s
        await store.write(batches.expire)
        await exhaust(store, outcomes.wind_up)
        seen = await current(store, batch)
        assert seen.shown_status == status
    bad = await rows(store, seen.error_file)
    assert [row["error"]["code"] for row in bad.values()] == ["batch_expired"] * 2


async def test_one_tenants_many_batches_do_not_keep_anothers_waiting(store):
    for owner in [RED] * 12 + [BLUE]:
        await started(store, new_lines(1), owner)
    tenants = [job.template.tenant for job in await store.read(lines.jobs_to_run)]
    assert tenants == ["red", "blue", *["red"] * 7]
    for owner in (RED, RED, BLUE):
        await create(store, owner)
    assert (await store.write(batches.claim_validation, 1)).job.template.tenant == "blue"
