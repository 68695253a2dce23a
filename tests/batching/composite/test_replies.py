import json

import anthropic
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from hypothesis import given
from hypothesis import strategies as st

from gateway.batching.base import SplitError
from tests.batching.composite.wire import APIS, CHAT, GENERIC, MESSAGES, Callers, cut_up, data_of

both = pytest.mark.parametrize("api", APIS, ids=["chat", "messages"])
ANSWERS = st.lists(st.text(max_size=40).filter(str.strip), min_size=2, max_size=12)
CUTS = st.lists(st.integers(0, 5000), max_size=12)
LABEL = {"type": "object", "properties": {"label": {"enum": ["a", "b"]}}, "required": ["label"]}


def questions(count):
    return [f"question {n}" for n in range(count)]


def written(answers, random):
    members = [(str(n + 1), answer) for n, answer in enumerate(answers)]
    random.shuffle(members)
    return json.dumps(dict(members), ensure_ascii=random.random() < 0.5)


@both
@given(answers=ANSWERS, random=st.randoms())
def test_each_caller_gets_its_own_answer_id_and_share(api, answers, random):
    reply = api.reply(written(answers, random), thought="about everyone")
    parts = api.merge(questions(len(answers))).split(json.dumps(reply).encode(), {})
    bodies = [json.loads(part.body) for part in parts]
    assert list(map(api.text, bodies)) == answers
    assert len({body["id"] for body in bodies} - {reply["id"]}) == len(answers)
    assert sum(part.usage.input_tokens for part in parts) == 1001
    assert sum(part.usage.output_tokens for part in parts) == 503
    assert not any(b"about everyone" in part.body for part in parts)


@both
@given(answers=ANSWERS, random=st.randoms(), text_cuts=CUTS, byte_cuts=CUTS)
def test_each_stream_carries_its_own_answer(api, answers, random, text_cuts, byte_cuts):
    thought = random.choice([None, "about everyone"])
    events = api.events(cut_up(written(answers, random), text_cuts), thought=thought)
    callers = Callers(api.merge(questions(len(answers)), stream=True))
    callers.feed(cut_up(b"".join(events), byte_cuts))
    assert callers.ended == set(range(len(answers)))
    assert [api.streamed_text(callers.streams[n]) for n in range(len(answers))] == answers
    assert not any(b"about everyone" in stream for stream in callers.streams.values())
    if api is MESSAGES:
        ends = [data_of(stream)[-2] for stream in callers.streams.values()]
        assert sum(end["usage"]["output_tokens"] for end in ends) == 503


@both
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"3": "z", "1": "x"}', ["x", None, "z"]),
        ('```json\n{"1": "x", "2": "y", "3": "z"}\n```', ["x", "y", "z"]),
        ('{"1": "x", "2": "y", "2": "z", "3": "w"}', ["x", None, None]),
        ('{"1": "x", "2": " ", "3": ""}', ["x", None, None]),
        ('{"1": "x", "2": null, "3": {"answer": "z"}}', ["x", None, None]),
        ('{"1": "x", "2": "%s", "3": "z"}' % ("word " * 20), ["x", None, "z"]),
    ],
)
def test_doubtful_answers_are_left_to_be_resent(api, content, expected):
    assert api.answers(api.merge("abc", max_tokens=4), content) == expected


@both
def test_a_cut_off_reply_keeps_its_complete_answers_and_they_carry_its_cost(api):
    reply = api.reply('{"1": "x", "2": "y", "3": "z', end=api.cut_off)
    first, second, third = api.merge("abc").split(json.dumps(reply).encode(), {})
    assert third is None
    assert first.usage.input_tokens + second.usage.input_tokens == 1001
    assert f'_reason":"{api.cut_off}"'.encode() not in first.body


@both
@pytest.mark.parametrize(
    "content",
    [
        "Sure! Here you go.",
        '["x", "y"]',
        "{}",
        '{"0": "x", "1": "y"}',
        '{"1": "x", "2": "y", "3": "z"}',
        '{"1": "x", "2": "y"} I had to guess.',
        '{"1": "a", "2": "b"}',
        None,
    ],
)
def test_a_garbled_reply_answers_nobody(api, content):
    with pytest.raises(SplitError):
        api.answers(api.merge("ab"), content)


