"""Turning one stream of choices for several prompts into one stream per member, as it arrives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gateway.batching import raw_json
from gateway.batching.base import Json, SplitError, StreamChunk
from gateway.batching.choice_index import ChoiceIndexMap, numbered, take_index
from gateway.batching.choices import is_llamacpp
from gateway.batching.raw_json import Fields
from gateway.batching.sse import DONE, Event, EventReader, encode_event
from gateway.batching.usage import Usage, add_usage, read_usage, share_usage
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

    With `on_verified`, the server may join the prompts or number every choice 0. What seems to be
    the first member's is then held until a second prompt's index shows, and that is reported.
    """

    def __init__(
        self,
        index_map: ChoiceIndexMap,
        profile: Profile,
        wants_usage: Sequence[bool],
        *,
        running: bool,
        hide_running: bool,
        on_verified: Callable[[], None] | None,
    ) -> None:
        self._index_map, self._profile = index_map, profile
        self._running, self._hide_running = running, hide_running
        self._anyone_wants_usage = any(wants_usage)
        self._members = [
            _Member(wanted, len(own))
            for wanted, own in zip(wants_usage, index_map.choices, strict=True)
        ]
        self._reader = EventReader()
        # By choice. A chunk is about one token, so their number weighs a share of the output.
        self._token_counts = [0] * index_map.choice_count
        self._finished = [False] * index_map.choice_count
        self._final_usage: dict[int, Json] = {}
        self._total: Json | None = None
        self._envelope = b""
        self._on_verified = on_verified
        self._held: list[StreamChunk] = []
        self._held_bytes = 0
        self._done = False
        self._fault: SplitError | None = None

    def feed(self, chunk: bytes) -> list[StreamChunk]:
        chunks: list[StreamChunk] = []
        if self._fault is None and not self._done:
            try:
                for event in self._reader.feed(chunk):
                    if not self._done:
                        chunks += self._once_verified(self._on_event(event))
            except SplitError as fault:
                self._fault = fault
        # What came before a fault is delivered first, however the bytes happened to be cut.
        if self._fault is not None and not chunks:
            raise self._fault
        return chunks

    def end(self) -> list[StreamChunk]:
        if self._fault is not None:
            raise self._fault
        if self._done and any(member.open_choices for member in self._members):
            # A server that takes only a list's first prompt must count as one that refuses lists.
            raise SplitError("the stream is over, but not all of its choices are")
        return self._once_verified(self._close_finished(b""))

    def _once_verified(self, chunks: list[StreamChunk]) -> list[StreamChunk]:
        self._held += chunks
        if not self._on_verified:
            chunks, self._held = self._held, []
            return chunks
        self._held_bytes += sum(len(chunk.data) for chunk in chunks)
        if self._held_bytes > _MAX_HELD_BYTES:
            raise SplitError("the stream has only the first prompt's choices")
        return []

    def _on_event(self, event: Event) -> list[StreamChunk]:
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

    def _on_chunk(self, fields: Fields) -> list[StreamChunk]:
        rows = raw_json.decode(raw_json.OBJECTS, fields.pop("choices", None))
        raw_usage = fields.pop("usage", None)
        usage = _decode_usage(raw_usage)
        prefix = raw_json.take_id_prefix(fields) if raw_json.is_filled(fields.get("id")) else None
        annotations = self._index_map.take_annotations(fields)
        unusual = {name: raw for name, raw in fields.items() if name not in _ENVELOPE}
        own_usage = len(rows) == 1 and (
            self._running or self._profile.choice_usage or is_llamacpp(unusual)
        )
        choices = self._assign(rows, usage if own_usage else None)
        readers = sorted(choices.keys() | annotations.keys())
        if unusual and readers and not own_usage:
            self._index_map.refuse_unowned(unusual)
        if usage is not None and not own_usage:
            self._total = usage
        if prefix is not None or not self._envelope:
            self._envelope = raw_json.members(
                {name: fields[name] for name in fields if name in _ENVELOPE}
            )
        head = raw_json.members(fields)
        chunks = []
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
            chunks.append(StreamChunk(number, encode_event(b"".join(parts))))
            if not member.open_choices:
                chunks += self._close_early(number)
        return chunks

    def _assign(self, rows: Sequence[Fields], usage: Json | None) -> dict[int, list[bytes]]:
        """Note these choices' progress, and return them renumbered, by member."""
        index_map = self._index_map
        choices: dict[int, list[bytes]] = {}
        for row in rows:
            index = take_index(row, "index", index_map.choice_count)
            number = index_map.owners[index // index_map.n]
            if self._on_verified and index >= index_map.n:
                self._on_verified()
                self._on_verified = None
            if raw_json.is_filled(row.get("text")):
                if self._finished[index]:
                    raise SplitError("a choice goes on after its end")
                self._token_counts[index] += 1
            if raw_json.is_filled(row.get("finish_reason")) and not self._finished[index]:
                self._finished[index] = True
                self._members[number].open_choices -= 1
                if usage is not None:
                    self._final_usage[index] = usage
            own = index - index_map.choices[number].start
            choices.setdefault(number, []).append(numbered(row, own))
        return choices

    def _no_usage(self, member: _Member) -> bytes:
        """`"usage": null`, unless it is there only because another member asked for usage."""
        return _NO_USAGE if member.wants_usage or not self._anyone_wants_usage else b""

    def _close_early(self, number: int) -> list[StreamChunk]:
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

    def _close_finished(self, ending: bytes) -> list[StreamChunk]:
        index_map = self._index_map
        shares = share_usage(
            self._total,
            index_map.sum_by_prompts(index_map.sizes),
            index_map.sum_by_choices(self._token_counts),
        )
        return [
            self._close(number, shares[number] if member.wants_usage else None, ending)
            for number, member in enumerate(self._members)
            if not member.ended and not member.open_choices
        ]

    def _close(self, number: int, usage: Json | None, ending: bytes) -> StreamChunk:
        member = self._members[number]
        member.ended = True
        if usage is None:
            return StreamChunk(number, ending, last=True)
        counts = raw_json.encoded_members({"usage": usage})
        chunk = b'{"choices":[]%s%s%s}' % (self._envelope, member.id_member, counts)
        return StreamChunk(number, encode_event(chunk) + ending, last=True)

    def _exact_usage(self, number: int) -> Json | None:
        """The sum of this member's choices' own usage, if each of them gave it."""
        total: Json | None = None
        for index in self._index_map.choices[number]:
            usage = self._final_usage.get(index)
            if usage is None:
                return None
            if index % self._index_map.n:
                # Each choice repeats its prompt's tokens, which are billed once.
                output_tokens = (read_usage(usage) or Usage()).output_tokens
                usage = {name: usage[name] for name in usage if not name.startswith("prompt")}
                usage["total_tokens"] = output_tokens
            total = add_usage(total, usage)
        return total


def _decode_usage(raw: Any) -> Json | None:
    usage = raw_json.decode(raw_json.VALUE, raw) if raw_json.is_filled(raw) else None
    if usage is not None and type(usage) is not dict:
        raise SplitError("the usage is not an object")
    return usage
