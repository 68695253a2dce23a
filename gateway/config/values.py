"""Parsers for the values of settings. Each says in words what it allows."""

import ipaddress
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

DNS_PREFIX = "dns+"
# A comma may also be part of a path or a query.
# In a path: a comma at the end, or before a further server whose scheme was left out.
_LIST_MISTAKE = re.compile(r",(?:\Z|(?:[\w.-]+|\[[^\]]*\]):\d|[\w-]+(?:\.[\w-]+)+/)")
_URL_SEPARATOR = re.compile(r"\s*,\s*(?=[A-Za-z][A-Za-z0-9+.-]*://)")


class Refused(ValueError):
    """Its message says what is wrong with a value, better than what its kind allows would."""


class Kind(NamedTuple):
    allowed: str
    # Raises ValueError.
    parse: Callable[[str], Any]


class Address(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def unquoted(text: str) -> str:
    """Without the quotes that a shell would have removed, and that Docker's --env-file keeps."""
    quote, inner = text[:1], text[1:-1]
    is_quoted = len(text) > 1 and quote in "\"'" and text[-1] == quote and quote not in inner
    return inner.strip() if is_quoted else text


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def whole(minimum: int, maximum: int = 10**12) -> Kind:
    def parse(text: str) -> int:
        value = int(text)
        _require(minimum <= value <= maximum)
        return value

    span = f"of {minimum} or more" if maximum == 10**12 else f"from {minimum} to {maximum}"
    return Kind(f"a whole number {span}", parse)


def number(minimum: float, maximum: float = 10**9) -> Kind:
    def parse(text: str) -> float:
        value = float(text)
        _require(math.isfinite(value) and minimum <= value <= maximum)
        return value

    span = f"of {minimum:g} or more" if maximum == 10**9 else f"from {minimum:g} to {maximum:g}"
    return Kind(f"a number {span}", parse)


def one_of(*choices: str) -> Kind:
    def parse(text: str) -> str:
        _require(text.lower() in choices)
        return text.lower()

    return Kind("one of " + ", ".join(choices), parse)


def _boolean(text: str) -> bool:
    yes, no = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
    _require(text.lower() in yes + no)
    return text.lower() in yes


def _address(text: str) -> Address:
    host, colon, port = text.rpartition(":")
    _require(colon and port.isdecimal() and int(port) < 2**16 and "/" not in host)
    return Address(_host(host.strip("[]") or "0.0.0.0"), int(port))


def _host(name: str) -> str:
    # As a resolver will. Its UnicodeError is a ValueError.
    name.encode("idna")
    return name


def _endpoint_url(text: str) -> str:
    parts = urlsplit(text)
    scheme = parts.scheme.removeprefix(DNS_PREFIX)
    _require(scheme in ("http", "https") and parts.hostname and parts.port != 0)
    _host(parts.hostname or "")
    _require(parts.username is None and not parts.fragment and _is_token(text))
    _require("," not in parts.netloc and len(split_urls(text)) == 1)
    _require(not _LIST_MISTAKE.search(parts.path))
    return text


def split_urls(text: str) -> list[str]:
    return _URL_SEPARATOR.split(text)


def _upstream_urls(text: str) -> str:
    return ",".join(map(_endpoint_url, split_urls(text)))


def _is_token(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text


def _key(text: str) -> str:
    _require(_is_token(text))
    return text


def _names(text: str) -> tuple[str, ...]:
    return tuple(unquoted(name.strip()) for name in text.split(",") if name.strip())


def _paths(text: str) -> tuple[str, ...]:
    paths = _names(text)
    _require(all(path.startswith(("/", "*")) for path in paths))
    return paths


def is_postgres_url(text: str) -> bool:
    return text.startswith(("postgresql://", "postgres://"))


def _store_location(text: str) -> str:
    _require(is_postgres_url(text) or "://" not in text)
    return text


def _file_path(text: str) -> str:
    if "-----BEGIN" in text or "\n" in text:
        raise Refused("it must be a file's path, not its content")
    return text


TEXT = Kind("any text", str)
FILE_PATH = Kind("a file's path", _file_path)
STORE_LOCATION = Kind("a file's path, or a postgresql:// URL", _store_location)
BOOLEAN = Kind("true or false", _boolean)
ADDRESS = Kind("host:port, such as 127.0.0.1:8790", _address)
ENDPOINT_URL = Kind(
    "an http:// or https:// URL with no password in it, with dns+ before it for each address of "
    "its host",
    _endpoint_url,
)
UPSTREAM_URLS = Kind(f"{ENDPOINT_URL.allowed}, or several separated by commas", _upstream_urls)
KEY = Kind("printable ASCII with no spaces", _key)
NAMES = Kind("names separated by commas; * matches anything", _names)
PATHS = Kind("paths that start with /, separated by commas; * matches anything", _paths)
