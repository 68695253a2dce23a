"""Opening a store, its schema's version, and transactions that fail."""

import asyncio
import os
import sqlite3
import threading
from contextlib import closing

import pytest

from gateway.jobs.store import files, schema, space
from gateway.jobs.store.database import Store
from gateway.jobs.store.transaction import Full, Unavailable, Unusable
from tests.jobs.store.steps import MAX_BYTES, RED, count_rows, download, upload


def set_version(tx, version):
    tx.run("UPDATE store_info SET version = ?", version)


async def refusal_to_open(location):
    store = Store(str(location), MAX_BYTES)
    with pytest.raises(Unavailable) as refused:
        await store.read(space.held_bytes)
    await store.close()
    return refused.value


async def test_replicas_may_start_on_an_empty_store_at_once(location):
    stores = [Store(location, MAX_BYTES) for _ in range(4)]
    made = await asyncio.gather(*map(upload, stores))
    assert len({file.id for file in made}) == 4
    await asyncio.gather(*(store.close() for store in stores))


async def test_a_newer_schema_is_refused_even_by_a_replica_that_is_running(store, location):
    await store.write(set_version, schema.VERSION + 1)
    with pytest.raises(Unusable):
        await upload(store)
    assert "a newer release wrote it" in (await refusal_to_open(location)).cause


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("CREATE TABLE store_info (version); INSERT INTO store_info VALUES (99)", "newer release"),
        ("CREATE TABLE customers (name)", "not batchgate's"),
    ],
)
async def test_a_file_that_is_refused_is_left_untouched(tmp_path, script, cause):
    with closing(sqlite3.connect(path := tmp_path / "jobs.db")) as database:
        database.executescript(script)
    before = path.read_bytes()
    assert cause in (await refusal_to_open(path)).cause
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, ["jobs.db"])


async def test_a_path_that_cannot_be_a_store_says_why(tmp_path):
    (tmp_path / "notes").write_text("These are notes. " * 100)
    for name, cause in (("notes", "not a database"), ("no/jobs.db", "No such"), (".", "open")):
        refusal = await refusal_to_open(tmp_path / name)
        assert isinstance(refusal, Unusable) and cause in refusal.cause


async def test_only_its_owner_may_read_the_file(tmp_path):
    store = Store(str(tmp_path / "jobs.db"), MAX_BYTES)
    await upload(store)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    await store.close()


async def test_a_transaction_that_fails_changes_nothing(store):
    def fail(tx):
        files.begin_upload(tx, RED, 0)
        raise KeyError

    with pytest.raises(KeyError):
        await store.write(fail)
    assert await store.read(count_rows, "files", "tenants") == 0


async def test_a_slow_write_holds_up_neither_the_loop_nor_reads(store):
    file, may_end = await upload(store), threading.Event()
    writing = asyncio.ensure_future(store.write(lambda tx: may_end.wait(10)))
    assert await download(store, file.public_id) == b"{}"
    may_end.set()
    assert await writing


async def test_a_full_disk_refuses_new_work_and_loses_none(tmp_path):
    store = Store(str(tmp_path / "jobs.db"), MAX_BYTES)
    file = await upload(store)
    await store.write(lambda tx: tx.run("PRAGMA max_page_count = 1"))
    with pytest.raises(Full, match="disk is full"):
        await upload(store, bytes(2**20))
    assert await download(store, file.public_id) == b"{}"
    await store.close()


@pytest.mark.postgres
async def test_a_restart_of_the_server_loses_nothing_and_needs_no_retry(postgres):
    store = Store(postgres.new_database(), MAX_BYTES)
    file = await upload(store)
    await postgres.restart()
    assert await download(store, file.public_id) == b"{}"
    await upload(store)
    await store.close()


@pytest.mark.postgres
async def test_a_failure_to_connect_shows_no_password(refusing):
    address = refusing.removeprefix("http://")
    for url in (f"postgresql://u:hunter2@{address}/d", f"postgresql://u:hunter2%zz@{address}/d"):
        assert "hunter2" not in (await refusal_to_open(url)).cause
