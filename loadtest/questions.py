"""Requests for the simulated upstream, each with the one answer that is right for it."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import orjson

from loadtest.client import post
from loadtest.simulated import answers

EMBEDDINGS_PATH = "/v1/embeddings"
CHAT_PATH = "/v1/chat/completions"
MODEL = "simulated"

_serials = itertools.count()


class Question(NamedTuple):
    text: str
    request: bytes
    read: Callable[[bytes], Any]
    expected: Any

    def is_answered_by(self, body: bytes) -> bool:
        try:
            return bool(self.read(body) == self.expected)
        except (ValueError, LookupError, TypeError):
            return False


Workload = Iterator[Question]


def read_vectors(body: bytes) -> list[tuple[int, Any]]:
    return [(row["index"], row["embedding"]) for row in orjson.loads(body)["data"]]


def _read_message(body: bytes) -> str:
    [choice] = orjson.loads(body)["choices"]
    return choice["message"]["content"]


def _read_stream(body: bytes) -> str:
    *events, last = (line[5:].strip() for line in body.splitlines() if line.startswith(b"data:"))
    if last != b"[DONE]":
        raise ValueError("the stream was cut off")
    choices = (choice for event in events for choice in orjson.loads(event)["choices"])
    return "".join(choice["delta"].get("content") or "" for choice in choices)


def unique_text(label: str = "text", tokens: int = 12) -> str:
    """No two are equal, so neither a cache nor the removal of repeats can help."""
    return f"{label} {next(_serials)} ".ljust(tokens * answers.CHARS_PER_TOKEN, "x")


def embedding(
    text: str,
    encoding: str = "base64",
    dimensions: int = answers.DIMENSIONS,
    model: str = MODEL,
    headers: dict[str, str] | None = None,
) -> Question:
    body: dict[str, Any] = {"model": model, "input": text, "encoding_format": encoding}
    if dimensions != answers.DIMENSIONS:
        body["dimensions"] = dimensions
    vector = (answers.packed if encoding == "base64" else answers.vector)(text, dimensions)
    return Question(text, post(EMBEDDINGS_PATH, body, headers), read_vectors, [(0, vector)])


def chat(
    text: str,
    words: int = 1,
    system: str = "Answer briefly.",
    headers: dict[str, str] | None = None,
    **fields: Any,
) -> Question:
    """`words` must be the upstream's `answer_words`."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    request = post(CHAT_PATH, {"model": MODEL, "messages": messages, **fields}, headers)
    read = _read_stream if fields.get("stream") else _read_message
    return Question(text, request, read, answers.completion(text, words))


def endless(
    make: Callable[..., Question], label: str = "text", tokens: int = 12, **options: Any
) -> Workload:
    while True:
        yield make(unique_text(label, tokens), **options)


def round_robin(*workloads: Workload) -> Workload:
    return map(next, itertools.cycle(workloads))
