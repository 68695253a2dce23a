"""Composite prompts on llama.cpp: packing, parsing and fallback.

SmolLM2-135M is far too weak to show anything about answer quality, and no test here looks at it.
Each checks what a caller got against what the server was seen to write for that caller.
"""

import asyncio
import json
import re

import pytest

from tests.real.clients import (
    assert_one_batch,
    chat,
    chat_answer,
    each,
    message,
    message_answer,
    reply_id,
    usage,
)
from tests.real.tap import tapped

SYSTEM = {"role": "system", "content": "Name the city."}
# Without a worked example, this model only copies the items.
SHARED = [
    SYSTEM,
    {"role": "user", "content": '{"1":"We met in Lima.","2":"Oslo is cold.","3":"Fly to Cairo!"}'},
    {"role": "assistant", "content": '{"1":"Lima","2":"Oslo","3":"Cairo"}'},
]
QUESTIONS = ["Paris is big.\nGo there.", 'They said "Tokyo".', "Rome is old.\nGo there."]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}

streamed_and_not = pytest.mark.parametrize("fields", [{}, STREAM], ids=["whole", "streamed"])


def own_schema(city):
    schema = {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/city"}},
        "required": ["city"],
        "additionalProperties": False,
        "$defs": {"city": city},
    }
    json_schema = {"name": "answer", "strict": True, "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": json_schema}}


def ids_by_question(call):
    """Checks that the call packs every question, and says under which id."""
    items = json.loads(call.request["messages"][-1]["content"])
    assert list(items) == ["1", "2", "3"]
    assert sorted(items.values()) == sorted(QUESTIONS)
    return {question: key for key, question in items.items()}


def written_text(call):
    if call.request.get("stream"):
        deltas = [choice["delta"] for event in call.events() for choice in event["choices"]]
        return "".join(delta.get("content") or "" for delta in deltas)
    return json.loads(call.reply)["choices"][0]["message"]["content"]


def finished_answers(text):
    """The members of a JSON object that were written to their end, though the object may not be."""
    answers, position = {}, 0
    next_key = re.compile(r'(?:\s*```json)?\s*[{,]\s*"(\d+)"\s*:\s*')
    while key := next_key.match(text, position):
        try:
            answers[key[1]], position = json.JSONDecoder().raw_decode(text, key.end())
        except ValueError:
            break
    return answers


def asked_alone(calls):
    return sorted(call.request["messages"][-1]["content"] for call in calls)


async def ask_together(smol, start_gateway, call, **fields):
    """The callers' replies, the composite call, and the calls that followed it."""

    async def ask(position):
        # What the model writes depends on the items' order, so they arrive in a fixed one.
        await asyncio.sleep(0.15 * position)
        return await call(gateway, QUESTIONS[position], **fields)

    async with tapped(smol.url) as tap:
        gateway = start_gateway(smol, through=tap, composite="always")
        replies = await asyncio.gather(*map(ask, range(len(QUESTIONS))))
    return replies, tap.calls[0], tap.calls[1:]


@streamed_and_not
async def test_each_caller_gets_the_text_written_for_it(smol, start_gateway, fields):
    request = {"shared": SHARED, "max_tokens": 24, **fields}
    replies, packed, later = await ask_together(smol, start_gateway, chat, **request)

    ids, answers = ids_by_question(packed), finished_answers(written_text(packed))
    assert packed.request["messages"][: len(SHARED)] == SHARED
    assert packed.request["max_tokens"] > 24 * len(QUESTIONS)
    written = {question: answers[ids[question]] for question in QUESTIONS}
    # An answer that only copies its question is asked for again.
    copied = [question for question in QUESTIONS if written[question] == question]
    assert asked_alone(later) == sorted(copied)
    assert len({written[q] for q in QUESTIONS if q not in copied}) > 1, "a mix-up would not show"
    written |= {call.request["messages"][-1]["content"]: written_text(call) for call in later}
    for question, reply in zip(QUESTIONS, replies, strict=True):
        # A stream that waits a second has its headers sent with a comment, before any resending.
        if not (fields and question in copied):
            assert reply.mode == ("direct" if question in copied else "composite")
        assert chat_answer(reply)[0] == written[question]
        assert question in copied or chat_answer(reply)[1] == "stop"
    assert len(set(map(reply_id, replies))) == len(replies)


