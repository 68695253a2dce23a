"""Every route that merges can be compared."""

import json

import pytest
from aiohttp import web

from tests.batching.formats import FORMATS, served
from tests.batching.replies import dump

LINES = [f"text {n}" for n in range(4)]


def serve(upstream, kind):
    def script(body):
        request, _ = upstream.calls[-1]
        path = request.path[request.path.find("/v1beta") :] if kind == "gemini" else request.path
        reply = dump(served(kind, path, body, 5))
        return web.Response(body=reply, content_type="application/json")

    upstream.script = script


@pytest.mark.parametrize("name", FORMATS)
async def test_bodies_of_each_native_route(compare, upstream, name):
    kind, path, _, _, about = FORMATS[name]
    serve(upstream, kind)
    lines = [json.dumps(about(text)) for text in LINES]
    # The others share their field with a commoner route.
    is_told = kind == "gemini" or name in ("score", "rerank")
    flags = () if is_told else ("--path", path)
    result = await compare(lines, "--upstream-kind", kind, "--sizes", "32", "--json", *flags)
    assert result.json["path"] == path
    assert (result.column("calls"), result.column("agreement")) == ([4, 4, 1], [None, 1, 1])


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("score", "rerank")])
async def test_texts_for_each_native_route(compare, upstream, name):
    kind, path, *_ = FORMATS[name]
    serve(upstream, kind)
    result = await compare(LINES, "--upstream-kind", kind, "--model", "m", "--path", path, "--json")
    assert (result.column("calls"), result.column("agreement")) == ([4, 4, 1], [None, 1, 1])


@pytest.mark.parametrize("path", ["/score", "/v1/rerank"])
async def test_texts_are_scored_against_a_query(compare, upstream, path):
    serve(upstream, "vllm")
    flags = ("--upstream-kind", "vllm", "--model", "m", "--path", path, "--json")
    assert "give --query" in (await compare(LINES, *flags)).err
    result = await compare(LINES, *flags, "--query", "the question")
    assert (result.column("calls"), result.column("agreement")) == ([4, 4, 1], [None, 1, 1])
    assert all("the question" in json.dumps(body) for _, body in upstream.calls)


async def test_responses_from_bodies_and_from_texts(compare, upstream):
    def script(body):
        if isinstance(body["input"], str):
            text = body["input"].upper()
        else:
            text = body["input"][-1]["content"].upper()
        message = {"type": "message", "content": [{"type": "output_text", "text": text}]}
        return web.json_response({"status": "completed", "output": [message]})

    upstream.script = script
    shared = {"model": "m", "instructions": "Shout.", "store": False, "max_output_tokens": 16}
    bodies = [shared | {"input": text} for text in LINES]
    flags = ("--path", "/v1/responses", "--model", "m", "--system", "Shout.", "--max-tokens", "16")
    for lines, given in ((map(json.dumps, bodies), ()), (LINES, flags)):
        upstream.calls.clear()
        result = await compare(lines, *given, "--json")
        assert upstream.calls[0][1] == bodies[0]
        assert (result.column("calls"), result.column("agreement")) == ([4, 4, 1], [None, 1, 1])
