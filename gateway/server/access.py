"""Which tenant a key belongs to, and where a key that the gateway holds may be used."""

import hmac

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
