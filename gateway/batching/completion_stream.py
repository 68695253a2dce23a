"""Turning one stream of choices for several prompts into one stream per member, as it arrives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gateway.batching import raw_json
from gateway.batching.base import Json, Piece, SplitError
from gateway.batching.choice_index import ChoiceIndexMap, numbered, take_index
from gateway.batching.choices import is_llamacpp
from gateway.batching.raw_json import Fields
from gateway.batching.sse import DONE, Event, EventReader, encode_event
from gateway.batching.usage import add_usage, count_tokens, share_usage
from gateway.config.profiles import Profile

# The fields that every chunk repeats, whoever it is for.
_ENVELOPE = frozenset(("object", "created", "model", "system_fingerprint"))
_NO_USAGE = b',"usage":null'
_MAX_HELD_BYTES = 4 * 2**20


@dataclass(slots=True)
class _Member:
    wants_usage: bool
    open_choices: int
    id_member: bytes = b""
    ended: bool = False


class CompletionDemux:
    """`running`: each chunk has its choice's usage so far. `hide_running`: no caller asked.

    `wary`: the server may join the prompts or number every choice 0, so what seems to be the first
    member's is held until a second prompt's index shows.
    """

    def __init__(
        self,
        seating: ChoiceIndexMap,
        profile: Profile,
        wants_usage: Sequence[bool],
        *,
        running: bool,
        hide_running: bool,
        wary: bool,
    ) -> None:
        self._seating, self._profile = seating, profile
        self._running, self._hide_running = running, hide_running
        self._anyone_wants_usage = any(wants_usage)
        self._members = [
            _Member(wanted, len(own))
            for wanted, own in zip(wants_usage, seating.choices, strict=True)
        ]
        self._reader = EventReader()
        # By choice. A chunk is about one token, so their number weighs a share of the output.
        self._chunks = [0] * seating.choice_count
        self._finished = [False] * seating.choice_count
        self._final_usage: dict[int, Json] = {}
        self._total: Json | None = None
        self._envelope = b""
        self._tells_apart = not wary
        self._held: list[Piece] = []
        self._held_bytes = 0
        self._done = False
        self._fault: SplitError | None = None

    def feed(self, chunk: bytes) -> list[Piece]:
        pieces: list[Piece] = []
        if self._fault is None and not self._done:
            try:
                for event in self._reader.feed(chunk):
                    if not self._done:
                        pieces += self._once_sure(self._on_event(event))
            except SplitError as fault:
                self._fault = fault
        # What came before a fault is delivered first, however the bytes happened to be cut.
        if self._fault is not None and not pieces:
            raise self._fault
        return pieces

    def end(self) -> list[Piece]:
        if self._fault is not None:
            raise self._fault
        if self._done and any(member.open_choices for member in self._members):
            # A server that takes only a list's first prompt must count as one that refuses lists.
            raise SplitError("the stream is over, but not all of its choices are")
        return self._once_sure(self._close_finished(b""))

    def _once_sure(self, pieces: list[Piece]) -> list[Piece]:
        self._held += pieces
        if self._tells_apart:
            pieces, self._held = self._held, []
            return pieces
        self._held_bytes += sum(len(piece.data) for piece in pieces)
        if self._held_bytes > _MAX_HELD_BYTES:
            raise SplitError("the stream has only the first prompt's choices")
        return []

    def _on_event(self, event: Event) -> list[Piece]:
        if event.name == b"ping":
            return []
        if event.data.strip() == b"[DONE]":
            self._done = True
            return self._close_finished(DONE)
        fields = raw_json.decode(raw_json.OBJECT, event.data)
        if event.name not in (b"", b"message") or raw_json.is_filled(fields.get("error")):
            # It may quote any member's prompt, so nobody gets it.
            raise SplitError("the stream reports an error")
        return self._on_chunk(fields)

    def _on_chunk(self, fields: Fields) -> list[Piece]:
        rows = raw_json.decode(raw_json.OBJECTS, fields.pop("choices", None))
        raw_usage = fields.pop("usage", None)
        usage = _read_usage(raw_usage)
        prefix = raw_json.take_id_prefix(fields) if raw_json.is_filled(fields.get("id")) else None
        annotations = self._seating.take_annotations(fields)
        unusual = {name: raw for name, raw in fields.items() if name not in _ENVELOPE}
        own_usage = len(rows) == 1 and (
            self._running or self._profile.choice_usage or is_llamacpp(unusual)
        )
        choices = self._seat(rows, usage if own_usage else None)
        readers = sorted(choices.keys() | annotations.keys())
        if unusual and readers and not own_usage:
            self._seating.refuse_unowned(unusual)
        if usage is not None and not own_usage:
            self._total = usage
        if prefix is not None or not self._envelope:
            self._envelope = raw_json.members(
                {name: fields[name] for name in fields if name in _ENVELOPE}
            )
        head = raw_json.members(fields)
        pieces = []
        for number in readers:
            member = self._members[number]
            if member.ended:
                continue
            parts = [b'{"choices":', raw_json.array(choices.get(number, ())), head]
            if prefix is not None:
                member.id_member = member.id_member or raw_json.id_member(prefix)
                parts.append(member.id_member)
            if raw_usage is not None:
                shown = own_usage and usage is not None and not self._hide_running
                parts.append(b',"usage":' + raw_usage if shown else self._no_usage(member))
            parts += (annotations.get(number, b""), b"}")
            pieces.append(Piece(number, encode_event(b"".join(parts))))
            if not member.open_choices:
                pieces += self._close_early(number)
        return pieces

    def _seat(self, rows: Sequence[Fields], usage: Json | None) -> dict[int, list[bytes]]:
        """Note these choices' progress, and return them renumbered, by member."""
        seating = self._seating
        choices: dict[int, list[bytes]] = {}
        for row in rows:
            index = take_index(row, "index", seating.choice_count)
            number = seating.owners[index // seating.n]
            self._tells_apart |= index >= seating.n
            if raw_json.is_filled(row.get("text")):
                if self._finished[index]:
                    raise SplitError("a choice goes on after its end")
                self._chunks[index] += 1
            if raw_json.is_filled(row.get("finish_reason")) and not self._finished[index]:
                self._finished[index] = True
                self._members[number].open_choices -= 1
                if usage is not None:
                    self._final_usage[index] = usage
            own = index - seating.choices[number].start
            choices.setdefault(number, []).append(numbered(row, own))
        return choices

    def _no_usage(self, member: _Member) -> bytes:
        """`"usage": null`, unless it is there only because another member asked for usage."""
        return _NO_USAGE if member.wants_usage or not self._anyone_wants_usage else b""

    def _close_early(self, number: int) -> list[Piece]:
        """End a member whose choices have ended, unless something of its own is yet to come."""
        if self._profile.late_annotations:
            return []
        if not self._members[number].wants_usage:
            return [self._close(number, None, DONE)]
        usage = self._exact_usage(number)
        if usage is None:
            return []
        # llama.cpp's usage came with the choices, and it sends no chunk for the total.
        return [self._close(number, usage if self._running else None, DONE)]

    def _close_finished(self, ending: bytes) -> list[Piece]:
        seating = self._seating
        shares = share_usage(
            self._total, seating.inputs(seating.sizes), seating.per_member(self._chunks)
        )
        return [
            self._close(number, shares[number] if member.wants_usage else None, ending)
            for number, member in enumerate(self._members)
            if not member.ended and not member.open_choices
        ]

    def _close(self, number: int, usage: Json | None, ending: bytes) -> Piece:
        member = self._members[number]
        member.ended = True
        if usage is None:
            return Piece(number, ending, last=True)
        counts = raw_json.encoded_members({"usage": usage})
        chunk = b'{"choices":[]%s%s%s}' % (self._envelope, member.id_member, counts)
        return Piece(number, encode_event(chunk) + ending, last=True)

    def _exact_usage(self, number: int) -> Json | None:
        """The sum of this member's choices' own usage, if each of them gave it."""
        total: Json | None = None
        for index in self._seating.choices[number]:
            usage = self._final_usage.get(index)
            if usage is None:
                return None
            if index % self._seating.n:
                # Each choice repeats its prompt's tokens, which are billed once.
                made = count_tokens(usage)[1]
                usage = {name: usage[name] for name in usage if not name.startswith("prompt")}
                usage["total_tokens"] = made
            total = add_usage(total, usage)
        return total


def _read_usage(raw: Any) -> Json | None:
    usage = raw_json.decode(raw_json.VALUE, raw) if raw_json.is_filled(raw) else None
    if usage is not None and type(usage) is not dict:
        raise SplitError("the usage is not an object")
    return usage
