"""The memory budget: who waits, who gives way, and what is relayed or left unparsed."""

import asyncio
import gzip
import json

import aiohttp
import pytest
from aiohttp import web

from gateway.pipeline.budget import REQUEST
from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.upstream import SimulatedUpstream, vector_of
from tests.support.waiting import spawn, until

SMALL = {"max_queued_mb": 2, "max_body_mb": 1}


@pytest.fixture
async def stall():
    """Sends the start of a request, and then neither sends nor reads."""
    writers = []

    async def send(replica, tenant, body, length=None, kind="application/json"):
        _, writer = await asyncio.open_connection(*replica.gateway.addresses[0])
        writer.transport.pause_reading()
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Type: {kind}\r\n"
        head += f"X-Batchgate-Tenant: {tenant}\r\nContent-Length: {length or len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        writers.append(writer)

    yield send
    for writer in writers:
        writer.transport.abort()


async def endless(call):
    response = await call.open_stream()
    while True:
        await response.write(b" " * 2**18)
        await asyncio.sleep(0)


async def is_freed(replica):
    await until(lambda: replica.is_idle and not replica.gateway.pipeline.budget.used_bytes)


async def test_request_that_does_not_fit_waits_for_room(launch, upstream):
    replica = await launch(**SMALL)
    upstream.hold()
    calls = spawn(*(replica.chat(letter * 700_000) for letter in "abc"))
    await until(lambda: replica.gateway.handler.open == 3 and upstream.calls)
    assert len(upstream.calls) == 1
    upstream.release()
    assert [(await call).status for call in calls] == [200] * 3
    await is_freed(replica)


async def send_together(replica, path, bodies, before_sending=lambda: None):
    """Sends the bodies only once every head has been read, and returns the statuses."""
    all_open = asyncio.Event()

    async def late(body):
        yield body[:1]
        await all_open.wait()
        yield body[1:]

    calls = spawn(
        *(replica.send(path, late(b), headers={"Content-Length": str(len(b))}) for b in bodies)
    )
    await until(lambda: replica.gateway.handler.open == len(bodies))
    before_sending()
    all_open.set()
    return [reply.status for reply in await asyncio.gather(*calls)]


def embedding_bodies(count, text):
    return [json.dumps({"model": "m", "input": each}).encode() for each in inputs(count, text)]


async def test_bodies_that_fill_their_share_are_still_parsed_and_merged(launch, upstream):
    replica, bodies = await launch(queue_timeout_ms=8000), embedding_bodies(100, "word " * 3400)
    budget = replica.gateway.pipeline.budget

    def fill_share():
        budget.max_bytes = int(budget.used_bytes / REQUEST.tenant)

    assert set(await send_together(replica, "/v1/embeddings", bodies, fill_share)) == {200}
    assert len(upstream.calls) < len(bodies)
    await is_freed(replica)


async def test_large_bodies_do_not_wait_for_each_other_to_be_parsed(launch):
    replica = await launch(max_queued_mb=32, max_body_mb=8, queue_timeout_ms=8000)
    bodies = embedding_bodies(2, "😀" + "word " * 1_600_000)
    assert await send_together(replica, "/v1/embeddings", bodies) == [200, 200]
    await is_freed(replica)


async def test_small_dense_bodies_stay_within_the_budget(launch, upstream):
    replica, used = await launch(**SMALL), []
    budget = replica.gateway.pipeline.budget

    async def note_use(call):
        used.append(budget.used_bytes)

    upstream.behave = note_use
    bodies = [json.dumps({"model": "m", "input": "a", "dense": {"a": [[]] * 3900}}).encode()] * 80
    assert set(await send_together(replica, "/v1/embeddings", bodies)) == {200}
    assert max(used) <= budget.max_bytes


async def test_a_parsed_list_leaves_room_for_its_pieces(launch):
    replica = await launch(upstream_kind="openai", **SMALL | {"max_body_mb": 8})
    texts = inputs(2100, "word " * 240)
    assert (await replica.embed(texts)).vectors == list(map(vector_of, texts))


