"""Reading a request's body within the replica's bounds."""

import asyncio
import io
import math
from collections import deque
from collections.abc import AsyncIterator
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.apis.base import Api
from gateway.apis.models import MultipartScanner
from gateway.batching.density import count_values
from gateway.clock import now_ms
from gateway.config.settings import MB
from gateway.errors import Code, GatewayError
from gateway.pipeline.budget import (
    LIGHT_TENANT,
    NO_ROOM,
    REQUEST,
    RESPONSE,
    Ceiling,
    Claim,
    ClientWatch,
)
from gateway.pipeline.request import Request
from gateway.pipeline.streams import SOCKET_BYTES
from gateway.pipeline.submit import Pipeline
from gateway.server.connection import connection_of
from gateway.upstream.encodings import MAX_LAYERS, decode_in_steps

_CLIENT_SILENCE_S = 60
# Long enough for a stalled client to be found and cut off.
_BRIEF_WAIT_MS = 2200
_BOMB_RATIO, _BOMB_VALUES = 500, 5_000_000
_BOMB = f"The body expands more than {_BOMB_RATIO} times, to more than {_BOMB_VALUES:,} values."
_WAITING = Ceiling(0.25, 0.9)
# The objects of an open request and its call. Its head is held as bytes, as text and in its target.
_REQUEST_BYTES, _HEAD_COPIES = 2**15, 4


def is_upload(http: web.BaseRequest, api: Api, *, needs_model: bool) -> bool:
    """Whether the body is to be passed on unparsed. curl labels JSON as a form unless told."""
    kind = http.headers.get("Content-Type", "")
    if kind == "application/json" or not http.body_exists:
        return False
    kind = kind.partition(";")[0].strip().lower()
    if api.native or api.generates:
        return kind.startswith("multipart/")
    if needs_model and kind in ("", "text/plain", "application/x-www-form-urlencoded"):
        return False
    return not kind.endswith(("/json", "+json"))


def _is_bomb(raw: bytes, decoded: bytes) -> bool:
    """It costs its sender nothing, and would cost the upstream that all tenants share gigabytes."""
    is_inflated = len(decoded) > max(_BOMB_VALUES, _BOMB_RATIO * len(raw))
    return is_inflated and count_values(decoded) > _BOMB_VALUES


