"""Credentials that travel in a URL's query, as Gemini's and some API gateways' do."""

from urllib.parse import unquote

_KEY_NAMES = frozenset({"key", "api_key", "api-key", "apikey", "access_token", "subscription-key"})
# In a request these often mean something else, but in a base URL they can only be secrets.
_BASE_KEY_NAMES = _KEY_NAMES | {"token", "code", "sig"}


def _pairs(url: str) -> list[tuple[str, str]]:
    """Each parameter's name, and the parameter as it was written."""
    written = filter(None, url.partition("?")[2].split("&"))
    return [(unquote(each.partition("=")[0]).lower(), each) for each in written]


def keys_in(target: str) -> list[str]:
    return [each for name, each in _pairs(target) if name in _KEY_NAMES]


def without_keys(target: str) -> str:
    if not keys_in(target):
        return target
    query = "&".join(each for name, each in _pairs(target) if name not in _KEY_NAMES)
    return target.partition("?")[0] + ("?" + query if query else "")


def holds_key(base_url: str) -> bool:
    return any(name in _BASE_KEY_NAMES for name, _ in _pairs(base_url))
