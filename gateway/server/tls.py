"""TLS for a client's connection, over the standard library's `ssl.SSLObject`.

The event loop's own TLS shows a connection to its protocol only after the handshake, and hides
what its socket has yet to write. Here a handshake is the start of the first request head, so the
same deadline, cap and memory limit apply, and the socket's buffer is the only one.
"""

import asyncio
import contextlib
import ssl
from typing import Any, cast

from gateway.errors import Code, GatewayError
from gateway.server.connection import Connection, Owner

# A memory BIO keeps the largest size that it has had, so data passes through in small parts.
_PART_BYTES = 2**12
_RECORD_BYTES = 2**14
_HANDSHAKE_RECORD = 0x16
# Estimates of what OpenSSL holds for a connection, and holds besides during its handshake.
_SESSION_BYTES, _HANDSHAKE_BYTES = 2**16, 2**15


class TlsTransport(asyncio.Transport):
    """Encrypts at once what is written, and leaves flow control to the socket's transport."""

    def __init__(
        self, socket: asyncio.Transport, context: ssl.SSLContext, protocol: asyncio.BaseProtocol
    ) -> None:
        self.socket, self._protocol = socket, protocol
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self.is_established = self.has_peer_closed = self._has_ended = False
        self.handshake_bytes = 0

    def decrypt(self, data: memoryview) -> bytes:
        """Returns what this completes, and answers a handshake. Raises ssl.SSLError."""
        parts = []
        try:
            for start in range(0, len(data), _PART_BYTES):
                size = self._incoming.write(data[start : start + _PART_BYTES])
                try:
                    if not self.is_established:
                        self.handshake_bytes += size
                        self._tls.do_handshake()
                        self.is_established = True
                    while part := self._tls.read(_RECORD_BYTES):
                        parts.append(part)
                except ssl.SSLWantReadError:
                    continue
                self.has_peer_closed = True
                break
        finally:
            # After an error, this is the alert that tells the client why.
            self._send(self._outgoing.read())
        return b"".join(parts)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._has_ended or self.socket.is_closing():
            return
        view, records = memoryview(data), []
        for start in range(0, len(view), _RECORD_BYTES):
            self._tls.write(view[start : start + _RECORD_BYTES])
            records.append(self._outgoing.read())
        self._send(b"".join(records))

    def write_eof(self) -> None:
        self._notify_close()
        self.socket.write_eof()

    def close(self) -> None:
        self._notify_close()
        self.socket.close()

    def _notify_close(self) -> None:
        if self.is_established and not self._has_ended:
            # It raises for want of the client's own notice, which nothing here needs.
            with contextlib.suppress(ssl.SSLError):
                self._tls.unwrap()
            self._send(self._outgoing.read())
        self._has_ended = True

    def _send(self, data: bytes) -> None:
        if data and not self.socket.is_closing():
            self.socket.write(data)

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._protocol

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = protocol

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "sslcontext":
            return self._tls.context
        return self.socket.get_extra_info(name, default)

    def abort(self) -> None:
        self.socket.abort()

    def is_closing(self) -> bool:
        return self.socket.is_closing()

    def is_reading(self) -> bool:
        return self.socket.is_reading()

    def pause_reading(self) -> None:
        self.socket.pause_reading()

    def resume_reading(self) -> None:
        self.socket.resume_reading()

    def get_write_buffer_size(self) -> int:
        return self.socket.get_write_buffer_size()

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return self.socket.get_write_buffer_limits()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self.socket.set_write_buffer_limits(high, low)


class TlsConnection(Connection):
    __slots__ = ("_context", "_tls")

    def __init__(self, owner: Owner, context: ssl.SSLContext) -> None:
        super().__init__(owner)
        self._context = context
        # Made for the first byte, so that a connection which sends nothing costs little.
        self._tls: TlsTransport | None = None

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_refused:
            return
        owner, tls = self._owner, self._tls
        data = owner.read_buffer[:nbytes]
        if not tls:
            if data[0] != _HANDSHAKE_RECORD:
                message = "This port speaks HTTPS: use https:// in the base URL."
                self.refuse_head(data.tobytes(), GatewayError(Code.invalid_header, message))
                return
            tls = self.transport = self._tls = TlsTransport(self.transport, self._context, self)
            owner.credit_bytes -= _SESSION_BYTES + _HANDSHAKE_BYTES
        try:
            plain = tls.decrypt(data)
        except ssl.SSLError:
            self.refuse(None, "malformed" if tls.is_established else "tls_handshake")
            return
        # What is decrypted is counted as it is received.
        owner.credit_bytes -= max(0, nbytes - len(plain))
        if plain:
            cast(asyncio.Protocol, tls.get_protocol()).data_received(plain)
        elif owner.credit_bytes < 0:
            owner.review()
        if tls.has_peer_closed:
            tls.close()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if tls := self._tls:
            # They refer to each other, and OpenSSL's memory should not wait for the collector.
            self.transport, self._tls = tls.socket, None

    @property
    def tls_bytes(self) -> int:
        if not (tls := self._tls):
            return 0
        if tls.is_established:
            return _SESSION_BYTES
        return _SESSION_BYTES + _HANDSHAKE_BYTES + 2 * tls.handshake_bytes