class Body:
    """One request's body, counted by admission control and the memory budget until `free`."""

    __slots__ = ("_claim", "_held_bytes", "_http", "_max_bytes", "_pipeline", "_request", "_tenant")

    def __init__(
        self,
        http: web.BaseRequest,
        request: Request,
        claim: Claim,
        pipeline: Pipeline,
        max_bytes: int,
    ) -> None:
        self._http, self._request, self._claim = http, request, claim
        self._pipeline, self._max_bytes, self._held_bytes = pipeline, max_bytes, 0
        self._tenant = request.head.tenant

    async def read(self) -> None:
        """Raises GatewayError."""
        http, request = self._http, self._request
        if http.content.is_eof() and not http.content.exception():
            raw = http.content.read_nowait()
            if len(raw) > self._max_bytes or not self._hold(len(raw), self._overhead()):
                self._check(len(raw))
                await self.admit(len(raw))
        else:
            raw = await self._receive()
        request.raw = request.body = raw
        if encoding := http.headers.get("Content-Encoding"):
            decoded = await self._decode(raw, encoding)
            if decoded and _is_bomb(raw, decoded):
                raise GatewayError(Code.body_too_large, _BOMB)
            request.body, request.hides_model = decoded or b"", decoded is None

    async def _receive(self) -> bytes:
        # All that is announced is taken at once, so that half-read bodies cannot block each other.
        announced, buffer = self._http.content_length or 0, io.BytesIO()
        self._check(announced)
        await self.admit(announced)
        connection = connection_of(self._http)
        connection.is_body_counted = announced > 0
        try:
            async for chunk in self._chunks():
                if len(chunk) == announced:
                    # Unlike writing to it, this makes no copy.
                    buffer = io.BytesIO(chunk)
                else:
                    await self._append(buffer, chunk, 0)
        finally:
            connection.is_body_counted = False
        return buffer.getvalue()

    async def _decode(self, raw: bytes, encoding: str) -> bytes | None:
        """None if it is unreadable."""
        names = [name.strip() for name in encoding.lower().split(",")]
        if len(names) > MAX_LAYERS:
            return None
        for name in reversed(names):
            if name == "identity":
                continue
            buffer, before, is_readable = io.BytesIO(), self._held_bytes, True
            for step, chunk in enumerate(decode_in_steps(raw, name), 1):
                is_readable = chunk is not None
                if chunk is None:
                    buffer = io.BytesIO()
                else:
                    await self._append(buffer, chunk, before)
                if not step % 4:
                    await asyncio.sleep(0)
            if not is_readable:
                return None
            raw = buffer.getvalue()
        return raw

    async def _append(self, buffer: io.BytesIO, chunk: bytes, other_bytes: int) -> None:
        size = buffer.tell() + len(chunk)
        self._check(size)
        if (more := other_bytes + size - self._held_bytes) > 0:
            await self._wait_for(more, 0)
        buffer.write(chunk)

    async def stream(self, *, needs_model: bool) -> None:
        """For an upload, which is passed on as it arrives. Raises GatewayError.

        Where the model decides the upstream, a form is held as far as its `model` field.
        """
        request, headers = self._request, self._http.headers
        buffered = min(self._http.content_length or SOCKET_BYTES, SOCKET_BYTES)
        await self._wait_for(0, self._overhead() + buffered)
        chunks, held = self._chunks(), deque[bytes]()
        content_type = headers.get("Content-Type", "")
        is_form = content_type.lower().startswith("multipart/")
        if needs_model and is_form and request.head.route.api.runs_model:
            scanner, model = MultipartScanner(content_type), None
            async for chunk in chunks:
                await self._wait_for(len(chunk), 0)
                held.append(chunk)
                if (model := scanner.feed(chunk)) is not None or self._held_bytes > self._max_bytes:
                    break
            is_unread = self._held_bytes > self._max_bytes or "Content-Encoding" in headers
            request.model, request.hides_model = model or "", is_unread
        if "Content-Length" in headers:
            request.noise = [*request.noise, ("Content-Length", headers["Content-Length"])]
        request.upload = self._resume(held, chunks)

    async def _resume(self, held: deque[bytes], rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        while held:
            yield held.popleft()
        self.free()
        async for chunk in rest:
            yield chunk

    async def _chunks(self) -> AsyncIterator[bytes]:
        http, watch = self._http, ClientWatch(self._claim, _CLIENT_SILENCE_S, is_sender=True)
        watch.blocks_slot = partial(self._pipeline.blocks_slot, self._request)
        # The client is asked for its body only once it is wanted.
        waits = http.headers.get("Expect", "").lower() == "100-continue" and http.version >= (1, 1)
        if waits and http.transport:
            http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not http.content.at_eof() or http.content.exception():
            try:
                chunk = http.content.read_nowait() or await watch.wait(http.content.readany())
            except TimeoutError:
                raise GatewayError(Code.invalid_body, "The request body stalled.") from None
            except (OSError, HttpProcessingError, web.RequestPayloadError):
                raise GatewayError(Code.invalid_body) from None
            if chunk:
                watch.moved(len(chunk))
                yield chunk

    def free(self) -> None:
        if self._held_bytes:
            self._pipeline.admission.free(self._tenant, self._held_bytes)
            self._claim.add(-min(self._held_bytes, self._claim.size))
            self._held_bytes = 0

    def close(self) -> None:
        """Frees all that the request holds."""
        if self._held_bytes:
            self._pipeline.admission.free(self._tenant, self._held_bytes)
            self._held_bytes = 0
        self._claim.add(-self._claim.size)
        if parsed := self._request.parsed:
            parsed.release()

    def _check(self, size: int) -> None:
        if size > self._max_bytes:
            limit = f"{self._max_bytes / MB:.3g} MB"
            raise GatewayError(Code.body_too_large, f"The body is over the limit of {limit}.")

    def _overhead(self) -> int:
        connection = connection_of(self._http)
        return _REQUEST_BYTES + _HEAD_COPIES * connection.head_bytes + connection.tls_bytes

    def _hold(self, body_bytes: int, other_bytes: int) -> bool:
        claim, size = self._claim, body_bytes + other_bytes
        # A body that has begun may use the room of a response, to be decoded.
        ceiling = RESPONSE if self._held_bytes else REQUEST
        if not (claim.take(size, ceiling) or claim.take(size, LIGHT_TENANT)):
            return False
        if body_bytes and not self._pipeline.admission.hold(
            self._tenant, body_bytes, self._held_bytes
        ):
            claim.add(-size)
            return False
        self._held_bytes += body_bytes
        return True

    async def admit(self, body_bytes: int) -> None:
        """Takes room for the request and this much of its body. Raises GatewayError."""
        await self._wait_for(body_bytes, self._overhead())

    async def _wait_for(self, body_bytes: int, other_bytes: int) -> None:
        """Waits briefly, and then for as long as others who waited are getting their turns."""
        if self._hold(body_bytes, other_bytes):
            return
        claim, tenant, budget = self._claim, self._tenant, self._claim.budget

        def is_over_share() -> bool:
            return self._pipeline.admission.is_over_share(tenant, body_bytes) or not claim.fits(
                body_bytes + other_bytes, REQUEST._replace(total=math.inf)
            )

        # Apart from its tenant's other bytes, which are what it waits for.
        waiting = Claim(budget, f"{tenant.name}\nwaiting")
        deadline_ms = now_ms() + tenant.queue_timeout_ms
        # Bodies that each hold a part would keep one another waiting.
        is_patient = not self._held_bytes
        try:
            if waiting.take(other_bytes // 2 + min(body_bytes, SOCKET_BYTES), _WAITING):
                attempt = partial(self._hold, body_bytes, other_bytes)
                while (left_ms := deadline_ms - now_ms()) > 0:
                    wait_ms = min(left_ms, _BRIEF_WAIT_MS)
                    if await budget.wait(tenant.name, attempt, is_over_share, wait_ms):
                        return
                    if not is_patient or now_ms() - budget.granted_ms > wait_ms:
                        break
        finally:
            waiting.release()
        raise GatewayError(Code.queue_full, NO_ROOM)
