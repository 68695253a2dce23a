"""What the store's contract tests do again and again."""

import json

from gateway.jobs.records import (
    DAY_S,
    Capacity,
    Destination,
    NewLine,
    Order,
    Outcome,
    Owner,
    Placement,
    Template,
    Via,
)
from gateway.jobs.store import batches, files, lines, workers

MAX_BYTES = 2**23
RED, BLUE = Owner("red's digest", "red"), Owner("blue's digest", "blue")
PATH = "/v1/chat/completions"
DESTINATION = Destination("default", "openai", PATH, "m", "[]")
ROOMY = Capacity(10**6, 10**9, 10**6)


class Clock:
    def __init__(self):
        self.now = 1_800_000_000.0

    def __call__(self):
        self.now += 0.001
        return self.now


async def upload(store, content=b"{}", owner=RED, ttl_s=DAY_S):
    file_id = await store.write(files.begin_upload, owner, 0)
    return await store.write(files.end_upload, file_id, content, "input.jsonl", ttl_s)


async def download(store, public_id, owner=RED):
    file, content = await store.read(files.find, owner, public_id), b""
    while chunk := await store.read(files.content, file.id, len(content)):
        content += chunk
    assert len(content) == file.bytes
    return content


async def rows(store, public_id):
    content = await download(store, public_id) if public_id else b""
    return {row["custom_id"]: row for row in map(json.loads, content.splitlines())}


def new_lines(count, placement=None):
    return [NewLine(b'{"n":%d}' % n, b'"%d"' % n, 0, placement) for n in range(count)]


def placed(capacity=ROOMY, size=10, items=1, quota_s=0, **destination):
    return Placement(DESTINATION._replace(**destination), capacity, size, items, quota_s)


async def create(store, owner=RED, content=b"{}"):
    order = Order((await upload(store, content, owner)).public_id, PATH)
    return await store.write(batches.create, owner, Template(owner.tenant, PATH), order)


async def started(store, new, owner=RED):
    batch = await create(store, owner)
    assert await store.write(batches.add_lines, batch.job_id, 0, new)
    await store.write(batches.end_validation, batch.job_id, None)
    return batch


async def claim(store, batch, worker_id=1, count=1000, max_bytes=10**6):
    await store.write(workers.enrol, worker_id)
    return await store.write(lines.claim, worker_id, batch.job_id, count, max_bytes, 10**6)


def echoed(claimed, status=200, via=Via.QUEUE):
    return [Outcome(line.id, via, status, line.body) for line in claimed]


async def current(store, batch):
    return await store.read(batches.find, RED, batch.public_id)


async def exhaust(store, function):
    while await store.write(function) not in (None, False):
        pass


def count_rows(tx, *tables):
    return sum(tx.number(f"SELECT COUNT(*) FROM {table}") for table in tables)
