"""Which headers cross the proxy."""

import re
from collections.abc import Iterable

from multidict import CIMultiDictProxy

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
_ABOUT_THE_BYTES = frozenset(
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
    "x-goog-user-project",
}
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_SECRET_WORDS = ("key", "auth", "token", "secret")
_LOGIN_WORDS = (
    *("cookie", "password", "passwd", "signature", "credential", "session", "jwt"),
    *("oidc", "bearer", "assertion", "principal"),
)
_RETRY_HEADERS = ("retry-after", "retry-after-ms", "x-should-retry")


def may_name_payer(lower_name: str) -> bool:
    """API gateways have credential headers of their own."""
    is_secret = any(word in lower_name for word in _SECRET_WORDS)
    return lower_name in PAYER_HEADERS or (is_secret and "idempotency" not in lower_name)


def may_be_credential(lower_name: str) -> bool:
    """Whether the name suggests something that says who is calling, or who pays."""
    return may_name_payer(lower_name) or any(word in lower_name for word in _LOGIN_WORDS)


def retry_headers(headers: Iterable[Header]) -> list[Header]:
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
    return portable(header for header in headers if header[0].lower() not in _ABOUT_THE_BYTES)


def portable(headers: Iterable[Header]) -> list[Header]:
    """As plain text that can cross Redis, which aiohttp's names and non-UTF-8 values cannot."""
    return [
        (str(name), value if value.isascii() else value.encode(errors="ignore").decode())
        for name, value in headers
    ]


def size_of(headers: Iterable[Header]) -> int:
    return sum(len(name) + len(value) for name, value in headers)
