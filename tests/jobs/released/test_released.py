"""Every store that a release has written still opens, and its work is finished."""

import asyncio
import gzip
import json
import time
from functools import partial
from pathlib import Path

import pytest

from gateway.jobs import engine
from gateway.jobs.store import schema, workers
from gateway.jobs.store.database import Store
from tests.jobs.released import work
from tests.support.batch_api import SimulatedBatch
from tests.support.jobs import file_of
from tests.support.replica import chat_all
from tests.support.waiting import until


@pytest.fixture(params=range(1, schema.VERSION + 1))
def kept(request, location, upstream, monkeypatch):
    """Puts back a version's store, the provider's side of its work, and the time."""
    is_postgres = location.startswith("postgresql:")
    folder = Path(__file__).parent / f"{request.param}-{'postgres' if is_postgres else 'sqlite'}"
    assert folder.exists(), "each version of the schema needs a kept store: see write.py"
    [packed] = folder.glob("store.*.gz")
    content = gzip.decompress(packed.read_bytes())
    if is_postgres:
        request.getfixturevalue("postgres").restore(location, content)
    else:
        Path(location).write_bytes(content)
    moment = json.loads((folder / "moment.json").read_text())
    upstream.batches += [SimulatedBatch(**each) for each in moment["provider"]["batches"]]
    upstream.files |= {shown["id"]: (shown, b"") for shown in moment["provider"]["files"]}
    # Late enough that the lease of the gateway that wrote it has run out.
    offset_s = moment["time"] + 2 * workers.LEASE_S - time.time()
    monkeypatch.setattr(engine, "Store", partial(Store, clock=lambda: time.time() + offset_s))
    monkeypatch.setattr(engine, "_HEARTBEAT_S", 0.1)


@pytest.mark.usefixtures("kept", "quick_polls")
async def test_its_work_is_finished_and_nothing_that_was_paid_for_is_repeated(start, upstream):
    replica = await start(work.config_for(upstream), work.ENVIRON)
    client = replica.client()
    batches = {batch.metadata["name"]: batch async for batch in client.batches.list()}
    assert batches.keys() == work.TEXTS.keys()
    for name, batch in batches.items():
        fields = work.HOSTED if name == "at the provider" else {}
        content = await client.files.content(batch.input_file_id)
        assert content.content == file_of(work.TEXTS[name], **fields)

    async def errors_of(name, status="completed"):
        return await client.results(batches[name], work.TEXTS[name], status)

    assert (await errors_of("completed")).keys() == {"poison"}
    assert (await errors_of("cancelled", "cancelled")).keys() == {*work.TEXTS["cancelled"]}
    assert (batches["invalid"].status, batches["invalid"].errors.data[0].line) == ("failed", 2)
    for name in ("at the provider", "half run", "validating"):
        assert not await errors_of(name)
    await asyncio.gather(
        *(chat_all(replica, [x], fields, mode="deferred") for x, fields in work.DEFERRED.items())
    )
    assert sorted(upstream.half_price) == ["batched 1", "batched 2", "deferred at the provider"]
    assert sorted(upstream.items) == ["slow 1", "slow 2", "slow deferred", "unread 1", "unread 2"]
    await until(lambda: not upstream.files)
    assert not (await replica.client("another key").files.list()).data
    assert not await client.run(["new work"])


@pytest.mark.usefixtures("kept")
async def test_a_tenant_with_a_key_still_owns_its_file(start):
    client = (await start(work.KEYED_TENANT, upstream_api_key="held")).client(work.TENANT_KEY)
    [file] = (await client.files.list()).data
    assert (await client.files.content(file.id)).content == file_of(["a tenant's"])