async def test_stalled_bodies_give_way_only_when_their_room_is_needed(launch, stall):
    replica = await launch(**SMALL)
    for tenant in "ab":
        await stall(replica, tenant, b"{", 2**20)
    await until(lambda: replica.admission.held_bytes == 2**21)
    await embed_all(replica, ["small"], tenant="c")
    assert replica.admission.held_bytes == 2**21
    assert (await replica.chat("x" * 500_000, tenant="c")).status == 200


@pytest.mark.parametrize("side", ["reader", "upload"])
async def test_stalled_client_gives_up_its_slot(launch, upstream, stall, side):
    async def behave(call):
        return None if call.items == ["good"] else await endless(call)

    upstream.behave, replica = behave, await launch(max_in_flight=1, queue_timeout_ms=9000)
    if side == "reader":
        await stall(replica, "bad", b"{}")
    else:
        await stall(replica, "bad", b"--", 1000, "multipart/form-data; boundary=b")
    await until(lambda: replica.dispatcher.sender.in_flight)
    assert (await replica.chat("good", tenant="good")).status == 200
    await is_freed(replica)


async def test_endless_response_to_a_merged_call_is_retried_apart(launch, upstream):
    async def behave(call):
        return await endless(call) if len(call.items) > 1 else None

    upstream.behave, replica = behave, await launch(**when_full(2))
    await embed_all(replica, inputs(2))
    await is_freed(replica)


@pytest.mark.parametrize("broken", [None, [], [None], [0.5, None], [float("nan")], ""])
async def test_broken_vector_is_neither_shared_nor_cached(launch, upstream, broken):
    async def behave(call):
        document = call.document()
        if len(call.items) > 1:
            document["data"][0]["embedding"] = broken
        return web.json_response(document)

    upstream.behave, replica = behave, await launch(**when_full(2), cache_ttl_s=60)
    await embed_all(replica, inputs(2))
    for _ in range(2):
        assert (await replica.embed(inputs(2, "list"))).mode == "direct"


@pytest.mark.parametrize("budget_mb", [8, 256])
async def test_large_list_is_written_from_its_pieces(launch, upstream, budget_mb):
    async def padded(call):
        document = call.document()
        for row in document["data"]:
            row["padding"] = "x" * 100_000
        return web.json_response(document)

    upstream.behave, texts = padded, inputs(400)
    replica = await launch(upstream_kind="tei", max_queued_mb=budget_mb, max_body_mb=1)
    reply = await replica.embed(texts)
    assert (reply.reason, reply.vectors) == ("cut", list(map(vector_of, texts)))
    assert reply.json["usage"]["prompt_tokens"] == sum(call.tokens for call in upstream.calls)
    await is_freed(replica)


async def test_piece_that_fails_after_the_response_began_breaks_it_off(launch, upstream):
    async def padded(call):
        document = call.document()
        document["data"][0]["padding"] = "x" * 3_000_000
        return (
            web.Response(status=400) if "input 399" in call.items else web.json_response(document)
        )

    upstream.behave, replica = padded, await launch(upstream_kind="tei", **SMALL)
    with pytest.raises(aiohttp.ClientPayloadError):
        await replica.embed(inputs(400))
    await is_freed(replica)


async def test_token_arrays_are_split_without_being_decoded(launch):
    arrays = [list(range(start, start + 3000)) for start in range(100)]
    reply = await (await launch(upstream_kind="tei")).embed(arrays)
    assert (reply.reason, reply.vectors) == ("cut", list(map(vector_of, arrays)))


