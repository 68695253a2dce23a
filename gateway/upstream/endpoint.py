"""An endpoint: one server, and the key that the gateway holds for it."""

import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import urlsplit

from yarl import URL

from gateway.apis.base import Api
from gateway.clock import now_ms
from gateway.config.endpoints import EndpointConfig
from gateway.config.file import Upstream
from gateway.config.values import Address
from gateway.telemetry.records import Peer
from gateway.upstream.balancing import EndpointState
from gateway.upstream.client import Client
from gateway.upstream.headers import Header
from gateway.upstream.health import Health
from gateway.upstream.recent_calls import RecentCalls

_VERSION_SEGMENT = re.compile(r"/v\d+[a-z0-9]*(/|$)")
_LEADING_V1 = re.compile(r"/v1(?=[/?]|$)")


class BaseUrl:
    def __init__(self, url: str) -> None:
        self._parts = urlsplit(url)
        self._prefix = self._parts.path.rstrip("/")
        self._has_version = bool(_VERSION_SEGMENT.search(self._prefix))
        self.is_native = "openai" not in self._prefix.split("/")
        self.join = lru_cache(maxsize=16)(self._join)

    def relative(self, target: str) -> str:
        """A request's path and query, less a version that this URL already has."""
        return target[3:] if self._has_version and _LEADING_V1.match(target) else target

    def _join(self, target: str) -> URL:
        """The host is always this URL's, whatever the request says."""
        parts, (path, _, query) = self._parts, self.relative(target).partition("?")
        return URL.build(
            scheme=parts.scheme,
            authority=parts.netloc,
            path=self._prefix + path or "/",
            query_string=f"{parts.query}&{query}"
            if parts.query and query
            else parts.query or query,
            encoded=True,
        )


class Endpoint(EndpointState):
    def __init__(
        self, upstream: Upstream, config: EndpointConfig, silence_s: float, address: str = ""
    ) -> None:
        """`address` is the one of its host's addresses that it stands for, if DNS gave it."""
        super().__init__(hashlib.blake2b(ascii((config.identity, address)).encode()).digest())
        self.config, self.profile, self.address = config, upstream.profile, address
        self.url, self.api_key = BaseUrl(config.base_url), config.api_key
        self.client = Client(config.base_url, silence_s, address)
        root = self.url.join("/")
        host, port = root.host or "", root.port or 0
        self.server = str(Address(address or host, port))
        self.peer = Peer(upstream.name, self.profile.kind, host, port, self.server)
        # Its calls and WebSockets of any kind.
        self.users = 0
        self.last_call_ms = now_ms()
        self.recent_calls = RecentCalls()

    @property
    def label(self) -> str:
        """Its name in metrics and logs: its server, and a number if the pool has that twice."""
        return self.peer.endpoint

    def reconfigure(self, config: EndpointConfig) -> None:
        if config.api_key != self.api_key:
            # The old key may be why it was ejected or paused.
            self.health, self.learned = Health(), {}
        self.config, self.api_key = config, config.api_key
        self.max_in_flight = config.max_in_flight or 0
        self.call_ms, self.token_ms = (60_000 / n if n else 0 for n in (config.rpm, config.tpm))

    def authorised(self, api: Api, headers: Sequence[Header]) -> list[Header]:
        """These headers, and the held key if there is one."""
        if not (self.api_key and api.takes_key):
            return [*headers]
        return [*headers, api.key_header(self.profile, self.api_key, native=self.url.is_native)]
