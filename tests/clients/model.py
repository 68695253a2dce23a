"""A simulated model that speaks each client's API. An answer depends only on its review's code."""

import asyncio
import json
import re

from aiohttp import web

from tests.support.upstream import text_for, vector_of

_CODE = re.compile(r"sku\d+")
_CALL_S = 0.05
# How DSPy asks for its answers to be laid out.
_DSPY_LAYOUT = "<label>\n{label}\n</label>"


def label_of(text):
    [code] = _CODE.findall(text)
    return text_for(code)


def _text_of(content):
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _items_of(text):
    """A composite call's texts by id, or None."""
    try:
        return json.loads(text)
    except ValueError:
        return None


def _forced_tool(body):
    tools = [each.get("function", each) for each in body.get("tools") or ()]
    return tools[0] if body.get("tool_choice") not in (None, "auto", {"type": "auto"}) else None


def _schema_of(body):
    if tool := _forced_tool(body):
        return tool.get("parameters") or tool["input_schema"]
    formats = (
        body.get("response_format", {}).get("json_schema"),
        body.get("text", {}).get("format"),
        body.get("output_config", {}).get("format"),
    )
    return next((each.get("schema") for each in formats if each), None)


def _written(body):
    turns = body.get("messages") or body["input"]
    last = turns if isinstance(turns, str) else _text_of(turns[-1]["content"])
    schema, items = _schema_of(body), _items_of(last)

    def answer(text, schema):
        if schema and schema.get("type") != "string":
            return {"label": label_of(text)}
        if _DSPY_LAYOUT in (body.get("instructions") or ""):
            return _DSPY_LAYOUT.format(label=label_of(text))
        return label_of(text)

    if items:
        value = {id: answer(x, schema and schema["properties"][id]) for id, x in items.items()}
    else:
        value = answer(last, schema)
    return value if isinstance(value, str) else json.dumps(value)


def _usage(body, text, input_name="input_tokens", output_name="output_tokens"):
    usage = {input_name: len(json.dumps(body)) // 4, output_name: len(text) // 4}
    return usage | {"total_tokens": sum(usage.values())}


def _chat(body):
    text, tool = _written(body), _forced_tool(body)
    message = {"role": "assistant", "content": None if tool else text}
    if tool:
        function = {"name": tool["name"], "arguments": text}
        message["tool_calls"] = [{"id": "call_1", "type": "function", "function": function}]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if tool else "stop"}
    head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": body["model"]}
    usage = _usage(body, text, "prompt_tokens", "completion_tokens")
    return head | {"choices": [choice], "usage": usage}


def _messages(body):
    text, tool = _written(body), _forced_tool(body)
    block = {"type": "text", "text": text}
    if tool:
        block = {"type": "tool_use", "id": "t1", "name": tool["name"], "input": json.loads(text)}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
    end = {"stop_reason": "tool_use" if tool else "end_turn", "stop_sequence": None}
    return head | end | {"content": [block], "usage": _usage(body, text)}


def _responses(body):
    text = _written(body)
    part = {"type": "output_text", "text": text, "annotations": []}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    head = {"id": "resp_1", "object": "response", "created_at": 1, "model": body["model"]}
    options = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    output = {"status": "completed", "output": [message | {"content": [part]}]}
    return head | options | output | {"usage": _usage(body, text)}


def _cohere(body, *, by_type):
    vectors = list(map(vector_of, body["texts"]))
    return {
        "id": "e1",
        "response_type": "embeddings_by_type" if by_type else "embeddings_floats",
        "embeddings": {"float": vectors} if by_type else vectors,
        "texts": body["texts"],
        "meta": {"billed_units": {"input_tokens": 8 * len(vectors)}},
    }


def _gemini(body):
    texts = [_text_of(each["content"]["parts"]) for each in body["requests"]]
    return {"embeddings": [{"values": vector_of(text)} for text in texts]}


_GENERATING = {"/chat/completions": _chat, "/messages": _messages, "/responses": _responses}
_EMBEDDING = {
    "/v1/embed": lambda body: _cohere(body, by_type=bool(body.get("embedding_types"))),
    "/v2/embed": lambda body: _cohere(body, by_type=True),
    ":batchEmbedContents": _gemini,
}


class SimulatedModel:
    """A behaviour for SimulatedUpstream. It works on one call at a time, so merging pays."""

    def __init__(self):
        self._worker = asyncio.Lock()

    async def __call__(self, call):
        async with self._worker:
            await asyncio.sleep(_CALL_S)
        for ending, reply_to in (_GENERATING | _EMBEDDING).items():
            if call.http.path.endswith(ending):
                return web.json_response(reply_to(call.body))
        return None
