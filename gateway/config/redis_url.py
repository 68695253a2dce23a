"""Reading REDIS_URL."""

import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import parse_qsl, unquote

from gateway.config.values import Address

Topology = Literal["single", "sentinel", "cluster"]

_TOPOLOGIES: dict[str, Topology] = {"": "single", "sentinel": "sentinel", "cluster": "cluster"}
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_server_name")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_NODE = re.compile(r"(?:([\w.-]+)|\[([\w:.%]+)\])(?::([0-9]+))?")

ALLOWED_FORMS = (
    "redis://[user:password@]host[:port][/db], redis+cluster://host:port,host:port or "
    "redis+sentinel://host:port,host:port/service[/db]; rediss in place of redis for TLS; "
    "query options " + ", ".join(_TLS_OPTIONS + _SENTINEL_OPTIONS)
)


@dataclass(frozen=True, slots=True)
class RedisAddress:
    topology: Topology
    tls: bool
    nodes: tuple[Address, ...]
    service: str
    db: int
    username: str | None
    password: str | None = field(repr=False)
    options: dict[str, str] = field(repr=False)

    def __str__(self) -> str:
        """The URL without its secrets."""
        scheme = "rediss" if self.tls else "redis"
        scheme += "" if self.topology == "single" else f"+{self.topology}"
        path = "".join(f"/{part}" for part in (self.service, self.db) if part)
        return f"{scheme}://{','.join(map(str, self.nodes))}{path}"


def parse_redis_url(url: str) -> RedisAddress:
    """Raises ValueError. Done by hand because URL libraries take only one host."""
    scheme, found, rest = url.partition("://")
    protocol, _, variant = scheme.lower().partition("+")
    if not found or protocol not in ("redis", "rediss") or variant not in _TOPOLOGIES:
        raise ValueError
    topology = _TOPOLOGIES[variant]
    rest, _, query = rest.partition("?")
    login, _, rest = rest.rpartition("@")
    username, _, password = login.partition(":")
    hosts, *path = rest.rstrip("/").split("/")
    service = unquote(path.pop(0)) if topology == "sentinel" and path else ""
    db = int(path.pop(0)) if path else 0
    nodes = tuple(_node(host, 26379 if service else 6379) for host in hosts.split(","))
    options = dict(parse_qsl(query.replace("+", "%2B"), strict_parsing=True))
    if (
        path
        or db < 0
        or (topology == "sentinel" and not service)
        or (topology == "single" and len(nodes) > 1)
        or (topology == "cluster" and db)
        or set(options) - {*_TLS_OPTIONS, *_SENTINEL_OPTIONS}
        or (topology != "sentinel" and set(options) & set(_SENTINEL_OPTIONS))
        or (protocol == "redis" and set(options) & set(_TLS_OPTIONS))
    ):
        raise ValueError
    user, secret = unquote(username) or None, unquote(password) or None
    return RedisAddress(topology, protocol == "rediss", nodes, service, db, user, secret, options)


def _node(text: str, default_port: int) -> Address:
    found = _NODE.fullmatch(text)
    if not found or not 0 < (port := int(found[3] or default_port)) < 2**16:
        raise ValueError
    return Address(found[1] or found[2], port)
