"""The answer in a reply, and whether two answers are the same. `compare` and audits share this."""

import base64
import math
from array import array
from collections import defaultdict
from typing import Any

import msgspec

from gateway.batching.base import Json, SplitError
from gateway.batching.sse import EventReader

# Batching changes the order of floating-point sums, and so the last digits of vectors and scores.
TOLERANCE = 0.01

_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, SplitError)
# Cohere's types of embedding that pack eight dimensions into each number.
_PACKED = ("binary", "ubinary")
# No embedding is this long.
_MAX_NORM = 1e9


class Ranking(dict[Any, float]):
    """Scores by document or label, so that near ties may come in either order."""


class SparseVector(dict[int, float]):
    """A dimension that is left out is 0."""


def answer_in(raw: bytes) -> Any:
    """What the caller came for, without ids, counts or timings. None if the reply has none."""
    try:
        return _answer(msgspec.json.decode(raw))
    except _UNREADABLE:
        return None


def answer_in_stream(raw: bytes) -> Any:
    """The same for a whole stream of text, as if it had been asked for without streaming."""
    texts = defaultdict[int, list[str]](list)
    try:
        for event in EventReader().feed(raw):
            chunk = {} if event.data == b"[DONE]" else msgspec.json.decode(event.data)
            if chunk.get("error"):
                return None
            for choice in chunk.get("choices") or ():
                text = choice.get("text") or (choice.get("delta") or {}).get("content")
                texts[choice.get("index", 0)].append(text or "")
            if chunk.get("type") == "content_block_delta":
                texts[0].append(chunk["delta"].get("text", ""))
        return _one_or_all([_normal("".join(texts[index])) for index in sorted(texts)])
    except _UNREADABLE:
        return None


def _answer(reply: Any) -> Any:
    if type(reply) is list:
        return _result(reply)
    if "choices" in reply:
        return _one_or_all(list(map(_choice, _by_index(reply["choices"]))))
    if "output" in reply:
        return _output(reply["output"])
    if "content" in reply:
        blocks = reply["content"]
        calls = [_tool_call(b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]
        return calls or _text(blocks)
    if "data" in reply:
        rows = reply["data"]
        return _result(rows) if type(rows[0]) is list else list(map(_row, _by_index(rows)))
    if "results" in reply:
        return _result(reply["results"])
    embeddings = reply["embeddings"] if "embeddings" in reply else [reply["embedding"]]
    if type(embeddings) is dict:
        return {kind: [_vector(v, kind) for v in rows] for kind, rows in embeddings.items() if rows}
    return [_vector(each["values"] if type(each) is dict else each) for each in embeddings]


def _one_or_all(answers: list[Any]) -> Any:
    return answers[0] if len(answers) == 1 else answers or None


def _by_index(rows: list[Any]) -> list[Any]:
    return sorted(rows, key=lambda row: row.get("index", 0))


def _choice(choice: Json) -> Any:
    if "message" not in choice:
        return _normal(choice["text"])
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [_tool_call(each["name"], each["arguments"]) for each in functions]
    return calls or _text(message.get("content") or message.get("refusal") or "")


def _output(items: list[Json]) -> Any:
    """Of the Responses API."""
    calls = [_tool_call(i["name"], i["arguments"]) for i in items if i["type"] == "function_call"]
    return calls or _text([part for i in items if i["type"] == "message" for part in i["content"]])


def _tool_call(name: str, arguments: Any) -> Json:
    text = arguments if type(arguments) is str else msgspec.json.encode(arguments).decode()
    return {"tool": name, "arguments": _normal(text)}


def _text(content: str | list[Json]) -> str:
    """Reasoning is no part of an answer."""
    if not isinstance(content, str):
        content = "".join(block.get("text") or block.get("refusal") or "" for block in content)
    return _normal(content)


def _normal(text: str) -> str:
    """Space around an answer, and the layout and key order of JSON, make no difference."""
    try:
        return msgspec.json.encode(msgspec.json.decode(text), order="sorted").decode()
    except ValueError:
        return text.strip()


def _row(row: Json) -> Any:
    """An embedding, a classification or a score."""
    if "embedding" in row:
        return _vector(row["embedding"])
    if "probs" in row:
        return {"label": row.get("label"), "scores": Ranking(enumerate(map(float, row["probs"])))}
    return {"score": row["score"]}


def _vector(values: Any, kind: str = "") -> "array[float]":
    if type(values) is str:
        return array("d", _unpacked(base64.b64decode(values)))
    if kind in _PACKED:
        return array("d", [byte >> bit & 1 for byte in values for bit in range(8)])
    return array("d", values)


def _unpacked(raw: bytes) -> "array[Any]":
    """A reply does not name its number type, but bytes read as floats give absurd values."""
    floats = array("f", raw) if len(raw) % 4 == 0 else None
    return floats if floats and math.hypot(*floats) < _MAX_NORM else array("b", raw)


def _result(value: Any) -> Any:
    """Finds the vectors and rankings in nested results."""
    if type(value) is dict:
        return {name: _result(member) for name, member in value.items()}
    if type(value) is not list or not value:
        return value
    if set(map(type, value)) <= {int, float}:
        return _vector(value)
    names = value[0].keys() if type(value[0]) is dict else set()
    if names == {"index", "value"}:
        return SparseVector((row["index"], float(row["value"])) for row in value)
    for key, score in (("label", "score"), ("index", "relevance_score"), ("index", "score")):
        if key in names and score in names:
            return Ranking((row[key], float(row[score])) for row in value)
    return list(map(_result, value))


def agree(first: Any, second: Any, tolerance: float = TOLERANCE) -> bool:
    return distance(first, second) <= tolerance


def distance(first: Any, second: Any) -> float:
    """0 if equal. Between vectors it is relative to their length; between texts, infinite."""
    if first == second:
        return 0
    if type(first) in (int, float) and type(second) in (int, float):
        # Probabilities are compared as they are, and larger scores relative to their size.
        return float(abs(first - second) / max(1, abs(first), abs(second)))
    if type(first) is not type(second):
        return math.inf
    if type(first) is SparseVector:
        used = list(first.keys() | second.keys())
        return distance(*(array("d", [one.get(at, 0) for at in used]) for one in (first, second)))
    if type(first) is str or not hasattr(first, "__len__") or len(first) != len(second):
        return math.inf
    if type(first) is array:
        return math.dist(first, second) / max(math.hypot(*first), math.hypot(*second))
    if type(first) is list:
        return max(map(distance, first, second))
    if first.keys() == second.keys():
        return max(distance(first[name], second[name]) for name in first)
    return math.inf


def describe(answer: Any) -> str:
    if type(answer) is str:
        return answer
    return msgspec.json.encode(answer, enc_hook=lambda vector: f"<{len(vector)} numbers>").decode()
