"""Request heads, framing and the bounds on connections, with HTTP spoken by hand."""

import asyncio
import json
import re
import resource

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.file import key_digest
from gateway.server import framing, listener
from gateway.upstream import client as client_module
from tests.support.replica import chat_all, inputs
from tests.support.waiting import spawn, until
from tests.support.watching import Scrape, fetch

START = b"POST /v1/messages HTTP/1.1\r\nHost: x\r\n"
CHUNKED = START + b"Content-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n"
GET = b"GET /v1/files/%d HTTP/1.1\r\nHost: x\r\n\r\n"


class Client:
    def __init__(self, reader, writer):
        self.reader, self.write = reader, writer.write

    async def response(self):
        async with asyncio.timeout(8):
            head = await self.reader.readuntil(b"\r\n\r\n")
            length = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
            return int(head.split()[1]), await self.reader.readexactly(length)

    async def error(self):
        """The status and message of an error in Anthropic's shape, which ends the connection."""
        status, body = await self.response()
        assert json.loads(body)["type"] == "error" and await self.rest() == b""
        return status, json.loads(body)["error"]["message"]

    async def rest(self):
        return await asyncio.wait_for(self.reader.read(), 8)


@pytest.fixture
async def connect():
    writers = []

    async def open_one(port, data=b""):
        reader, writer = await asyncio.open_connection(*port.address)
        writers.append(writer)
        writer.write(data)
        return Client(reader, writer)

    yield open_one
    for writer in writers:
        writer.transport.abort()


@pytest.fixture
def few_descriptors(monkeypatch):
    """Room for 12 connections. The real limit would also bind the test's own sockets."""
    monkeypatch.setattr(listener, "descriptor_limit", lambda: 64)


async def dropped(replica, port="proxy"):
    seen = Scrape([await fetch(replica, "/metrics")])
    return seen.by("connections_dropped_total", "reason", port=port)


def head_of(size):
    start = START + b"X-Batchgate-Padding: "
    return start + b"a" * (size - len(start) - 4) + b"\r\n\r\n"


async def test_a_head_may_have_256_kb_and_no_more(launch, upstream, connect):
    replica = await launch()
    client = await connect(replica.gateway.proxy, head_of(2**18))
    await client.response()
    assert len(upstream.calls) == 1
    client.write(head_of(2**18 + 1))
    status, message = await client.error()
    assert status == 431 and "256 KB" in message
    assert await dropped(replica) == {"head_too_large": 1}


