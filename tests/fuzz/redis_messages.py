"""What a replica reads from Redis, where anyone with its password could have written."""

import asyncio

import msgspec

from gateway.batching.usage import Usage
from gateway.config.redis_url import parse_redis_url
from gateway.errors import Code, GatewayError
from gateway.pipeline.response import Response
from gateway.pipeline.wire import RemoteRequest, RemoteResult, unpack_request
from gateway.scheduling.constants import ENTRY_ID_LENGTH
from gateway.scheduling.model import BatchGroup, Entry, Flow, Limits, QuotaWait
from gateway.scheduling.redis import messages
from gateway.scheduling.redis.encryption import encrypt
from gateway.scheduling.redis.scheduler import RedisScheduler
from tests.fuzz.target import Target, split_option

_FLOW = Flow("1" + "a" * 16)
_GROUPS = [BatchGroup(digit * 32, None, digit.encode() * 32) for digit in "12"]
_OWN = [digit * ENTRY_ID_LENGTH for digit in "123"]
_REMOTE = "f" * ENTRY_ID_LENGTH
_PAYLOAD = encrypt(_GROUPS[0].secret, b"payload", messages.payload_label(_REMOTE, _FLOW.id))
_RESULTS = encrypt(_GROUPS[0].secret, messages.encode(_OWN[:2]), messages.results_label(_OWN[:2]))
# Encrypted blobs differ from run to run, so an input names one and does not hold it.
_BLOBS = [_PAYLOAD, _RESULTS, b""]
_ADDRESS = parse_redis_url("redis://127.0.0.1:1")


class _Listener:
    def __init__(self):
        self.reported = []

    def granted(self, permit):
        assert len({member.group.key for member in permit.members}) == 1
        for member in permit.members:
            if member.remote:
                assert (member.id, member.flow.id, member.payload) == (
                    _REMOTE,
                    _FLOW.id,
                    b"payload",
                )
            else:
                self.reported.append(member.id)
        assert len({member.id for member in permit.members}) == len(permit.members)

    def answered(self, entry, response):
        assert response == entry.id, "another request's response"
        self.reported.append(entry.id)

    def lost(self, entry):
        self.reported.append(entry.id)

    def expired(self, entry, quota_wait):
        self.reported.append(entry.id)

    def left(self, permit_id, entry_id):
        pass


def check_messages(data):
    return asyncio.run(_receive(data))


async def _receive(data):
    blob, header = split_option(data, _BLOBS)
    listener = _Listener()
    # It is never started, so it connects to nothing.
    scheduler = RedisScheduler(_ADDRESS, "prefix", Limits(), listener)
    for entry_id, group in zip(_OWN, [_GROUPS[0], *_GROUPS], strict=True):
        scheduler._pending[entry_id] = Entry(group, _FLOW, 1, 1, 0, id=entry_id)
    for from_inbox in (True, False):
        scheduler.receive(header, blob * 2 if blob is _PAYLOAD else blob, from_inbox=from_inbox)
    assert sorted([*listener.reported, *scheduler._pending]) == _OWN, "each ends once or not yet"
    return len(listener.reported) or not scheduler.dropped


def check_wire(data):
    """The exceptions allowed here are those that the dispatcher takes for a lost request."""
    is_request, data = split_option(data, [False, True])
    try:
        if is_request:
            return unpack_request(data)
        result = msgspec.msgpack.decode(data)
    except (ValueError, RecursionError, TypeError):
        return None
    try:
        return msgspec.convert(result, RemoteResult).response()
    except (msgspec.ValidationError, KeyError):
        return None


def _result(response):
    request = RemoteRequest(_FLOW, 1, "", "", 0, b"", [Usage(3, 4)])
    return b"\0" + messages.encode(RemoteResult.of(request, response, None, None))


_FACTS = messages.Facts("full", False, 0, 0, 0, 0, 0, 0, 1, 1)
_ROWS = [_OWN[0], _FLOW.id, 0, _REMOTE, _FLOW.id, len(_PAYLOAD), _OWN[2], _FLOW.id, 0]

TARGETS = {
    "redis-messages": Target(
        check_messages,
        [
            b"\0" + messages.encode(messages.Granted("ab", _FACTS, _ROWS)),
            b"\1" + messages.encode(messages.Results(_OWN[:2])),
            b"\2" + messages.encode(messages.Lost(_OWN)),
            b"\2" + messages.encode(messages.Expired(_OWN[0], QuotaWait("rpm", 5))),
            b"\2" + messages.encode(messages.Left("ab", _REMOTE)),
        ],
    ),
    "wire": Target(
        check_wire,
        [
            _result(Response(200, [("Content-Type", "application/json")], b"{}")),
            _result(Response.of(GatewayError(Code.queue_timeout))),
            b"\1" + messages.encode((_FLOW, 1000.0, "", "agent", 0, b"{}")),
        ],
    ),
}
