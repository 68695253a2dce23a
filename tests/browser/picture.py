"""Takes docs/status-page.png: a minute of made-up traffic, in front of a simulated upstream.

With a folder as its argument, it writes the empty, light, dark and narrow views there instead.
"""

import asyncio
import itertools
import math
import random
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from tests.browser.chromium import open_tab
from tests.support.replica import Replica
from tests.support.upstream import SimulatedUpstream
from tests.support.valkey import RedisServer
from tests.support.waiting import until

PICTURE = Path(__file__).resolve().parents[2] / "docs" / "status-page.png"
# Any longer, and the charts would widen to two minutes.
SECONDS = 60
CONFIG = "[tenants.search]\nlatency_ms = 1000\n[tenants.backfill]\ntpm = 2000000"
PROMPT = "Label the support ticket as billing, bug, outage or other. Answer with the label. " * 12


async def answer(call):
    """After a while, and billing a chat for its whole prompt."""
    await asyncio.sleep(0.03 + 0.001 * len(call.items))
    document = call.document()
    if "messages" in call.body:
        usage = document["usage"]
        usage["prompt_tokens"] = len(call.raw) // 4
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
    return web.json_response(document)


def senders(replica):
    """Each with its requests a second, as a function of the time."""
    numbers = itertools.count()

    def embed(tenant, **options):
        return replica.embed(f"passage {next(numbers)} of the handbook", tenant=tenant, **options)

    def label():
        ticket = {"role": "user", "content": f"ticket {next(numbers)}"}
        messages = [{"role": "system", "content": PROMPT}, ticket]
        fields = {"messages": messages, "max_tokens": 8}
        return replica.chat("", fields, tenant="support", mode="composite")

    def marked():
        return embed("search", headers={"X-Job-Id": str(next(numbers))})

    return [
        (lambda: embed("search"), lambda at_s: 110 + 30 * math.sin(at_s / 5)),
        (lambda: embed("backfill", priority="low"), lambda at_s: 170 if 18 < at_s < 42 else 30),
        (label, lambda _: 45),
        (marked, lambda _: 1),
    ]


async def send_traffic(replica):
    began_s, chance = time.monotonic(), random.Random(0)

    async def arrive(send, rate):
        due_s = 0
        while (due_s := due_s + chance.expovariate(rate(due_s))) < SECONDS + 10:
            await asyncio.sleep(began_s + due_s - time.monotonic())
            group.create_task(send())

    async with asyncio.TaskGroup() as group:
        for send, rate in senders(replica):
            group.create_task(arrive(send, rate))


async def photograph(replica, tab, folder):
    await tab.emulate(1280)
    await tab.visit(replica.admin)
    await tab.shows("#state", "Idle")
    if folder:
        (folder / "empty.png").write_bytes(await tab.picture())
    traffic = asyncio.create_task(send_traffic(replica))
    await until(lambda: len(replica.gateway.history.seconds) >= SECONDS, timeout_s=2 * SECONDS)
    (folder / "light.png" if folder else PICTURE).write_bytes(await tab.picture())
    for name, width, scheme in [("dark", 1280, "dark"), ("narrow", 380, "light")] if folder else []:
        await tab.emulate(width, scheme)
        (folder / f"{name}.png").write_bytes(await tab.picture())
    await traffic


async def main(scratch, folder):
    redis = RedisServer(scratch)
    async with (
        SimulatedUpstream() as one,
        SimulatedUpstream() as other,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
        open_tab(http, scratch / "profile") as tab,
    ):
        one.behave = other.behave = answer
        (config := scratch / "config.toml").write_text(CONFIG)
        settings = {"upstream_url": f"{one.url},{other.url}", "endpoint_max_in_flight": 1}
        settings |= {"redis_url": redis.url, "config": config}
        settings |= {"listen": "127.0.0.1:0", "admin_listen": "127.0.0.1:0"}
        replica = Replica(http, settings, {})
        try:
            await redis.start()
            await replica.start()
            await photograph(replica, tab, folder)
        finally:
            await replica.gateway.stop()
            redis.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        uvloop.run(main(Path(scratch), Path(sys.argv[1]) if sys.argv[1:] else None))
