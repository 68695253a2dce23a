import base64
import json
import math

import pytest

from gateway.batching.agreement import agree, answer_in, answer_in_stream, describe, distance
from tests.support.upstream import sse


def chat(text):
    return {"id": text, "choices": [{"message": {"content": text}}]}


def tool(arguments, name="f"):
    call = {"id": arguments, "function": {"name": name, "arguments": arguments}}
    return {"choices": [{"message": {"content": None, "tool_calls": [call]}}]}


def tool_use(id, **arguments):
    return {"content": [{"type": "tool_use", "id": id, "name": "f", "input": arguments}]}


def response(text, *before):
    message = {"type": "message", "id": text, "content": [{"type": "output_text", "text": text}]}
    return {"output": [*before, message]}


def rerank(*scores):
    ranked = sorted(enumerate(scores), key=lambda pair: -pair[1])
    return {"results": [{"index": at, "relevance_score": score} for at, score in ranked]}


def labels(**scores):
    return [{"score": score, "label": label} for label, score in scores.items()]


def classified(label, *probs):
    return {"data": [{"index": 0, "label": label, "probs": probs, "num_classes": len(probs)}]}


def scored(*scores):
    return {"data": [{"index": at, "score": score} for at, score in enumerate(scores)]}


def sparse(values):
    return [[{"index": at, "value": value} for at, value in values.items()]]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (chat("yes\n"), chat(" yes"), 0),
        (chat("yes"), chat("Yes"), math.inf),
        (chat('{"a": 1, "b": 2}'), chat('{"b":2,"a":1}'), 0),
        ({"choices": [{"text": "a"}]}, {"choices": [{"text": "b"}]}, math.inf),
        (tool('{"a": 1, "b": 2}'), tool('{"b":2,"a":1}'), 0),
        (tool('{"a": 1}'), tool('{"a": 1.001}'), math.inf),
        (tool("{}"), tool("{}", "g"), math.inf),
        (tool_use("x", a=1, b=2), tool_use("y", b=2, a=1), 0),
        (tool_use("x", years=[2000, 2001]), tool_use("x", years=[2000, 2002]), math.inf),
        (response("yes"), response("yes ", {"type": "reasoning", "summary": []}), 0),
        (response("yes"), response("no"), math.inf),
        ([[3, 4]], [[3.0, 3.5]], 0.1),
        ([[3, 4]], [[3, 4, 0]], math.inf),
        ([[0, 0]], [[0, 0]], 0),
        ({"embeddings": {"float": [[0, 2]]}}, {"embeddings": {"float": [[0, 1]]}}, 0.5),
        ({"embeddings": {"ubinary": [[255] * 2]}}, {"embeddings": {"ubinary": [[255, 127]]}}, 0.25),
        ({"id": "a", "embeddings": [[0, 2]]}, {"id": "b", "embeddings": [[0, 1]]}, 0.5),
        ({"embedding": {"values": [0, 2]}}, {"embedding": {"values": [0, 1]}}, 0.5),
        ({"embeddings": [{"values": [0, 2]}]}, {"embeddings": [{"values": [0, 1]}]}, 0.5),
        ({"results": [{"hate": 0.25}]}, {"results": [{"hate": 0.5}]}, 0.25),
        ({"results": [{"flagged": True}]}, {"results": [{"flagged": False}]}, math.inf),
        (rerank(0.5, 0.501), rerank(0.501, 0.5), 0.001),
        (rerank(0.9, 0.1), rerank(0.1, 0.9), 0.8),
        (rerank(0.9, 0.1), rerank(0.9), math.inf),
        (labels(a=0.501, b=0.499), labels(b=0.501, a=0.499), 0.002),
        ({"data": [labels(a=0.9, b=0.1)]}, {"data": [labels(b=0.9, a=0.1)]}, 0.8),
        (classified("a", 0.9, 0.1), classified("a", 0.8, 0.2), 0.1),
        (classified("a", 0.9, 0.1), classified("b", 0.9, 0.1), math.inf),
        (scored(1e-5, 10), scored(2e-5, 9.9), 0.01),
        (sparse({7: 2}), sparse({7: 2, 9: 0.002}), 0.001),
        (sparse({7: 1}), sparse({8: 1}), math.sqrt(2)),
    ],
)
def test_how_far_apart_two_replies_are(first, second, expected):
    answers = [answer_in(json.dumps(reply).encode()) for reply in (first, second)]
    assert None not in answers
    assert all(map(describe, answers))
    assert distance(*answers) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("raw", [b"", b"1", b"{}", b'{"data": []}', b'{"choices": [1]}'])
def test_a_reply_that_cannot_be_read_has_no_answer(raw):
    assert answer_in(raw) is None


@pytest.mark.parametrize(
    "event",
    [
        lambda text: {"choices": [{"index": 0, "delta": {"content": text}}]},
        lambda text: {"choices": [{"index": 0, "text": text}]},
        lambda text: {"type": "content_block_delta", "delta": {"text": text}},
    ],
)
def test_a_stream_has_the_answer_of_a_whole_reply(event):
    raw = b": waiting\n\n" + sse(event(" ye")) + sse(event("s")) + sse({"choices": []})
    assert answer_in_stream(raw + b"data: [DONE]\n\n") == "yes"
    assert answer_in_stream(raw + sse({"error": {"message": "broke"}})) is None


def test_int8_vectors_in_base64_are_not_read_as_floats():
    def answer(numbers):
        packed = base64.b64encode(bytes(n % 256 for n in numbers)).decode()
        return answer_in(json.dumps({"data": [{"embedding": packed}]}).encode())

    # As a float, the first four bytes are NaN.
    vector = [3, 9, -20, -1, *range(-100, 100)]
    assert agree(answer(vector), answer(vector))
    assert agree(answer(vector), answer([*vector[:-1], 100]))
    assert not agree(answer(vector), answer(vector[::-1]))
