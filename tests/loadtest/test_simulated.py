"""The simulated upstream and the checks on its answers: each must be able to fail."""

import asyncio
import json

import pytest

from loadtest.client import Client, ResponseParser, fetch
from loadtest.load import Outcome, RunError, ask, closed_loop, open_loop
from loadtest.questions import chat, embedding, endless, streamed_prompts
from loadtest.rig import Rig
from loadtest.simulated.answers import completion
from loadtest.simulated.behaviour import HANGING, REFUSED, Behaviour
from loadtest.simulated.limiter import SlidingWindow

KINDS = {
    "base64": embedding,
    "float": lambda text: embedding(text, encoding="float"),
    "chat": chat,
    "stream": lambda text: chat(text, stream=True),
    "prompts": lambda text: streamed_prompts(text, count=2),
}


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as servers:
        yield servers


async def outcome_of(server, question, timeout_s=10):
    client = Client(server.port)
    try:
        return (await ask(client, question, timeout_s)).outcome
    finally:
        client.hang_up()


async def test_a_swapped_answer_is_caught(rig):
    upstream = await rig.simulated()
    for make in KINDS.values():
        assert await outcome_of(upstream, make("mine")) is Outcome.OK
        swapped = make("mine")._replace(request=make("yours").request)
        assert await outcome_of(upstream, swapped) is Outcome.WRONG


async def test_a_wrong_answer_stops_a_measurement(rig):
    upstream = await rig.simulated(Behaviour(answer_words=2))
    with pytest.raises(RunError, match="wrong answers"):
        await closed_loop([upstream.port], endless(chat, words=1), 2, 0.05)


async def test_a_stream_without_its_end_is_not_an_answer(rig):
    question = chat("text", stream=True)
    body = (await fetch((await rig.simulated()).port, question.request)).body
    assert question.is_answered_by(body)
    assert not question.is_answered_by(body.replace(b"data: [DONE]", b""))


async def test_a_broken_stream_must_hold_only_the_start_of_its_own_answer(rig):
    upstream = await rig.simulated(Behaviour(answer_words=50, decode_ms_per_token=1, cut_share=1))
    question = streamed_prompts("mine", words=50)
    assert await outcome_of(upstream, question) is Outcome.BROKEN
    swapped = question._replace(request=streamed_prompts("yours").request)
    assert await outcome_of(upstream, swapped) is Outcome.WRONG


@pytest.mark.parametrize(
    ("finish_reason", "ending", "is_honest"),
    [(None, b"data: {", True), ("stop", b"", False), (None, b"data: [DONE]\n\n", False)],
)
def test_half_an_answer_must_not_look_complete(finish_reason, ending, is_honest):
    choice = {"index": 0, "text": completion("mine", 1), "finish_reason": finish_reason}
    body = b"data: %b\n\n%b" % (json.dumps({"choices": [choice]}).encode(), ending)
    assert streamed_prompts("mine", words=2).is_begun_by(body) is is_honest


async def test_a_marked_input_is_refused_or_hangs(rig):
    upstream = await rig.simulated()
    assert await outcome_of(upstream, embedding(f"{REFUSED} 1")) is Outcome.ERROR
    assert await outcome_of(upstream, embedding(f"{HANGING} 1"), 0.1) is Outcome.HUNG


async def test_each_fault_is_seen_and_remembered(rig):
    upstream = await rig.simulated()
    for options, timeout_s, expected in (
        ({"refused_share": 1}, 10, Outcome.ERROR),
        ({"error_share": 1}, 10, Outcome.ERROR),
        ({"reset_share": 1}, 10, Outcome.BROKEN),
        ({"call_ms": 60_000}, 0.05, Outcome.HUNG),
    ):
        await upstream.behave(Behaviour(track_items=True, **options))
        assert await outcome_of(upstream, embedding(*options), timeout_s) is expected
    assert await upstream.faulted_texts() == {"refused_share", "error_share", "reset_share"}


async def test_repeated_work_is_counted(rig):
    upstream = await rig.simulated(Behaviour(track_items=True))
    for text in ("a 1", "a 2", "a 1"):
        await outcome_of(upstream, embedding(text))
    counts = await upstream.counts()
    assert (counts["calls"], counts["repeated_calls"], counts["tokens:a"]) == (3, 1, 3)


async def test_a_call_over_the_limit_is_refused_with_openai_headers(rig):
    upstream = await rig.simulated(Behaviour(calls_per_s=2))
    replies = await asyncio.gather(*(fetch(upstream.port, embedding(x).request) for x in "abc"))
    [refused] = [reply for reply in replies if reply.status == 429]
    assert refused.header("retry-after") == "1"
    assert refused.header("x-ratelimit-limit-requests") == "120"


def test_the_window_slides():
    window = SlidingWindow(2)
    admitted = [window.admit(at_s) for at_s in (0.5, 0.9, 1.1, 1.5, 1.6, 2.0)]
    assert admitted == [True, True, False, True, False, True]


async def test_a_composite_prompt_is_answered_by_id_unless_garbled(rig):
    upstream = await rig.simulated()
    schema = {"json_schema": {"schema": {"required": ["1", "2"]}}}
    question = chat(json.dumps({"1": "a", "2": "b"}), response_format=schema)

    async def answers():
        return json.loads(question.read((await fetch(upstream.port, question.request)).body))

    assert await answers() == {"1": completion("a", 1), "2": completion("b", 1)}
    await upstream.behave(Behaviour(garbled_share=1))
    with pytest.raises(json.JSONDecodeError):
        await answers()


async def test_the_bare_proxy_forwards_every_kind(rig):
    proxy = await rig.bare_proxy(await rig.simulated())
    assert [await outcome_of(proxy, make("text")) for make in KINDS.values()] == [Outcome.OK] * 5


async def test_open_loop_latency_counts_from_when_a_request_was_due(rig):
    upstream = await rig.simulated()
    tally = await open_loop(upstream.port, endless(embedding), [-5.0])
    assert tally.percentile_ms(50) >= 5000


def test_a_chunked_reply_reads_the_same_byte_by_byte():
    raw = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n\r\n\r\n1\r\nb\r\n0\r\n\r\n"
    parser = ResponseParser()
    *early, reply = (parser.feed(bytes([byte])) for byte in raw)
    assert not any(early)
    assert (reply.status, reply.body) == (200, b"\r\nb")
