"""A nightly job beside an interactive tenant, under a simulated cap that the gateway is not told.

The job is 200 threads of the official SDK on chat. The SDK's own retries are off, so every failure
shows.
"""

import argparse
import asyncio
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from time import monotonic, sleep

import openai

from loadtest.command import Figure, run, show
from loadtest.load import RunError
from loadtest.questions import MODEL, unique_text
from loadtest.rig import Rig
from loadtest.simulated import answers
from loadtest.simulated.behaviour import Behaviour

THREADS, REQUESTS, CALLS_PER_S, CALL_MS = 200, 800, 20, 300
CONFIG = """
[tenants.nightly]
priority = "low"
queue_timeout_ms = 600000

[tenants.interactive]
priority = "high"
"""


def _client(url: str, tenant: str) -> openai.OpenAI:
    headers = {"X-Batchgate-Tenant": tenant}
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key="sk-a", max_retries=0, default_headers=headers
    )


def _ask(client: openai.OpenAI) -> float | None:
    """The seconds that it took; None if it failed."""
    text, start_s = unique_text(), monotonic()
    try:
        messages = [{"role": "user", "content": text}]
        reply = client.chat.completions.create(model=MODEL, messages=messages)
    except openai.APIError:
        return None
    if reply.choices[0].message.content != answers.completion(text, 1):
        raise RunError("a wrong answer")
    return monotonic() - start_s


def _both_tenants(url: str) -> tuple[list[float | None], list[float | None]]:
    done, interactive = threading.Event(), []

    def converse(client: openai.OpenAI) -> None:
        while not done.is_set():
            interactive.append(_ask(client))
            sleep(0.2)

    with (
        _client(url, "nightly") as job,
        _client(url, "interactive") as user,
        ThreadPoolExecutor(1) as beside,
        ThreadPoolExecutor(THREADS) as threads,
    ):
        conversation = beside.submit(converse, user)
        try:
            nightly = list(threads.map(_ask, [job] * REQUESTS))
        finally:
            done.set()
        conversation.result()
    return nightly, interactive


async def _job(rig: Rig, retries: int, *, reports_limit: bool) -> list[Figure]:
    behaviour = Behaviour(call_ms=CALL_MS, calls_per_s=CALLS_PER_S, reports_limit=reports_limit)
    upstream, config = await rig.simulated(behaviour), rig.folder / "tenants.toml"
    config.write_text(CONFIG)
    gateway = await rig.gateway(upstream, CONFIG=config, RETRIES=retries)
    start_s = monotonic()
    nightly, interactive = await asyncio.to_thread(_both_tenants, gateway.url)
    took_s, counts = monotonic() - start_s, await upstream.counts()
    job_s, user_s = ([each for each in times if each] or [0] for times in (nightly, interactive))
    failed, is_judged = nightly.count(None) + interactive.count(None), retries > 0
    name = f"RETRIES={retries}, {'with' if reports_limit else 'without'} rate-limit headers"
    return [
        Figure(
            f"{name}: errors",
            f"{failed} of {len(nightly + interactive)}, in {took_s:.0f} s; "
            f"{counts['refused']} of {counts['calls']} calls refused",
            "none" * is_judged,
            not failed if is_judged else None,
        ),
        Figure(
            f"{name}: median interactive request",
            f"{statistics.median(user_s):.2f} s, slowest {max(user_s):.2f} s; "
            f"the job's median {statistics.median(job_s):.2f} s",
            "under two calls' time" * is_judged,
            statistics.median(user_s) < 2 * CALL_MS / 1000 if is_judged else None,
        ),
    ]


async def nightly_job() -> bool:
    print(f"{REQUESTS} chats; a simulated upstream of {CALL_MS} ms and {CALLS_PER_S} calls/s")
    met = []
    for retries, reports_limit in ((0, True), (3, True), (3, False)):
        with Rig.named(f"nightly-{len(met)}") as rig:
            met.append(show(await _job(rig, retries, reports_limit=reports_limit)))
    return all(met)


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m loadtest.nightly", description=__doc__).parse_args()
    run(nightly_job)
