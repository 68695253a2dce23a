"""Reading a request's body within the replica's bounds."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.apis.base import Api
from gateway.apis.models import MultipartScanner
from gateway.config.settings import MB
from gateway.errors import Code, GatewayError
from gateway.pipeline.admission import AdmissionControl
from gateway.pipeline.request import Request
from gateway.pipeline.tenants import TenantPolicy
from gateway.upstream.encodings import decode_body

_CLIENT_SILENCE_S = 60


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


class Body:
    """One request's body, counted by admission control until `free`."""

    __slots__ = ("_admission", "_held_bytes", "_http", "_max_bytes", "_tenant")

    def __init__(
        self,
        http: web.BaseRequest,
        tenant: TenantPolicy,
        admission: AdmissionControl,
        max_bytes: int,
    ) -> None:
        self._http, self._tenant, self._admission, self._max_bytes = (
            http,
            tenant,
            admission,
            max_bytes,
        )
        self._held_bytes = 0

    async def read_into(self, request: Request) -> None:
        """Raises GatewayError."""
        http = self._http
        if http.content.is_eof() and not http.content.exception():
            raw = http.content.read_nowait()
            self._hold(len(raw), len(raw))
        else:
            self._check(http.content_length or 0)
            chunks, size = [], 0
            async for chunk in self._chunks():
                size += len(chunk)
                self._hold(len(chunk), size)
                chunks.append(chunk)
            raw = b"".join(chunks)
        request.raw = request.body = raw
        if encoding := http.headers.get("Content-Encoding"):
            decoded = decode_body(raw, encoding, self._max_bytes)
            request.body, request.hides_model = decoded or b"", decoded is None
            self._hold(len(request.body), len(request.body))

    async def stream_into(self, request: Request, *, needs_model: bool) -> None:
        """For an upload, which is passed on as it arrives. Raises GatewayError.

        Where the model decides the upstream, a form is held as far as its `model` field.
        """
        headers, chunks = self._http.headers, self._chunks()
        held: deque[bytes] = deque()
        content_type = headers.get("Content-Type", "")
        is_form = content_type.lower().startswith("multipart/")
        if needs_model and is_form and request.head.route.api.runs_model:
            scanner, model = MultipartScanner(content_type), None
            async for chunk in chunks:
                self._hold(len(chunk), 0)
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
            self._admission.free(self._tenant, self._held_bytes)
            self._held_bytes = 0

    def _check(self, size: int) -> None:
        if size > self._max_bytes:
            limit = f"{self._max_bytes / MB:.3g} MB"
            raise GatewayError(Code.body_too_large, f"The body is over the limit of {limit}.")

    def _hold(self, more_bytes: int, size: int) -> None:
        self._check(size)
        if more_bytes:
            self._admission.hold(self._tenant, more_bytes, self._held_bytes)
            self._held_bytes += more_bytes
