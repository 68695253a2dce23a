"""What a replica has to send to Redis and its peers, buffered until the next step."""

import hashlib
from itertools import islice
from typing import Any

from gateway.scheduling.constants import BATCH_KEY_LENGTH, DRAINING, REPLICA_ID_LENGTH, URGENT
from gateway.scheduling.model import Entry
from gateway.scheduling.redis.encryption import encrypt
from gateway.scheduling.redis.membership import Work
from gateway.scheduling.redis.messages import (
    Lost,
    Results,
    Submitted,
    encode,
    payload_label,
    results_label,
)

# Keeps one step short, since Redis serves nobody else while it runs.
_MAX_SUBMITS = 2000
_MAX_IDS = 2000
_MAX_PAYLOAD_BYTES = 4 * 2**20


class Outbox:
    def __init__(self, replica: str) -> None:
        self._replica = replica
        self.unsent: dict[Entry, None] = {}
        self.operations: list[Any] = []
        # The script looks up an operation's ids all at once, so each may be there only once.
        self._ids: dict[str, dict[str, None]] = {}
        self._overdue: dict[Entry, str] = {}
        self._results: dict[tuple[str, bytes], tuple[list[str], list[Any]]] = {}
        self._rejected: dict[str, list[str]] = {}

    @property
    def has_leftovers(self) -> bool:
        return bool(self.unsent or self._ids)

    def add_id(self, operation: str, entry_id: str) -> None:
        """Add an entry to an operation that takes a list of ids."""
        self._ids.setdefault(operation, {})[entry_id] = None

    def expire(self, entry: Entry) -> None:
        if entry in self.unsent:
            # A step takes submits last, so this has to go with a later one.
            self._overdue[entry] = entry.id
        else:
            self.add_id("expire", entry.id)

    def answer(self, remote: Entry, response: Any) -> None:
        to = remote.id[:REPLICA_ID_LENGTH], remote.group.secret
        ids, responses = self._results.setdefault(to, ([], []))
        ids.append(remote.id)
        responses.append(response)

    def reject(self, entry_id: str) -> None:
        """Report it to its origin as lost, because this replica cannot send it."""
        self._rejected.setdefault(entry_id[:REPLICA_ID_LENGTH], []).append(entry_id)

    def collect(self, now_ms: float, *, draining: bool) -> Work:
        messages = [
            (origin, encode(Results(ids)), encrypt(secret, encode(responses), results_label(ids)))
            for (origin, secret), (ids, responses) in self._results.items()
        ]
        messages += [(origin, encode(Lost(ids)), b"") for origin, ids in self._rejected.items()]
        submits, payloads = self._submits(URGENT | DRAINING if draining else 0, now_ms)
        operations = [*self.operations, *self._id_operations(), *submits]
        self.operations, self._results, self._rejected = [], {}, {}
        if self._overdue:
            for entry in [entry for entry in self._overdue if entry not in self.unsent]:
                self.add_id("expire", self._overdue.pop(entry))
        return Work(operations, payloads, messages)

    def _id_operations(self) -> list[tuple[str, list[str]]]:
        operations, waiting, self._ids = [], self._ids, {}
        for operation, ids in waiting.items():
            operations.append((operation, list(islice(ids, _MAX_IDS))))
            if len(ids) > _MAX_IDS:
                self._ids[operation] = dict.fromkeys(islice(ids, _MAX_IDS, None))
        return operations

    def _submits(self, flags: int, now_ms: float) -> tuple[list[Any], bytes]:
        """One operation per lane, and the lanes' payloads in the same order."""
        lanes: dict[tuple[str, str, bool], tuple[Entry, list[Any], list[bytes]]] = {}
        taken: list[Entry] = []
        size = 0
        for entry in self.unsent:
            if len(taken) == _MAX_SUBMITS or size > _MAX_PAYLOAD_BYTES:
                break
            taken.append(entry)
            group, flow, payload = entry.group, entry.flow, entry.payload
            name = group.key, flow.id, payload is None
            _, rows, payloads = lanes.get(name) or lanes.setdefault(name, (entry, [], []))
            encrypted = b""
            if payload is not None:
                encrypted = encrypt(group.secret, payload, payload_label(entry.id, flow.id))
                payloads.append(encrypted)
                size += len(encrypted)
            sizes = min(entry.items, 2**31), min(entry.tokens, 2**31)
            age_ms, own_flags = now_ms - entry.arrived_ms, flags | URGENT * entry.urgent
            rows.append(Submitted(entry.id, age_ms, *sizes, own_flags, len(encrypted)))
        for entry in taken:
            del self.unsent[entry]
        submits = [
            ("submit", self._key(first), first.group.rules, first.flow, rows)
            for first, rows, _ in lanes.values()
        ]
        return submits, b"".join(b"".join(payloads) for _, _, payloads in lanes.values())

    def _key(self, entry: Entry) -> str:
        """Requests that only this replica can send merge only with others of its own."""
        if entry.payload is not None:
            return entry.group.key
        return hashlib.blake2b(
            (entry.group.key + self._replica).encode(), digest_size=BATCH_KEY_LENGTH // 2
        ).hexdigest()
