"""Which headers cross the proxy, and how a held key is sent."""

import re
import zlib
from collections.abc import Iterable

from multidict import CIMultiDictProxy

from gateway.config.profiles import Profile

Header = tuple[str, str]

HOP_BY_HOP = frozenset(
    {
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
# These describe the bytes of a whole reply, or one client's session: wrong on a rebuilt one.
_OF_THE_WHOLE = frozenset(
    {
        "content-digest",
        "content-encoding",
        "content-length",
        "content-md5",
        "digest",
        "etag",
        "repr-digest",
        "set-cookie",
    }
)
CREDENTIAL_HEADERS = frozenset({"authorization", "x-api-key", "api-key", "x-goog-api-key"})
# These choose the account, and so the rate limit.
PAYER_HEADERS = CREDENTIAL_HEADERS | {
    "openai-organization",
    "openai-project",
    "anthropic-workspace-id",
}
READABLE_ENCODINGS = ("gzip", "x-gzip", "deflate")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_SECRET_WORDS = ("key", "auth", "token", "secret")
_RETRY_HEADERS = ("retry-after", "retry-after-ms", "x-should-retry")


def may_name_payer(lower_name: str) -> bool:
    """API gateways have credential headers of their own."""
    is_secret = any(word in lower_name for word in _SECRET_WORDS)
    return lower_name in PAYER_HEADERS or (is_secret and "idempotency" not in lower_name)


def retry_advice(headers: Iterable[Header]) -> list[Header]:
    """What an error says about trying again, which holds even if its body is withheld."""
    return portable(header for header in headers if header[0].lower() in _RETRY_HEADERS)


def named_in_connection(value: str) -> set[str]:
    return {name.strip() for name in value.lower().split(",")}


def end_to_end(headers: CIMultiDictProxy[str]) -> list[Header]:
    dropped = HOP_BY_HOP
    if "Connection" in headers:
        dropped = dropped | named_in_connection(headers["Connection"])
    # aiohttp reads control bytes, but refuses to write them.
    return [
        (name, value if value.isprintable() else _CONTROL.sub("", value))
        for name, value in headers.items()
        if name.lower() not in dropped
    ]


def for_rebuilt_body(headers: Iterable[Header]) -> list[Header]:
    return portable(header for header in headers if header[0].lower() not in _OF_THE_WHOLE)


def portable(headers: Iterable[Header]) -> list[Header]:
    """As plain text that can cross Redis, which aiohttp's names and non-UTF-8 values cannot."""
    return [
        (str(name), value if value.isascii() else value.encode(errors="ignore").decode())
        for name, value in headers
    ]


def credential_header(profile: Profile, key: str) -> Header:
    if profile.auth_header == "authorization":
        return "Authorization", f"Bearer {key}"
    return profile.auth_header, key


def offering_readable_encodings(headers: Iterable[Header]) -> list[Header]:
    """The same headers, less any offer of an encoding that the gateway could not read."""
    kept = []
    for name, value in headers:
        if name.lower() == "accept-encoding":
            offers = [offer.strip() for offer in value.split(",")]
            readable = [o for o in offers if o.partition(";")[0].lower() in READABLE_ENCODINGS]
            kept.append((name, ", ".join(readable) or "identity"))
        else:
            kept.append((name, value))
    return kept


def inflate(raw: bytes, encoding: str, most_bytes: int) -> bytes | None:
    """The decoded body, cut off after `most_bytes` + 1. None if it cannot be decoded."""
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return raw
    if encoding not in READABLE_ENCODINGS:
        return None
    # The first form is gzip or zlib; some senders of "deflate" leave out the wrapper.
    for form in (zlib.MAX_WBITS | 32, -zlib.MAX_WBITS):
        stream = zlib.decompressobj(form)
        try:
            plain = stream.decompress(raw, most_bytes + 1)
        except zlib.error:
            continue
        if len(plain) > most_bytes or (stream.eof and not stream.unused_data):
            return plain
    return None
