"""Turns a request body into the work it causes and the reply it earns, in OpenAI's shapes."""

import random
import re
from dataclasses import dataclass, field
from typing import Any

import orjson

from loadtest.simulated import answers
from loadtest.simulated.answers import CHARS_PER_TOKEN, count_tokens
from loadtest.simulated.behaviour import Behaviour

MAX_DIMENSIONS = 8192
MAX_CACHED_PROMPTS = 1000
_TEMPLATE = re.compile(r"<message_template>\n(.*)\[USER_TEXT\](.*)\n</message_template>", re.DOTALL)


@dataclass(slots=True)
class Work:
    items: list[str]
    prompt_tokens: int
    body: bytes = b""
    # For a stream, in place of the body: one for each token, then one that ends it.
    events: list[bytes] = field(default_factory=list)
    cached_tokens: int = 0
    output_tokens: int = 0
    garbled: bool = False
    # For a call whose items share one generated reply, how they do.
    shape: str = ""


def error_body(message: str, kind: str, code: str | None = None) -> bytes:
    return orjson.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}})


def embed(request: dict[str, Any]) -> Work:
    items = request["input"] if isinstance(request["input"], list) else [request["input"]]
    dimensions = request.get("dimensions") or answers.DIMENSIONS
    if not answers.OWN_VALUES < dimensions <= MAX_DIMENSIONS:
        raise ValueError(f"dimensions must be {answers.OWN_VALUES + 1} to {MAX_DIMENSIONS}")
    if request.get("encoding_format") == "base64":
        vectors = [b'"%b"' % answers.packed(item, dimensions).encode() for item in items]
    else:
        vectors = [answers.vector_json(item, dimensions) for item in items]
    rows = b",".join(
        b'{"object":"embedding","index":%d,"embedding":%b}' % row for row in enumerate(vectors)
    )
    tokens = sum(map(count_tokens, items))
    usage = b'{"prompt_tokens":%d,"total_tokens":%d}' % (tokens, tokens)
    model = orjson.dumps(request["model"])
    body = b'{"object":"list","data":[%b],"model":%b,"usage":%b}' % (rows, model, usage)
    return Work(items, tokens, body)


def unread() -> Work:
    """For a large body, which is taken for one image or recording."""
    work = Work([], 1000)
    work.body = _envelope({"model": "simulated"}, "chat.completion", [], usage=_usage(work))
    return work


def complete_prompts(request: dict[str, Any], behaviour: Behaviour) -> Work:
    prompts = request["prompt"] if isinstance(request["prompt"], list) else [request["prompt"]]
    texts = [answers.completion(prompt, behaviour.answer_words) for prompt in prompts]
    work = Work(prompts, sum(map(count_tokens, prompts)))
    work.output_tokens = sum(map(count_tokens, texts))

    def choice(index: int, text: str, finish_reason: str | None) -> dict[str, Any]:
        return {"index": index, "text": text, "finish_reason": finish_reason}

    def event(choices: list[Any], **more: Any) -> bytes:
        return b"data: %b\n\n" % _envelope(request, "text_completion", choices, **more)

    if not request.get("stream"):
        choices = [choice(index, text, "stop") for index, text in enumerate(texts)]
        work.body = _envelope(request, "text_completion", choices, usage=_usage(work))
        return work
    work.shape = "prompt stream"
    # The choices advance together, the last one first, and each ends in a step of its own.
    rows = list(enumerate(texts))[::-1]
    for start in range(0, len(texts[0]), CHARS_PER_TOKEN):
        step = (choice(index, text[start : start + CHARS_PER_TOKEN], None) for index, text in rows)
        work.events.append(b"".join(event([each]) for each in step))
    work.events += [event([choice(index, "", "stop")]) for index, _ in rows]
    wants_usage = (request.get("stream_options") or {}).get("include_usage")
    work.events.append(
        (event([], usage=_usage(work)) if wants_usage else b"") + b"data: [DONE]\n\n"
    )
    return work


