"""A POST of a small body, written straight to one of aiohttp's connections.

Nearly every call is one. A session would spend much of its CPU on cookies, redirects, payload
types and a task for the body. Pooling, TLS, parsing and the read timeout are still aiohttp's.
"""

import asyncio
from collections.abc import Sequence

import aiohttp
from aiohttp import hdrs
from aiohttp.connector import Connection
from aiohttp.http import RawResponseMessage, StreamWriter
from multidict import CIMultiDict
from yarl import URL

from gateway.upstream.headers import Header

MAX_HEADER_BYTES = 2**16
READ_AHEAD_BYTES = 2**16
# Copying a larger body costs more than writing the head by itself.
_JOINED_BYTES = 2**16


class Poster:
    """For one server, which is reached with no proxy and has no password in its URL."""

    def __init__(self, session: aiohttp.ClientSession, base_url: URL) -> None:
        assert session.connector
        self._connector, self._timeout = session.connector, session.timeout
        self._loop = asyncio.get_running_loop()
        # It is never sent: the connector reads from it where to connect.
        self._address = aiohttp.ClientRequest(hdrs.METH_POST, base_url, loop=self._loop)
        self._host = hdrs.HOST, self._address.headers[hdrs.HOST]

    async def post(
        self, url: URL, headers: Sequence[Header], body: bytes
    ) -> tuple[RawResponseMessage, aiohttp.StreamReader, Connection]:
        """Raises what a session would. The connection is released when the reply's body ends."""
        try:
            connection = await self._connector.connect(self._address, [], self._timeout)
        except TimeoutError as error:
            raise aiohttp.ConnectionTimeoutError from error
        try:
            message, content = await self._exchange(connection, url, headers, body)
        except BaseException:
            end(connection)
            raise
        content.on_eof(lambda: end(connection, is_reusable=True))
        return message, content, connection

    async def _exchange(
        self, connection: Connection, url: URL, headers: Sequence[Header], body: bytes
    ) -> tuple[RawResponseMessage, aiohttp.StreamReader]:
        protocol = connection.protocol
        assert protocol is not None
        protocol.set_response_params(
            read_until_eof=True,
            auto_decompress=False,
            read_timeout=self._timeout.sock_read,
            read_bufsize=READ_AHEAD_BYTES,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        writer = StreamWriter(protocol, self._loop)
        fields = CIMultiDict([self._host, *headers, (hdrs.CONTENT_LENGTH, str(len(body)))])
        await writer.write_headers(f"POST {url.raw_path_qs} HTTP/1.1", fields)
        if len(body) > _JOINED_BYTES:
            writer.send_headers()
        # With no wait for it to be sent, since the upstream may answer without reading it.
        await writer.write(body, drain=False)
        protocol.start_timeout()
        while True:
            message, content = await protocol.read()
            if message.code >= 200 or message.code == 101:
                return message, content


def end(connection: Connection, *, is_reusable: bool = False) -> None:
    """It may be called again, and then does nothing."""
    transport = connection.transport
    if transport and transport.get_write_buffer_size():
        # The upstream has not read the whole body, and closing would wait until it had.
        transport.abort()
    elif is_reusable:
        connection.release()
    connection.close()
