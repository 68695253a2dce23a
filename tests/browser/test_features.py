"""What the status page shows of pools, latency targets, the controller, audits and jobs."""

import asyncio

from tests.browser.test_page import assert_sound
from tests.pipeline.test_audits import AUDITED, SHORT, answering, chat_all
from tests.support.jobs import Client, file_of
from tests.support.replica import embed_all, inputs


async def test_a_pools_dead_endpoint_comes_first(launch, upstream, refusing, tab):
    replica = await launch(upstream_url=f"{upstream.url},{refusing}")
    await tab.visit(replica.admin)
    await tab.shows(".endpoint", "Not called yet")
    for text in inputs(8):
        await embed_all(replica, [text])
    dead = await tab.shows(".endpoint", "ejected for")
    assert refusing.removeprefix("http://") in dead and "Failing" in dead
    assert await tab.text("#state") == "Needs attention"
    await tab.keep_picture("pool")
    await assert_sound(tab, replica)


async def test_latency_targets_and_the_controller(launch, upstream, tab):
    upstream.behave = lambda _: asyncio.sleep(0.03)
    replica = await launch("[tenants.live]\nlatency_ms = 10\nrpm = 6000", max_in_flight=2)
    for text in inputs(4):
        await embed_all(replica, [text], tenant="live")
    await tab.visit(replica.admin)
    targets = await tab.shows("#targets", "make way for a target of 10 ms")
    assert "live 10 ms 0% 4" in " ".join(targets.split())
    limits = await tab.text("#limits")
    assert "0 of 2 slots in use" in limits and "6,000 requests a minute" in limits
    controller = await tab.text("#controller")
    assert "embeddings" in controller and "from 4 calls" in controller
    await assert_sound(tab, replica)


async def test_drift_that_audits_found(launch, upstream, tab):
    upstream.behave = answering(lambda: "other")
    replica = await launch(**AUDITED)
    await chat_all(replica, inputs(12), SHORT, tenant="support")
    await tab.visit(replica.admin)
    assert "support" in await tab.shows("#audits", "Drift: unmerged for")
    assert "Merging changed the answers of m for support" in await tab.text("#health")
    await tab.keep_picture("audits")
    await assert_sound(tab, replica)


async def test_a_jobs_progress(launch, upstream, tab, tmp_path):
    release = asyncio.Event()

    async def behave(call):
        if call.items[0] >= "input 006":
            await release.wait()

    upstream.behave, replica = behave, await launch(job_store=tmp_path / "jobs.db")
    await tab.visit(replica.admin)
    await tab.shows("#jobs", "No batch has been submitted")
    client = Client(replica.url, "sk-a")
    batch = await client.submit(file_of(inputs(10)))
    await client.sdk.close()
    jobs = await tab.shows("#jobs", "6 of 10 lines")
    assert batch.id in jobs and "in progress" in jobs
    assert await tab.value("document.querySelector('progress').position") == 0.6
    await tab.keep_picture("jobs")
    await tab.emulate(360, "dark")
    await tab.keep_picture("jobs-narrow")
    release.set()
    assert "10 of 10 lines" in await tab.shows("#jobs", "completed")
    await assert_sound(tab, replica)
