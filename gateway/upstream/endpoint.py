"""An endpoint: one server, and the key that the gateway holds for it."""

import re
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import urlsplit

from yarl import URL

from gateway.apis.base import Api
from gateway.config.profiles import Profile
from gateway.upstream.client import Client
from gateway.upstream.headers import Header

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


class Endpoint:
    def __init__(self, url: str, api_key: str | None, profile: Profile, silence_s: float) -> None:
        self.url, self.api_key, self.profile = BaseUrl(url), api_key, profile
        self.client = Client(url, silence_s)

    def authorised(self, api: Api, headers: Sequence[Header]) -> list[Header]:
        """These headers, and the held key if there is one."""
        if not (self.api_key and api.takes_key):
            return [*headers]
        return [*headers, api.key_header(self.profile, self.api_key, native=self.url.is_native)]
