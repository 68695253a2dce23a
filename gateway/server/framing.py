"""Where a request's head and body end, and the errors for those that break the rules.

aiohttp parses requests. This finds only their edges, so that it can be given one at a time.
"""

import re
from http import HTTPStatus

import orjson

from gateway.apis.registry import find_route
from gateway.errors import Code, GatewayError

HEAD_TIMEOUT_S = 10
MAX_HEAD_BYTES = 2**18
MAX_TARGET_BYTES = 2**16
MAX_HEADERS = 128

# Matches within a head. The group is the body's length, and is absent if the body is chunked.
BODY_HEADER = re.compile(
    rb"\n(?i:content-length:[ \t]*0*(\d{1,20})|transfer-encoding:[ \t]*[^ \t\r])"
)
_REQUEST_LINE_SO_FAR = re.compile(rb"[A-Z_-]++(?: ++[^\0- ]*+(?: ++[A-Z/\d.]*+\r?)?)?(?:\n|\Z)")
_BARE_NEWLINE = re.compile(rb"\n(?<!\r\n)")
_ROUTE = re.compile(rb"([A-Z]+) +(?:https?://[^/ ]*)?(/[^\0- ?]*)")
_CHUNK_SIZE = re.compile(rb"0*([0-9a-fA-F]{1,16})(?:;[^\r\n]*)?")
_MAX_CHUNK_LINE_BYTES = 2**16
_MAX_LINES_AT_ONCE = 1000


def head_too_large() -> GatewayError:
    message = f"The request head is over the limit of {MAX_HEAD_BYTES // 1024} KB."
    return GatewayError(Code.invalid_header, message, status=431)


def head_too_slow() -> GatewayError:
    message = f"The request head did not arrive within the limit of {HEAD_TIMEOUT_S} s."
    retry = [("X-Should-Retry", "true")]
    return GatewayError(Code.invalid_header, message, status=408, retry_headers=retry)


def malformed_head() -> GatewayError:
    return GatewayError(
        Code.invalid_header,
        f"The request head must be valid HTTP/1.1, with at most {MAX_HEADERS} headers "
        f"and a URL of at most {MAX_TARGET_BYTES // 1024} KB.",
    )


def check_unfinished_head(head: bytearray, checked_bytes: int) -> None:
    """Raises GatewayError for what can never become a head, such as a TLS handshake."""
    if len(head) >= MAX_HEAD_BYTES:
        raise head_too_large()
    if not _REQUEST_LINE_SO_FAR.match(head, 0, 1024) or _BARE_NEWLINE.search(head, checked_bytes):
        raise malformed_head()


def error_response(error: GatewayError, start: bytes) -> bytes:
    """A whole response, in the shape of the route that a head's `start` names."""
    found = _ROUTE.match(start)
    method, path = (part.decode("latin-1") for part in (found.groups() if found else (b"", b"")))
    body = orjson.dumps(find_route(method, path).api.error_shape(error.code, f"batchgate: {error}"))
    headers = [*error.headers, ("Content-Length", len(body)), ("Connection", "close")]
    lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}"]
    lines += [f"{name}: {value}" for name, value in headers]
    return "\r\n".join([*lines, "", ""]).encode() + (b"" if method == "HEAD" else body)


class ChunkedBody:
    """Rewrites a chunked body with no extensions or trailers, and with small chunks joined.

    aiohttp then cannot disagree about where it ends, and keeps no object for each tiny chunk.
    """

    def __init__(self) -> None:
        self.is_done = False
        # The last `take` stopped early, so as not to hold up the event loop.
        self.has_more = False
        self._left_bytes = self._trailers = 0
        self._after_data = self._after_last = False

    def take(self, buffer: bytearray) -> bytes:
        """Removes what it can from the buffer's start. Raises GatewayError."""
        data = bytearray()
        for _ in range(_MAX_LINES_AT_ONCE):
            size = min(self._left_bytes, len(buffer))
            data += buffer[:size]
            del buffer[:size]
            self._left_bytes -= size
            self.has_more = self._take_line(buffer) and not self.is_done
            if not self.has_more:
                break
        chunk = b"%x\r\n%b\r\n" % (len(data), bytes(data)) if data else b""
        return chunk + b"0\r\n\r\n" if self.is_done else chunk

    def _take_line(self, buffer: bytearray) -> bool:
        end = buffer.find(b"\n", 0, _MAX_CHUNK_LINE_BYTES)
        if end < 0 and len(buffer) < _MAX_CHUNK_LINE_BYTES:
            return False
        if end < 1 or buffer[end - 1] != ord("\r"):
            raise _bad_chunk()
        line = buffer[: end - 1]
        del buffer[: end + 1]
        if self._after_last and self._trailers <= MAX_HEADERS:
            self._trailers += 1
            self.is_done = not line
        elif self._after_data and not line:
            self._after_data = False
        elif not (self._after_data or self._after_last) and (size := _CHUNK_SIZE.fullmatch(line)):
            self._left_bytes = int(size[1], 16)
            self._after_data, self._after_last = self._left_bytes > 0, self._left_bytes == 0
        else:
            raise _bad_chunk()
        return True


def _bad_chunk() -> GatewayError:
    return GatewayError(
        Code.invalid_body,
        "The chunked body is malformed: each chunk must follow its size in hexadecimal, on a line "
        f"of at most {_MAX_CHUNK_LINE_BYTES // 1024} KB, with at most {MAX_HEADERS} trailers.",
    )
