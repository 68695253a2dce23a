"""Small POSTs, which are written straight to a connection, against a server spoken by hand."""

import asyncio
import re

import pytest
from yarl import URL

from gateway.errors import Code, GatewayError
from gateway.upstream.client import Client
from tests.support.waiting import until

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
HEADERS = [("Content-Type", "application/json"), ("X-Twice", "é"), ("X-Twice", "b")]


class Server:
    """It answers each request with the next of `replies`, and hangs up after one that says so."""

    def __init__(self):
        self.replies, self.requests, self.opened, self.closed = [], [], 0, 0

    async def serve(self, reader, writer):
        self.opened += 1
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = int(re.search(rb"Content-Length: (\d+)", head)[1])
                self.requests.append(head + await reader.readexactly(length))
                writer.write(reply := self.replies.pop(0))
                if b"Connection: close" in reply:
                    break
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self.closed += 1
            writer.close()

    def post(self, body=b"{}", method="POST"):
        return self.client.send(method, URL(self.url + "/v1/x?a=%20b", encoded=True), HEADERS, body)


@pytest.fixture
async def server():
    server = Server()
    listening = await asyncio.start_server(server.serve, "127.0.0.1", 0)
    server.url = f"http://127.0.0.1:{listening.sockets[0].getsockname()[1]}"
    server.client = Client(server.url, 10)
    yield server
    await server.client.close()
    listening.close()
    await until(lambda: server.closed == server.opened)


async def body_of(sent):
    response = await sent
    try:
        return await response.read_all()
    finally:
        response.close()


@pytest.mark.parametrize("size", [2, 200_000])
async def test_it_is_the_request_that_a_session_sends_on_the_same_connection(server, size):
    server.replies = [OK] * 3
    for method in ("POST", "PUT", "POST"):
        assert await body_of(server.post(b"x" * size, method)) == b"ok"
    first, by_session, last = server.requests
    assert first == last == by_session.replace(b"PUT", b"POST") and server.opened == 1


@pytest.mark.parametrize(
    ("reply", "body", "connections"),
    [
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\n\r\n" + OK, b"ok", 1),
        (b"HTTP/1.1 204 No Content\r\n\r\n", b"", 1),
        (b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nto the end", b"to the end", 2),
        (OK + OK.replace(b"ok", b"no"), b"ok", 2),
    ],
    ids=["informational", "empty", "unframed", "surplus"],
)
async def test_the_next_call_gets_its_own_reply(server, reply, body, connections):
    server.replies = [reply, OK]
    assert [await body_of(server.post()) for _ in range(2)] == [body, b"ok"]
    assert server.opened == connections


@pytest.mark.parametrize("reply", [b"", OK[:-1]], ids=["before_the_head", "in_the_body"])
async def test_leaving_a_call_drops_its_connection(server, reply):
    server.replies = [reply, OK]
    call = asyncio.create_task(body_of(server.post()))
    await until(lambda: server.requests)
    call.cancel()
    await until(lambda: server.closed)
    assert await body_of(server.post()) == b"ok"


@pytest.mark.parametrize(
    ("reply", "code"), [(b"", Code.upstream_timeout), (b"nonsense\r\n", Code.upstream_unreachable)]
)
async def test_a_call_with_no_reply_fails_and_drops_its_connection(server, reply, code):
    await server.client.close()
    server.replies, server.client = [reply], Client(server.url, 0.5)
    with pytest.raises(GatewayError) as raised:
        await server.post()
    assert raised.value.code is code
    await until(lambda: server.closed)


async def test_a_reply_that_is_left_unread_is_not_taken_for_silence(server):
    await server.client.close()
    body, server.client = b"x" * 2**21, Client(server.url, 1)
    server.replies = [b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)]
    response = await server.post()
    await asyncio.sleep(1.5)
    assert await response.read_all() == body
    response.close()
