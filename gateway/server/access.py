"""Which tenant a key belongs to, and where a key that the gateway holds may be used."""

import hmac
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote

from gateway.apis.registry import is_ambiguous
from gateway.config.file import Config, key_digest

_SELECTOR = 8


class Keyring:
    def __init__(self, config: Config) -> None:
        # The start of a digest finds the candidates, and says nothing about any key.
        self._keys: dict[str, list[tuple[str, str]]] = {}
        for name, tenant in config.tenants.items():
            for digest in tenant.key_sha256:
                self._keys.setdefault(digest[:_SELECTOR], []).append((digest, name))

    def owner(self, header_value: str) -> str | None:
        digest = key_digest(bare_key(header_value))
        candidates = self._keys.get(digest[:_SELECTOR], ())
        return next(
            (name for known, name in candidates if hmac.compare_digest(known, digest)), None
        )


def bare_key(header_value: str) -> str:
    scheme, _, key = header_value.strip().partition(" ")
    return key.strip() if scheme.lower() == "bearer" else header_value.strip()


def is_allowed_path(raw_path: str, allowed: Sequence[str]) -> bool:
    """Whether ALLOW_PATHS opens this path to tenants."""
    path = unquote(raw_path).removesuffix("/")
    return not is_ambiguous(raw_path) and any(
        fnmatchcase(path, pattern) or path.startswith(pattern.rstrip("/") + "/")
        for pattern in allowed
    )
