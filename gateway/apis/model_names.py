"""Every model that a request names, for a tenant's policy, and renaming one, for an alias."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote, unquote_plus

import msgspec
from msgspec import Raw

from gateway.apis.models import as_strict_json, model_in_doubtful_body
from gateway.batching import density

# Top-level fields under which APIs name further models: for fallbacks, for tools that run one,
# for the requests of a batch, and for a realtime session.
_NESTING = (
    *("models", "fallbacks", "tools", "requests", "params", "body"),
    *("session", "response", "setup", "generatecontentrequest", "generate_content_request"),
)
# In lower case, because Go's JSON decoder, which Ollama uses, ignores the case of a field's name.
_NAMING = frozenset(("model", *_NESTING))
_decode_model = msgspec.json.Decoder(msgspec.defstruct("_Model", [("model", Raw, Raw())])).decode
_MAX_FIELDS = 1000
_MAX_NESTED_BYTES = 2**23

_IN_PATH = re.compile(
    r"/(?:models?|engines|deployments|tunedModels|endpoints(?!/openapi/))(?=/([^/]+))",
    re.IGNORECASE,
)
# Gemini's and Vertex AI's verbs. A colon may also be part of a name, as in `llama3:8b`.
_VERB = re.compile(r":[a-z]+(?:[A-Z][a-z]+)+\Z|:predict\Z")
_MAX_PAIRS = 10_000
_MAX_OCCURRENCES = 1000


def models_in_json(body: bytes) -> list[str] | None:
    """The top-level `model` first, or "" if there is none. None if it cannot be read for sure."""
    try:
        try:
            fields = _naming_fields(body)
        except ValueError:
            fields = _naming_fields(as_strict_json(body))
        size = sum(map(len, fields.values()))
        values = (density.count_values(bytes(raw)) for raw in fields.values())
        if size > _MAX_NESTED_BYTES or sum(values) > density.MAX_VALUES:
            return None
        decoded = {
            name: json.loads(bytes(raw), object_pairs_hook=_named_once)
            for name, raw in fields.items()
        }
        return [*(list(_names({"model": decoded.pop("model", None)})) or [""]), *_names(decoded)]
    except (ValueError, RecursionError):
        return None


class _Key:
    """A field's name that equals no other, so that a repeated one is not lost."""

    def __init__(self, name: str) -> None:
        self.name = name


def _naming_fields(body: bytes) -> dict[str, Raw]:
    """The top-level fields that may name a model. Raises ValueError."""
    places = iter(range(_MAX_FIELDS))

    def key(_: type, name: str) -> _Key:
        if next(places, None) is None:
            raise ValueError("too many fields")
        return _Key(name)

    found = msgspec.json.decode(body, type=dict[_Key, Raw], dec_hook=key)
    return _named_once([(each.name, raw) for each, raw in found.items()])


def _named_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Those that may name a model. Raises ValueError for a repeated one: parsers differ on it."""
    naming = [pair for pair in pairs if pair[0].casefold() in _NAMING]
    if len(fields := dict(naming)) < len(naming):
        raise ValueError("a repeated field")
    return fields


def _names(value: Any, *, is_name: bool = False) -> Iterator[str]:
    """Raises ValueError for a `model` that is not a name."""
    if type(value) is str and is_name:
        yield value
    elif type(value) is list:
        for entry in value:
            yield from _names(entry, is_name=is_name)
    elif type(value) is dict:
        for spelled, inner in value.items():
            if (key := spelled.casefold()) == "model" and inner is not None:
                if type(inner) is not str:
                    raise ValueError("a model that is not a string")
                yield inner
            elif key in _NESTING:
                yield from _names(inner, is_name=key in ("models", "fallbacks"))


def models_in_pairs(text: str) -> list[str] | None:
    """In a query, or a URL-encoded form. None if there are too many pairs to read."""
    pairs = text.split("&", _MAX_PAIRS)
    if len(pairs) > _MAX_PAIRS:
        return None
    return [unquote_plus(pair.partition("=")[2][:4096]) for pair in pairs if _is_model(pair)]


def _is_model(pair: str) -> bool:
    return unquote_plus(pair[:64].partition("=")[0]).lower() == "model"


def models_in_path(path: str) -> list[str]:
    """Each segment that stands where APIs put a model's name."""
    return [_VERB.sub("", name) for name in _IN_PATH.findall(unquote(path))]


def renamed_in_pairs(text: str, old: str, new: str) -> str:
    return "&".join(
        f"model={quote(new, safe='')}" if models_in_pairs(pair) == [old] else pair
        for pair in text.split("&", _MAX_PAIRS)
    )


def renamed_in_path(path: str, old: str, new: str) -> str:
    """`path` has no query."""
    # Each character may have been percent-encoded.
    spelled = "".join(f"(?:{re.escape(c)}|(?i:%{ord(c):02x}))" for c in old)
    pattern = rf"(/(?:models?|deployments|tunedModels|endpoints)/){spelled}(?=[/:]|%3[aA]|\Z)"
    return re.sub(pattern, lambda found: found[1] + quote(new, safe="/:@"), path, count=1)


def renamed_in_json(body: bytes, old: str, new: str) -> bytes | None:
    """With another top-level `model`, and every other byte as it was. None if that is not `old`.

    The name may also stand elsewhere in the body. So each occurrence is replaced by its offset,
    and the one that then reads as the model shows where to put the new name.
    """
    forms = {json.dumps(old, ensure_ascii=each) for each in (True, False)}
    spellings = {each.encode() for form in forms for each in (form, form.replace("/", "\\/"))}
    with contextlib.suppress(ValueError, RecursionError):
        spellings.add(bytes(msgspec.structs.asdict(_decode_model(body))["model"]))
    is_old = (each for each in spellings if each[:1] == b'"' and json.loads(each) == old)
    pattern = re.compile(rb":\s{0,64}(%s)" % b"|".join(map(re.escape, is_old)))
    marked = pattern.sub(lambda found: b':"@%d"' % found.start(), body, _MAX_OCCURRENCES)
    offset = re.fullmatch(r"@([0-9]{1,12})", model_in_doubtful_body(marked))
    if not (offset and (found := pattern.match(body, int(offset[1])))):
        return None
    view = memoryview(body)
    return b"".join((view[: found.start(1)], json.dumps(new).encode(), view[found.end(1) :]))
