"""Reading usage from each API's responses, whole and streamed."""

import json
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.apis.registry import find_route
from gateway.apis.usage import UsageReader
from gateway.batching.usage import Usage

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
GEMINI = "/v1beta/models/g:streamGenerateContent"
JSON, SSE = "application/json", "text/event-stream"


def whole(document, **options):
    return JSON, json.dumps(document, **options).encode()


def sse(*events, end="\n"):
    return SSE, "".join(f"event: e{end}data: {json.dumps(e)}{end}{end}" for e in events).encode()


def lines(*events, content_type="application/x-ndjson"):
    return content_type, "\n".join(map(json.dumps, events)).encode()


def reader_of(path, response, cuts=()):
    content_type, body = response
    reader = UsageReader(find_route("POST", path).api.usage, {"Content-Type": content_type})
    for start, end in pairwise([0, *sorted(cuts), len(body)]):
        reader.feed(body[start:end])
    return reader


def read(path, response, cuts=()):
    return reader_of(path, response, cuts).finish()


def delta(text):
    return {"choices": [{"delta": {"content": text}}], "usage": None}


def gemini(output, text="hi"):
    counts = {"promptTokenCount": 30, "candidatesTokenCount": output}
    return {"candidates": [{"content": {"parts": [{"text": text}]}}], "usageMetadata": counts}


PLAIN, CACHED = Usage(30, 7), Usage(30, 7, 20)
OPENAI = {"prompt_tokens": 30, "completion_tokens": 7, "total_tokens": 37}
IN_OUT = {"input_tokens": 30, "output_tokens": 7}
DETAILED = IN_OUT | {"input_tokens_details": {"cached_tokens": 20}}
ANTHROPIC = {"input_tokens": 4, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 6}
OLLAMA = {"done": True, "prompt_eval_count": 30, "eval_count": 7}
BILLED = {"billed_units": IN_OUT}
THINKING = {"promptTokenCount": 30, "candidatesTokenCount": 2, "thoughtsTokenCount": 5}
THINKING |= {"totalTokenCount": 37, "cachedContentTokenCount": 20}
HUGE = dict.fromkeys((*OPENAI, *IN_OUT, "promptTokenCount", "eval_count"), 50_000_000)
DECOY = {"usage": HUGE, "usageMetadata": HUGE, "meta": {"billed_units": HUGE}, **HUGE}
TOOL_USE = [{"type": "tool_use", "input": DECOY}]
CASES = {
    "chat": (CHAT, whole({"usage": OPENAI}, indent=2), PLAIN),
    "chat, cached": (
        *(CHAT, whole({"usage": OPENAI | {"prompt_tokens_details": {"cached_tokens": 20}}})),
        CACHED,
    ),
    "chat, a total above its parts": (
        *(CHAT, whole({"usage": OPENAI | {"total_tokens": 100}})),
        Usage(30, 70),
    ),
    "chat stream": (CHAT, sse(delta("é"), {"usage": OPENAI}, delta("")), PLAIN),
    "chat stream, CRLF": (CHAT, sse(delta("a"), {"usage": OPENAI}, end="\r\n"), PLAIN),
    "chat stream, labelled as JSON": (CHAT, (JSON, sse({"usage": OPENAI})[1]), PLAIN),
    "chat stream, long": (CHAT, sse(*[delta("word")] * 900, {"usage": OPENAI}), PLAIN),
    "Groq stream": (CHAT, sse({"x_groq": {"usage": OPENAI}}), PLAIN),
    "completions": ("/v1/completions", whole({"usage": OPENAI}), PLAIN),
    "completions stream": ("/v1/completions", sse({"usage": OPENAI}), PLAIN),
    "embeddings": ("/v1/embeddings", whole({"usage": {"total_tokens": 30}}), Usage(30)),
    "unknown route": ("/v1/new", whole({"usage": OPENAI, "result": DECOY}), PLAIN),
    "Responses": (RESPONSES, whole({"usage": DETAILED}), CACHED),
    "Responses stream": (
        *(RESPONSES, sse({"response": {"usage": None}}, {"response": {"usage": DETAILED}})),
        CACHED,
    ),
    "Anthropic": (
        *(MESSAGES, whole({"content": TOOL_USE, "usage": ANTHROPIC | {"output_tokens": 7}})),
        Usage(30, 7, 20, 20),
    ),
    "Anthropic stream": (
        MESSAGES,
        sse(
            {"message": {"usage": ANTHROPIC | {"output_tokens": 1}}},
            {"content_block": TOOL_USE[0]},
            {"usage": {"input_tokens": None, "output_tokens": 7}},
        ),
        Usage(30, 7, 20, 20),
    ),
    "Anthropic, larger iterations": (
        *(MESSAGES, whole({"usage": IN_OUT | {"iterations": [IN_OUT, IN_OUT]}})),
        Usage(60, 14),
    ),
    "Anthropic, smaller iterations": (
        *(MESSAGES, whole({"usage": IN_OUT | {"iterations": [{"input_tokens": 1}]}})),
        PLAIN,
    ),
    "Gemini": (GEMINI, whole({"usageMetadata": THINKING}), CACHED),
    "Gemini SSE": (GEMINI, sse(gemini(2), gemini(7), end="\r\n"), PLAIN),
    "Gemini array": (GEMINI, whole([gemini(2), gemini(7)], indent=2), PLAIN),
    "Gemini array, long": (GEMINI, whole([*[gemini(2)] * 900, gemini(7)], indent=2), PLAIN),
    "Ollama": ("/api/generate", whole(OLLAMA), PLAIN),
    "Ollama stream": ("/api/chat", lines({"message": {"tool_calls": [DECOY]}}, OLLAMA), PLAIN),
    "Ollama embed": ("/api/embed", whole({"prompt_eval_count": 30}), Usage(30)),
    "Cohere 1": ("/v1/chat", whole({"meta": BILLED}), PLAIN),
    "Cohere 1 stream": (
        "/v1/chat",
        lines(
            {"text": "a"}, {"response": {"meta": BILLED}}, content_type="application/stream+json"
        ),
        PLAIN,
    ),
    "Cohere 2": ("/v2/chat", whole({"usage": BILLED}), PLAIN),
    "Cohere 2 stream": ("/v2/chat", sse({"delta": {"usage": BILLED}}), PLAIN),
    "Cohere embed": ("/v2/embed", whole({"meta": BILLED}), PLAIN),
}


