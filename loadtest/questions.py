"""Requests for the simulated upstream, each with the one answer that is right for it."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import orjson

from loadtest.client import post
from loadtest.simulated import answers

EMBEDDINGS_PATH = "/v1/embeddings"
CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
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

    def is_begun_by(self, body: bytes) -> bool:
        """Whether a broken stream holds only its own text, and ends no choice short of its end."""
        if self.read is not _read_stream:
            return True
        try:
            texts, finished, is_done = _read_events(body[: body.rfind(b"\n") + 1])
            if is_done:
                return self.is_answered_by(body)
            return all(
                text == self.expected[index]
                if index in finished
                else self.expected[index].startswith(text)
                for index, text in texts.items()
            )
        except (ValueError, LookupError, TypeError):
            return False


Workload = Iterator[Question]


def read_vectors(body: bytes) -> list[tuple[int, Any]]:
    return [(row["index"], row["embedding"]) for row in orjson.loads(body)["data"]]


def _read_message(body: bytes) -> str:
    [choice] = orjson.loads(body)["choices"]
    return choice["message"]["content"]


def _read_events(body: bytes) -> tuple[dict[int, str], set[int], bool]:
    """Each choice's text, the choices that have finished, and whether `[DONE]` came last."""
    events = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    is_done = events[-1:] == [b"[DONE]"]
    texts: dict[int, str] = {}
    finished = set()
    for event in events[: len(events) - is_done]:
        for choice in orjson.loads(event)["choices"]:
            text = choice["text"] if "text" in choice else choice["delta"].get("content")
            texts[choice["index"]] = texts.get(choice["index"], "") + (text or "")
            if choice["finish_reason"]:
                finished.add(choice["index"])
    return texts, finished, is_done


def _read_stream(body: bytes) -> dict[int, str]:
    texts, finished, is_done = _read_events(body)
    if not is_done or finished != texts.keys():
        raise ValueError("the stream was cut off")
    return texts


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
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": text})
    request = post(CHAT_PATH, {"model": MODEL, "messages": messages, **fields}, headers)
    answer = answers.completion(text, words)
    if fields.get("stream"):
        return Question(text, request, _read_stream, {0: answer})
    return Question(text, request, _read_message, answer)


def streamed_prompts(text: str, words: int = 1, count: int = 1, **fields: Any) -> Question:
    prompts = [text, *(f"{text} {number}" for number in range(1, count))]
    body = {"model": MODEL, "prompt": prompts if count > 1 else text, "stream": True, **fields}
    expected = {index: answers.completion(prompt, words) for index, prompt in enumerate(prompts)}
    return Question(text, post(COMPLETIONS_PATH, body), _read_stream, expected)


def endless(
    make: Callable[..., Question], label: str = "text", tokens: int = 12, **options: Any
) -> Workload:
    while True:
        yield make(unique_text(label, tokens), **options)


def round_robin(*workloads: Workload) -> Workload:
    return map(next, itertools.cycle(workloads))
