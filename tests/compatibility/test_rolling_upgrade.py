"""A released replica and a current one serve side by side on one Redis.

With equal Redis formats they share a queue, and otherwise each has its own. Both are correct.
"""

import asyncio
import json

import pytest

from loadtest.processes import ROOT
from loadtest.revisions import Checkout, RevisionUnavailable, imported_package, unpack
from tests.compatibility.record import RELEASED_COMMIT
from tests.support.replica import chat_all, embed_all, inputs
from tests.support.upstream import text_for
from tests.support.waiting import until
from tests.support.watching import Scrape, fetch, running

SETTINGS = {
    "BATCHGATE_FLEET_SECRET": "the same on both",
    "BATCHGATE_ADAPTIVE": "false",
    "BATCHGATE_MAX_WAIT_MS": "50",
    "BATCHGATE_MAX_BATCH_SIZE": "8",
    # These put slots, quotas and cache entries in Redis too.
    "BATCHGATE_MAX_IN_FLIGHT": "4",
    "BATCHGATE_UPSTREAM_TPM": "100000000",
    "BATCHGATE_CACHE_TTL_S": "60",
}


@pytest.fixture
def release(tmp_path):
    try:
        return unpack(RELEASED_COMMIT, tmp_path / "release")
    except RevisionUnavailable as error:
        pytest.skip(f"needs a git clone that has the released commit: {error}")


async def send_load(replica, name):
    """Checks every answer, and returns the modes in which the embeddings were served."""
    modes = set()
    for number in range(4):
        stem = f"{name} {number}"
        embeddings, _, stream = await asyncio.gather(
            embed_all(replica, inputs(24, stem)),
            chat_all(replica, inputs(4, stem)),
            replica.complete(stem, {"stream": True}),
        )
        assert stream.text == text_for(stem)
        modes |= {reply.mode for reply in embeddings}
    return modes


async def send_across(first, second, name):
    """If the formats are equal, this makes each replica read what the other wrote.

    Under load each fills batches with its own requests, and they might never meet.
    """
    texts = inputs(4, name)
    # Too few to fill a batch, so they wait in Redis together.
    await embed_all([first, second], texts)
    # Each text now goes to the replica that does not have it in its own cache.
    await embed_all([second, first], texts)


async def assert_undisturbed(replica):
    [upstream] = json.loads(await fetch(replica, "/stats"))["upstreams"]
    metrics = Scrape([await fetch(replica, "/metrics")])
    assert (upstream["queue"], upstream["dropped"]) == ("shared", 0)
    assert metrics.total("redis_up") == 1
    assert metrics.total("redis_dropped_total") == metrics.total("fallbacks_total") == 0
    # Among these would be `redis_away` and `redis_entry_dropped`.
    assert [event for event in replica.events() if event["level"] != "info"] == []
    assert len(replica.events("redis_joined")) == 1


async def test_two_releases_share_one_redis(release, http, upstream, redis_server, tmp_path):
    working_tree = Checkout("the working tree", ROOT)
    for checkout in (release, working_tree):
        assert imported_package(checkout) == checkout.folder / "gateway" / "__init__.py"
    settings = SETTINGS | {"BATCHGATE_REDIS_URL": redis_server.url}

    def start(checkout, log):
        return running(http, upstream, tmp_path / log, **settings, **checkout.environment)

    async with start(release, "old.log") as old:
        await until(lambda: old.events("redis_joined"))
        await embed_all(old, inputs(8, "before"))
        keys = await redis_server.command("KEYS", "*")
        assert keys and all(key.startswith(b"batchgate:1:") for key in keys)

        async with start(working_tree, "new.log") as new:
            await until(lambda: new.events("redis_joined"))
            for modes in await asyncio.gather(send_load(old, "old"), send_load(new, "new")):
                assert "native" in modes
            await send_across(old, new, "old first")
            await send_across(new, old, "new first")
            await assert_undisturbed(old)
            await assert_undisturbed(new)

            assert await old.stop() == 0
            assert "native" in await send_load(new, "after")
            await assert_undisturbed(new)
