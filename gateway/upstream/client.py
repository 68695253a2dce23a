"""The HTTP client for one endpoint. It adds nothing, decodes nothing and remembers nothing."""

import asyncio
import errno
import resource
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import cache, partial
from typing import Any, TypeGuard

import aiohttp
import structlog
from aiohttp.connector import Connection
from multidict import CIMultiDictProxy
from yarl import URL

from gateway.errors import Code, GatewayError, NeverSent
from gateway.upstream import posting
from gateway.upstream.connector import Connector
from gateway.upstream.encodings import decode_body
from gateway.upstream.headers import Header, end_to_end, retry_headers
from gateway.upstream.network import FixedAddress, keep_alive_socket, proxy_for
from gateway.upstream.posting import MAX_HEADER_BYTES, READ_AHEAD_BYTES, Poster

log = structlog.get_logger()

MAX_REPLY_BYTES = 128 * 2**20

_CONNECT_TIMEOUT_S = 10
# vLLM drops idle sockets at 5 s. Retiring them first avoids racing it.
_IDLE_SOCKET_S = 4
_CHUNK_BYTES = 2**18
_NOT_ADDED = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_DROPS = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError)
_UNCONNECTED = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)

Body = bytes | AsyncIterator[bytes] | None


def descriptor_limit() -> int:
    """Read each time, because it can be changed from outside."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**20 if soft == resource.RLIM_INFINITY else soft


def _open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Leaves the last descriptors for probes, and for connections that are being refused."""
    opened, limit = keep_alive_socket(address), descriptor_limit()
    # A new descriptor is always the lowest that is free.
    if opened.fileno() >= limit - limit // 32:
        opened.close()
        raise OSError(errno.EMFILE, "Too many open files")
    return opened


def _failure(error: BaseException, *, is_resend: bool = False) -> GatewayError:
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        message = f"The gateway is at its limit of {descriptor_limit()} open files."
        return GatewayError(Code.queue_full, message)
    if isinstance(error, _UNCONNECTED) and not is_resend:
        return NeverSent()
    silent = isinstance(error, TimeoutError) and not isinstance(
        error, aiohttp.ConnectionTimeoutError
    )
    return GatewayError(Code.upstream_timeout if silent else Code.upstream_unreachable)


def is_drop(cause: BaseException | None) -> bool:
    """Whether the upstream took the connection, and then closed it without a reply."""
    return isinstance(cause, _DROPS) and not isinstance(cause, aiohttp.ClientConnectorError)


def _retrieve(closed: "asyncio.Future[None]") -> None:
    """Or asyncio would log the error of every pooled connection that is reset."""
    if not closed.cancelled():
        closed.exception()


