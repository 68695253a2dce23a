"""Simulated upstreams for the routes that merge on some kinds only: from a request to its reply.

Each reads a request as its server does, so the same function answers a lone call and a merged one.
"""

from collections.abc import Callable
from typing import NamedTuple

from hypothesis import strategies as st

from tests.batching.replies import items_of, mark, text_inputs, texts, token_inputs, vector

GEMINI = "/v1beta/models/m"


def usage(used):
    return {"prompt_tokens": used, "total_tokens": used}


def labels(item):
    return [{"score": vector(item)[0], "label": mark(item)}, {"score": "#0.0", "label": "null"}]


def cohere_embed(body, used):
    kinds = body.get("embedding_types")
    by_type = {kind: [vector(text, kind) for text in body["texts"]] for kind in kinds or [""]}
    return {
        "id": "da6e531f-54c6",
        "response_type": "embeddings_by_type" if kinds else "embeddings_floats",
        "embeddings": by_type if kinds else by_type[""],
        "texts": body["texts"],
        "meta": {"api_version": {"version": "1"}, "billed_units": {"input_tokens": used}},
    }


def gemini_usage(used):
    by_modality = [{"modality": "TEXT", "tokenCount": used}]
    return {"usageMetadata": {"promptTokenCount": used, "promptTokenDetails": by_modality}}


def gemini_embed(body, used):
    options = sorted((name, value) for name, value in body.items() if name != "model")
    return {"embedding": {"values": vector(options)}} | gemini_usage(used)


def gemini_batch(body, used):
    assert {request["model"] for request in body["requests"]} == {"models/m"}
    rows = [gemini_embed(request, 0)["embedding"] for request in body["requests"]]
    return {"embeddings": rows} | gemini_usage(used)


def tei_sparse(body, used):
    return [[{"index": 7, "value": vector(item)[0]}] for item in items_of(body["inputs"])]


def tei_predict(body, used):
    inputs = [body["inputs"]] if type(body["inputs"]) is str else body["inputs"]
    return list(map(labels, inputs)) if type(inputs[0]) is list else labels(inputs)


def classify(body, used):
    rows = [
        {"index": index, "label": None, "probs": vector(item), "num_classes": 3}
        for index, item in enumerate(items_of(body["input"]))
    ]
    return {"id": "classify-1", "object": "list", "model": "m", "data": rows, "usage": usage(used)}


def infinity_classify(body, used):
    rows = list(map(labels, body["input"]))
    return {"id": "infinity-1", "object": "classify", "data": rows, "usage": usage(used)}


def relevance(query, document):
    """Few values, so that there are ties, in digits that a float parser would respell."""
    return f"#{int(mark([query, document]), 16) % 5 - 2}.50"


def score(body, used):
    [queries] = [items_of(body[n]) for n in ("text_1", "queries", "data_1") if n in body]
    [documents] = [
        items_of(body[n]) for n in ("text_2", "documents", "items", "data_2") if n in body
    ]
    pairs = zip(queries * len(documents) if len(queries) == 1 else queries, documents, strict=True)
    rows = [{"index": i, "object": "score", "score": relevance(*x)} for i, x in enumerate(pairs)]
    head = {"id": "score-1", "object": "list", "created": 1, "model": "m"}
    return head | {"data": rows, "usage": usage(used) | {"completion_tokens": 0}}


def rerank(body, used):
    rows = [
        {"index": index, "relevance_score": relevance(body["query"], text)}
        | ({} if body.get("return_documents") is False else {"document": {"text": text}})
        for index, text in enumerate(items_of(body["documents"]))
    ]
    rows.sort(key=lambda row: float(row["relevance_score"][1:]), reverse=True)
    best = rows[: body.get("top_n") or None]
    return {"id": "score-1", "model": "m", "results": best, "usage": usage(used)}


def bodies(optional=None, **required):
    fields = {n: x if isinstance(x, st.SearchStrategy) else st.just(x) for n, x in required.items()}
    return st.fixed_dictionaries(fields, optional=optional or {})