class ChatModel:
    def __init__(self) -> None:
        self._cached_prompts: set[str] = set()
        self._rng = random.Random(1)

    def complete(self, request: dict[str, Any], behaviour: Behaviour) -> Work:
        texts = [_text_of(message) for message in request["messages"]]
        composite = _composite_items(request, texts)
        work = Work(
            list(composite.values()) or texts[-1:],
            sum(map(count_tokens, texts)),
            cached_tokens=self._cached_tokens(texts[0]) if len(texts) > 1 else 0,
            garbled=bool(composite) and self._rng.random() < behaviour.garbled_share,
        )
        if composite:
            work.shape = "composite stream" if request.get("stream") else "composite"
        written = [answers.completion(item, behaviour.answer_words) for item in work.items]
        if work.garbled:
            content = "Here you are: " + ", ".join(written)
        elif composite:
            content = orjson.dumps(dict(zip(composite, written, strict=True))).decode()
        else:
            [content] = written
        finish_reason = "stop"
        limit = request.get("max_completion_tokens") or request.get("max_tokens")
        if limit and count_tokens(content) > limit:
            content, finish_reason = content[: limit * CHARS_PER_TOKEN], "length"
        work.output_tokens = count_tokens(content)
        if request.get("stream"):
            work.events = _events(request, content, finish_reason, work)
        else:
            message = {"role": "assistant", "content": content}
            choice = {"index": 0, "message": message, "finish_reason": finish_reason}
            work.body = _envelope(request, "chat.completion", [choice], usage=_usage(work))
        return work

    def _cached_tokens(self, prompt: str) -> int:
        if prompt in self._cached_prompts:
            return count_tokens(prompt)
        if len(self._cached_prompts) < MAX_CACHED_PROMPTS:
            self._cached_prompts.add(prompt)
        return 0


def _text_of(message: dict[str, Any]) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _composite_items(request: dict[str, Any], texts: list[str]) -> dict[str, str]:
    """Ids to whole messages, if the last message maps ids that the schema asks for."""
    try:
        ids = request["response_format"]["json_schema"]["schema"]["required"]
        items = orjson.loads(texts[-1])
    except (KeyError, TypeError, ValueError):
        return {}
    if not isinstance(items, dict) or set(items) != set(ids):
        return {}
    template = _TEMPLATE.search("".join(texts[-3:-2]))
    start, end = template.groups() if template else ("", "")
    return {key: f"{start}{part}{end}" for key, part in items.items()}


def _usage(work: Work) -> dict[str, Any]:
    return {
        "prompt_tokens": work.prompt_tokens,
        "completion_tokens": work.output_tokens,
        "total_tokens": work.prompt_tokens + work.output_tokens,
        "prompt_tokens_details": {"cached_tokens": work.cached_tokens},
    }


def _envelope(request: dict[str, Any], kind: str, choices: list[Any], **more: Any) -> bytes:
    head = {"id": "chatcmpl-simulated", "object": kind, "created": 1, "model": request["model"]}
    return orjson.dumps({**head, "choices": choices, **more})


def _events(request: dict[str, Any], content: str, finish_reason: str, work: Work) -> list[bytes]:
    def event(choices: list[Any], **more: Any) -> bytes:
        return b"data: %b\n\n" % _envelope(request, "chat.completion.chunk", choices, **more)

    starts = range(0, len(content), CHARS_PER_TOKEN)
    deltas = [{"content": content[start : start + CHARS_PER_TOKEN]} for start in starts]
    deltas[0]["role"] = "assistant"
    events = [event([{"index": 0, "delta": delta, "finish_reason": None}]) for delta in deltas]
    ending = event([{"index": 0, "delta": {}, "finish_reason": finish_reason}])
    if (request.get("stream_options") or {}).get("include_usage"):
        ending += event([], usage=_usage(work))
    return [*events, ending + b"data: [DONE]\n\n"]
