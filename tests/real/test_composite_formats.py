"""A forced tool, a template, a pattern and a Response on llama.cpp.

As in test_composite.py, each test checks what a caller got against what the server was seen to
write for that caller. None looks at the quality of an answer.
"""

import asyncio
import json
import re

from tests.real.clients import assert_one_batch, chat, chat_answer, openai_client, read, usage
from tests.real.tap import tapped

CITIES = ["Paris", "Tokyo", "Rome"]
QUESTIONS = ["Paris is big.", 'They said "Tokyo".', "Rome is old."]
# Without a worked example, this model writes the same answer for every id.
SHARED = [
    {"role": "system", "content": "Name the city."},
    {"role": "user", "content": '{"1":"We met in Lima.","2":"Oslo is cold."}'},
    {"role": "assistant", "content": '{"1":{"city":"Lima"},"2":{"city":"Oslo"}}'},
]
TEMPLATE = " ".join(f"Rule {n}: name only the city that the text is about." for n in range(20))


def schema_of(city):
    properties = {"properties": {"city": city}, "required": ["city"]}
    return {"type": "object", **properties, "additionalProperties": False}


CITY = schema_of({"enum": CITIES})


def constrained(schema):
    spec = {"name": "answer", "strict": True, "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": spec}}


async def respond(url, question, **fields):
    async with openai_client(url) as client:
        request = {"model": "smol", "input": question, "temperature": 0, **fields}
        return await read(client.responses.with_streaming_response.create, request)


async def ask_together(smol, start_gateway, call, texts, settings=(), **fields):
    """The callers' replies, and the calls that the server got. The n-th text has the id n."""

    async def ask(position):
        await asyncio.sleep(0.15 * position)
        return await call(gateway, texts[position], **fields)

    async with tapped(smol.url) as tap:
        settings = {"composite": "always", "composite_max_size": len(texts)} | dict(settings)
        gateway = start_gateway(smol, through=tap, max_wait_ms=5000, **settings)
        return await asyncio.gather(*map(ask, range(len(texts)))), tap.calls


def message_in(call):
    return json.loads(call.reply)["choices"][0]["message"]


def in_order(written):
    answers = json.loads(written)
    return [answers[key] for key in "123"]


async def test_a_forced_tool(smol_with_tools, start_gateway):
    function = {"name": "record", "arguments": SHARED[2]["content"]}
    example = {"id": "call_0", "type": "function", "function": function}
    shared = [*SHARED[:2], {"role": "assistant", "tool_calls": [example]}]
    tool = {"type": "function", "function": {"name": "record", "parameters": CITY}}
    forced = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    replies, calls = await ask_together(
        smol_with_tools, start_gateway, chat, QUESTIONS, shared=shared, max_tokens=40, **forced
    )

    assert_one_batch(replies, "composite")
    [packed] = calls
    [written] = message_in(packed)["tool_calls"]
    own = [call for reply in replies for call in reply.body.choices[0].message.tool_calls]
    assert [call.function.name for call in own] == ["record"] * 3
    answers = in_order(written["function"]["arguments"])
    assert [json.loads(call.function.arguments) for call in own] == answers
    assert len({answer["city"] for answer in answers}) > 1, "a mix-up would not show"
    assert len({call.id for call in own} - {written["id"]}) == 3


async def test_auto_sends_a_template_once(smol, start_gateway):
    texts = [f"{TEMPLATE}\n\nText: {question}" for question in QUESTIONS]
    request = {"shared": SHARED, "max_tokens": 24, **constrained(CITY)}
    replies, [packed] = await ask_together(
        smol, start_gateway, chat, texts, {"composite": "auto"}, **request
    )

    assert_one_batch(replies, "composite")
    assert json.dumps(packed.request).count(TEMPLATE) == 1
    assert in_order(packed.request["messages"][-1]["content"]) == QUESTIONS
    answers = in_order(message_in(packed)["content"])
    assert [json.loads(chat_answer(reply)[0]) for reply in replies] == answers
    assert len({answer["city"] for answer in answers}) > 1, "a mix-up would not show"
    alone = await chat(smol.url, texts[0], **request)
    assert sum(usage(reply).prompt_tokens for reply in replies) < 2 * usage(alone).prompt_tokens


async def test_the_server_enforces_a_nested_pattern(smol, start_gateway):
    pattern = "^[A-Z][a-z]{2}[0-9]{2}$"
    coded = constrained(schema_of({"type": "string", "pattern": pattern}))
    replies, [packed] = await ask_together(
        smol, start_gateway, chat, QUESTIONS, shared=SHARED, max_tokens=24, **coded
    )

    answers = [json.loads(chat_answer(reply)[0]) for reply in replies]
    assert answers == in_order(message_in(packed)["content"])
    assert all(re.fullmatch(pattern, answer["city"]) for answer in answers)


async def test_responses(smol, start_gateway):
    """On this route llama.cpp ignores the schema, so only the example keeps the model to JSON."""
    example = [SHARED[1], SHARED[2] | {"type": "message"}] * 2
    text = {"format": {"type": "json_schema", "name": "answer", "strict": True, "schema": CITY}}

    def call(url, question):
        turns = [*example, {"role": "user", "content": question}]
        return respond(url, turns, instructions="Name the city.", text=text, max_output_tokens=24)

    settings = {"ignore_fields": "store"}
    replies, calls = await ask_together(smol, start_gateway, call, QUESTIONS, settings)

    assert_one_batch(replies, "composite")
    [packed] = calls
    [message] = json.loads(packed.reply)["output"]
    answers = in_order(message["content"][0]["text"])
    assert [json.loads(reply.body.output_text) for reply in replies] == answers
    assert len({answer["city"] for answer in answers}) > 1, "a mix-up would not show"
    assert len({reply.body.id for reply in replies}) == 3