@streamed_and_not
async def test_a_callers_own_schema_is_honoured(smol, start_gateway, fields):
    cities = ["Paris", "Tokyo", "Rome"]
    request = {"shared": SHARED, "max_tokens": 24, **own_schema({"enum": cities}), **fields}
    replies, packed, later = await ask_together(smol, start_gateway, chat, **request)

    ids, answers = ids_by_question(packed), finished_answers(written_text(packed))
    assert_one_batch(replies, "composite")
    assert later == []
    assert len({answer["city"] for answer in answers.values()}) > 1, "a mix-up would not show"
    for question, reply in zip(QUESTIONS, replies, strict=True):
        text, finish_reason = chat_answer(reply)
        assert (json.loads(text), finish_reason) == (answers[ids[question]], "stop")
        assert json.loads(text) in [{"city": city} for city in cities]
        assert min(usage(reply).prompt_tokens, usage(reply).completion_tokens) > 0
    if not fields:
        billed = json.loads(packed.reply)["usage"]
        for field in ("prompt_tokens", "completion_tokens", "total_tokens"):
            assert sum(getattr(usage(reply), field) for reply in replies) == billed[field]


@streamed_and_not
async def test_answers_that_the_limit_cut_off_are_asked_for_again(smol, start_gateway, fields):
    # The schema forces an answer longer than the whole composite reply may be.
    endless = own_schema({"type": "string", "minLength": 900})
    request = {"shared": [SYSTEM], "max_tokens": 8, **endless, **fields}
    replies, packed, later = await ask_together(smol, start_gateway, chat, **request)

    ids_by_question(packed)
    assert finished_answers(written_text(packed)) == {}
    assert asked_alone(later) == sorted(QUESTIONS)
    # A stream that has had a keep-alive comment sent its headers before the call failed.
    if not fields.get("stream"):
        assert {reply.headers["X-Batchgate-Reason"] for reply in replies} == {"fallback"}
    # Not against direct calls: the server's rounding depends on what else it is running.
    written = {call.request["messages"][-1]["content"]: written_text(call) for call in later}
    assert list(map(chat_answer, replies)) == [(written[each], "length") for each in QUESTIONS]


async def test_an_answer_that_only_copies_its_item_is_not_passed_on(smol, start_gateway):
    request = {"shared": [SYSTEM], "max_tokens": 6}
    direct = await each(chat, smol.url, QUESTIONS, **request)
    replies, packed, later = await ask_together(smol, start_gateway, chat, **request)

    ids, answers = ids_by_question(packed), finished_answers(written_text(packed))
    copied = [question for question in QUESTIONS if answers[ids[question]] == question]
    assert asked_alone(later) == sorted(copied) != []
    for place in map(QUESTIONS.index, copied):
        assert chat_answer(replies[place]) == chat_answer(direct[place])


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_anthropic_callers_are_answered_when_the_schema_is_ignored(
    smol, start_gateway, stream
):
    # llama.cpp applies no schema on this route, and the model cannot follow the instruction alone.
    request = {"system": SYSTEM["content"], "max_tokens": 4, "stream": stream}
    direct = await each(message, smol.url, QUESTIONS, **request)
    replies, packed, later = await ask_together(smol, start_gateway, message, **request)

    ids_by_question(packed)
    assert asked_alone(later) == sorted(QUESTIONS)
    assert {reply.mode for reply in replies} == {"direct"}
    assert list(map(message_answer, replies)) == list(map(message_answer, direct))
