import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response

from gateway.batching.base import SplitError
from tests.batching.composite.wire import GENERIC, LABEL, RESPONSES, whole_messages

IGNORING = replace(GENERIC, ignored_fields=frozenset({"store", "metadata"}))
TWO = '{"1": "a", "2": "b"}'


def split(merged, reply):
    return [json.loads(part.body) for part in merged.split(json.dumps(reply).encode(), {})]


@given(
    labels=st.lists(st.text(max_size=40).filter(str.strip), min_size=2, max_size=8),
    schema=st.sampled_from([None, LABEL]),
    random=st.randoms(),
)
def test_each_caller_gets_a_response_of_its_own(labels, schema, random):
    asked = {f"question {n}": {"label": x} if schema else x for n, x in enumerate(labels)}
    merged = RESPONSES.merge(asked, schema=schema)
    members = [(key, asked[text]) for key, text in whole_messages(json.loads(merged.body)).items()]
    random.shuffle(members)
    bodies = split(merged, RESPONSES.reply(json.dumps(dict(members)), thought="about everyone"))
    responses = list(map(Response.model_validate, bodies))
    read = json.loads if schema else str
    assert [read(each.output_text) for each in responses] == list(asked.values())
    assert len({x for each in responses for x in (each.id, each.output[0].id)}) == 2 * len(asked)
    assert sum(each.usage.total_tokens for each in responses) == 1504
    assert "about everyone" not in json.dumps(bodies)
    own_text = RESPONSES.request("a", schema).get("text", {"format": {"type": "text"}})
    assert all((body["text"], body["max_output_tokens"]) == (own_text, 100) for body in bodies)


def test_the_call_keeps_the_instructions_and_earlier_turns_and_stores_nothing():
    first = {"role": "developer", "content": "Be brief."}
    parts = [{"type": "input_text", "text": "b"}]
    turns = [
        {"role": "user", "content": "a"},
        {"type": "message", "role": "user", "content": parts},
    ]
    inputs = [RESPONSES.batch_input([first, turn], text={"verbosity": "low"}) for turn in turns]
    assert inputs[0].shared == inputs[1].shared
    body = json.loads(RESPONSES.batcher.merge(inputs, "tt", GENERIC).body)
    assert (body["instructions"], body["input"][0], body["store"]) == ("Label it.", first, False)
    assert whole_messages(body) == {"1": "a", "2": "b"}
    assert [turn["type"] for turn in body["input"] if turn["role"] == "assistant"] == ["message"]
    assert (RESPONSES.schema(body)["required"], body["text"]["verbosity"]) == (["1", "2"], "low")
    assert body["max_output_tokens"] > 200
    assert "text" not in json.loads(RESPONSES.merge("ab", minimal=True).body)


@pytest.mark.parametrize(
    ("fields", "detail"),
    [
        ({"store": True}, "field: store"),
        ({"store": 0}, "field: store"),
        ({"previous_response_id": "resp_0"}, "field: previous_response_id"),
        ({"conversation": "conv_0"}, "field: conversation"),
        ({"background": True}, "field: background"),
        ({"prompt": {"id": "pmpt_0"}}, "field: prompt"),
        ({"stream": True}, "field: stream"),
        ({"tools": [{"type": "web_search"}]}, "field: tools"),
        ({"include": ["message.output_text.logprobs"]}, "field: include"),
        ({"truncation": "auto"}, "field: truncation"),
        ({"text": {"format": {"type": "grammar"}}}, "field: text.format"),
        ({"input": " "}, "items: input"),
        ({"input": [{"id": "msg_0"}, {"role": "user", "content": "a"}]}, "items: input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "items: input"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}] * 2},
            "field: input.content.file_id",
        ),
    ],
)
@pytest.mark.parametrize("profile", [GENERIC, IGNORING], ids=["", "store ignored"])
def test_what_is_stored_or_would_change_goes_alone(fields, detail, profile):
    assert RESPONSES.detail(profile=profile, **fields) == detail


def test_storing_by_default_is_waived_only_by_ignore_fields():
    assert RESPONSES.detail(store=None) == "field: store"
    unsaid = {name: value for name, value in RESPONSES.request("a").items() if name != "store"}
    assert RESPONSES.batcher.recognise(unsaid, GENERIC) is None
    waived = RESPONSES.batcher.recognise(unsaid, IGNORING)
    assert waived.shared == RESPONSES.batch_input("b", IGNORING).shared
    assert waived.shared["store"] is False


def test_ignored_metadata_comes_back_to_its_own_caller():
    inputs = [RESPONSES.batch_input(x, IGNORING, metadata={"row": x}) for x in "xy"]
    merged = RESPONSES.batcher.merge(inputs, "tt", IGNORING)
    assert "metadata" not in json.loads(merged.body)
    bodies = split(merged, RESPONSES.reply(TWO) | {"metadata": {}})
    assert [body["metadata"] for body in bodies] == [{"row": "x"}, {"row": "y"}]


def test_answers_before_the_output_limit_stand():
    merged, reply = RESPONSES.merge("xy"), RESPONSES.reply(TWO[:-2], RESPONSES.cut_off)
    first, second = merged.split(json.dumps(reply).encode(), {})
    body = json.loads(first.body)
    assert (RESPONSES.text(body), body["status"], second) == ("a", "completed", None)


MESSAGE = RESPONSES.reply(TWO)["output"][-1]


@pytest.mark.parametrize(
    "fault",
    [
        {"status": "failed"},
        {"status": "incomplete", "incomplete_details": {"reason": RESPONSES.filtered}},
        {"error": {"code": "server_error"}},
        {"output": None},
        {"output": [MESSAGE, MESSAGE]},
        {"output": [MESSAGE | {"phase": "commentary"}]},
        {"output": [MESSAGE, {"type": "function_call"}]},
        {"output": [MESSAGE | {"content": [*MESSAGE["content"], {"type": "refusal"}]}]},
    ],
)
def test_a_doubtful_response_answers_nobody(fault):
    with pytest.raises(SplitError):
        split(RESPONSES.merge("xy"), RESPONSES.reply(TWO) | fault)
