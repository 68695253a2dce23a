"""The way to an endpoint: the proxy that the environment names, and the sockets."""

import contextlib
import socket
import urllib.request
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult

from gateway.config.values import unquoted

# A NAT forgets a connection that is silent for a few minutes, as a call is while a model thinks.
# macOS has the second name in place of the first.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}


def proxy_for(base_url: str) -> str | None:
    """Looked up once: aiohttp's own lookup takes a thread per call, and also reads .netrc."""
    parts, named = urlsplit(base_url), urllib.request.getproxies_environment()
    proxy = unquoted(named.get(parts.scheme, ""))
    if not proxy or _is_exempt(parts.netloc, parts.hostname or "", unquoted(named.get("no", ""))):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_exempt(netloc: str, host: str, no_proxy: str) -> bool:
    """As in curl and Go, a range matches only a host that is written as an address."""
    for entry in no_proxy.split(","):
        with contextlib.suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return bool(urllib.request.proxy_bypass_environment(netloc, {"no": no_proxy}))  # type: ignore[attr-defined]


def keep_alive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    family, kind, protocol, _, _ = address
    opened = socket.socket(family, kind, protocol)
    # Some sandboxes refuse these options, and a call works without them.
    with contextlib.suppress(OSError):
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return opened


class FixedAddress(AbstractResolver):
    """Resolves every name to one address."""

    def __init__(self, address: str) -> None:
        self._address = address

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(
                hostname=host, host=self._address, port=port, family=family, proto=0, flags=flags
            )
        ]

    async def close(self) -> None:
        pass
