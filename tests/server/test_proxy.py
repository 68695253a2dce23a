"""What passes through does so unchanged."""

import asyncio
import gzip
import json
import os

import aiohttp
import pytest
from aiohttp import web

from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.upstream import SimulatedUpstream
from tests.support.valkey import free_port
from tests.support.waiting import spawn, until


async def exchange(replica, head, body=b""):
    """Speaks HTTP by hand, and returns all that comes back."""
    reader, writer = await asyncio.open_connection(*replica.gateway.addresses[0])
    writer.write(head + b"\r\nHost: x\r\nConnection: close\r\n\r\n" + body)
    try:
        return await reader.read()
    finally:
        writer.close()


async def test_nothing_is_added_and_only_hop_by_hop_headers_are_dropped(launch, upstream):
    async def replies(call):
        headers = [
            ("Set-Cookie", "a=1"),
            ("Set-Cookie", "b=2"),
            ("Connection", "X-Hop"),
            ("X-Hop", "1"),
        ]
        return web.Response(status=201, headers=headers)

    upstream.behave = replies
    head = b"PATCH /a%2Fb/%7e?x=%20&x=+ HTTP/1.1\r\nX-A: 1\r\nX-A: 2"
    head += b"\r\nTE: trailers\r\nX-Batchgate-New: 1"
    reply = await exchange(await launch(), head + b"\r\nContent-Length: 2", b"hi")
    [call] = upstream.calls
    assert (call.http.method, call.http.raw_path, call.raw) == (
        "PATCH",
        "/a%2Fb/%7e?x=%20&x=+",
        b"hi",
    )
    assert sorted(call.http.headers.items()) == [
        ("Content-Length", "2"),
        ("Host", f"127.0.0.1:{upstream.port}"),
        ("X-A", "1"),
        ("X-A", "2"),
    ]
    assert reply.startswith(b"HTTP/1.1 201")
    assert (reply.count(b"Set-Cookie"), b"X-Hop" in reply) == (2, False)


@pytest.mark.parametrize("form", ["//{}/x", "http://{}/x", "/@{}/x"])
async def test_request_cannot_choose_the_host(launch, upstream, form):
    async with SimulatedUpstream() as other:
        await exchange(
            await launch(), f"GET {form.format(f'127.0.0.1:{other.port}')} HTTP/1.1".encode()
        )
    assert (len(upstream.calls), other.calls) == (1, [])


async def test_header_that_is_not_utf8_is_refused_rather_than_altered(launch, upstream):
    reply = await exchange(await launch(), b"GET /v1/models HTTP/1.1\r\nX-Name: caf\xe9")
    assert reply.startswith(b"HTTP/1.1 400")
    assert not upstream.calls


async def test_reply_header_that_is_not_utf8_does_not_lose_the_reply(launch, upstream):
    async def latin(call):
        call.http.transport.write(
            b"HTTP/1.1 200 OK\r\nX-Name: caf\xe9\r\nContent-Length: 2\r\n\r\nok"
        )
        call.http.transport.close()

    upstream.behave, replica = latin, await launch()
    assert (await replica.chat("a")).raw == b"ok"
    assert (await replica.embed("a")).raw == b"ok"


async def test_head_keeps_its_length_and_204_has_no_body(launch, upstream):
    async def replies(call):
        return (
            web.Response(body=b"12345") if call.http.method == "HEAD" else web.Response(status=204)
        )

    upstream.behave, replica = replies, await launch()
    assert (await replica.send("/file", method="HEAD")).headers["Content-Length"] == "5"
    assert (await replica.send("/file", method="DELETE")).status == 204


async def test_compressed_bodies_keep_their_bytes(launch, upstream):
    zipped = gzip.compress(b'{"messages": []}')

    async def replies(call):
        return web.Response(body=b"opaque", headers={"Content-Encoding": "identity, br2"})

    upstream.behave = replies
    head = b"POST /v1/chat/completions HTTP/1.1\r\nContent-Encoding: gzip\r\nAccept-Encoding: br2"
    reply = await exchange(await launch(), head + b"\r\nContent-Length: %d" % len(zipped), zipped)
    assert reply.endswith(b"\r\n\r\nopaque")
    headers = upstream.calls[0].http.headers
    assert (headers["Content-Length"], headers["Accept-Encoding"]) == (str(len(zipped)), "br2")


