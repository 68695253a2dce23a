"""Reading a request's body within the replica's bounds."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.config.settings import MB
from gateway.errors import Code, GatewayError
from gateway.pipeline.admission import AdmissionControl
from gateway.pipeline.request import TenantPolicy
from gateway.upstream.headers import inflate

_CLIENT_SILENCE_S = 60


class Body:
    """One request's body, counted against the room until `free`."""

    __slots__ = ("_held_bytes", "_http", "_most_bytes", "_room", "_terms")

    def __init__(
        self, http: web.BaseRequest, terms: TenantPolicy, room: AdmissionControl, most_bytes: int
    ) -> None:
        self._http, self._terms, self._room, self._most_bytes = http, terms, room, most_bytes
        self._held_bytes = 0

    async def read(self) -> tuple[bytes, bytes]:
        """As it came, and decoded (b"" if it cannot be). Raises GatewayError."""
        http = self._http
        if http.content.is_eof() and not http.content.exception():
            raw = http.content.read_nowait()
            self._hold(len(raw), len(raw))
        else:
            self._check(http.content_length or 0)
            chunks, size = [], 0
            async for chunk in self.chunks():
                size += len(chunk)
                self._hold(len(chunk), size)
                chunks.append(chunk)
            raw = b"".join(chunks)
        encoding = http.headers.get("Content-Encoding")
        if not encoding:
            return raw, raw
        plain = inflate(raw, encoding, self._most_bytes) or b""
        self._hold(len(plain), len(plain))
        return raw, plain

    async def chunks(self) -> AsyncIterator[bytes]:
        http = self._http
        # The client is asked for its body only once it is wanted.
        waits = http.headers.get("Expect", "").lower() == "100-continue" and http.version >= (1, 1)
        if waits and http.transport:
            http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while True:
            try:
                async with asyncio.timeout(_CLIENT_SILENCE_S):
                    chunk = await http.content.readany()
            except (OSError, HttpProcessingError, web.RequestPayloadError):
                raise GatewayError(Code.invalid_body) from None
            if not chunk:
                return
            yield chunk

    def free(self) -> None:
        if self._held_bytes:
            self._room.free(self._terms, self._held_bytes)
            self._held_bytes = 0

    def _check(self, size: int) -> None:
        if size > self._most_bytes:
            limit = f"{self._most_bytes / MB:.3g} MB"
            raise GatewayError(Code.body_too_large, f"The body is over the limit of {limit}.")

    def _hold(self, more_bytes: int, size: int) -> None:
        self._check(size)
        if more_bytes:
            self._room.hold(self._terms, more_bytes, self._held_bytes)
            self._held_bytes += more_bytes
