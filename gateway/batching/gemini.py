"""Gemini's own embeddings. Each item is a whole request, so callers' options need not agree."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from gateway.batching import raw_json
from gateway.batching.base import Batcher, BatchInput, Json, MergedCall, SplitError
from gateway.batching.details import Obstacle, Unbatchable
from gateway.batching.embeddings import vector_bytes
from gateway.batching.items import Items, is_text, require_encodable
from gateway.batching.lists import ListResponse
from gateway.batching.positional import PositionalList
from gateway.batching.tokens import estimate_tokens
from gateway.batching.usage import Usage, read_usage
from gateway.config.profiles import Profile

_USUAL_DIMENSIONS = 3072
_USAGE, _BY_MODALITY = "usageMetadata", "promptTokenDetails"
_to_batch_route = partial(re.compile(r"embedContent\Z").sub, "batchEmbedContents")


class GeminiBatchEmbed(PositionalList):
    """In `counts`, the tokens by modality are an object, so that they can be shared and added."""

    name = "gemini_embed"
    field = "requests"
    has_plain_items = False
    results, opening = "embeddings", b"{"

    def take_items(self, fields: Json) -> Items:
        requests = fields.pop(self.field, None)
        if type(requests) is not list or not requests:
            raise Unbatchable(Obstacle.ITEMS, self.field)
        require_encodable({self.field: requests})
        return Items(requests, "text", [_tokens(each, self.field) for each in requests])

    def row_bytes(self, shared: Json) -> int:
        return vector_bytes(_USUAL_DIMENSIONS)

    def usage_in(self, counts: Json) -> Usage | None:
        return read_usage(counts.get(_USAGE))

    def read(self, raw: bytes, count: int) -> ListResponse:
        fields = raw_json.fields_unless_error(raw)
        # A request to :embedContent that went alone is answered with its one row.
        one = fields.pop("embedding", None)
        listed = fields.pop(self.results, None) if one is None else raw_json.array([bytes(one)])
        rows = raw_json.by_position(listed, count, self.opening)
        vectors = (raw_json.decode(raw_json.OBJECT, row).get("values", b"null") for row in rows)
        raw_json.refuse_broken(map(bytes, vectors))
        counts = _with_modalities_by_name(raw_json.take_values(fields, (_USAGE,)))
        return ListResponse(raw_json.take_head(fields, count)[0], rows, counts)

    def write(self, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        return super().write(head, rows, _with_modalities_listed(counts))


class GeminiEmbed(GeminiBatchEmbed):
    """:embedContent, whose body becomes one of the `requests` of :batchEmbedContents."""

    def __init__(self, model: str = "") -> None:
        self._model = model

    def for_model(self, model: str) -> Batcher:
        return GeminiEmbed(model)

    def take_items(self, fields: Json) -> Items:
        # This route goes by the model in its path. The batch route wants it in each request too.
        full_name = f"models/{self._model}"
        if not self._model or fields.get("model") not in (None, self._model, full_name):
            raise Unbatchable(Obstacle.FIELD, "model")
        request = fields | {"model": full_name}
        fields.clear()
        require_encodable(request)
        return Items([request], "text", [_tokens(request, "content")])

    def merge(
        self,
        inputs: Sequence[BatchInput],
        tenants: Sequence[str],
        profile: Profile,
        *,
        minimal: bool = False,
    ) -> MergedCall:
        merged = super().merge(inputs, tenants, profile)
        merged.reroute = _to_batch_route
        return merged

    def reply_for(self, asked: BatchInput, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        closing = raw_json.closing(head, _with_modalities_listed(counts))
        return b"".join((b'{"embedding":', rows[0], closing))


def _tokens(request: Any, field: str) -> int:
    """Raises Unbatchable unless its content is text alone: the cost of a file cannot be told."""
    content = request.get("content") if type(request) is dict else None
    parts = content.get("parts") if type(content) is dict else None
    if type(parts) is not list or not parts or not all(map(_is_text_part, parts)):
        raise Unbatchable(Obstacle.ITEMS, field)
    title = request.get("title")
    texts = [part["text"] for part in parts] + ([title] if type(title) is str else [])
    return sum(map(estimate_tokens, texts))


def _is_text_part(part: Any) -> bool:
    return type(part) is dict and len(part) == 1 and is_text(part.get("text"))


def _with_modalities_by_name(counts: Json) -> Json:
    usage = counts.get(_USAGE)
    if type(usage) is not dict:
        return counts
    if any(type(value) is list for name, value in usage.items() if name != _BY_MODALITY):
        raise SplitError("the usage has a list that cannot be shared out")
    if _BY_MODALITY not in usage:
        return counts
    try:
        by_name = {str(each["modality"]): each.get("tokenCount", 0) for each in usage[_BY_MODALITY]}
    except (TypeError, KeyError):
        raise SplitError("the usage by modality cannot be read") from None
    return {_USAGE: usage | {_BY_MODALITY: by_name}}


def _with_modalities_listed(counts: Json) -> Json:
    usage = counts.get(_USAGE)
    if type(usage) is not dict or _BY_MODALITY not in usage:
        return counts
    listed = [{"modality": name, "tokenCount": n} for name, n in usage[_BY_MODALITY].items()]
    return {_USAGE: usage | {_BY_MODALITY: listed}}
