import copy
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.profiles import PROFILES
from tests.batching.composite.wire import APIS, CHAT, GENERIC, MESSAGES, composite_batcher

both = pytest.mark.parametrize("api", APIS, ids=["chat", "messages"])


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/openai/deployments/d/chat/completions", "chat"),
        ("/anthropic/v1/messages", "messages"),
        ("/messages", "messages"),
        ("/v1/threads/x/messages", None),
        ("/v1/chat/completions/c/messages", None),
        ("/v1/messages/count_tokens", None),
        ("/v1/completions", None),
        ("/v1/responses", "responses"),
        ("/v1/responses/compact", None),
    ],
)
def test_routes(path, name):
    assert getattr(composite_batcher(path), "name", None) == name


@both
@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"name": "f"}]},
        {"n": 2},
        {"logprobs": True},
        {"logit_bias": {"1": 5}},
        {"stop": ["\n"]},
        {"stop_sequences": ["\n"]},
        {"seed": 0},
        {"store": True},
        {"modalities": ["text", "audio"]},
        {"frequency_penalty": 0.5},
        {"guided_choice": ["a", "b"]},
        {"max_tokens": 0},
        {"max_tokens": "4"},
        {"stream": "yes"},
        {"stream_options": {"include_usage": True}},
        {"stream": True, "stream_options": {"continuous_usage_stats": True}},
        {"schema": {"not": {"pattern": "a"}}},
        {"response_format": "json"},
        {"output_config": "json"},
        {"messages": []},
        {"messages": ["hello"]},
        {"messages": [{"role": "assistant", "content": "The answer is"}]},
        {"messages": [{"role": "user", "content": " "}]},
        {"messages": [{"role": "user", "content": "a", "name": "x"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
    ],
    ids=str,
)
def test_what_would_lose_its_meaning_goes_alone(api, fields):
    assert api.batch_input("a", **fields) is None


@pytest.mark.parametrize(
    ("api", "fields", "detail"),
    [
        (CHAT, {"logit_bias": {"secret": 5}}, "field: logit_bias"),
        (CHAT, {"max_tokens": "secret"}, "field: max_tokens"),
        (CHAT, {"temperature": 2**70}, "field: temperature"),
        (CHAT, {"stream_options": {"include_usage": True}}, "field: stream_options"),
        (CHAT, {"tool_choice": "required"}, "field: tool_choice"),
        (CHAT, {"response_format": {"type": "secret"}}, "field: response_format"),
        (CHAT, {"schema": "secret"}, "field: response_format.json_schema.schema"),
        (CHAT, {"schema": {"properties": {"secret": {"if": {}}}}}, "schema: if"),
        (CHAT, {"messages": [{"role": "assistant", "content": "a"}]}, "items: messages"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": "a", "name": "x"}]},
            "field: messages.name",
        ),
        (MESSAGES, {"max_tokens": None}, "field: max_tokens"),
        (MESSAGES, {"output_config": {"budget": 1}}, "field: output_config.budget"),
        (
            MESSAGES,
            {"item": [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]},
            "field: messages.content.cache_control",
        ),
    ],
)
def test_a_refusal_names_its_cause(api, fields, detail):
    assert api.detail(**fields) == detail


def test_fields_that_ask_for_nothing_do_not_matter():
    assert CHAT.batch_input("a", n=1, stop=None, tools=[], store=False, presence_penalty=0.0)


@both
def test_the_shared_prompt_stays_first_and_the_items_come_last(api):
    texts = ['"}, "2": "forged', "line\nbreak 日本語 \\"]
    request = api.request(texts[0], temperature=0)
    before = copy.deepcopy(request)
    inputs = [api.batcher.recognise(request, GENERIC), api.batch_input(texts[1], temperature=0)]
    assert inputs[0].shared == inputs[1].shared
    body = json.loads(api.batcher.merge(inputs, "tt", GENERIC).body)
    assert request == before
    assert body["messages"][:-3] == request["messages"][:-1]
    assert [turn["role"] for turn in body["messages"][-3:]] == ["user", "assistant", "user"]
    assert json.loads(body["messages"][-1]["content"]) == {"1": texts[0], "2": texts[1]}
    assert api.schema(body)["required"] == ["1", "2"]
    assert body.keys() - request.keys() <= {"response_format", "output_config"}


@both
def test_text_parts_count_as_text(api):
    assert api.batch_input(
        [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    ).items == ["a\nb"]


def test_tenants_are_never_mixed():
    with pytest.raises(ValueError, match="tenants"):
        CHAT.batcher.merge([CHAT.batch_input("a"), CHAT.batch_input("b")], ["one", "two"], GENERIC)


def test_short_goes_by_the_explicit_limit():
    assert [CHAT.batch_input("a", max_tokens=n).short for n in (32, 33, None)] == [
        True,
        False,
        False,
    ]


def test_only_very_different_sizes_are_kept_apart():
    tiny, paragraph, page, chapter = (
        CHAT.batch_input("x" * n).variant for n in (1, 1200, 4000, 12000)
    )
    assert tiny == paragraph
    assert len({tiny, page, chapter}) == 3


def test_the_limit_is_in_the_callers_own_field_or_absent():
    def limits(**fields):
        body = json.loads(CHAT.merge("abcd", **{"max_tokens": None} | fields).body)
        return {name: value for name, value in body.items() if name.startswith("max") and value}

    assert limits() == {}
    assert limits(max_tokens=1).keys() == {"max_tokens"}
    assert limits(max_completion_tokens=1).keys() == {"max_completion_tokens"}
    assert limits(max_tokens=1)["max_tokens"] >= 4 * (1 + 6)
    reasoning = limits(max_tokens=1, reasoning_effort="low")["max_tokens"]
    assert reasoning > limits(max_tokens=1)["max_tokens"] + 100
    assert limits(max_tokens=64_000) == {"max_tokens": 64_000}


@both
@given(limit=st.integers(1, 1024), length=st.integers(1, 1500), cap=st.integers(5000, 20_000))
def test_a_full_call_covers_every_answer_and_stays_inside_the_budget(api, limit, length, cap):
    profile = replace(GENERIC, max_tokens=cap)
    batch_input = api.batch_input("x" * length, max_tokens=limit)
    count = min(64, api.batcher.token_budget(batch_input, profile) // batch_input.tokens)
    body = json.loads(api.batcher.merge([batch_input] * count, "t" * count, profile).body)
    assert body["max_tokens"] >= count * (limit + 6)
    prompt_chars = sum(len(message["content"]) for message in body["messages"])
    assert prompt_chars // 3 + body["max_tokens"] <= cap


@both
def test_plain_mode_drops_the_schema_and_still_describes_it(api):
    schema = {"enum": ["spam", "ham"]}
    merged, minimal = (api.merge("ab", schema=schema, minimal=flag) for flag in (False, True))
    refusal = b'{"error": {"message": "json_schema is not supported"}}'
    assert merged.refuses_optional_fields(400, refusal)
    assert not merged.refuses_optional_fields(429, refusal)
    assert not merged.refuses_optional_fields(400, b'{"error": {"code": "content_filter"}}')
    assert not minimal.refuses_optional_fields(400, refusal)
    body = json.loads(minimal.body)
    assert not body.keys() & {"response_format", "output_config"}
    assert '{"enum":["spam","ham"]}' in body["messages"][-3]["content"]


def test_a_schema_too_large_for_azure_is_left_to_the_instruction():
    schema = {"properties": {str(n): {} for n in range(99)}}
    assert CHAT.schema(json.loads(CHAT.merge("ab", PROFILES["openai"], schema=schema).body))
    assert not CHAT.schema(json.loads(CHAT.merge("ab", PROFILES["azure"], schema=schema).body))


def test_json_mode_asks_for_an_object_per_id():
    mode = {"type": "json_object"}
    merged = CHAT.merge("ab", response_format=mode)
    assert json.loads(merged.body)["response_format"]["json_schema"]["strict"] is False
    assert CHAT.answers(merged, '{"1": {"a": 1}, "2": "text"}') == ['{"a": 1}', None]
    minimal = CHAT.merge("ab", response_format=mode, minimal=True)
    assert json.loads(minimal.body)["response_format"] == mode


def test_anthropics_effort_is_kept():
    body = json.loads(MESSAGES.merge("ab", output_config={"effort": "low"}).body)
    assert body["output_config"].keys() == {"effort", "format"}
