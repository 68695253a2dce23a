"""Chat and Anthropic messages on llama.cpp, which by default pass through unmerged."""

import pytest

from tests.real.clients import chat, chat_answer, each, message, message_answer, refusal, usage
from tests.real.servers import SLOT_TOKENS

QUESTIONS = ["What is the capital of France?", "What is the capital of Japan?"]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def assert_sent_alone(replies):
    assert {(reply.mode, reply.batch_size) for reply in replies} == {("direct", 1)}


@pytest.mark.parametrize("fields", [{}, STREAM], ids=["whole", "streamed"])
async def test_chat_answers_and_usage_match(smol, start_gateway, fields):
    direct = await each(chat, smol.url, QUESTIONS, max_tokens=6, **fields)
    replies = await each(chat, start_gateway(smol), QUESTIONS, max_tokens=6, **fields)

    assert_sent_alone(replies)
    assert chat_answer(direct[0]) != chat_answer(direct[1])
    for reply, expected in zip(replies, direct, strict=True):
        assert chat_answer(reply) == chat_answer(expected)
        assert usage(reply).total_tokens == usage(expected).total_tokens


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_anthropic_answers_match(smol, start_gateway, stream):
    direct = await each(message, smol.url, QUESTIONS, max_tokens=6, stream=stream)
    replies = await each(message, start_gateway(smol), QUESTIONS, max_tokens=6, stream=stream)

    assert_sent_alone(replies)
    assert message_answer(direct[0]) != message_answer(direct[1])
    assert list(map(message_answer, replies)) == list(map(message_answer, direct))


async def test_the_servers_refusal_is_relayed_unchanged(smol, start_gateway):
    too_long = "word " * (SLOT_TOKENS + 100)
    direct = await refusal(chat(smol.url, too_long))
    relayed = await refusal(chat(start_gateway(smol), too_long))

    assert (relayed.status_code, relayed.response.text) == (400, direct.response.text)
