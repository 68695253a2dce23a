"""Fixtures for jobs, and a client of the Files and Batches API that checks what it gets."""

import json

import openai
import pytest

from tests.support.batch_api import SimulatedProvider, jsonl
from tests.support.postgres import PostgresServer
from tests.support.upstream import text_for, vector_of
from tests.support.waiting import until

CHAT, EMBEDDINGS, MESSAGES = "/v1/chat/completions", "/v1/embeddings", "/v1/messages"
HELD_KEY = "sk-held-by-the-gateway"
OPENAI = {"upstream_kind": "openai", "upstream_api_key": HELD_KEY, "defer_wait_s": 0.2}
AZURE, ANTHROPIC = (OPENAI | {"upstream_kind": kind} for kind in ("azure", "anthropic"))
ENDED = ("completed", "failed", "expired", "cancelled")


@pytest.fixture
async def upstream():
    async with SimulatedProvider() as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def location(request, tmp_path):
    """A value for JOB_STORE, of each kind in turn."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").emptied_database()
    return str(tmp_path / "jobs.db")


@pytest.fixture
async def start(launch, location):
    """As `launch`, with a job store. The replica's `client()` is a `Client` of it."""
    clients = []

    async def start_replica(config=None, environ=None, **settings):
        replica = await launch(config, environ, **{"job_store": location} | settings)

        def client(key="sk-a", **options):
            clients.append(Client(replica.url, key, **options))
            return clients[-1]

        replica.client, replica.jobs = client, replica.gateway.jobs
        return replica

    yield start_replica
    for client in clients:
        await client.sdk.close()


def line(text, endpoint=CHAT, **fields):
    """Its custom_id is its text."""
    said = {"input": text} if endpoint == EMBEDDINGS else {"messages": [user(text)]}
    body = {"model": "m", **said, **({"max_tokens": 8} if endpoint == MESSAGES else {}), **fields}
    return {"custom_id": text, "method": "POST", "url": endpoint, "body": body}


def user(text):
    return {"role": "user", "content": text}


def file_of(texts, endpoint=CHAT, **fields):
    return jsonl(line(text, endpoint, **fields) for text in texts)


def is_answer_to(text, body):
    if "data" in body:
        return [row["embedding"] for row in body["data"]] == [vector_of(text)]
    said = body["content"][0]["text"] if "content" in body else body["choices"][0]["message"]
    return said in (text_for(text), {"role": "assistant", "content": text_for(text)})


class Client:
    def __init__(self, url, key, **options):
        options = {"base_url": url + "/v1", "max_retries": 0} | options
        self.sdk = openai.AsyncOpenAI(api_key=key, **options)
        self.files, self.batches = self.sdk.files, self.sdk.batches

    async def upload(self, content, **options):
        return await self.files.create(file=("input.jsonl", content), purpose="batch", **options)

    async def submit(self, content, endpoint=CHAT, **options):
        options = {"endpoint": endpoint, "completion_window": "24h"} | options
        return await self.batches.create(input_file_id=(await self.upload(content)).id, **options)

    async def ended(self, batch, timeout_s=30):
        async def has_ended():
            seen = await self.batches.retrieve(batch.id)
            assert seen.status in (*ENDED, "validating", "in_progress", "finalizing", "cancelling")
            assert seen.status in ENDED or not (seen.output_file_id or seen.error_file_id)
            return seen.status in ENDED and seen

        return await until(has_ended, timeout_s)

    async def rows(self, file_id):
        content = (await self.files.content(file_id)).content if file_id else b""
        return [json.loads(row) for row in content.split(b"\n")[:-1]]

    async def results(self, batch, texts, status="completed"):
        """Each text is there once, and each answer is its own. Returns the error file by id."""
        batch = await self.ended(batch)
        good, bad = await self.rows(batch.output_file_id), await self.rows(batch.error_file_id)
        assert batch.status == status, batch.errors
        assert sorted(row["custom_id"] for row in good + bad) == sorted(texts)
        assert all(is_answer_to(row["custom_id"], row["response"]["body"]) for row in good)
        counts = batch.request_counts
        assert (counts.total, counts.completed, counts.failed) == (len(texts), len(good), len(bad))
        return {row["custom_id"]: row for row in bad}

    async def run(self, texts, endpoint=CHAT, **fields):
        """Returns the error file by id."""
        batch = await self.submit(file_of(texts, endpoint, **fields), endpoint)
        return await self.results(batch, texts)
