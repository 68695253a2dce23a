"""Real clients through a gateway to a simulated model. `-s` shows the counts of calls."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.clients.clients import CLIENTS
from tests.support.watching import scrape

# The first 300 or so merge less, while the gateway learns the answers and the upstream.
CALLERS, REQUESTS = 16, 640
# No text comes twice, because DSPy would answer it from its own cache.
_numbers = itertools.count(100)

pytestmark = pytest.mark.parametrize("name", CLIENTS)


async def start(launch, name, **settings):
    client = CLIENTS[name]
    return await launch(upstream_kind=client.kind, ignore_fields=client.ignore_fields, **settings)


async def ask_all(name, replica, count, headers=None):
    """From several threads, as an application would. Checks every answer."""
    client = CLIENTS[name]
    texts = [f"sku{next(_numbers)} came on time" for _ in range(count)]

    def run():
        ask = client.connect(replica.url, headers)
        with ThreadPoolExecutor(CALLERS) as threads:
            return list(threads.map(ask, texts))

    assert await asyncio.to_thread(run) == list(map(client.expected, texts))


async def test_four_requests_share_one_call(launch, upstream, name):
    """The batch leaves when it is full, so that the count does not depend on timing."""
    when_full = {"adaptive": "false", "max_wait_ms": 20_000, "max_batch_size": 4}
    replica = await start(launch, name, composite="always", composite_max_size=4, **when_full)
    await ask_all(name, replica, 4)
    details = list(map(str, replica.gateway.pipeline.diagnostics.details))
    assert len(upstream.calls) == 1, (details, upstream.calls[0].body)


async def test_calls_are_halved_with_nothing_else_set(launch, upstream, name):
    await ask_all(name, await start(launch, name, composite="auto"), REQUESTS)
    print(f"\n{name}: {len(upstream.calls)} calls for {REQUESTS} requests")
    assert len(upstream.calls) <= REQUESTS / 2


async def test_a_priority_reaches_the_gateway_and_goes_no_further(launch, upstream, name):
    replica = await start(launch, name)
    await ask_all(name, replica, 1, {"X-Batchgate-Priority": "low"})
    assert (await scrape(replica)).by("queue_wait_seconds_count", "priority") == {"low": 1}
    assert "X-Batchgate-Priority" not in upstream.calls[0].http.headers


async def test_audits_can_read_its_answers(launch, name):
    when_full = {"adaptive": "false", "max_wait_ms": 20_000, "max_batch_size": 2}
    settings = {"composite": "always", "composite_max_size": 2, "audit_rate": 1}
    replica = await start(launch, name, **settings, **when_full)
    await ask_all(name, replica, 2)
    assert (await scrape(replica)).by("audits_total", "result") == {"agreed": 2}
