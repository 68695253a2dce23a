"""Connections to the one Redis server that holds an upstream's keys.

All of an upstream's keys share a slot, so Sentinel and Cluster only decide which server that is.
Nothing here retries or reconnects: a script that is replayed repeats its effects.
"""

import asyncio
import contextlib
import ipaddress
import itertools
import ssl
from collections.abc import Mapping, Sequence
from typing import Any

from redis.asyncio.connection import Connection, SSLConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.exceptions import RedisError, ResponseError

from gateway.config.redis_url import RedisAddress
from gateway.config.values import Address

Command = Sequence[bytes | str | int]

CONNECT_TIMEOUT_S = 1.0
_SENTINEL_POLL_S = 1.0


class LinkError(Exception):
    """Redis cannot be used just now. The message says why, and holds no secret."""


def describe(error: BaseException) -> str:
    # Redis quotes a command's arguments back in some errors.
    return f"{type(error).__name__}: {str(error).partition(', with args')[0][:200]}".rstrip(": ")


class Link:
    """One connection, for one task at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # Counts up while a reply is awaited. See `is_stalled`.
        self._checks: int | None = None

    async def run(self, commands: Sequence[Command]) -> list[Any]:
        """The replies to a pipeline. A command that Redis refused gives its ResponseError."""
        connection, replies = self._connection, []
        if not connection.is_connected:
            raise LinkError("the connection is closed")
        self._checks = 0
        try:
            packed = connection.pack_commands(commands)
            await connection.send_packed_command(packed, check_health=False)
            for _ in commands:
                try:
                    replies.append(await connection.read_response())
                except ResponseError as refusal:
                    replies.append(refusal)
        except (RedisError, OSError) as error:
            raise LinkError(describe(error)) from error
        finally:
            self._checks = None
        return replies

    async def call(self, *command: bytes | str | int) -> Any:
        [reply] = await self.run([command])
        return accepted(reply)

    def is_stalled(self, max_checks: int) -> bool:
        """Whether one reply has been awaited through this many calls of this method.

        Counting checks rather than seconds keeps a pause of our own from looking like Redis's.
        """
        if self._checks is None:
            return False
        self._checks += 1
        return self._checks > max_checks

    async def close(self) -> None:
        with contextlib.suppress(RedisError, OSError):
            await self._connection.disconnect(nowait=True)


def accepted(reply: Any) -> Any:
    if isinstance(reply, ResponseError):
        raise LinkError(describe(reply))
    return reply


class _NamedConnection(SSLConnection):
    """TLS to a server whose certificate must be valid for one of these names."""

    def __init__(self, names: list[str], **arguments: Any) -> None:
        super().__init__(ssl_cert_reqs="required", ssl_check_hostname=True, **arguments)
        self._names, self._name = names, names[0]

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), "server_hostname": self._name}

    async def _connect(self) -> None:
        for name in self._names:
            self._name = name
            try:
                await super()._connect()  # type: ignore[no-untyped-call]
                return
            except ssl.SSLCertVerificationError:
                if name == self._names[-1]:
                    raise


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _server_names(address: RedisAddress, node: Address) -> list[str]:
    """Clusters and Sentinels announce addresses, while certificates usually name hosts.

    So an address may also prove a name that the operator wrote in the URL, and no other.
    """
    if not _is_ip(node.host):
        return [node.host]
    if chosen := address.options.get("ssl_server_name"):
        return [chosen]
    seeds = () if node in address.nodes else address.nodes
    return [*dict.fromkeys(seed.host for seed in seeds if not _is_ip(seed.host)), node.host]


async def connect(address: RedisAddress, node: Address, *, sentinel: bool = False) -> Link:
    options = address.options
    arguments: dict[str, Any] = {
        "host": node.host,
        "port": node.port,
        "db": 0 if sentinel else address.db,
        "username": options.get("sentinel_username") if sentinel else address.username,
        "password": options.get("sentinel_password") if sentinel else address.password,
        "protocol": 2,
        "retry": Retry(NoBackoff(), 0),
        "socket_timeout": None,
        "socket_connect_timeout": None,
        "socket_read_size": 2**18,
        "driver_info": None,
    }
    tls: dict[str, Any] = {name: path for name, path in options.items() if name.startswith("ssl_")}
    tls.pop("ssl_server_name", None)
    connection = (
        _NamedConnection(_server_names(address, node), **tls, **arguments)
        if address.tls
        else Connection(**arguments)
    )
    link = Link(connection)
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S * (2 if address.tls else 1)):
            await connection.connect()  # type: ignore[no-untyped-call]
    except BaseException as error:
        await link.close()
        if isinstance(error, RedisError | OSError):
            raise LinkError(describe(error)) from error
        raise
    return link


async def locate(address: RedisAddress, key: str, known: Sequence[Address] = ()) -> list[Address]:
    """The server that holds this key, then any other cluster nodes worth asking next time."""
    if address.topology == "single":
        return [address.nodes[0]]
    problem = "no server answered"
    for node in dict.fromkeys((*address.nodes, *known)):
        try:
            link = await connect(address, node, sentinel=address.topology == "sentinel")
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT_S):
                    return await _ask(link, address, node, key)
            finally:
                await link.close()
        except (LinkError, TimeoutError) as error:
            problem = f"{node}: {str(error) or 'no answer'}"
    raise LinkError(problem)


async def new_primary(address: RedisAddress, primary: Address) -> Address:
    """Returns when a Sentinel names another primary.

    It stays connected, because setting up TLS blocks the loop while certificates are read.
    """
    sentinels = itertools.cycle(address.nodes)
    while True:
        await asyncio.sleep(_SENTINEL_POLL_S)
        node = next(sentinels)
        with contextlib.suppress(LinkError, TimeoutError):
            link = await connect(address, node, sentinel=True)
            try:
                while True:
                    async with asyncio.timeout(CONNECT_TIMEOUT_S):
                        [named] = await _ask(link, address, node, "")
                    if named != primary:
                        return named
                    await asyncio.sleep(_SENTINEL_POLL_S)
            finally:
                await link.close()


async def _ask(link: Link, address: RedisAddress, asked: Address, key: str) -> list[Address]:
    if address.topology == "sentinel":
        found = await link.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", address.service)
        if not found:
            raise LinkError(f"it knows no service named {address.service!r}")
        return [Address(found[0].decode(), int(found[1]))]
    slot, owner, others = key_slot(key.encode()), [], []
    for first, last, *servers in await link.call("CLUSTER", "SLOTS"):
        nodes = [Address((host or b"").decode() or asked.host, port) for host, port, *_ in servers]
        others += nodes
        if first <= slot <= last:
            owner = nodes[:1]
    if not owner:
        raise LinkError("no node serves our slot")
    return list(dict.fromkeys(owner + others))[:16]