@both
def test_a_filtered_or_broken_reply_answers_nobody(api):
    with pytest.raises(SplitError):
        api.answers(api.merge("ab"), '{"1": "x", "2": "y"}', end=api.filtered)
    for raw in (b"", b"[]", b"{}", b'{"choices": [1], "content": [1]}'):
        with pytest.raises(SplitError):
            api.merge("ab").split(raw, {})


def test_a_refusal_answers_nobody():
    reply = CHAT.reply('{"1": "x", "2": "y"}')
    reply["choices"][0]["message"]["refusal"] = "No."
    with pytest.raises(SplitError):
        CHAT.merge("ab").split(json.dumps(reply).encode(), {})


@both
def test_absent_usage_stays_absent(api):
    reply = api.reply('{"1": "x", "2": "y"}')
    del reply["usage"]
    for part in api.merge("ab").split(json.dumps(reply).encode(), {}):
        assert part.usage is None
        assert "usage" not in json.loads(part.body)


@both
def test_answers_are_checked_against_the_callers_schema_and_passed_on_as_written(api):
    good = '{"z": 1.50, "label": "a"}'
    content = f'{{"1": {{"label": "c"}}, "2": {good}, "3": "{{}}"}}'
    assert api.answers(api.merge("abc", schema=LABEL), content) == [None, good, None]
    callers = Callers(api.merge("abc", schema=LABEL, stream=True)).play(api.events(content))
    assert callers.ended == callers.streams.keys() == {1}
    assert api.streamed_text(callers.streams[1]) == good


@both
def test_text_flows_and_a_stream_ends_with_its_own_answer(api):
    events = api.events(['{"1": "fir', 'st",', '"2": "second"}'])
    at = next(n for n, event in enumerate(events) if b"fir" in event)
    callers = Callers(api.merge("ab", stream=True)).feed(events[: at + 1])
    assert (api.streamed_text(callers.streams[0]), callers.ended) == ("fir", set())
    assert callers.feed([events[at + 1]]).ended == {0}


@both
@pytest.mark.parametrize("step", [1, 3, 1000])
def test_a_copy_of_its_own_item_reaches_no_caller(api, step):
    items = ["Is it good?", "Was it bad?\n", "positive vibes", "Rome is old.", "long " * 20]
    said = [" Is it good?", "Was it bad?", "positive", "Rome is nice", "long " * 19 + "end"]
    content = json.dumps({str(n + 1): answer for n, answer in enumerate(said)})
    assert api.answers(api.merge(items, max_tokens=8), content) == [None, None, *said[2:4], None]
    events = api.events([content[at : at + step] for at in range(0, len(content), step)])
    callers = Callers(api.merge(items, stream=True, max_tokens=8)).play(events)
    assert callers.ended == callers.streams.keys() == {2, 3}
    assert [api.streamed_text(callers.streams[n]) for n in (2, 3)] == said[2:4]


@both
def test_a_copy_is_doubtful_under_a_schema_too(api):
    merged = api.merge("ab", schema={"type": "string"})
    assert api.answers(merged, '{"1": "a", "2": "y"}') == [None, '"y"']


@both
def test_a_fault_spares_finished_answers_and_leaves_the_rest_fit_to_resend(api):
    callers = Callers(api.merge("abc", stream=True))
    with pytest.raises(SplitError):
        callers.feed(api.events(['{"1": "x", "2": "say "no" twice", "3": "z"}']))
    assert callers.ended == callers.streams.keys() == {0}


@both
def test_a_stream_cut_off_in_an_answer_does_not_end_as_if_complete(api):
    events = api.events(['{"1": "x", "2": "hal'], end=api.cut_off)
    assert Callers(api.merge("abc", stream=True)).play(events).ended == {0}


