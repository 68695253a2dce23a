"""The official SDK's Files and Batches calls, in front of real servers that have no such API."""

import asyncio
import itertools
import json
import math
import random
import statistics
import time

import pytest

from tests.real.clients import chat, chat_answer, each, embed, openai_client
from tests.real.servers import SLOT_TOKENS
from tests.real.tap import tapped
from tests.support.batch_api import jsonl

CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
LINES, LIST_ITEMS = 10_000, 50
WORDS = "red bread train court water letter nurse storm ticket garden".split()  # noqa: SIM905
TEXTS = [" ".join(words) for words in itertools.product(WORDS, repeat=4)]
QUERY = "Where is my parcel?"
# Batching changes the rounding. The same words in another order are much further apart.
MAX_DISTANCE = 0.01
DEFAULT_POLICY = {"adaptive": "", "max_wait_ms": ""}
DEFAULT_TARGET_S = 0.5


def file_of(endpoint, bodies):
    return jsonl(
        {"custom_id": str(number), "method": "POST", "url": endpoint, "body": body}
        for number, body in enumerate(bodies)
    )


async def run_batch(url, endpoint, content):
    async with openai_client(url) as client:
        file = await client.files.create(file=("input.jsonl", content), purpose="batch")
        batch = await client.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window="24h"
        )
        while batch.status in ("validating", "in_progress", "finalizing"):
            await asyncio.sleep(0.5)
            batch = await client.batches.retrieve(batch.id)
    assert batch.status == "completed", batch.errors
    return batch


async def responses_of(url, batch, count):
    """In the order of the lines. Parsing them holds the event loop for seconds."""
    rows = []
    async with openai_client(url) as client:
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            rows += map(json.loads, (await client.files.content(file_id)).content.splitlines())
    rows.sort(key=lambda row: int(row["custom_id"]))
    assert [int(row["custom_id"]) for row in rows] == list(range(count))
    return [row["response"] for row in rows]


async def embed_directly(url):
    """The vectors, and the usual seconds for a list."""
    vectors, times_s = [], []
    for at in range(0, LINES, LIST_ITEMS):
        began_s = time.monotonic()
        vectors += [row.embedding for row in (await embed(url, TEXTS[at:][:LIST_ITEMS])).body.data]
        times_s.append(time.monotonic() - began_s)
    return vectors, statistics.median(times_s)


@pytest.mark.timeout(1800)
async def test_10_000_embeddings_merge_and_let_high_queries_go_first(
    infinity, start_gateway, tmp_path
):
    direct, list_s = await embed_directly(infinity.url)
    [query_vector] = [row.embedding for row in (await embed(infinity.url, QUERY)).body.data]
    assert math.dist(direct[1], direct[10]) > 5 * MAX_DISTANCE
    # A machine that needs over half of the default for one such list gets a target to match.
    target_s = max(DEFAULT_TARGET_S, 2 * list_s)
    settings = {"job_store": tmp_path / "jobs.db", "high_latency_ms": round(1000 * target_s)}
    rng, waits_s, calls_ahead = random.Random(0), [], []

    async with tapped(infinity.url) as tap:
        gateway = start_gateway(infinity, tap, max_in_flight=1, **settings | DEFAULT_POLICY)
        async with openai_client(gateway) as client:

            async def query():
                began_s, calls_before = time.monotonic(), len(tap.calls)
                reply = await client.embeddings.create(
                    model="minilm", input=QUERY, extra_headers={"X-Batchgate-Priority": "high"}
                )
                waits_s.append(time.monotonic() - began_s)
                since = [QUERY in call.request["input"] for call in tap.calls[calls_before:]]
                calls_ahead.append(since.index(True))
                assert math.dist(reply.data[0].embedding, query_vector) < MAX_DISTANCE

            # Targets hold from the first high request on.
            await query()
            bodies = [{"model": "minilm", "input": text} for text in TEXTS]
            content = file_of(EMBEDDINGS, bodies)
            job = asyncio.create_task(run_batch(gateway, EMBEDDINGS, content))
            try:
                while not (await asyncio.wait([job], timeout=rng.uniform(0, target_s)))[0]:
                    await query()
            finally:
                job.cancel()
    batch = job.result()
    responses = await responses_of(gateway, batch, LINES)

    calls = sum(call.request["input"] not in (QUERY, [QUERY]) for call in tap.calls)
    met = sum(wait_s <= target_s for wait_s in waits_s)
    print(
        f"\n{LINES:,} lines took {calls} calls. {met} of {len(waits_s)} high queries met "
        f"{1000 * target_s:.0f} ms: median {1000 * statistics.median(waits_s):.0f} ms, "
        f"slowest {1000 * max(waits_s):.0f} ms, at most {max(calls_ahead)} calls ahead"
    )
    assert (batch.request_counts.completed, batch.error_file_id) == (LINES, None)
    for response, expected in zip(responses, direct, strict=True):
        [row] = response["body"]["data"]
        assert math.dist(row["embedding"], expected) < MAX_DISTANCE
    assert calls <= LINES / 20
    assert sum(map(bool, calls_ahead)) >= 10, "the queries must have met the job"
    # The call that was under way, and one that may have begun while the query was on its way.
    assert statistics.quantiles(calls_ahead, n=20)[-1] <= 2
    assert statistics.median(waits_s) <= target_s


async def test_a_chat_batch_equals_direct_calls(smol, start_gateway, tmp_path):
    countries = ("France", "Japan", "Italy", "Spain", "Egypt", "Germany")
    questions = [f"What is the capital of {country}?" for country in countries]
    direct = await each(chat, smol.url, questions, max_tokens=7)
    bodies = [
        {"model": "smol", "messages": [{"role": "user", "content": question}]}
        | {"temperature": 0, "max_tokens": 7}
        for question in (*questions, "word " * (SLOT_TOKENS + 100))
    ]
    gateway = start_gateway(smol, job_store=tmp_path / "jobs.db", **DEFAULT_POLICY)
    batch = await run_batch(gateway, CHAT, file_of(CHAT, bodies))
    *responses, too_long = await responses_of(gateway, batch, len(bodies))

    assert len(set(map(chat_answer, direct))) == len(questions)
    choices = [choice for response in responses for choice in response["body"]["choices"]]
    answers = [(choice["message"]["content"], choice["finish_reason"]) for choice in choices]
    assert answers == list(map(chat_answer, direct))
    assert batch.usage.total_tokens == sum(reply.body.usage.total_tokens for reply in direct)
    assert (too_long["status_code"], batch.request_counts.failed) == (400, 1)