@st.composite
def score_bodies(draw):
    names = [("text_1", "text_2"), ("queries", "documents"), ("queries", "items")]
    first, second = draw(st.sampled_from([*names, ("data_1", "data_2")]))
    documents = draw(text_inputs)
    count = draw(st.sampled_from([1, len(items_of(documents))]))
    queries = draw(texts | st.lists(texts, min_size=count, max_size=count))
    return {"model": "m", first: queries, second: documents}


TEXT_LISTS = text_inputs.map(items_of)
SEQUENCES = st.lists(texts, min_size=1, max_size=2)
CONTENTS = bodies(parts=st.lists(bodies(text=texts), min_size=1, max_size=2))
OPTIONS = {"taskType": st.just("CLUSTERING"), "title": texts, "outputDimensionality": st.just(3)}
RANKING = {"top_n": st.integers(0, 5), "return_documents": st.none() | st.booleans()}


class Format(NamedTuple):
    kind: str
    path: str
    reply: Callable
    # Any of these may share a call.
    bodies: st.SearchStrategy
    # A request about one text.
    about: Callable[[str], dict]


def gemini_request(text):
    return {"model": "models/m", "content": {"parts": [{"text": text}]}}


FORMATS = {
    "cohere floats": Format(
        "cohere", "/v1/embed", cohere_embed, bodies(texts=TEXT_LISTS), lambda x: {"texts": [x]}
    ),
    "cohere by type": Format(
        *("cohere", "/v1/embed", cohere_embed),
        bodies(texts=TEXT_LISTS, embedding_types=["float", "int8"]),
        lambda x: {"texts": [x], "embedding_types": ["int8"]},
    ),
    "gemini one": Format(
        *("gemini", f"{GEMINI}:embedContent", gemini_embed),
        bodies(OPTIONS | {"model": st.sampled_from(["m", "models/m"])}, content=CONTENTS),
        gemini_request,
    ),
    "gemini batch": Format(
        *("gemini", f"{GEMINI}:batchEmbedContents", gemini_batch),
        bodies(requests=st.lists(bodies(OPTIONS, model="models/m", content=CONTENTS), min_size=1)),
        lambda x: {"requests": [gemini_request(x)]},
    ),
    "tei sparse": Format(
        "tei", "/embed_sparse", tei_sparse, bodies(inputs=text_inputs), lambda x: {"inputs": x}
    ),
    "tei predict": Format(
        *("tei", "/predict", tei_predict),
        bodies(inputs=texts | SEQUENCES | st.lists(SEQUENCES, min_size=1, max_size=3)),
        lambda x: {"inputs": x},
    ),
    "vllm classify": Format(
        "vllm", "/classify", classify, bodies(input=token_inputs), lambda x: {"input": x}
    ),
    "sglang classify": Format(
        "sglang", "/v1/classify", classify, bodies(input=text_inputs), lambda x: {"input": x}
    ),
    "infinity classify": Format(
        *("infinity", "/classify", infinity_classify),
        bodies(input=TEXT_LISTS),
        lambda x: {"input": [x]},
    ),
    "score": Format(
        "vllm", "/score", score, score_bodies(), lambda x: {"queries": "q", "items": [x, "z"]}
    ),
    "rerank": Format(
        *("vllm", "/v1/rerank", rerank),
        bodies(RANKING, model="m", query=texts, documents=text_inputs),
        lambda x: {"query": x, "documents": ["a", "b", "c"], "top_n": 2},
    ),
}


def served(kind, path, body, used):
    """What an upstream of that kind answers."""
    routes = {
        each.path.removeprefix("/v1/"): each for each in FORMATS.values() if each.kind == kind
    }
    ending = path.removeprefix("/v1/")
    return (routes.get(ending) or routes[f"/{ending}"]).reply(body, used)


def without_id(reply):
    return {**reply, "id": None} if "id" in reply else reply
