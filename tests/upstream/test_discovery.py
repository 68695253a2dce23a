"""Endpoints from DNS, with addresses that come and go."""

import socket
import ssl
from contextlib import AsyncExitStack

import pytest
import trustme

from gateway.upstream import client, discovery
from tests.support.replica import chat_all, embed_all, inputs
from tests.support.upstream import SimulatedUpstream
from tests.support.waiting import spawn, until

NAME = "models.invalid"
ONE, TWO, THREE = "127.0.0.1", "127.0.0.2", "127.0.0.3"


class NameServer:
    """Stands in for the system's resolver."""

    def __init__(self):
        self.addresses, self.lookups = [], 0

    def getaddrinfo(self, host, *_, **__):
        assert host == NAME
        self.lookups += 1
        if not self.addresses:
            raise socket.gaierror(socket.EAI_NONAME, "not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (a, 0)) for a in self.addresses]

    async def answer(self, *addresses):
        self.addresses, before = addresses, self.lookups
        await until(lambda: self.lookups > before + 1)


@pytest.fixture
def dns(monkeypatch):
    server = NameServer()
    monkeypatch.setattr(socket, "getaddrinfo", server.getaddrinfo)
    monkeypatch.setattr(discovery, "LOOKUP_INTERVAL_S", 0.02)
    return server


@pytest.fixture
async def pods(upstream):
    async with AsyncExitStack() as stack:
        try:
            others = [SimulatedUpstream(host=host, port=upstream.port) for host in (TWO, THREE)]
            started = [await stack.enter_async_context(each) for each in others]
        except OSError:
            pytest.skip("this system has only one loopback address")
        yield [upstream, *started]


async def spread(replica, pods):
    """How many of six calls each pod gets."""
    before = [len(pod.calls) for pod in pods]
    for text in inputs(6):
        await embed_all(replica, [text])
    return [len(pod.calls) - count for pod, count in zip(pods, before, strict=True)]


async def test_the_pool_follows_the_addresses_and_outlasts_a_failed_lookup(launch, dns, pods):
    dns.addresses, url = [ONE, TWO, TWO], f"dns+http://{NAME}:{pods[0].port}"
    replica = await launch(upstream_url=url, endpoint_max_in_flight=2)
    assert await spread(replica, pods) == [3, 3, 0]
    assert pods[1].calls[0].http.host == f"{NAME}:{pods[0].port}"
    await dns.answer(THREE, TWO, ONE)
    assert min(await spread(replica, pods)) >= 1
    assert (replica.dispatcher.sender.limits.slots, replica.endpoints_up()) == (6, [1, 1, 1])
    await dns.answer(THREE)
    assert await spread(replica, pods) == [0, 0, 6]
    await dns.answer()
    assert await spread(replica, pods) == [0, 0, 6]
    assert (replica.dispatcher.sender.limits.slots, replica.endpoints_up()) == (2, [1])


async def test_a_new_address_takes_the_backlog_and_an_old_one_ends_its_call(launch, dns, pods):
    dns.addresses, url = [ONE], f"dns+http://{NAME}:{pods[0].port}"
    replica = await launch(upstream_url=url, endpoint_max_in_flight=1)
    [old] = replica.dispatcher.sender.pool.endpoints
    pods[0].hold()
    [calls] = spawn(chat_all(replica, inputs(5)))
    await until(lambda: replica.waiting == 4)
    await dns.answer(TWO, THREE)
    await until(lambda: len(pods[1].calls + pods[2].calls) == 4)
    pods[0].release()
    await calls
    await until(lambda: old.client._session.closed)


async def test_a_certificate_is_checked_against_the_name(launch, dns, monkeypatch):
    authority, serving = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(NAME).configure_cert(serving)
    trusting = ssl.create_default_context()
    authority.configure_trust(trusting)
    monkeypatch.setattr(client, "_tls", lambda: trusting)
    dns.addresses = [ONE]
    async with SimulatedUpstream(serving) as server:
        await chat_all(await launch(upstream_url=f"dns+https://{NAME}:{server.port}"), ["a"])


async def test_it_starts_before_the_name_has_an_address(launch, dns, upstream):
    replica = await launch(upstream_url=f"dns+http://{NAME}:{upstream.port}")
    await dns.answer(ONE)
    await chat_all(replica, ["a"])