@pytest.mark.parametrize(
    ("sent", "named"),
    [
        (START + b"Authorization Bearer SECRET\r\n\r\n", "valid HTTP"),
        (START + b"X: 1\r\n" * 200 + b"\r\n", "128 headers"),
        (START + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", "valid HTTP"),
        (START + b"Content-Length: -1\r\n\r\n", "valid HTTP"),
        (b"POST /v1/messages?" + b"a" * 2**16 + b" HTTP/1.1\r\nHost: x\r\n\r\n", "64 KB"),
        (b"POST /v1/messages HTTP/1.1\nHost: x\n\n", "valid HTTP"),
        (CHUNKED + b"SECRET\r\n", "hexadecimal"),
        (CHUNKED + b"1\r\nab\r\n", "hexadecimal"),
        (CHUNKED + b"0\r\n" + b"X: 1\r\n" * 200, "128 trailers"),
    ],
    ids=range(9),
)
async def test_malformed_request_is_refused_in_its_routes_shape(launch, connect, sent, named):
    status, message = await (await connect((await launch()).gateway.proxy, sent)).error()
    assert status == 400 and named in message and "SECRET" not in message


async def test_a_tls_handshake_is_refused_at_once(launch, connect):
    client = await connect((await launch()).gateway.proxy, b"\x16\x03\x01\x02\x00")
    assert (await client.response())[0] == 400


async def test_a_bad_chunk_ends_a_request_that_has_begun(launch, upstream, connect):
    replica = await launch()
    client = await connect(replica.gateway.proxy, CHUNKED + b"1\r\n{\r\n")
    await until(lambda: replica.gateway.handler.open)
    client.write(b"zz\r\n")
    assert (await client.error())[0] == 400
    await until(lambda: replica.is_idle)
    assert not upstream.calls
    assert Scrape([await fetch(replica, "/metrics")]).by("requests_total", "status") == {"400": 1}


@pytest.mark.parametrize("port", ["proxy", "admin"])
async def test_a_head_is_timed_from_its_first_byte(launch, connect, monkeypatch, port):
    monkeypatch.setattr(framing, "HEAD_TIMEOUT_S", 0.5)
    port = getattr((await launch()).gateway, port)
    kept = await connect(port, GET % 1 + b"\r\n")
    await kept.response()
    assert await (await connect(port)).rest() == b""
    kept.write(GET % 2)
    await kept.response()

    async def drip():
        kept.write(START + b"X: ")
        while True:
            await asyncio.sleep(0.05)
            kept.write(b"a")

    [dripping] = spawn(drip())
    status, message = await kept.error()
    dripping.cancel()
    assert status == 408 and "0.5 s" in message


async def test_pipelined_requests_are_answered_in_order_before_a_bad_one(launch, upstream, connect):
    body = b'{"a":"' + b"\r\n\r\n" * 20_000 + b'"}'
    sized = START + b"content-length: %d\r\n\r\n%b" % (len(body), body)
    chunks = b"".join(b"1;x=y\r\n%c\r\n" % byte for byte in body[:5000])
    sent = GET % 1 + sized + CHUNKED + chunks + b"0\r\nX: 1\r\n\r\n" + GET % 2
    client = await connect((await launch()).gateway.proxy, sent + START + b"bad\r\n\r\n")
    for _ in range(4):
        await client.response()
    assert (await client.error())[0] == 400
    assert [call.raw for call in upstream.calls] == [b"", body, body[:5000], b""]


@given(st.lists(st.binary(min_size=1, max_size=40)), st.integers(1, 50))
def test_a_chunked_body_keeps_its_bytes_and_its_end_however_it_arrives(parts, step):
    sent = b"".join(b"%X\r\n%b\r\n" % (len(part), part) for part in parts) + b"0\r\n\r\nnext"
    chunked, buffer, got = framing.ChunkedBody(), bytearray(), b""
    for at in range(0, len(sent), step):
        buffer += sent[at : at + step]
        if not chunked.is_done and (taken := chunked.take(buffer)):
            size, _, rest = taken.partition(b"\r\n")
            got += rest[: int(size, 16)]
    assert (got, buffer, chunked.is_done) == (b"".join(parts), b"next", True)


@pytest.mark.usefixtures("few_descriptors")
@pytest.mark.parametrize("sent", [b"", START, GET % 1, START + b"Content-Length: 9\r\n\r\n"])
async def test_idle_and_unfinished_connections_give_way(launch, upstream, connect, sent):
    replica = await launch()
    upstream.hold()
    [open_request] = spawn(chat_all(replica, ["open"]))
    await until(lambda: upstream.calls)
    for _ in range(30):
        await connect(replica.gateway.proxy, sent)
    upstream.release()
    await open_request

    async def is_answered():
        client = await connect(replica.gateway.proxy, START + b"\r\n")
        return (await client.response())[0] != 429

    await until(is_answered)
    await until(lambda: len(replica.gateway.proxy.connections) <= 12)
    assert (await dropped(replica))["evicted_for_descriptors"]


@pytest.mark.usefixtures("few_descriptors")
async def test_open_requests_keep_their_place_and_probes_answer(launch, upstream, connect):
    replica = await launch()
    upstream.hold()
    [calls] = spawn(chat_all(replica, inputs(12)))
    await until(lambda: len(upstream.calls) == 12)
    status, message = await (await connect(replica.gateway.proxy, START + b"\r\n")).error()
    assert status == 429 and "12 connections" in message
    for _ in range(30):
        await connect(replica.gateway.admin, START)
    assert await fetch(replica, "/healthz") == "ok\n"
    assert len(replica.gateway.admin.connections) <= 6
    upstream.release()
    await calls


def test_a_long_queue_needs_no_upstream_socket_for_each_request(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (20_000, 20_000))
    assert listener.proxy_cap(lambda: 0) < 10_000 < listener.proxy_cap(lambda: 10_000)


async def test_calls_leave_the_last_descriptors_free(launch, upstream, monkeypatch):
    replica = await launch()
    monkeypatch.setattr(client_module, "descriptor_limit", lambda: 3)
    reply = await replica.chat("refused")
    assert reply.error == (429, "queue_full") and b"3 open files" in reply.raw
    assert not upstream.calls and await fetch(replica, "/healthz") == "ok\n"
    monkeypatch.undo()
    await chat_all(replica, ["served"])


@pytest.mark.parametrize("kind", ["head", "upload", "pipelined"])
async def test_unread_input_gives_way_at_the_memory_limit(launch, upstream, connect, kind):
    replica = await launch(max_queued_mb=8, max_body_mb=8, max_in_flight=1)
    upload = (
        START
        + b"Content-Type: multipart/form-data\r\nContent-Length: 30000\r\n\r\n"
        + b"a" * 30_000
    )
    sent = {"head": head_of(2**16)[:-4], "upload": upload, "pipelined": GET % 1 + head_of(2**16)}
    upstream.hold()
    [first] = spawn(chat_all(replica, ["first"]))
    await until(lambda: upstream.calls)
    for _ in range(450):
        await connect(replica.gateway.proxy, sent[kind])

    async def has_evicted():
        return (await dropped(replica)).get("evicted_for_memory")

    await until(has_evicted, timeout_s=8)
    upstream.release()
    await first


async def test_a_connection_that_forgot_its_last_request_serves_the_next(launch, connect):
    proxy = (await launch()).gateway.proxy
    client = await connect(proxy, GET % 1)
    first = await client.response()
    [connection] = proxy.connections
    connection.since_s -= 60
    await until(lambda: connection.request is None)
    client.write(GET % 1)
    assert await client.response() == first


@pytest.mark.parametrize("first_bytes", [0, 1, 100_000, 200_000])
async def test_a_body_is_whole_however_much_comes_with_its_head(
    launch, upstream, connect, first_bytes
):
    replica, body = await launch(), json.dumps({"text": "a" * 199_988}).encode()
    head = START + b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body)
    client = await connect(replica.gateway.proxy, GET % 1)
    await client.response()
    client.write(head + body[:first_bytes])
    await until(lambda: replica.gateway.handler.begun == 2)
    client.write(body[first_bytes:] + GET % 2)
    assert [(await client.response())[0] for _ in range(2)] == [200, 200]
    assert [call.raw for call in upstream.calls] == [b"", body, b""]


async def test_each_request_on_a_connection_is_judged_by_its_own_head(
    launch, upstream, connect, tmp_path
):
    replica = await launch(f'[tenants.a]\nkey_sha256 = ["{key_digest("good")}"]')
    client = await connect(replica.gateway.proxy)

    async def status_of(key, name=b"one", body=b"{}"):
        head = b"Content-Length: %d\r\nX-Api-Key: %b\r\nUser-Agent: %b\r\n\r\n"
        client.write(START + head % (len(body), key, name) + body)
        return (await client.response())[0]

    statuses = [await status_of(b"good", body=b"{%*s}" % (n, b"")) for n in (0, 1, 20)]
    statuses += [await status_of(b"good", b"two"), await status_of(b"evil", b"two")]
    assert statuses == [200, 200, 200, 200, 401]
    assert [call.http.headers["User-Agent"] for call in upstream.calls] == [*["one"] * 3, "two"]
    assert await status_of(b"good") == 200
    (tmp_path / "config-0.toml").write_text(f'[tenants.a]\nkey_sha256 = ["{key_digest("other")}"]')

    async def is_revoked():
        return await status_of(b"good") == 401

    await until(is_revoked)