async def test_upload_is_streamed_and_has_no_size_limit(launch, upstream, http):
    replica, part = await launch(max_body_mb=1), os.urandom(2**20)

    async def parts():
        for _ in range(3):
            yield part
            assert not replica.admission.held_bytes

    async with http.post(f"{replica.url}/v1/files", data=parts(), expect100=True) as reply:
        assert reply.status == 200
    assert upstream.calls[0].raw == part * 3


async def test_upload_that_is_cut_short_does_not_look_whole(launch, upstream):
    replica = await launch()
    _, writer = await asyncio.open_connection(*replica.gateway.addresses[0])
    writer.write(
        b"POST /v1/files HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n"
    )
    await until(lambda: replica.gateway.handler.open)
    await asyncio.sleep(0.1)
    writer.close()
    await until(lambda: replica.is_idle)
    await chat_all(replica, ["after"])
    assert upstream.items == ["after"] and len(upstream.calls) == 1


async def test_upstream_that_stops_reading_is_a_504(launch):
    writers = []
    async with await asyncio.start_server(lambda _, w: writers.append(w), "127.0.0.1", 0) as deaf:
        url = f"http://127.0.0.1:{deaf.sockets[0].getsockname()[1]}"
        replica = await launch(upstream_url=url, upstream_timeout_s=0.3)
        assert (await replica.chat("x" * 30 * 2**20)).error == (504, "upstream_timeout")
        writers[0].transport.abort()


async def test_slow_reader_slows_the_upstream(launch, upstream, http):
    written = 0

    async def floods(call):
        nonlocal written
        response = await call.open_stream()
        while written < 2**27:
            await response.write(b"x" * 2**16)
            written += 2**16
        return response

    async def has_stopped():
        before = written
        await asyncio.sleep(0.3)
        return written == before

    upstream.behave = floods
    async with http.get(f"{(await launch()).url}/big") as reply:
        await until(has_stopped)
        assert written < 2**26
        assert sum([len(chunk) async for chunk in reply.content.iter_any()]) == 2**27


async def test_silence_is_limited_but_total_time_is_not(launch, upstream):
    async def drips(call):
        response = await call.open_stream()
        for _ in range(15):
            await response.write(b".")
            await asyncio.sleep(10 if call.items == ["stall"] else 0.1)
        return response

    upstream.behave, replica = drips, await launch(upstream_timeout_s=1)
    steady, stalled = spawn(replica.chat("steady"), replica.chat("stall"))
    assert (await steady).raw == b"." * 15
    with pytest.raises(aiohttp.ClientPayloadError):
        await stalled


async def test_broken_stream_is_a_reset_for_http_1_0(launch, upstream):
    async def breaks(call):
        response = await call.open_stream()
        await response.write(b"data: 1\n\n")
        await asyncio.sleep(0.05)
        call.http.transport.abort()
        return response

    upstream.behave = breaks
    with pytest.raises(ConnectionResetError):
        await exchange(await launch(), b"GET /events HTTP/1.0")


async def test_many_calls_and_long_headers(launch, upstream):
    replica = await launch()
    upstream.hold()
    [calls] = spawn(chat_all(replica, inputs(150), key="k" * 20_000))
    await until(lambda: len(upstream.calls) == 150)
    upstream.release()
    await calls


async def test_body_limit_counts_what_arrives_and_what_it_inflates_to(launch, upstream):
    replica, body = await launch(max_body_mb=0.1), b'{"input": "%s"}' % (b"a" * 2**20)

    async def unannounced():
        yield body

    for sent, headers in (
        (body, {}),
        (unannounced(), {}),
        (gzip.compress(body), {"Content-Encoding": "gzip"}),
    ):
        assert (await replica.send("/v1/embeddings", sent, headers=headers)).error == (
            413,
            "body_too_large",
        )
    assert replica.is_idle and not upstream.calls


