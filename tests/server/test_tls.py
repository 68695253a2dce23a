"""HTTPS on the proxy: what passes, renewal, and the bounds on handshakes."""

import asyncio
import contextlib
import json
import random
import socket
import ssl

import aiohttp
import pytest
from aiohttp import web
from structlog.testing import capture_logs

from gateway.server import framing, listener
from tests.support.certificates import Certificates, first_of
from tests.support.replica import Got, chat_all, embed_all, inputs, when_full
from tests.support.waiting import spawn, until
from tests.support.watching import Scrape, fetch

START = b"POST /v1/messages HTTP/1.1\r\nHost: x\r\n"


@pytest.fixture
def files(tmp_path):
    return Certificates(tmp_path)


@pytest.fixture
async def http(files):
    connector = aiohttp.TCPConnector(limit=0, ssl=files.trust())
    async with aiohttp.ClientSession(connector=connector) as session:
        yield session


@pytest.fixture
def secure(launch, files):
    async def start(**chosen):
        replica = await launch(**files.settings, **chosen)
        replica.url = replica.url.replace("http:", "https:")
        return replica

    return start


@pytest.fixture
async def connect():
    writers = []

    async def open_one(replica, data=b"", trust=None):
        reader, writer = await asyncio.open_connection(*replica.gateway.proxy.address, ssl=trust)
        writers.append(writer)
        writer.write(data)
        return reader, writer

    yield open_one
    for writer in writers:
        writer.transport.abort()


def client_hello(files):
    outgoing = ssl.MemoryBIO()
    client = files.trust().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="127.0.0.1")
    with contextlib.suppress(ssl.SSLWantReadError):
        client.do_handshake()
    return outgoing.read()


async def dropped(replica):
    return Scrape([await fetch(replica, "/metrics")]).by("connections_dropped_total", "reason")


def rest(reader):
    return asyncio.wait_for(reader.read(), 8)


async def test_requests_merge_and_stream_and_the_admin_port_stays_plain(secure, upstream):
    replica = await secure(**when_full(20))
    await embed_all(replica, inputs(20))
    assert len(upstream.calls) == 1
    await chat_all(replica, inputs(5), {"stream": True})
    assert replica.admin.startswith("http:") and await fetch(replica, "/healthz") == "ok\n"


async def test_large_bodies_cross_whole_and_a_slow_reader_slows_the_upstream(secure, upstream):
    sent, written = random.Random(1).randbytes(2**22), []

    async def repeat(call):
        response = await call.open_stream()
        for _ in range(16):
            await response.write(call.raw)
            written.append(call.raw)
        return response

    upstream.behave, replica = repeat, await secure()
    async with replica.http.post(f"{replica.url}/v1/other", data=sent) as reply:
        [connection] = replica.gateway.proxy.connections
        await until(connection.transport.get_write_buffer_size)
        assert connection.transport.get_write_buffer_size() < 2**20 and len(written) < 16
        assert await reply.read() == sent * 16


async def test_a_websocket_crosses_and_its_messages_leave_the_budget(secure, upstream):
    async def echo(call):
        peer = web.WebSocketResponse()
        await peer.prepare(call.http)
        async for message in peer:
            await peer.send_bytes(message.data)
        return peer

    upstream.behave, replica = echo, await secure()
    budget = replica.gateway.pipeline.budget
    async with replica.http.ws_connect(f"{replica.url}/v1/realtime") as peer:
        used = []
        for message in [b"b" * 2**20] + [b"a"] * 300:
            await peer.send_bytes(message)
            assert await peer.receive_bytes() == message
            used.append(budget.used_bytes)
        assert used[-1] <= used[0] < 2**20


async def test_a_caller_that_leaves_cancels_its_call(secure, upstream, connect, files):
    replica = await secure()
    upstream.hold()
    _, writer = await connect(replica, START + b"\r\n", files.trust())
    await until(lambda: upstream.calls)
    writer.close()
    await until(lambda: upstream.calls[0].cancelled and not replica.gateway.proxy.connections)


@pytest.mark.parametrize("is_whole", [True, False])
async def test_only_a_whole_stream_ends_with_a_close_notice(secure, upstream, files, is_whole):
    async def streams(call):
        response = await call.open_stream()
        await response.write(b"data: 1\n\n")
        await asyncio.sleep(0.05)
        if not is_whole:
            call.http.transport.abort()
        return response

    def ends_cleanly(address):
        options = {"server_hostname": "127.0.0.1", "suppress_ragged_eofs": False}
        with files.trust().wrap_socket(socket.create_connection(address, 8), **options) as client:
            client.sendall(b"GET /events HTTP/1.0\r\n\r\n")
            with contextlib.suppress(ssl.SSLError, ConnectionResetError):
                return client.makefile("rb").read().endswith(b"data: 1\n\n")
        return False

    upstream.behave, replica = streams, await secure()
    assert await asyncio.to_thread(ends_cleanly, replica.gateway.proxy.address) == is_whole