class UpstreamResponse:
    """An upstream's reply whose body may still be arriving. Whoever holds it must close it."""

    __slots__ = ("_closed", "_content", "_protocol", "_release", "headers", "status")

    def __init__(
        self,
        status: int,
        headers: CIMultiDictProxy[str],
        content: aiohttp.StreamReader,
        connection: Connection | None,
        release: Callable[[], object],
    ) -> None:
        self.status, self.headers, self._content, self._release = status, headers, content, release
        # A reply that is already whole has given up its connection.
        self._protocol = connection.protocol if connection else None
        self._closed = None if self._protocol is None else self._protocol.closed
        if self._closed:
            self._closed.remove_done_callback(_retrieve)
            self._closed.add_done_callback(_retrieve)
            self._closed.add_done_callback(self._report_bad_framing)
        elif self._protocol is not None:
            self._report_bad_framing(None)

    @classmethod
    def of(cls, reply: aiohttp.ClientResponse) -> "UpstreamResponse":
        return cls(reply.status, reply.headers, reply.content, reply.connection, reply.release)

    def _report_bad_framing(self, _: object) -> None:
        """After bad framing in a body, aiohttp hangs up but leaves its reader waiting for ever."""
        error = None if self._protocol is None else self._protocol.exception()
        if isinstance(error, aiohttp.http.HttpProcessingError) and not self._content.is_eof():
            self._content.set_exception(error)

    @property
    def relayed_headers(self) -> list[Header]:
        return end_to_end(self.headers)

    def whole(self) -> bytes | None:
        """The body, if all of it has arrived."""
        content = self._content
        return content.read_nowait() if content.is_eof() and not content.exception() else None

    async def read(self) -> bytes:
        """The next bytes as they were sent, or b"" at a clean end."""
        try:
            return await self._content.readany()
        except _FAILURES as error:
            raise _failure(error) from error

    async def read_some(self, max_bytes: int) -> bytes:
        """The body, or enough of it to show that it is larger than this."""
        chunks, size = [], 0
        while size <= max_bytes and (chunk := await self.read()):
            chunks.append(chunk)
            size += len(chunk)
        return b"".join(chunks)

    async def read_all(self, max_bytes: int = MAX_REPLY_BYTES) -> bytes:
        body = await self.read_some(max_bytes)
        if len(body) > max_bytes:
            raise GatewayError(Code.upstream_unreachable, "The upstream's reply is too large.")
        return body

    def decoded(self, raw: bytes) -> bytes:
        """The body without its content encoding, or b"" if that cannot be read."""
        decoded = decode_body(raw, self.headers.get("Content-Encoding", ""), MAX_REPLY_BYTES)
        return decoded if decoded is not None and len(decoded) <= MAX_REPLY_BYTES else b""

    def close(self) -> None:
        if self._closed:
            self._closed.remove_done_callback(self._report_bad_framing)
        if not self._content.is_eof():
            # For a read that is still waiting.
            self._content.set_exception(aiohttp.ClientConnectionError())
        # With the body unfinished this drops the connection, which is what stops the upstream.
        self._release()


class _BareRequest(aiohttp.ClientRequest):
    """Adds no header of its own, at less cost than a session's `skip_auto_headers`."""

    def update_auto_headers(self, skip_auto_headers: object) -> None:
        # Of those, only Content-Type would be added anywhere but here.
        if aiohttp.hdrs.CONTENT_TYPE not in self.headers:
            super().update_auto_headers(_NOT_ADDED)


@cache
def _tls() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    return context