@pytest.mark.parametrize("name", CASES)
def test_usage_is_read_where_the_api_puts_it(name):
    path, response, usage = CASES[name]
    assert read(path, response) == usage
    assert read(path, response, range(len(response[1]))) == usage


@given(st.sampled_from(list(CASES)), st.data())
def test_bytes_may_be_cut_anywhere(name, data):
    path, response, usage = CASES[name]
    assert read(path, response, data.draw(st.lists(st.integers(0, len(response[1]))))) == usage


@pytest.mark.parametrize(("count", "usage"), [("30", Usage(30)), ("-1", None), ("", None)])
def test_tei_counts_in_a_header(count, usage):
    reader = UsageReader(find_route("POST", "/embed").api.usage, {"x-compute-tokens": count})
    reader.feed(b"[[0.5, 0.25]]")
    assert reader.finish() == usage


@pytest.mark.parametrize("form", [whole, sse])
@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES, GEMINI, "/api/chat", "/v2/chat", "/x"])
def test_what_a_model_writes_is_never_usage(path, form):
    quoted = f"\n\ndata: {json.dumps(DECOY)}\n\n"
    document = {"text": quoted, "content": TOOL_USE, "content_block": {"input": DECOY}}
    assert read(path, form(document)) is None


@pytest.mark.parametrize("count", [-5, "30", True, None, [30]])
def test_a_count_that_is_no_count_is_ignored(count):
    assert read(CHAT, whole({"usage": {"prompt_tokens": count}})) is None


@pytest.mark.parametrize("form", [whole, sse])
@pytest.mark.parametrize("where", ["start", "end", "nowhere"])
@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_usage_is_found_at_either_end_of_megabytes_among_decoys(path, where, form):
    content = {"content": [*TOOL_USE * 20, {"text": "x" * 3_000_000}, *TOOL_USE * 20]}
    usage = {"usage": IN_OUT}
    document = {"start": usage | content, "end": content | usage, "nowhere": content}[where]
    response = form({"response": document} if (path, form) == (RESPONSES, sse) else document)
    for step in (10_007, 2**16, 2**30):
        found = read(path, response, range(0, len(response[1]), step))
        assert found == (None if where == "nowhere" else PLAIN)


@pytest.mark.parametrize("content_type", [JSON, SSE])
def test_an_endless_response_takes_bounded_memory(content_type):
    reader = reader_of(CHAT, (content_type, b'{"text": "'))
    tracemalloc.start()
    for _ in range(400):
        reader.feed(bytes(50_000))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**20


@pytest.mark.parametrize("form", [whole, sse])
def test_a_logprob_of_minus_infinity_does_not_hide_the_usage(form):
    assert read(CHAT, form({"choices": [{"logprob": float("-inf")}], "usage": OPENAI})) == PLAIN


TEXT = "twelve bytes"


@pytest.mark.parametrize(
    ("path", "response"),
    [
        (CHAT, sse(*[delta(TEXT)] * 1000)),
        (CHAT, whole({"choices": [{"message": {"content": TEXT * 1000}}]})),
        (CHAT, sse(*[{"delta": {"tool_calls": [{"function": {"arguments": TEXT}}]}}] * 1000)),
        (CHAT, sse(*[delta("a")] * 3000)),
        (MESSAGES, sse(*[{"delta": {"type": "text_delta", "text": TEXT}}] * 1000)),
        (RESPONSES, sse(*[{"delta": TEXT}] * 1000, {"text": TEXT * 1000})),
        ("/api/chat", lines(*[{"message": {"content": TEXT}}] * 1000)),
    ],
    ids=["chat", "whole", "tool call", "a token an event", "Anthropic", "Responses", "Ollama"],
)
def test_without_usage_the_output_is_estimated_from_the_text(path, response):
    reader = reader_of(path, response, range(0, len(response[1]), 997))
    assert (reader.finish(), reader.estimated_output) == (None, 3000)
