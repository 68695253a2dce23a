"""Content encodings: decoding a body or a stream, with a bound on what it may expand to."""

import contextlib
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import brotli

from gateway.upstream.headers import Header

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# What the gateway asks for when it must be able to read the response.
_OFFERED = ("gzip", "x-gzip", "deflate")
MAX_LAYERS = 3
# HTTP allows zstd a window of 8 MB, and the decoder allocates whatever a frame asks for.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}
_MAX_CHUNK_BYTES = 2**22
_STEP_BYTES = 2**18
_CORRUPT = (zlib.error, zstd.ZstdError, brotli.error, EOFError)


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class _Brotli:
    """Brotli behind the standard library's interface."""

    unused_data = b""

    def __init__(self) -> None:
        self._state = brotli.Decompressor()

    @property
    def eof(self) -> bool:
        return bool(self._state.is_finished())

    def decompress(self, data: bytes, max_length: int, /) -> bytes:
        decoded: bytes = self._state.process(data, output_buffer_limit=max_length)
        return decoded


def _gzip_or_zlib() -> _Decompressor:
    return zlib.decompressobj(zlib.MAX_WBITS | 32)


# Each encoding's forms, to be tried in order. Some senders of "deflate" leave out its wrapper.
_FORMS: dict[str, tuple[Callable[[], _Decompressor], ...]] = {
    **dict.fromkeys(_OFFERED, (_gzip_or_zlib, lambda: zlib.decompressobj(-zlib.MAX_WBITS))),
    "zstd": (lambda: zstd.ZstdDecompressor(options=_ZSTD_OPTIONS),),
    "br": (_Brotli,),
}


def decode_body(raw: bytes, encoding: str, max_bytes: int) -> bytes | None:
    """The decoded body, or enough to show that it is over `max_bytes`. None if it is unreadable."""
    if not encoding:
        return raw
    names = [name.strip() for name in encoding.lower().split(",")]
    body: bytes | None = raw if len(names) <= MAX_LAYERS else None
    for name in reversed(names):
        if body is not None and len(body) <= max(max_bytes, len(raw)) and name != "identity":
            body = _decode_layer(body, name, max_bytes)
    return body


def _decode_layer(raw: bytes, name: str, max_bytes: int) -> bytes | None:
    for form in _FORMS.get(name, ()):
        decompressor = form()
        try:
            decoded = decompressor.decompress(raw, max_bytes + 1)
        except _CORRUPT:
            continue
        if len(decoded) > max_bytes or (decompressor.eof and not decompressor.unused_data):
            return decoded
    return None


def decode_in_steps(raw: bytes, encoding: str) -> Iterator[bytes | None]:
    """The decoded body, a little at a time. None: drop what came before, it was unreadable."""
    for form in _FORMS.get(encoding, ()):
        decompressor, taken, data = form(), 0, b""
        with contextlib.suppress(*_CORRUPT):
            while not decompressor.eof:
                # Only zlib hands back the input that it has yet to use.
                tail = getattr(decompressor, "unconsumed_tail", b"")
                is_starved = not (data or tail)
                if is_starved and taken >= len(raw):
                    raise EOFError
                if is_starved:
                    tail, taken = raw[taken : taken + _STEP_BYTES], taken + _STEP_BYTES
                yield (data := decompressor.decompress(tail, _STEP_BYTES))
            if taken >= len(raw) and not decompressor.unused_data:
                return
        yield None
    yield None


class StreamDecoder:
    """Decodes a response on the side. It gives nothing more after a chunk that it cannot take."""

    def __init__(self, encoding: str) -> None:
        forms = _FORMS.get(encoding.strip().lower())
        self._decompressor = forms[0]() if forms else None

    def decode(self, chunk: bytes) -> bytes:
        decompressor, self._decompressor = self._decompressor, None
        try:
            decoded = decompressor.decompress(chunk, _MAX_CHUNK_BYTES) if decompressor else b""
        except _CORRUPT:
            return b""
        if len(decoded) < _MAX_CHUNK_BYTES:
            self._decompressor = decompressor
        return decoded


def offering_readable_encodings(headers: Iterable[Header]) -> list[Header]:
    """The same headers, with `Accept-Encoding` narrowed to gzip and deflate."""
    kept = []
    for name, value in headers:
        if name.lower() == "accept-encoding":
            offers = [offer.strip() for offer in value.split(",")]
            readable = [each for each in offers if each.partition(";")[0].lower() in _OFFERED]
            kept.append((name, ", ".join(readable) or "identity"))
        else:
            kept.append((name, value))
    return kept