class Client:
    def __init__(self, base_url: str, silence_s: float, address: str = "") -> None:
        """With an `address`, the URL's host is only the name in `Host` and in the certificate."""
        self._silence_s, self._next_log_s = silence_s, 0.0
        self._proxy = None if address else proxy_for(base_url)
        self._resolver = FixedAddress(address) if address else None
        self._secure = base_url.lower().startswith("https")
        self._session = self._open(keepalive_timeout=_IDLE_SOCKET_S)
        self._fresh_session = self._open(force_close=True)
        self._upgrade_session = self._open((_refuse_redirect,), force_close=True)
        url = URL(base_url)
        is_plain = not (self._proxy or url.raw_user or url.raw_password)
        self._poster = Poster(self._session, url) if is_plain else None

    def _open(
        self, middlewares: Sequence[aiohttp.ClientMiddlewareType] = (), **pooling: Any
    ) -> aiohttp.ClientSession:
        connect_s = min(_CONNECT_TIMEOUT_S, self._silence_s)
        return aiohttp.ClientSession(
            connector=Connector(
                limit=0,
                ssl=_tls() if self._secure else True,
                socket_factory=_open_socket,
                resolver=self._resolver,
                **pooling,
            ),
            timeout=aiohttp.ClientTimeout(connect=connect_s, sock_read=self._silence_s),
            cookie_jar=aiohttp.DummyCookieJar(),
            request_class=_BareRequest,
            auto_decompress=False,
            read_bufsize=READ_AHEAD_BYTES,
            proxy=self._proxy,
            middlewares=middlewares,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    async def send(
        self,
        method: str,
        url: URL,
        headers: Sequence[Header],
        body: Body,
        *,
        idempotent: bool = False,
    ) -> UpstreamResponse:
        """Returns once the reply's head has come. Raises GatewayError.

        An `idempotent` call whose connection is lost before any reply is sent once more, on a
        new one: the upstream may have closed an idle socket just as we took it.
        """
        is_resend = False
        try:
            try:
                if self._poster and method == "POST" and _is_small(body):
                    head, content, connection = await self._poster.post(url, headers, body)
                    release = partial(posting.end, connection)
                    return UpstreamResponse(head.code, head.headers, content, connection, release)
                return await self._send(self._session, method, url, headers, body)
            except _FAILURES as error:
                if not (idempotent and is_drop(error)):
                    raise
            is_resend = True
            return await self._send(self._fresh_session, method, url, headers, body)
        except _FAILURES as error:
            self._log_failure(url, error)
            raise _failure(error, is_resend=is_resend) from error

    def _log_failure(self, url: URL, error: BaseException) -> None:
        """Once a second at most, and without the error's text, which may quote a URL's key."""
        if time.monotonic() >= self._next_log_s:
            self._next_log_s = time.monotonic() + 1
            causes = (type(each).__name__ for each in (error, error.__cause__) if each)
            log.warning("upstream_failed", host=url.host, port=url.port, cause=": ".join(causes))

    async def _send(
        self,
        session: aiohttp.ClientSession,
        method: str,
        url: URL,
        headers: Sequence[Header],
        body: Body,
    ) -> UpstreamResponse:
        if isinstance(body, bytes) and len(body) > _CHUNK_BYTES:
            headers, body = [*headers, ("Content-Length", str(len(body)))], _in_chunks(body)
        if body is None or isinstance(body, bytes):
            data = aiohttp.BytesPayload(body) if body else body
            sent = session.request(method, url, headers=headers, data=data, allow_redirects=False)
            return UpstreamResponse.of(await sent)
        # aiohttp starts its read timeout only after the body is sent, so an upstream that stops
        # reading would hold the call for ever.
        async with asyncio.timeout(None) as stall:
            upload = _Upload(body, stall, self._silence_s)
            try:
                return UpstreamResponse.of(
                    await session.request(
                        method, url, headers=headers, data=upload.chunks(), allow_redirects=False
                    )
                )
            finally:
                upload.stall = None

    async def websocket(
        self, url: URL, headers: Sequence[Header], protocols: Sequence[str], max_bytes: int
    ) -> aiohttp.ClientWebSocketResponse:
        """Raises GatewayError, with the upstream's status if it refused the upgrade."""
        try:
            return await self._upgrade_session.ws_connect(
                url,
                headers=headers,
                protocols=protocols,
                autoping=False,
                autoclose=False,
                max_msg_size=max_bytes,
            )
        except aiohttp.WSServerHandshakeError as error:
            status = error.status if error.status >= 400 else 502
            message = "The upstream refused the WebSocket upgrade."
            hints = retry_headers(error.headers.items()) if error.headers else ()
            raise GatewayError(
                Code.upstream_error, message, status=status, retry_headers=hints
            ) from error
        except _FAILURES as error:
            raise _failure(error) from error

    async def close(self) -> None:
        for session in (self._session, self._fresh_session, self._upgrade_session):
            await session.close()


def _is_small(body: Body) -> TypeGuard[bytes]:
    return isinstance(body, bytes) and 0 < len(body) <= _CHUNK_BYTES


async def _refuse_redirect(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """ws_connect cannot be told not to follow one, and would take the key along."""
    response = await send(request)
    if 300 <= response.status < 400:
        response.close()
        raise GatewayError(Code.upstream_error, "The upstream redirected the WebSocket upgrade.")
    return response


async def _in_chunks(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), _CHUNK_BYTES):
        yield body[start : start + _CHUNK_BYTES]


class _Upload:
    """A body that may take any time, so long as the upstream keeps taking it."""

    def __init__(
        self, body: AsyncIterator[bytes], stall: asyncio.Timeout, silence_s: float
    ) -> None:
        self._body, self._silence_s = body, silence_s
        self.stall: asyncio.Timeout | None = stall

    async def chunks(self) -> AsyncIterator[bytes]:
        loop = asyncio.get_running_loop()
        async for chunk in self._body:
            self._expire_at(loop.time() + self._silence_s)
            yield chunk
            self._expire_at(None)

    def _expire_at(self, when: float | None) -> None:
        if self.stall and not self.stall.expired():
            self.stall.reschedule(when)
