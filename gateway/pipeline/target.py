"""A request's logical target, and the keyed hashes that say which requests are alike."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter

import msgspec
import orjson

from gateway.apis.base import Api
from gateway.batching.base import Json
from gateway.config import query
from gateway.config.file import DEFAULT, Upstream
from gateway.errors import Code, GatewayError
from gateway.upstream.endpoint import BaseUrl
from gateway.upstream.headers import Header, may_name_payer


class Digest(msgspec.Struct):
    key: str
    # Encrypts what goes through Redis under that key.
    secret: bytes


@dataclass(slots=True, eq=False)
class Target:
    """A route of an upstream, and the headers that could change an answer or who pays.

    It names no endpoint and holds no key of the gateway's. Those are added when a call is made.
    """

    api: Api
    method: str
    # With its query.
    path: str = field(repr=False)
    headers: tuple[Header, ...] = field(repr=False)
    # Hashes in progress: of all the above, and of who pays.
    identity: hashlib.blake2b
    account: hashlib.blake2b

    def digest(self, purpose: str, fields: Json) -> Digest | None:
        """Names these body fields on this target. None if they would not survive re-encoding."""
        try:
            # Only the top level is sorted: the order of a schema's keys changes the answer.
            material = orjson.dumps((purpose, sorted(fields.items())))
        except orjson.JSONEncodeError:
            return None
        hasher = self.identity.copy()
        hasher.update(material)
        digest = hasher.digest()
        return Digest(digest[:16].hex(), digest[16:48])

    def scope(self, model: str) -> str:
        """What an upstream's rate limit applies to: a credential and a model."""
        hasher = self.account.copy()
        hasher.update((model or self.path.partition("?")[0]).encode(errors="replace"))
        return hasher.hexdigest()[:32]

    def without_endpoints(self) -> "Target":
        """Its hashes leave out the upstream's URLs and held keys, so a reload does not change them.

        They name what this replica has learned, and must not leave it.
        """
        named = sorted(((name.lower(), value) for name, value in self.headers), key=itemgetter(0))
        paying = query.keys_in(self.path), [each for each in named if may_name_payer(each[0])]
        identity, account = (
            hashlib.blake2b(ascii(each).encode()) for each in ((self.path, named), paying)
        )
        return replace(self, identity=identity, account=account)


def make_target(
    upstream: Upstream,
    api: Api,
    method: str,
    path: str,
    headers: Sequence[Header],
    credentials: Sequence[Header],
    fleet_key: bytes,
) -> Target:
    """A held key replaces the caller's own credentials, which go to the default upstream only."""
    endpoints = upstream.endpoints
    if not api.takes_key and any(query.holds_key(each.url) for each in endpoints):
        raise GatewayError(
            Code.not_allowed, "A preflight may not use the key in the upstream's URL."
        )
    if upstream.holds_key or upstream.name != DEFAULT:
        path = query.without_keys(path)
    sent = (*headers, *(credentials if upstream.takes_callers_key else ()))
    # The sort is stable, so a repeated header keeps the order of its values.
    named = sorted(((name.lower(), value) for name, value in sent), key=itemgetter(0))
    # Replicas that hold different keys for an upstream pay from different accounts, so they must
    # share no batch. This also keeps Redis unreadable where there is no fleet secret.
    accounts = sorted((each.url.rstrip("/"), each.api_key or "") for each in endpoints)
    relative = sorted({BaseUrl(url).relative(path) for url in {e.base_url for e in endpoints}})
    everything = accounts, relative, named
    # Each endpoint of a pool has its own pauses, so the pool's scopes can outlast its endpoints.
    account = (upstream.name, upstream.identity) if upstream.is_pool else accounts
    paying = account, query.keys_in(path), [each for each in named if may_name_payer(each[0])]
    identity = hashlib.blake2b(ascii(everything).encode(), key=fleet_key, person=b"target")
    paid_by = hashlib.blake2b(ascii(paying).encode(), key=fleet_key, person=b"payer")
    return Target(api, method, path, sent, identity, paid_by)
