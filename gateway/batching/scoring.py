"""vLLM's /score and /rerank. An item is a query and a document, so queries need not agree."""

import re
from collections.abc import Sequence
from typing import Any

import orjson

from gateway.batching import raw_json
from gateway.batching.base import Batcher, BatchInput, BrokenResult, Json, MergedCall
from gateway.batching.details import TOO_LARGE, Obstacle, Unbatchable
from gateway.batching.indexed import IndexedList, fields_and_rows
from gateway.batching.items import Items, require_shareable, take_items
from gateway.batching.lists import ListResponse, MergedList
from gateway.config.profiles import Profile

# The names that /score takes for its two sides. Every release of vLLM knows the first.
_SIDES = (
    ("text_1", "text_2"),
    ("queries", "documents"),
    ("queries", "items"),
    ("data_1", "data_2"),
)
_SIDE_NAMES = frozenset(name for names in _SIDES for name in names)
# A rerank request with any other field goes alone, since /score might pass over it in silence.
_SAME_ON_BOTH_ROUTES = frozenset(
    {"model", "user", "priority", "cache_salt", "use_activation"}
    | {"instruction", "chat_template_kwargs", "add_special_tokens", "padding"}
    | {"truncate_prompt_tokens", "truncation_side", "max_tokens_per_query", "max_tokens_per_doc"}
)
# These models read all of a query's documents in one prompt, so a pair alone scores differently.
_LISTWISE = re.compile(r"jina.reranker.v[3-9]", re.IGNORECASE)
_MAX_NAME_CHARS = 256
# A query is repeated for each of its documents, which must not make a small body a huge one.
_MAX_REPEATED_TOKENS = 2**18
# Pairing more than this would hold up the event loop. vLLM takes far fewer in a call.
_MAX_PAIRS = 2**15
_ROW_BYTES = 96
_RERANK_ROUTE = re.compile(r"(/v[12])?/rerank\Z")


class Score(IndexedList):
    name = "score"
    field = "text_2"
    has_plain_items = False
    result = "score"

    def take_items(self, fields: Json) -> Items:
        present = _SIDE_NAMES & fields.keys()
        for queries, documents in _SIDES:
            if present == {queries, documents}:
                return _take_pairs(fields, queries, documents)
        raise Unbatchable(Obstacle.ITEMS, min(present, default=self.field))

    def body_for(self, shared: Json, items: Sequence[Any]) -> bytes:
        queries, documents = zip(*items, strict=True)
        return orjson.dumps({**shared, "text_1": queries, "text_2": documents})

    def row_bytes(self, shared: Json) -> int:
        return _ROW_BYTES


class Rerank(Batcher):
    """It is merged as pairs on /score, and the gateway ranks each caller's documents.

    It is no ListBatcher, because a reply cut to `top_n` has no row for every item to cache or join.
    `BatchInput.extra` is the caller's `top_n`, and whether it wants its documents back.
    """

    name = "rerank"
    idempotent = True

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        shared = body.copy()
        top_n, wants_documents = shared.pop("top_n", 0), shared.pop("return_documents", None)
        if type(top_n) is not int or top_n < 0:
            raise Unbatchable(Obstacle.FIELD, "top_n")
        if wants_documents is not None and type(wants_documents) is not bool:
            raise Unbatchable(Obstacle.FIELD, "return_documents")
        if type(shared.get("query")) is not str:
            raise Unbatchable(Obstacle.ITEMS, "query")
        pairs, variant, sizes = _take_pairs(shared, "query", "documents")
        for name, value in shared.items():
            if name in _SIDE_NAMES or not (value is None or name in _SAME_ON_BOTH_ROUTES):
                raise Unbatchable(Obstacle.FIELD, name)
        require_shareable(shared)
        extra = top_n or None, wants_documents is not False
        reply_bytes = sum(_ROW_BYTES + len(document) for _, document in pairs)
        return BatchInput(pairs, shared, variant, sizes, sum(sizes), reply_bytes, extra=extra)

    def merge(
        self,
        inputs: Sequence[BatchInput],
        tenants: Sequence[str],
        profile: Profile,
        *,
        minimal: bool = False,
    ) -> MergedCall:
        merged = MergedList(_Ranking(), inputs, tenants)
        merged.reroute = _to_score_route
        # Whatever guards the server may let a key rerank, and yet not score.
        merged.no_route_statuses = (*merged.no_route_statuses, 401, 403)
        return merged


class _Ranking(Score):
    """Reads the reply of /score, and writes that of /rerank. A row is a score, and its digits."""

    def read(self, raw: bytes, count: int) -> ListResponse:
        fields, rows = fields_and_rows(raw, count)
        digits = [bytes(row.get(self.result, b"null")) for row in rows]
        scores = raw_json.decode(raw_json.VALUE, raw_json.array(digits))
        if set(map(type, scores)) - {int, float}:
            raise BrokenResult("a score is not a number")
        kept = {name: raw for name, raw in fields.items() if name in ("id", "model", "usage")}
        head, counts = raw_json.take_head(kept, count, "usage")
        if type(usage := counts.get("usage")) is dict:
            names = [name for name in ("prompt_tokens", "total_tokens") if name in usage]
            counts["usage"] = {name: usage[name] for name in names}
        return ListResponse(head, list(zip(scores, digits, strict=True)), counts)

    def reply_for(self, asked: BatchInput, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        top_n, wants_documents = asked.extra
        results = []
        # The sort is stable, as vLLM's is, so documents with equal scores stay in their order.
        for index in sorted(range(len(rows)), key=lambda at: -rows[at][0])[:top_n]:
            result: Json = {"index": index}
            if wants_documents:
                result["document"] = {"text": asked.items[index][1]}
            results.append(result | {"relevance_score": orjson.Fragment(rows[index][1])})
        return b"".join((b'{"results":', orjson.dumps(results), raw_json.closing(head, counts)))


def _take_pairs(fields: Json, queries_name: str, documents_name: str) -> Items:
    """One query goes with every document, and several go with one each. Raises Unbatchable."""
    model = fields.get("model")
    if type(model) is str and _LISTWISE.search(model[-_MAX_NAME_CHARS:]):
        raise Unbatchable(Obstacle.FIELD, "model")
    sides = fields.get(queries_name), fields.get(documents_name)
    if any(type(side) is list and len(side) > _MAX_PAIRS for side in sides):
        raise Unbatchable(*TOO_LARGE)
    queries, _, query_sizes = take_items(fields, queries_name, tokens=False)
    documents, _, sizes = take_items(fields, documents_name, tokens=False)
    if len(queries) == 1:
        if query_sizes[0] * (len(documents) - 1) > _MAX_REPEATED_TOKENS:
            raise Unbatchable(*TOO_LARGE)
        queries, query_sizes = queries * len(documents), query_sizes * len(documents)
    if len(queries) != len(documents):
        raise Unbatchable(Obstacle.ITEMS, queries_name)
    pairs = list(map(list, zip(queries, documents, strict=True)))
    return Items(pairs, "text", list(map(sum, zip(query_sizes, sizes, strict=True))))


def _to_score_route(path: str) -> str:
    """vLLM asks for its API key only under a version, so a path that has one must keep one."""
    return _RERANK_ROUTE.sub(lambda found: "/v1/score" if found[1] else "/score", path)
