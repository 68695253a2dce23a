"""Finding the model in a body that is not parsed: a large one, a doubtful one, or a form."""

import contextlib
import json
import re
from codecs import BOM_UTF8
from functools import cache
from typing import Any
from urllib.parse import unquote_plus

import msgspec

from gateway.batching.base import Json

MAX_MODEL_CHARS = 256

_IN_JSON = re.compile(rb'"model"\s*:\s*"([^"\\]{1,256})"')
_IN_QUERY = re.compile(rb"&model=([^&]{1,768})")
_BOUNDARY = re.compile(r';\s*boundary="?([^";]{1,200})', re.IGNORECASE)
# More than any part that holds a model's name takes, with its headers.
MAX_PART_BYTES = 4096
_MAX_FIELD_BYTES = _MAX_PARSED_BYTES = 2**16
# What only lenient parsers take, and strict JSON that can stand in for it.
_STAND_INS = (("NaN", "0E0"), ("Infinity", "1E000000"), ("\\ud", "\\u0"), ("\\uD", "\\u0"))


@cache
def _reader(names: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    fields = [(name, msgspec.Raw, msgspec.Raw()) for name in dict.fromkeys(names)]
    return msgspec.json.Decoder(msgspec.defstruct("Fields", fields))


def read_fields(body: bytes, names: tuple[str, ...]) -> Json | None:
    """Those of these top-level fields that are small. Nothing is built of the rest."""
    try:
        found = msgspec.structs.asdict(_reader(names).decode(body))
    except (ValueError, RecursionError):
        return None
    fields = {}
    for name, raw in found.items():
        if 0 < len(raw) <= _MAX_FIELD_BYTES:
            with contextlib.suppress(ValueError, RecursionError):
                fields[name] = msgspec.json.decode(raw)
    return fields


def model_in_doubtful_body(body: bytes) -> str:
    """A body too doubtful to merge still must not reach the wrong upstream."""
    try:
        # Unlike the strict parser, these take lone surrogates, NaN, a BOM and UTF-16.
        model = json.loads(body).get("model") if len(body) <= _MAX_PARSED_BYTES else _model_in(body)
    except (ValueError, RecursionError, AttributeError):
        if found := _IN_JSON.search(body):
            return found[1].decode(errors="replace")
        found = _IN_QUERY.search(b"&" + body)
        return unquote_plus(found[1].decode(errors="replace")) if found else ""
    return model.encode(errors="replace").decode() if type(model) is str else ""


def as_strict_json(body: bytes) -> bytes:
    """With stand-ins for what only lenient parsers take."""
    encoding = json.detect_encoding(body)
    if not encoding.startswith("utf-8"):
        body = body.decode(encoding, "replace").encode()
    body = body.removeprefix(BOM_UTF8)
    for lenient, strict in _STAND_INS:
        if lenient[0].encode() in body:
            body = body.replace(lenient.encode(), strict.encode())
    return body


def _model_in(body: bytes) -> object:
    """Raises ValueError."""
    if (fields := read_fields(as_strict_json(body), ("model",))) is None:
        raise ValueError("not a JSON object")
    model = fields.get("model")
    for lenient, strict in _STAND_INS[:2]:
        model = model.replace(strict, lenient) if type(model) is str else model
    return model


class MultipartScanner:
    """Looks for the `model` field in a multipart form, whose bytes may be cut anywhere."""

    def __init__(self, content_type: str) -> None:
        named = _BOUNDARY.search(content_type)
        delimiter = re.escape(
            b"\r\n--" + (named[1].strip() if named else "").encode(errors="ignore")
        )
        self._field = re.compile(
            delimiter + rb"[ \t]*\r\n(?:[^\r\n]++\r\n){0,8}?"
            rb'(?i:content-disposition):[^\r\n]{0,512}?;\s*name=(?:"model"|model(?=[;\r]))'
            rb"[^\r\n]*+\r\n(?:[^\r\n]++\r\n){0,8}\r\n([^\r\n]{0,1024})" + delimiter
        )
        # The first delimiter needs no line break before it.
        self._tail = b"\r\n"

    def feed(self, chunk: bytes) -> str | None:
        """The model, if this chunk completes its field."""
        text = self._tail + chunk
        self._tail = text[-MAX_PART_BYTES:]
        span = self.find(text)
        return text[span].decode(errors="replace") if span else None

    def find(self, text: bytes) -> slice | None:
        """Where the field's value stands, in text that has the line break before its delimiter."""
        at = 0
        while found := self._field.search(text, at):
            # A longer part would be found only when a chunk happened to hold all of it.
            if found.end() - found.start() <= MAX_PART_BYTES:
                return slice(*found.span(1))
            at = found.start() + 1
        return None
