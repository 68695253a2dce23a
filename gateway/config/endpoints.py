"""An upstream's endpoints as they are configured, and the rules that they must meet together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from gateway.config import query
from gateway.config.profiles import Profile, profile_for
from gateway.config.values import DNS_PREFIX

MAX_ENDPOINTS = 256


@dataclass(frozen=True, slots=True)
class EndpointConfig:
    """One endpoint or, if its URL starts with `dns+`, one for each address of its host."""

    url: str = field(repr=False)
    api_key_env: str | None = None
    api_key: str | None = field(default=None, repr=False)
    weight: float | None = None
    rpm: float | None = None
    tpm: int | None = None
    max_in_flight: int | None = None

    @property
    def uses_dns(self) -> bool:
        return self.url.lower().startswith(DNS_PREFIX)

    @property
    def base_url(self) -> str:
        return self.url[len(DNS_PREFIX) :] if self.uses_dns else self.url

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def identity(self) -> tuple[str, str]:
        """It is still the same endpoint when its key has been rotated, or its limits changed."""
        return self.url.rstrip("/"), self.api_key_env or ""

    @property
    def holds_key(self) -> bool:
        return bool(self.api_key) or query.holds_key(self.url)

    @property
    def shown_url(self) -> str:
        """Without its query, which may hold a key."""
        return self.url.partition("?")[0]

    def profile(self, kind: str) -> Profile:
        return profile_for(kind, self.host)


def conflict_among(endpoints: Sequence[EndpointConfig], kind: str, kind_key: str) -> str:
    """Why these cannot be one pool; "" if they can. `kind_key` is where the kind is set."""
    if len(endpoints) > MAX_ENDPOINTS:
        return f"has {len(endpoints)} endpoints: it may have {MAX_ENDPOINTS}"
    identities = [each.identity for each in endpoints]
    for place, each in enumerate(endpoints):
        if each.identity in identities[:place]:
            return f"has {each.shown_url} twice: each endpoint needs a URL or a key of its own"
    if len(kinds := sorted({each.profile(kind).kind for each in endpoints})) > 1:
        return f"has hosts of the kinds {' and '.join(kinds)}: set {kind_key} to one for all"
    return ""