async def test_plain_http_is_told_to_use_https(secure, upstream, http):
    replica = await secure()
    url = replica.url.replace("https:", "http:") + "/v1/messages"
    async with http.post(url, json={"text": "a" * 100_000}) as reply:
        got = Got(reply.status, reply.headers, await reply.read())
    assert (got.status, got.json["type"]) == (400, "error") and b"https://" in got.raw
    assert not upstream.calls


async def test_a_refused_head_gets_its_error_through_tls(secure, connect, files):
    reader, _ = await connect(await secure(), START + b"X: " + b"a" * 2**19, files.trust())
    head, _, body = (await rest(reader)).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 431") and "256 KB" in json.loads(body)["error"]["message"]


async def test_a_failed_handshake_is_counted_and_told_why(secure, connect, files):
    replica, picky = await secure(), files.trust()
    picky.maximum_version = ssl.TLSVersion.TLSv1_2
    picky.set_ciphers("aRSA")
    with pytest.raises(ssl.SSLError, match="HANDSHAKE_FAILURE"):
        await connect(replica, trust=picky)
    picky.set_ciphers("aECDSA")
    await connect(replica, trust=picky)
    assert await dropped(replica) == {"tls_handshake": 1}


async def test_a_handshake_has_the_deadline_of_a_head(secure, connect, files, monkeypatch):
    monkeypatch.setattr(framing, "HEAD_TIMEOUT_S", 0.5)
    replica, hello = await secure(), client_hello(files)
    for reader, _ in [await connect(replica, sent) for sent in (b"", hello[:50], hello)]:
        await rest(reader)
    assert await dropped(replica) == {"head_timeout": 3}


async def test_unfinished_handshakes_give_way_at_the_cap(
    secure, upstream, connect, files, monkeypatch
):
    monkeypatch.setattr(listener, "descriptor_limit", lambda: 64)
    replica = await secure()
    upstream.hold()
    [open_request] = spawn(chat_all(replica, ["open"]))
    await until(lambda: upstream.calls)
    for _ in range(30):
        await connect(replica, client_hello(files))
        assert len(replica.gateway.proxy.connections) <= 14
    await until(lambda: len(replica.gateway.proxy.connections) <= 12)
    upstream.release()
    await open_request
    await chat_all(replica, ["later"])
    assert (await dropped(replica))["evicted_for_descriptors"] >= 19


async def test_unfinished_handshakes_give_way_at_the_memory_limit(secure, connect, files):
    replica, hello = await secure(max_queued_mb=8, max_body_mb=8), client_hello(files)
    for _ in range(300):
        await connect(replica, hello)
    assert (await dropped(replica))["evicted_for_memory"]
    await chat_all(replica, ["served"])


@pytest.fixture
def presented(connect, files):
    async def ask(replica):
        _, writer = await connect(replica, trust=files.trust())
        certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
        writer.close()
        return certificate

    return ask


def logged(logs, event):
    return until(lambda: [line for line in logs if line["event"] == event])


async def test_a_renewal_reaches_new_connections_and_spares_open_ones(
    secure, upstream, files, presented
):
    replica = await secure()
    upstream.hold()
    [open_request] = spawn(chat_all(replica, ["open"]))
    await until(lambda: upstream.calls)
    with capture_logs() as logs:
        renewed = files.write()
        [line] = await logged(logs, "config_reloaded")
    assert await presented(replica) == renewed and "certificate_expires" in line
    upstream.release()
    await open_request


@pytest.mark.parametrize("fault", ["old key", "half a chain", "no file"])
async def test_the_last_good_pair_is_kept_until_the_new_one_is_whole(
    secure, files, presented, fault
):
    replica, (chain, key) = await secure(), files.issue()
    with capture_logs() as logs:
        files.cert.write_bytes(chain[:-200] if fault == "half a chain" else chain)
        if fault != "old key":
            files.key.write_bytes(key)
        if fault == "no file":
            files.cert.unlink()
        await logged(logs, "config_rejected")
        assert await presented(replica) == files.serving
        files.cert.write_bytes(chain)
        files.key.write_bytes(key)
        await logged(logs, "config_reloaded")
    assert await presented(replica) == first_of(chain)