@both
def test_an_answer_that_meets_the_calls_limit_past_its_own_ends_as_cut_off(api):
    events = api.events(['{"1": "x", "2": "', *["word "] * 20], end=api.cut_off)
    callers = Callers(api.merge("abc", stream=True, max_tokens=16)).play(events)
    assert callers.ended == callers.streams.keys() == {0, 1}
    assert api.streamed_text(callers.streams[1]) == "word " * 20
    assert f'_reason":"{api.cut_off}"'.encode() in callers.streams[1]


@both
@pytest.mark.parametrize(("rest", "answered"), [("", {0, 1}), ('"}', {0, 1, 2})])
def test_an_answer_whose_room_others_have_taken_waits_until_it_is_whole(api, rest, answered):
    long = "word " * 26
    texts = [f'{{"1": "{long}", "2": "{long}", "3": "', "so ", "far", rest]
    callers = Callers(api.merge("abc", stream=True, max_tokens=16))
    callers.play(api.events(texts, end=api.cut_off))
    assert callers.ended == callers.streams.keys() == answered
    assert api.streamed_text(callers.streams.get(2, b"")) == ("so far" if rest else "")


@both
def test_an_error_event_is_not_passed_on(api):
    error = b'event: error\ndata: {"type": "error", "error": {"message": "quotes b"}}\n\n'
    with pytest.raises(SplitError):
        api.merge("ab", stream=True).demux().feed(error)


@both
def test_a_stream_far_over_its_limit_ends_as_cut_off(api):
    events = api.events(['{"1": "', *["word "] * 50, '", "2": "y"}'])
    callers = Callers(api.merge("ab", stream=True, max_tokens=2)).feed(events)
    assert callers.ended == {0, 1}
    assert len(api.streamed_text(callers.streams[0])) < 40
    assert f'_reason":"{api.cut_off}"'.encode() in callers.streams[0]


@pytest.mark.parametrize("rest", ['"2": "y"}', "garbage"])
def test_only_those_who_asked_get_a_usage_chunk(rest):
    asks = CHAT.batch_input("a", stream=True, stream_options={"include_usage": True})
    other = CHAT.batch_input("b", stream=True)
    assert asks.shared == other.shared
    assert b"stream_options" not in CHAT.merge("ab", stream=True).body
    merged = CHAT.batcher.merge([asks, other], "tt", GENERIC)
    assert json.loads(merged.body)["stream_options"] == {"include_usage": True}
    callers = Callers(merged).play(CHAT.events(['{"1": "x",', rest]))
    share = data_of(callers.streams[0])[-1]["usage"]["prompt_tokens"]
    assert share in ((1001,) if rest == "garbage" else (500, 501))
    assert callers.streams[0].endswith(b"data: [DONE]\n\n")
    assert b"usage" not in callers.streams.get(1, b"")


def serving(api, **fields):
    """A server that gives out the two members' streams in turn."""
    merged = api.merge("ab", stream=True, **fields)
    streams = iter(Callers(merged).play(api.events('{"1": "x é", "2": "y"}')).streams.values())

    async def handle(request):
        return web.Response(body=next(streams), content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/{path:.*}", handle)
    return Server(app)


async def test_openais_sdk_reads_the_streams():
    async with (
        serving(CHAT, stream_options={"include_usage": True}) as server,
        openai.AsyncOpenAI(base_url=str(server.make_url("/v1")), api_key="k") as client,
    ):
        finals = []
        for text in "ab":
            async with client.chat.completions.stream(**CHAT.request(text)) as stream:
                finals.append(await stream.get_final_completion())
    assert [final.choices[0].message.content for final in finals] == ["x é", "y"]
    assert sum(final.usage.total_tokens for final in finals) == 1504


async def test_anthropics_sdk_reads_the_streams():
    async with (
        serving(MESSAGES) as server,
        anthropic.AsyncAnthropic(base_url=str(server.make_url("")), api_key="k") as client,
    ):
        finals = []
        for text in "ab":
            async with client.messages.stream(**MESSAGES.request(text)) as stream:
                finals.append(await stream.get_final_message())
    assert [final.content[0].text for final in finals] == ["x é", "y"]
    assert {final.stop_reason for final in finals} == {"end_turn"}
    assert sum(final.usage.input_tokens for final in finals) == 601
    assert sum(final.usage.output_tokens for final in finals) == 503
