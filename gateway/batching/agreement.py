"""The answer in a reply, and whether two answers are the same."""

import base64
import math
from array import array
from typing import Any

import msgspec

from gateway.batching.base import SplitError
from gateway.batching.composite.call import visible_text


def answer_in(raw: bytes) -> Any:
    """What the caller came for, without ids, counts or timings. None if the reply has none."""
    try:
        return _compact(_answer(msgspec.json.decode(raw)))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, SplitError):
        return None


def _answer(reply: Any) -> Any:
    if type(reply) is list:
        return reply
    if "choices" in reply:
        answers = list(map(_choice, _by_index(reply["choices"])))
        return answers[0] if len(answers) == 1 else answers or None
    if "content" in reply:
        calls = [[b["name"], b["input"]] for b in reply["content"] if b["type"] == "tool_use"]
        return calls or _normal(visible_text(reply["content"]))
    if "data" in reply:
        vectors = [row["embedding"] for row in _by_index(reply["data"])]
        return [array("f", base64.b64decode(v)).tolist() if type(v) is str else v for v in vectors]
    return reply["results"] if "results" in reply else reply["embeddings"]


def _by_index(rows: list[Any]) -> list[Any]:
    return sorted(rows, key=lambda row: row.get("index", 0))


def _choice(choice: Any) -> Any:
    if "message" not in choice:
        return _normal(choice["text"])
    message = choice["message"]
    calls = [call.get("function") for call in message.get("tool_calls") or ()]
    return calls or _normal(visible_text(message.get("content") or message.get("refusal")))


def _normal(text: str) -> str:
    """Space around an answer, and the layout and key order of JSON, make no difference."""
    try:
        return msgspec.json.encode(msgspec.json.decode(text), order="sorted").decode()
    except ValueError:
        return text.strip()


def _compact(value: Any) -> Any:
    """The same, with each list of numbers as an array: a vector."""
    if type(value) is dict:
        return {name: _compact(member) for name, member in value.items()}
    if type(value) is not list:
        return value
    if value and set(map(type, value)) <= {int, float}:
        return array("d", value)
    return list(map(_compact, value))


def distance(first: Any, second: Any) -> float:
    """0 if equal. Between vectors it is relative to their length; between texts, infinite."""
    if type(first) in (int, float) and type(second) in (int, float):
        return float(abs(first - second))
    if type(first) is not type(second):
        return math.inf
    if type(first) is array and len(first) == len(second):
        return math.dist(first, second) / (max(math.hypot(*first), math.hypot(*second)) or 1)
    if type(first) is list and len(first) == len(second):
        return max(map(distance, first, second), default=0)
    if type(first) is dict and first.keys() == second.keys():
        return max((distance(first[name], second[name]) for name in first), default=0)
    return 0 if first == second else math.inf


def describe(answer: Any) -> str:
    if type(answer) is str:
        return answer
    return msgspec.json.encode(answer, enc_hook=lambda vector: f"<{len(vector)} numbers>").decode()
