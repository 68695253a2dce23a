"""Starting, dying, a store that is away, and what operators are shown."""

import asyncio
import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import openai
import pytest

from gateway.config.settings import SettingError
from gateway.jobs import engine
from gateway.jobs.store import workers
from tests.support.jobs import Client, file_of
from tests.support.replica import chat_all, inputs
from tests.support.valkey import free_port, is_listening
from tests.support.waiting import spawn, until
from tests.support.watching import Scrape, fetch


async def test_a_providers_batch_api_needs_a_held_key(launch, tmp_path, second):
    store = {"job_store": tmp_path / "jobs.db"}
    named = f'[upstreams.other]\nurl = "{second.url}"\nkind = "anthropic"\n'
    for config, settings in ((None, {"upstream_kind": "openai"}), (named, {})):
        with pytest.raises(SettingError, match="BATCHGATE_UPSTREAM_API_KEY"):
            await launch(config, **store, **settings)
    await launch(named + 'batch_api = "off"', upstream_kind="openai", batch_api="off", **store)


async def test_a_newer_store_stops_the_start(launch, tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.db")) as database:
        database.executescript(
            "CREATE TABLE store_info (version); INSERT INTO store_info VALUES (99)"
        )
    with pytest.raises(SettingError, match="BATCHGATE_JOB_STORE cannot be used: a newer release"):
        await launch(job_store=tmp_path / "jobs.db")


async def test_without_a_store_nothing_is_served_or_deferred(launch, upstream):
    for config, settings in ((None, {"defer": "all"}), ('[tenants.a]\ndefer = "low"', {})):
        with pytest.raises(SettingError, match="needs BATCHGATE_JOB_STORE"):
            await launch(config, **settings)
    replica = await launch()
    assert (await replica.chat("a", mode="deferred")).error == (400, "invalid_header")
    assert (await replica.chat("a")).mode == (await replica.send("/v1/files", method="GET")).mode
    assert len(upstream.batch_calls) == 1
    assert json.loads(await fetch(replica, "/stats"))["jobs"] is None


async def test_stats_and_metrics_show_each_batchs_progress(start, upstream):
    upstream.hold()
    replica = await start("[tenants.red]")
    client = replica.client(default_headers={"X-Batchgate-Tenant": "red"})
    batch = await client.submit(file_of(["a", "b", "poison"]), metadata={"private": "words"})

    async def shown(status):
        await until(lambda: [x for x in replica.jobs.overview.batches if x.status == status])
        text = await fetch(replica, "/stats")
        assert "words" not in text
        return json.loads(text)["jobs"]

    jobs = await shown("in_progress")
    assert (jobs["lines_waiting"], jobs["open_batches"], jobs["store"]["up"]) == (3, 1, True)
    seen = Scrape([await fetch(replica, "/metrics")])
    assert (seen.total("job_lines_waiting"), seen.total("job_store_up")) == (3, 1)
    upstream.release()
    [row] = (await shown("completed"))["batches"]
    wanted = {"id": batch.id, "tenant": "red", "total": 3, "completed": 2, "failed": 1}
    assert wanted.items() <= row.items()


async def test_kill_9_repeats_only_calls_in_flight(start, upstream, location, http, monkeypatch):
    async def hangs_after_20(call):
        if len(upstream.calls) > 20:
            await asyncio.Event().wait()

    port, texts, upstream.behave = free_port(), inputs(100), hangs_after_20
    flags = ["--upstream-url", upstream.url, "--job-store", location, "--max-in-flight", "2"]
    flags += ["--listen", f"127.0.0.1:{port}", "--admin-listen", "127.0.0.1:0"]
    doomed = subprocess.Popen([sys.executable, "-m", "gateway", *flags], stderr=subprocess.DEVNULL)
    client = Client(f"http://127.0.0.1:{port}", "sk-a")
    try:
        await until(lambda: is_listening(port), 60)
        batch = await client.submit(file_of(texts))

        async def has_stored_20():
            return (await client.batches.retrieve(batch.id)).request_counts.completed == 20

        await until(has_stored_20)
        asked = {"model": "m", "messages": [{"role": "user", "content": "deferred"}]}
        options = {"extra_headers": {"X-Batchgate-Mode": "deferred"}}
        [lost] = spawn(client.sdk.chat.completions.create(**asked, **options))
        survivor = await start(max_in_flight=2)
        await until(lambda: survivor.jobs.overview.requests_waiting)
    finally:
        doomed.kill()
        doomed.wait()
    with pytest.raises(openai.APIConnectionError):
        await lost
    await client.sdk.close()
    await survivor.gateway.stop()
    # In place of the wait for the lease to run out.
    monkeypatch.setattr(workers, "LEASE_S", 1)
    monkeypatch.setattr(engine, "_HEARTBEAT_S", 0.2)
    upstream.behave, heir = None, (await start()).client()
    await heir.sdk.chat.completions.create(**asked, **options)
    assert not await heir.results(batch, texts)
    repeated = [text for text in set(upstream.items) if upstream.items.count(text) > 1]
    assert len(repeated) <= 4 and not set(repeated) & set(upstream.items[:20])


@pytest.mark.postgres
async def test_an_outage_of_the_store_spares_live_traffic_and_repeats_nothing(
    launch, upstream, postgres
):
    url, texts = postgres.new_database(), inputs(200)
    replica = await launch(job_store=url, defer="low")
    client = Client(replica.url, "sk-a")
    upstream.hold()
    batch = await client.submit(file_of(texts))
    await until(lambda: upstream.calls)
    await asyncio.to_thread(postgres.crash)
    try:
        upstream.release()
        late = await launch(job_store=url)
        for each in (replica, late):
            await chat_all(each, ["live"], priority="low")
            refused = await each.chat("asked", mode="deferred")
            assert refused.error == (503, "store_unavailable")
            assert (await each.send("/v1/batches", method="GET")).headers["Retry-After"] == "1"
            assert each.gateway.healthy
    finally:
        await asyncio.to_thread(postgres.start)
    await until(lambda: len(upstream.calls) == 202 and not replica.gateway.jobs.problem)
    await asyncio.sleep(0.6)
    assert not await client.results(batch, texts)
    assert sorted(upstream.items) == [*texts, "live", "live"]
    await client.sdk.close()
