"""Keeps a store of each kind at today's schema version, for later releases to open.

    .venv/bin/python -m pytest -m "" tests/jobs/released/write.py

A real gateway writes each one, and it is copied while that runs, as a crash would leave it.
A store that exists is left alone. To write one again before its version is released, delete its
folder first.
"""

import asyncio
import gzip
import json
import re
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from gateway.jobs.store import schema
from tests.jobs.released import work
from tests.support.jobs import file_of
from tests.support.waiting import spawn, until


async def add_work(start, upstream):
    """Returns the calls that are still open."""

    async def hangs_if_slow(call):
        if call.items[0].startswith(("slow", "never")):
            await asyncio.Event().wait()
        return await upstream.answer_ordinary(call)

    keyed = await start(work.KEYED_TENANT, upstream_api_key="held")
    await keyed.client(work.TENANT_KEY).upload(file_of(["a tenant's"]))
    await keyed.gateway.stop()
    upstream.behave, upstream.holds_batches = hangs_if_slow, True
    replica = await start(work.config_for(upstream), work.ENVIRON, defer_wait_s=0)
    client = replica.client()

    def submit(name, **fields):
        return client.submit(file_of(work.TEXTS[name], **fields), metadata={"name": name})

    def defer(text):
        return replica.chat(text, work.DEFERRED[text], mode="deferred")

    for name in ("completed", "invalid"):
        await client.ended(await submit(name))
    await client.ended(await client.batches.cancel(await started(client, submit("cancelled"))))
    upstream.hold()
    [abandoned] = spawn(defer("undelivered"))
    await until(lambda: "undelivered" in upstream.items)
    abandoned.cancel()
    await until(lambda: not replica.jobs.deferred.callers)
    upstream.release()
    await submit("at the provider", **work.HOSTED)
    await submit("half run")
    calls = spawn(defer("deferred at the provider"), defer("slow deferred"))

    def has_settled():
        seen = replica.jobs.overview
        waiting = seen.lines_waiting, seen.requests_waiting, seen.provider_batches
        return waiting == (6, 2, {"running": 2}) and "slow deferred" in upstream.items

    await until(has_settled)
    # So that it validates nothing more.
    replica.jobs.worker.is_draining = True
    await submit("validating")
    return calls


async def started(client, submitting):
    batch = await submitting

    async def has_started():
        return (await client.batches.retrieve(batch.id)).in_progress_at

    await until(has_started)
    return batch.id


def copy_of(location, request, tmp_path):
    if location.startswith("postgresql:"):
        dump = request.getfixturevalue("postgres").dump(location)
        # Older releases of psql do not know these commands.
        return re.sub(rb"(?m)^\\(un)?restrict .*\n", b"", dump)
    copy = tmp_path / "copy.db"
    with closing(sqlite3.connect(location)) as source, closing(sqlite3.connect(copy)) as target:
        source.backup(target)
    return copy.read_bytes()


async def test_write(start, upstream, location, request, tmp_path):
    kind = "postgres" if location.startswith("postgresql:") else "sqlite"
    folder = Path(__file__).parent / f"{schema.VERSION}-{kind}"
    if folder.exists():
        pytest.skip("a kept store is never replaced")
    calls = await add_work(start, upstream)
    content = copy_of(location, request, tmp_path)
    provider = {
        "batches": [
            {"id": each.id, "endpoint": each.endpoint, "bodies": each.bodies, "order": each.order}
            for each in upstream.batches
        ],
        "files": [shown for shown, _ in upstream.files.values()],
    }
    folder.mkdir()
    name = "store.sql.gz" if kind == "postgres" else "store.db.gz"
    (folder / name).write_bytes(gzip.compress(content))
    moment = {"time": time.time(), "provider": provider}
    (folder / "moment.json").write_text(json.dumps(moment, indent=2) + "\n")
    for call in calls:
        call.cancel()
