"""What jobs need to know of a request's head. It is worked out once, and cached with the head."""

import hashlib
import re
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import NamedTuple
from urllib.parse import unquote

from gateway.config import query
from gateway.jobs.records import Owner
from gateway.jobs.streams import always_streams
from gateway.pipeline.request import RequestHead
from gateway.scheduling.model import Priority
from gateway.server.access import bare_key
from gateway.upstream.headers import PAYER_HEADERS, may_name_payer

_OWN_ROUTE = re.compile(
    r"(?P<prefix>(?:/openai)?(?:/v1)?)/(?P<collection>files|batches)"
    r"(?:/(?P<id>[\w.:-]{1,256})(?:/(?P<action>content|cancel))?)?/?",
    re.ASCII,
)
_NAMES_STORED_OBJECT = re.compile(r"/(?:files|batches)[/\\]", re.IGNORECASE)
_WORD = re.compile(r"[\w-][\w.:-]{0,255}", re.ASCII)
_MAX_WORDS = 16


class Deferral(Enum):
    NONE = auto()
    # By the caller's header, and by DEFER or its tenant's `defer`.
    ASKED = auto()
    CONFIGURED = auto()


class StorageRoute(NamedTuple):
    prefix: str
    collection: str
    id: str
    action: str


@dataclass(slots=True, kw_only=True)
class JobsHead(RequestHead):
    owner: Owner
    # Its X-Batchgate-Mode.
    mode: str
    deferral: Deferral
    # Set if its path is one of the Files and Batches API.
    storage: StorageRoute | None
    # What in its path may be the id of a file or a batch, on that API or any other.
    named_ids: tuple[str, ...]

    @property
    def creates_batch(self) -> bool:
        return self.method == "POST" and bool(self.storage and self.storage[1:3] == ("batches", ""))


def with_jobs(head: RequestHead, defer: str, mode: str, claimed: str | None) -> JobsHead:
    """`claimed` is the caller's own name for its tenant, or "". None where tenants have keys."""
    path = unquote(head.path.partition("?")[0])
    found, named = _OWN_ROUTE.fullmatch(path), _NAMES_STORED_OBJECT.search(path)
    return JobsHead(
        *(getattr(head, each.name) for each in fields(head)),
        owner=_owner(head, claimed),
        mode=mode,
        deferral=_deferral(head, defer, mode),
        storage=StorageRoute(*found.groups("")) if found else None,
        named_ids=tuple(_WORD.findall(path, named.end())[-_MAX_WORDS:]) if named else (),
    )


def _owner(head: RequestHead, claimed: str | None) -> Owner:
    """The digest is stored, so it must never change, nor depend on FLEET_SECRET."""
    if claimed is None:
        words = ["tenant", head.tenant.name]
    else:
        keys = {bare_key(value) for _, value in head.credentials} | {*query.keys_in(head.path)}
        for name, value in head.headers:
            if may_name_payer(name := name.lower()) and name not in PAYER_HEADERS:
                keys.add(f"{name}: {value}")
        words = ["caller", claimed, *sorted(keys)]
    material = "\n".join(words).encode(errors="surrogateescape")
    digest = hashlib.blake2b(material, digest_size=20, person=b"batchgate owner")
    return Owner(digest.hexdigest(), head.tenant.name)


def _deferral(head: RequestHead, defer: str, mode: str) -> Deferral:
    api = head.route.api
    is_inference = head.method == "POST" and api.runs_model and bool(api.path)
    if defer == "off" or not is_inference or always_streams(api) or not head.path.isascii():
        return Deferral.NONE
    if mode == "deferred":
        return Deferral.ASKED
    is_low = head.tenant.priority is Priority.LOW
    is_chosen = defer == "all" or (defer == "low" and is_low)
    return Deferral.CONFIGURED if is_chosen and mode != "direct" else Deferral.NONE