@pytest.mark.parametrize(
    "option",
    [
        {"priority": "now"},
        {"mode": "fast"},
        {"queue_timeout_ms": "-1"},
        {"tenant": "t" * 300},
        {"session": "a\tb"},
    ],
)
async def test_bad_option_is_named(launch, option):
    reply = await (await launch()).embed("a", **option)
    assert reply.error == (400, "invalid_header")
    assert next(iter(option)).replace("_", "-") in reply.json["error"]["message"].lower()


async def test_own_errors_take_the_routes_shape(launch):
    replica = await launch(upstream_url=f"http://127.0.0.1:{free_port()}")
    paths = ("/v1/embeddings", "/v1/messages", "/api/embed", "/v2/embed")
    openai, anthropic, ollama, cohere = [await replica.send(path, {}) for path in paths]
    assert openai.error == (502, "upstream_unreachable")
    assert (anthropic.json["type"], anthropic.json["error"]["type"]) == ("error", "api_error")
    assert "upstream" in ollama.json["error"] and "upstream" in cohere.json["message"]


@pytest.mark.parametrize("merged", [True, False])
async def test_bad_framing_in_a_reply_fails_it_and_frees_its_slot(launch, upstream, merged):
    async def garbles(call):
        response = await call.open_stream()
        await response.write(b"{")
        await asyncio.sleep(0.05)
        call.http.transport.write(b"HTTP/1.1 500 Oops\r\n\r\n")
        await asyncio.Event().wait()

    upstream.behave, replica = garbles, await launch(**when_full(2), max_in_flight=1)
    if merged:
        replies = await asyncio.gather(replica.embed("a"), replica.embed("b"))
        assert {reply.error for reply in replies} == {(502, "upstream_unreachable")}
    else:
        with pytest.raises(aiohttp.ClientPayloadError):
            await replica.chat("a")
    upstream.behave = None
    await chat_all(replica, ["after"])


async def test_odd_header_bytes_cost_no_caller_its_reply(launch, upstream, redis_server):
    async def odd(call):
        body = json.dumps(call.document()).encode()
        head = b"HTTP/1.1 200 OK\r\nX-Note: a\x01b\r\nX-Name: caf\xe9\r\nContent-Length: %d\r\n\r\n"
        call.http.transport.write(head % len(body) + body)
        call.http.transport.close()

    upstream.behave = odd
    replicas = [await launch(redis_url=redis_server.url, **when_full(2)) for _ in range(2)]
    assert {reply.headers["X-Note"] for reply in await embed_all(replicas, inputs(2))} == {"ab"}
    assert len(upstream.calls) == 1


async def test_a_stream_to_an_old_keep_alive_client_ends_with_its_connection(launch, upstream):
    async def streams(call):
        response = await call.open_stream()
        await asyncio.sleep(0.05)
        await response.write(b"all of it")
        return response

    upstream.behave = streams
    reader, writer = await asyncio.open_connection(*(await launch()).gateway.addresses[0])
    writer.write(b"GET /x HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    assert (await asyncio.wait_for(reader.read(), 15)).endswith(b"\r\n\r\nall of it")
    writer.close()


@pytest.mark.parametrize(
    "sent", [b"", b"Content-Type: text/x\r\nDate: then\r\nServer: up\r\nX-Batchgate-Mode: x\r\n"]
)
async def test_a_small_success_has_the_headers_of_any_other_response(launch, upstream, sent):
    async def by_hand(call):
        status = call.body["status"]
        call.http.transport.write(
            b"HTTP/1.1 %d X\r\n%bContent-Length: 2\r\n\r\n{}" % (status, sent)
        )
        await asyncio.Event().wait()

    heads, upstream.behave = [], by_hand
    for status in (200, 201):
        reply = await (await launch()).send("/v1/anything", {"status": status})
        assert (reply.status, reply.raw, reply.mode) == (status, b"{}", "direct")
        varying = ("X-Batchgate-Batch-Id", "X-Batchgate-Queue-Ms", "" if sent else "Date")
        heads.append(sorted((n, n in varying or v) for n, v in reply.headers.items()))
    assert heads[0] == heads[1]
