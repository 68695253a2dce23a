"""What ties a request to one endpoint: state that is kept there, or a prompt that is cached there.

Bodies are read as raw JSON, so that the cost does not grow with a conversation's length.
"""

import hashlib
import re
from collections.abc import Iterator

import msgspec
from msgspec import Raw

from gateway.apis.base import Api
from gateway.apis.models import read_fields

_ABSENT = Raw()
# The messages that may precede the first user message, and the parts of one that are read.
_MAX_ENTRIES = 16
_MAX_TEXT_BYTES = 2**20

_STATE_FIELDS = (
    *("store", "background", "previous_response_id", "previous_interaction_id"),
    *("conversation", "container", "cachedContent", "cached_content"),
)
# These stand deep inside messages and tools. Quoted text cannot match: its quotes are escaped.
_STORED_OBJECT = re.compile(
    rb'"(?:file_ids?|vector_store_ids|fileUri|file_uri|encrypted_content)"\s{0,16}:\s{0,16}["\[]'
    rb'|"item_reference"'
)
_SEARCHED_BYTES = 2**20


class _Body(msgspec.Struct):
    prompt_cache_key: Raw = _ABSENT
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    system_instruction: Raw = msgspec.field(default=_ABSENT, name="systemInstruction")
    messages: Raw = _ABSENT
    input: Raw = _ABSENT
    contents: Raw = _ABSENT


class _Node(msgspec.Struct):
    """A message, or a part of one."""

    role: Raw = _ABSENT
    content: Raw = _ABSENT
    parts: Raw = _ABSENT
    text: Raw = _ABSENT


# It skips the rest of a longer list.
_FirstEntries = msgspec.defstruct(
    "_FirstEntries", [(f"at_{n}", Raw, _ABSENT) for n in range(_MAX_ENTRIES)], array_like=True
)
_decode_body = msgspec.json.Decoder(_Body).decode
_decode_node = msgspec.json.Decoder(_Node).decode
_decode_entries = msgspec.json.Decoder(_FirstEntries).decode
_decode_text = msgspec.json.Decoder(str).decode


def keeps_state(api: Api, body: bytes) -> bool:
    """Whether the request stores something upstream, or names something that is stored there."""
    if not api.generates:
        return api.stateful
    names = (*_STATE_FIELDS, "prompt") if api.stateful else _STATE_FIELDS
    fields = read_fields(body, names) or {}
    if any(fields.values()) or (api.stateful and fields.get("store") is not False):
        return True
    tail = max(_SEARCHED_BYTES, len(body) - _SEARCHED_BYTES)
    return bool(
        _STORED_OBJECT.search(body, 0, _SEARCHED_BYTES) or _STORED_OBJECT.search(body, tail)
    )


def conversation_key(body: bytes) -> bytes:
    """The same for every turn of a conversation; b"" if the body is not one.

    Only text counts, since clients move their cache markers and re-encode earlier turns.
    """
    try:
        fields = _decode_body(body)
        if texts := [text for text in _texts(fields.prompt_cache_key) if text]:
            return hashlib.blake2b(texts[0], digest_size=16).digest()
        messages = fields.messages or fields.input or fields.contents
        if not messages:
            return b""
        texts += _texts(fields.system or fields.instructions or fields.system_instruction)
        for message in _entries(messages):
            node = _decode_node(message) if _starts(message, b"{") else _Node(content=message)
            texts += _texts(node.content or node.parts or node.text)
            if bytes(node.role) in (b"", b'"user"'):
                break
    except (ValueError, RecursionError):
        return b""
    return hashlib.blake2b(b"\0".join(texts), digest_size=16).digest()


def _starts(raw: Raw, opening: bytes) -> bool:
    return memoryview(raw)[:1] == opening


def _entries(raw: Raw) -> Iterator[Raw]:
    """A list's first entries, or the value itself if it is no list."""
    if not _starts(raw, b"["):
        return iter((raw,))
    return filter(None, msgspec.structs.astuple(_decode_entries(raw)))


def _texts(content: Raw, depth: int = 2) -> Iterator[bytes]:
    for entry in _entries(content):
        if _starts(entry, b'"') and len(entry) > _MAX_TEXT_BYTES:
            yield bytes(memoryview(entry)[:_MAX_TEXT_BYTES])
        elif _starts(entry, b'"'):
            yield _decode_text(entry).encode()
        elif _starts(entry, b"{") and depth:
            node = _decode_node(entry)
            yield from _texts(node.text or node.parts, depth - 1)
