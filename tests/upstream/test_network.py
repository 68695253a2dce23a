"""Proxies and sockets on the way to an upstream."""

import asyncio
import socket

import pytest
from yarl import URL

from gateway.upstream.client import Client
from gateway.upstream.network import proxy_for


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        ("other, 127.0.0.0/8", "127.1.2.3:8000", True),
        ('"127.0.0.1/24,other"', "127.0.0.9", True),
        ("::/64", "[::1]:8000", True),
        (".example", "llm.example", True),
        ("*", "llm.example", True),
        ("127.0.0.0/24,::/64,127.0.0.0/99", "127.0.1.1", False),
        ("127.0.0.0/8", "llm.example", False),
        ("", "127.0.0.1", False),
    ],
)
def test_no_proxy_takes_names_and_ranges(monkeypatch, no_proxy, host, is_direct):
    monkeypatch.setenv("http_proxy", "'proxy.example:3128'")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert proxy_for(f"http://{host}/v1") == (None if is_direct else "http://proxy.example:3128")


async def test_a_silent_call_has_tcp_keep_alive(upstream):
    done = asyncio.Event()

    async def silent(call):
        response = await call.open_stream()
        await done.wait()
        return response

    upstream.behave, client = silent, Client(upstream.url, 10)
    response = await client.send("GET", URL(upstream.url), [], None)
    try:
        opened = response._protocol.transport.get_extra_info("socket")
        assert opened.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        idle = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE
        assert opened.getsockopt(socket.IPPROTO_TCP, idle) == 30
    finally:
        done.set()
        response.close()
        await client.close()
