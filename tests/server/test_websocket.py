import aiohttp
import pytest
from aiohttp import WSMsgType, web

from gateway.config.file import key_digest
from tests.support.replica import chat_all
from tests.support.upstream import refusal
from tests.support.waiting import until


@pytest.fixture
def closes(upstream):
    """Makes the upstream echo, and lists how its sockets were closed."""
    codes = []

    async def echo(call):
        if call.http.method == "POST":
            return None
        socket = web.WebSocketResponse(protocols=["realtime"], max_msg_size=0)
        await socket.prepare(call.http)
        try:
            async for message in socket:
                if message.data == "close":
                    await socket.close(code=4321, message=b"bye")
                elif message.data == "vanish":
                    call.http.transport.abort()
                else:
                    await (
                        socket.send_str if message.type is WSMsgType.TEXT else socket.send_bytes
                    )(message.data)
        finally:
            codes.append(socket.close_code)
        return socket

    upstream.behave = echo
    return codes


async def test_messages_protocol_and_close_code_cross_and_take_no_slot(launch, http, closes):
    replica, large = await launch(max_in_flight=1), b"\xff" * 5 * 2**20
    url = f"{replica.url}/v1/realtime"
    async with http.ws_connect(url, protocols=["other", "realtime"], max_msg_size=0) as socket:
        await socket.send_bytes(large)
        assert (await socket.receive_bytes(), socket.protocol) == (large, "realtime")
        await chat_all(replica, ["meanwhile"])
        await socket.send_str("close")
        assert (await socket.receive())[:3] == (WSMsgType.CLOSE, 4321, "bye")
    async with http.ws_connect(url) as socket:
        await socket.close(code=4000)
    await until(lambda: len(closes) == 2 and replica.is_idle)
    assert closes[1] == 4000


async def test_upstream_that_vanishes_does_not_look_like_a_clean_close(launch, http, closes):
    replica = await launch()
    async with http.ws_connect(f"{replica.url}/v1/realtime") as socket:
        await socket.send_str("vanish")
        assert (await socket.receive()).type is not WSMsgType.CLOSE
    await until(lambda: replica.is_idle)


async def test_upgrade_is_authenticated_and_refusals_keep_their_status(launch, upstream, http):
    async def refuses(call):
        return refusal(404)

    upstream.behave = refuses
    replica = await launch(
        f'[tenants.a]\nkey_sha256 = "{key_digest("key-a")}"', upstream_api_key="sk-held"
    )
    for key, status in (("wrong", 401), ("key-a", 404)):
        with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
            await http.ws_connect(f"{replica.url}/v1/realtime", headers={"x-api-key": key})
        assert refused.value.status == status
    assert [call.http.headers["Authorization"] for call in upstream.calls] == ["Bearer sk-held"]


async def test_redirect_is_not_followed(launch, upstream, http):
    async def moves(call):
        return web.Response(status=307, headers={"Location": "/elsewhere"})

    upstream.behave = moves
    with pytest.raises(aiohttp.WSServerHandshakeError):
        await http.ws_connect(f"{(await launch()).url}/v1/realtime")
    assert len(upstream.calls) == 1


async def test_a_close_loses_no_message_while_the_client_is_still_talking(launch, upstream, http):
    async def says_goodbye(call):
        socket = web.WebSocketResponse()
        await socket.prepare(call.http)
        for number in range(300):
            await socket.send_str(str(number))
        await socket.close(code=4001)
        return socket

    upstream.behave, replica = says_goodbye, await launch()
    for _ in range(5):
        async with http.ws_connect(f"{replica.url}/v1/realtime") as socket:
            heard = 0
            async for _ in socket:
                heard += 1
                await socket.send_str("more")
            assert (heard, socket.close_code) == (300, 4001)


async def test_an_alias_in_a_clients_message_is_rewritten(launch, upstream):
    async def echoes(call):
        socket = web.WebSocketResponse()
        await socket.prepare(call.http)
        async for message in socket:
            await socket.send_json({"heard": message.json()["model"], "model": "fast"})
        return socket

    upstream.behave = echoes
    replica = await launch('[upstreams.default]\naliases = { fast = "small-1" }')
    async with replica.http.ws_connect(f"{replica.url}/v1/responses") as socket:
        await socket.send_json({"type": "response.create", "model": "fast"})
        assert await socket.receive_json(timeout=10) == {"heard": "small-1", "model": "fast"}
