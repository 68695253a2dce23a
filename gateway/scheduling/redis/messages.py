"""What replicas and the step script send each other. A message is a header and a blob."""

from typing import Annotated, NamedTuple

import msgspec

from gateway.scheduling.model import QuotaWait

PermitId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{1,32}\Z")]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Submitted(NamedTuple):
    """One entry of a submit operation."""

    id: str
    # An age, because the replica's clock is not the server's.
    age_ms: float
    items: int
    tokens: int
    flags: int
    payload_bytes: int


class Facts(NamedTuple):
    """The fields of a Permit that describe the moment of its flush."""

    reason: Annotated[str, msgspec.Meta(pattern=r"^[a-z]{1,16}\Z")]
    high: bool
    overlap: Annotated[int, msgspec.Meta(ge=0, le=10**9)]
    backlog: int
    overlap_tokens: _Amount
    progress_ms: _Amount
    call_ms: _Amount
    learned_ms: _Amount
    recent_calls: int
    recent_ms: float


class Granted(msgspec.Struct, array_like=True, tag="permit"):
    """The blob is the remote members' encrypted payloads, one after another."""

    id: PermitId
    facts: Facts
    # Entry id, flow id, payload length; and so on for each member.
    rows: list[str | int]


class Results(msgspec.Struct, array_like=True, tag="results"):
    """The blob is the encrypted list of their responses."""

    ids: list[str]


class Lost(msgspec.Struct, array_like=True, tag="lost"):
    ids: list[str]


class Expired(msgspec.Struct, array_like=True, tag="expired"):
    entry_id: str
    quota_wait: QuotaWait | None = None


class Left(msgspec.Struct, array_like=True, tag="left"):
    permit_id: str
    entry_id: str


Message = Granted | Results | Lost | Expired | Left

decode_message = msgspec.msgpack.Decoder(Message).decode
encode = msgspec.msgpack.Encoder().encode


def payload_label(entry_id: str, flow_id: str) -> bytes:
    return f"payload {entry_id} {flow_id}".encode()


def results_label(ids: list[str]) -> bytes:
    # Encoded, not joined: ids split differently would pair callers with each other's responses.
    return b"results " + encode(ids)