@pytest.mark.parametrize("items", ["[1],2", "[1],[]", "[1],[[2]]", "[1],[-2]", '[1],"a"', "[1.5]"])
async def test_doubtful_token_arrays_are_forwarded_as_they_are(launch, upstream, items):
    body = b'{"input":[%s%s]}' % (b"[7]," * 5000, items.encode())
    upstream.behave = lambda _: asyncio.sleep(0, web.Response())
    reply = await (await launch(upstream_kind="tei")).send("/v1/embeddings", body)
    assert (reply.reason, [call.raw for call in upstream.calls]) == ("unbatchable", [body])


@pytest.mark.parametrize("value", ["[]", '"a"', "NaN"])
async def test_dense_body_is_routed_by_its_top_level_model(launch, value):
    values = ",".join([value] * 250_000)
    body = f'{{"x":{{"model":"m"}},"input":[{values}],"model":"Infinity"}}'.encode()
    async with SimulatedUpstream() as other:
        other.behave = lambda _: asyncio.sleep(0, web.Response())
        replica = await launch(f'[upstreams.other]\nurl = "{other.url}"\nmodels = ["Infinity"]')
        headers = {"Content-Encoding": "gzip"}
        reply = await replica.send("/v1/embeddings", gzip.compress(body), headers=headers)
        assert (reply.reason, len(other.calls)) == ("unbatchable", 1)


async def test_large_responses_held_for_session_order_all_arrive(launch, upstream):
    go = asyncio.Event()

    async def behave(call):
        if call.items == ["first"]:
            await go.wait()
        return web.Response(body=json.dumps(call.items).encode() * 500_000)

    upstream.behave, replica = behave, await launch(**SMALL)
    calls = spawn(replica.chat("first", session="s"))
    await until(lambda: upstream.calls)
    calls += spawn(*(replica.chat("later", session="s") for _ in range(10)))
    await until(lambda: len(upstream.calls) == 11)
    go.set()
    assert [len((await call).raw) for call in calls] == [4_500_000] * 11
    await is_freed(replica)


async def test_tiny_body_that_expands_to_millions_of_values_is_refused(launch, upstream):
    body = gzip.compress(b'{"input":[%s[]]}' % (b"[]," * 3_000_000))
    upstream.behave = lambda _: asyncio.sleep(0, web.Response())
    reply = await (await launch()).send(
        "/v1/embeddings", body, headers={"Content-Encoding": "gzip"}
    )
    assert reply.error == (413, "body_too_large")


async def test_unfinished_socket_messages_count_against_their_tenant(launch, upstream):
    async def listens(call):
        socket = web.WebSocketResponse()
        await socket.prepare(call.http)
        await socket.receive()
        return socket

    upstream.behave, replica = listens, await launch(max_queued_mb=8, max_body_mb=8)
    reader, writer = await asyncio.open_connection(*replica.gateway.addresses[0])
    writer.write(
        b"GET /v1/realtime HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    assert b" 101 " in await reader.readuntil(b"\r\n\r\n")
    writer.write(b"\x82\xff" + (7 * 2**20).to_bytes(8) + bytes(4 + 2**20))
    await until(lambda: replica.gateway.pipeline.budget.used_bytes > 2**22)
    writer.write(bytes(5 * 2**20))
    await is_freed(replica)
    writer.transport.abort()


@pytest.mark.parametrize(
    ("settings", "modes"),
    [
        ({}, ["direct"] * 4),
        ({"upstream_kind": "vllm"}, ["native"] * 4),
        ({"cache_ttl_s": 60}, ["direct", "direct", "cache", "cache"]),
    ],
)
async def test_a_long_chat_is_parsed_where_that_is_of_use(launch, upstream, settings, modes):
    replica = await launch(
        '[upstreams.default]\naliases = { m = "real" }', **settings, **when_full(2)
    )
    texts, fields = inputs(2, "word " * 4000), {"max_tokens": 4, "temperature": 0}
    replies = [reply for _ in range(2) for reply in await chat_all(replica, texts, fields)]
    assert [reply.mode for reply in replies] == modes
    assert {call.body["model"] for call in upstream.calls} == {"real"}
    await is_freed(replica)
