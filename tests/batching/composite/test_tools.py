import copy
import json

import pytest
from anthropic.types import Message
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion

from gateway.batching.base import SplitError
from gateway.batching.composite.validation import conforms
from tests.batching.composite.wire import CHAT_TOOL, GENERIC, LABEL, MESSAGES_TOOL

both = pytest.mark.parametrize("api", [CHAT_TOOL, MESSAGES_TOOL], ids=["chat", "messages"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=8)
ARGUMENTS = st.fixed_dictionaries(
    {"label": st.text(max_size=20)}, optional={"1": SCALARS, "more": st.lists(SCALARS, max_size=3)}
)
TWO = '{"1": {"label": "a"}, "2": {"label": "b"}}'


def split(merged, reply):
    return [json.loads(part.body) for part in merged.split(json.dumps(reply).encode(), {})]


@both
@given(answers=st.lists(ARGUMENTS, min_size=2, max_size=8), random=st.randoms())
def test_each_caller_gets_its_own_call_of_its_own_tool(api, answers, random):
    members = [(str(n + 1), answer) for n, answer in enumerate(answers)]
    random.shuffle(members)
    merged = api.merge([f"question {n}" for n in range(len(answers))])
    assert conforms(dict(members), api.schema(json.loads(merged.body)))
    reply = api.reply(json.dumps(dict(members)), thought="about everyone")
    bodies = split(merged, reply)
    assert [json.loads(api.text(body)) for body in bodies] == answers
    ids, names = zip(*map(api.call, bodies), strict=True)
    assert (len(set(ids) - {"call_1", "toolu_1"}), set(names)) == (len(answers), {"own"})
    assert "about everyone" not in json.dumps(bodies)
    for body in bodies:
        (ChatCompletion if api is CHAT_TOOL else Message).model_validate(body)


@both
def test_only_the_tools_schema_changes(api):
    request = api.request("a", tool={"strict": True})
    before = copy.deepcopy(request)
    inputs = [api.batcher.recognise(request, GENERIC)] * 2
    body = json.loads(api.batcher.merge(inputs, "tt", GENERIC).body)
    assert request == before
    assert (body.keys(), body["tool_choice"]) == (request.keys(), request["tool_choice"])
    assert api.schema(body)["required"] == ["1", "2"]
    assert body["tools"] == api.request("a", api.schema(body), {"strict": True})["tools"]


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (CHAT_TOOL, {"parallel_tool_calls": False}),
        (CHAT_TOOL, {"tool_choice": "required", "parallel_tool_calls": False}),
        (MESSAGES_TOOL, {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}),
        (MESSAGES_TOOL, {"tool": {"type": "custom", "cache_control": {"type": "ephemeral"}}}),
    ],
)
def test_other_ways_to_force_one_call(api, fields):
    assert api.batch_input("a", **fields)


@pytest.mark.parametrize(
    ("api", "fields", "detail"),
    [
        (CHAT_TOOL, {"tool_choice": None}, "field: tool_choice"),
        (CHAT_TOOL, {"tool_choice": "auto"}, "field: tool_choice"),
        (CHAT_TOOL, {"tool": {"name": "other"}}, "field: tool_choice"),
        (CHAT_TOOL, {"tool_choice": "required"}, "field: parallel_tool_calls"),
        (CHAT_TOOL, {"tools": CHAT_TOOL.request("a")["tools"] * 2}, "field: tools"),
        (CHAT_TOOL, {"tools": [{"type": "web_search"}]}, "field: tools.type"),
        (CHAT_TOOL, {"response_format": {"type": "json_object"}}, "field: tools"),
        (CHAT_TOOL, {"schema": None}, "field: tools.function.parameters"),
        (CHAT_TOOL, {"schema": {"type": "string"}}, "schema: type"),
        (CHAT_TOOL, {"stream": True}, "field: stream"),
        (MESSAGES_TOOL, {"tool_choice": None}, "field: tool_choice"),
        (MESSAGES_TOOL, {"tool_choice": {"type": "auto"}}, "field: tool_choice"),
        (MESSAGES_TOOL, {"tool": {"name": "other"}}, "field: tool_choice"),
        (
            MESSAGES_TOOL,
            {"tool_choice": {"type": "any"}},
            "field: tool_choice.disable_parallel_tool_use",
        ),
        (MESSAGES_TOOL, {"tool": {"type": "bash_20250124"}}, "field: tools.type"),
        (MESSAGES_TOOL, {"tool": {"input_examples": [{}]}}, "field: tools.input_examples"),
        (MESSAGES_TOOL, {"stream": True}, "field: stream"),
    ],
)
def test_anything_but_one_forced_call_goes_alone(api, fields, detail):
    assert api.detail(**fields) == detail


@both
@pytest.mark.parametrize("names", [(), ("other",), ("own", "own")], ids=str)
def test_anything_but_one_call_of_the_tool_answers_nobody(api, names):
    with pytest.raises(SplitError):
        api.answers(api.merge("xy"), TWO, names=names)


@both
def test_a_filtered_call_answers_nobody(api):
    with pytest.raises(SplitError):
        api.answers(api.merge("xy"), TWO, end=api.filtered)


@both
def test_the_last_answer_before_the_output_limit_is_not_trusted(api):
    first, second = api.answers(api.merge("xy"), TWO, end=api.cut_off)
    assert (json.loads(first), second) == ({"label": "a"}, None)


@both
@pytest.mark.parametrize("wrong", [{}, {"label": 1}, '{"label": "b"}', None], ids=repr)
def test_invalid_arguments_are_asked_for_again(api, wrong):
    untyped = {word: rule for word, rule in LABEL.items() if word != "type"}
    written = json.dumps({"1": {"label": "a"}, "2": wrong})
    first, second = api.answers(api.merge("xy", schema=untyped), written)
    assert (json.loads(first), second) == ({"label": "a"}, None)


@pytest.mark.parametrize(
    ("theirs", "own"), [("stop", "stop"), ("tool_calls", "tool_calls"), ("length", "tool_calls")]
)
def test_the_finish_reason_is_the_upstreams_own(theirs, own):
    reply = json.dumps(CHAT_TOOL.reply(TWO, theirs)).encode()
    first, _ = CHAT_TOOL.merge("xy").split(reply, {})
    assert json.loads(first.body)["choices"][0]["finish_reason"] == own


def test_a_call_id_can_be_sent_back_to_mistral():
    for body in split(CHAT_TOOL.merge("xy"), CHAT_TOOL.reply(TWO, call_id="D681PevKs")):
        call_id, _ = CHAT_TOOL.call(body)
        assert (len(call_id), call_id.isalnum()) == (9, True)
