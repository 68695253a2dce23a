"""The contract for files and the size bound, on each kind of store."""

import os
from contextlib import nullcontext

import pytest

from gateway.errors import Code, GatewayError
from gateway.jobs.records import Owner
from gateway.jobs.store import batches, files, outcomes, space
from gateway.jobs.store.files import CHUNK_BYTES, Page
from gateway.jobs.store.transaction import Full
from tests.jobs.store.steps import (
    BLUE,
    MAX_BYTES,
    RED,
    claim,
    count_rows,
    create,
    current,
    download,
    echoed,
    exhaust,
    new_lines,
    started,
    upload,
)


async def is_gone(store, file, owner=RED):
    with pytest.raises(GatewayError) as refused:
        await store.read(files.find, owner, file.public_id)
    return refused.value.code is Code.not_found


@pytest.mark.parametrize("size", [0, 1, CHUNK_BYTES, 3 * CHUNK_BYTES + 7])
async def test_a_file_comes_back_byte_for_byte_and_only_to_its_owner(store, size):
    content = os.urandom(size)
    file = await upload(store, content)
    assert await download(store, file.public_id) == content
    assert await is_gone(store, file, BLUE)
    assert await store.read(files.page_of, BLUE, "", Page(10)) == []


async def test_an_unfinished_upload_is_unseen_and_then_removed(store, clock):
    file_id = await store.write(files.begin_upload, RED, 0)
    await store.write(files.continue_upload, file_id, b"half")
    await exhaust(store, files.purge)
    assert await store.read(files.page_of, RED, "", Page(10)) == []
    assert await store.read(count_rows, "chunks") == 1
    clock.now += 601
    await exhaust(store, files.purge)
    assert await store.read(count_rows, "files", "chunks", "tenants") == 0


async def test_a_file_expires(store, clock):
    file = await upload(store, ttl_s=3600)
    clock.now += 3599
    assert await download(store, file.public_id)
    clock.now += 2
    assert await is_gone(store, file)
    await exhaust(store, files.purge)
    assert await store.read(count_rows, "files", "chunks", "tenants") == 0


async def test_paging_goes_on_after_a_file_that_was_deleted(store):
    made = [await upload(store) for _ in range(5)]
    await store.write(files.delete, RED, made[2].public_id)
    await exhaust(store, files.purge)
    after = made[2].public_id
    assert await store.read(files.page_of, RED, "batch", Page(9, after)) == made[1::-1]
    assert await store.read(files.page_of, RED, "", Page(9, after, True)) == made[3:]
    assert await store.read(files.page_of, RED, "batch_output", Page(9)) == []


async def test_a_deleted_file_lasts_until_its_batch_has_been_validated(store):
    batch = await create(store, content=b"its lines")
    await store.write(files.delete, RED, batch.input_file)
    await exhaust(store, files.purge)
    validation = await store.write(batches.claim_validation, 1)
    assert await store.read(files.content, validation.file_id, 0) == b"its lines"
    await store.write(batches.end_validation, batch.job_id, None)
    await exhaust(store, files.purge)
    assert await store.read(count_rows, "chunks") == 0


async def test_a_tenant_gets_half_and_deleting_makes_room_at_once(store):
    large = bytes(MAX_BYTES * 2 // 5)
    first = await upload(store, large)
    with pytest.raises(Full, match="more than half"):
        await upload(store, large)
    await upload(store, large, BLUE)
    with pytest.raises(Full, match="more than all"):
        await upload(store, large, Owner("green's digest", "green"))
    await store.write(files.delete, RED, first.public_id)
    await upload(store, large)


async def test_a_full_store_refuses_batches_but_keeps_the_results_of_accepted_ones(store):
    batch = await started(store, new_lines(1))
    [outcome] = echoed(await claim(store, batch))
    outcome.body = b'"%s"' % (b"x" * MAX_BYTES)
    await store.write(outcomes.finish, [outcome])
    assert outcome.body in await download(store, (await current(store, batch)).output_file)
    assert await store.read(space.held_bytes) > MAX_BYTES
    with pytest.raises(Full):
        await create(store)


async def test_a_tenant_within_its_half_waits_only_when_the_store_holds_twice_its_bound(store):
    await upload(store, owner=BLUE)
    for red_waits, blue_waits in ((False, False), (True, False), (True, True)):
        await store.write(space.charge, RED.tenant, MAX_BYTES * 3 // 4)
        assert await store.read(space.is_overrun, RED.tenant) == red_waits
        assert await store.read(space.is_overrun, BLUE.tenant) == blue_waits
        with pytest.raises(Full) if blue_waits else nullcontext():
            await upload(store, owner=BLUE)
