"""Completions from llama.cpp, streamed and not, directly and through the gateway."""

import asyncio

import pytest

from tests.real.clients import assert_one_batch, complete, each, refusal, reply_id, usage
from tests.real.servers import SLOT_TOKENS
from tests.real.tap import tapped

# Each has one far likeliest continuation, which batch-dependent rounding cannot overturn.
PROMPTS = ["1, 2, 3, 4,", "a b c d e", "January, February, March, April,", "10 20 30 40"]
WITH_A_LIST = [PROMPTS[0], PROMPTS[1:3], [PROMPTS[3]]]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}

# The SDK warns about every use of this route.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
streamed_and_not = pytest.mark.parametrize("fields", [{}, STREAM], ids=["whole", "streamed"])


def choices(reply):
    """Each index's text and finish reasons, whether the reply was streamed or not."""
    found = {}
    for part in reply.body if isinstance(reply.body, list) else [reply.body]:
        for choice in part.choices:
            text, finished = found.get(choice.index, ("", None))
            assert finished is None, "a choice went on after its end"
            found[choice.index] = (text + choice.text, choice.finish_reason)
    return found


def assert_same_choices(replies, direct):
    expected = [choices(reply) for reply in direct]
    assert len({found[0] for found in expected}) == len(expected), "a mix-up would not show"
    assert [choices(reply) for reply in replies] == expected


@streamed_and_not
@pytest.mark.parametrize("n", [1, 2])
async def test_merged_prompts_get_their_own_choices(smol, start_gateway, n, fields):
    direct = await each(complete, smol.url, WITH_A_LIST, n=n, **fields)
    merged = await each(complete, start_gateway(smol), WITH_A_LIST, n=n, **fields)

    assert_one_batch(merged)
    assert_same_choices(merged, direct)
    assert [len(choices(reply)) for reply in merged] == [n, 2 * n, n]
    assert len({reply_id(reply) for reply in merged}) == len(merged)


async def test_streams_report_each_callers_exact_usage(smol, start_gateway):
    direct = await each(complete, smol.url, PROMPTS, **STREAM)
    merged = await each(complete, start_gateway(smol), PROMPTS, **STREAM)

    assert_one_batch(merged)
    counts = {"prompt_tokens", "completion_tokens", "total_tokens"}
    assert [usage(reply).model_dump(include=counts) for reply in merged] == [
        usage(reply).model_dump(include=counts) for reply in direct
    ]


async def test_usage_covers_every_prompt_though_llama_cpp_counts_the_first(smol, start_gateway):
    direct = await each(complete, smol.url, PROMPTS)
    merged = await each(complete, start_gateway(smol), PROMPTS)

    assert_one_batch(merged)
    # The shares are estimates. Dividing the first prompt's count among four would fall short.
    for field in ("prompt_tokens", "completion_tokens"):
        shares = [getattr(usage(reply), field) for reply in merged]
        true_total = sum(getattr(usage(reply), field) for reply in direct)
        assert min(shares) > 0
        assert true_total / 2 <= sum(shares) <= true_total * 2
    for share in map(usage, merged):
        assert share.total_tokens == share.prompt_tokens + share.completion_tokens


@streamed_and_not
async def test_an_over_long_prompt_fails_alone(smol, start_gateway, fields):
    too_long = "word " * (SLOT_TOKENS + 100)
    direct = await each(complete, smol.url, PROMPTS[:3], **fields)
    direct_error = await refusal(complete(smol.url, too_long, **fields))

    async with tapped(smol.url) as tap:
        gateway = start_gateway(smol, through=tap, max_batch_tokens=100_000)
        replies, error = await asyncio.gather(
            each(complete, gateway, PROMPTS[:3], **fields),
            refusal(complete(gateway, too_long, **fields)),
        )

    assert sorted(tap.calls[0].request["prompt"]) == sorted([*PROMPTS[:3], too_long])
    assert_same_choices(replies, direct)
    assert (error.status_code, error.response.text) == (400, direct_error.response.text)


async def test_logprobs_stay_with_their_choice(smol, start_gateway):
    direct = await each(complete, smol.url, PROMPTS, logprobs=1)
    merged = await each(complete, start_gateway(smol), PROMPTS, logprobs=1)

    def tokens(reply):
        # llama.cpp lays them out as chat does.
        return [entry["token"] for entry in reply.body.choices[0].logprobs.content]

    assert_one_batch(merged)
    assert list(map(tokens, merged)) == list(map(tokens, direct))
