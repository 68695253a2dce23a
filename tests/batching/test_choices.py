"""Completions and vLLM's chat batch, not streamed."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.batching.base import SplitError
from tests.batching import replies
from tests.batching.replies import callers, dump, items_of, load, mark, merge, recognise, vector

PATH, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]


def completion(prompts, n=1, **fields):
    choices = [
        {
            "index": place * n + sample,
            "text": f"{mark(prompt)}/{sample}",
            "logprobs": {"token_logprobs": vector(prompt)},
            "finish_reason": "length" if prompt == "a" else "stop",
        }
        for place, prompt in enumerate(prompts)
        for sample in range(n)
    ]
    return {"id": "cmpl-1", "object": "text_completion", "created": 1, "choices": choices, **fields}


def verdicts(prompts):
    return [
        {"prompt_index": place, "content_filter_results": {"about": mark(prompt)}}
        for place, prompt in enumerate(prompts)
    ]


def usage(given, made):
    return {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}


def split(prompts, reply, kind="generic", **fields):
    merged = merge(PATH, [{"prompt": x, "max_tokens": 8, **fields} for x in prompts], kind)
    return [load(part.body) for part in merged.split(dump(reply), {})]


def assert_shared_out(parts, total):
    bodies = [load(part.body) for part in parts]
    replies.assert_adds_up([body["usage"] for body in bodies], total)
    for part, body in zip(parts, bodies, strict=True):
        replies.assert_consistent(body["usage"])
        assert part.usage.input_tokens == body["usage"]["prompt_tokens"]
        assert part.usage.output_tokens == body["usage"]["completion_tokens"]
    assert len({body["id"] for body in bodies}) == len(parts)


@given(
    inputs=callers(replies.text_inputs) | callers(replies.token_inputs),
    n=st.integers(1, 3),
    echo=st.booleans(),
    total=replies.usages(),
    random=st.randoms(use_true_random=False),
    indent=replies.indents,
)
def test_each_caller_gets_its_own_completions(inputs, n, echo, total, random, indent):
    shared = {"model": "m", "max_tokens": 8, "n": n, "echo": echo, "logprobs": 1, "stop": ["\n"]}
    merged = merge(PATH, [{**shared, "prompt": value} for value in inputs])
    # Equal prompts are sampled apart, so none is dropped.
    prompts = [item for value in inputs for item in items_of(value)]
    assert json.loads(merged.body) == {**shared, "prompt": prompts}

    reply = completion(prompts, n, usage=total, prompt_filter_results=verdicts(prompts))
    random.shuffle(reply["choices"])
    parts = merged.split(dump(reply, indent), {})

    for value, part in zip(inputs, parts, strict=True):
        body, own = load(part.body), items_of(value)
        assert body["id"].startswith("cmpl-")
        assert body == completion(
            own, n, id=body["id"], usage=body["usage"], prompt_filter_results=verdicts(own)
        )
    assert_shared_out(parts, total)


def chat_completion(conversations, **fields):
    choices = [
        {"index": index, "message": {"role": "assistant", "content": mark(messages)}}
        for index, messages in enumerate(conversations)
    ]
    return {"id": "chatcmpl-1", "choices": choices, "prompt_logprobs": None, **fields}


contents = replies.texts | replies.texts.map(lambda text: [{"type": "text", "text": text}])
messages = st.fixed_dictionaries({"role": st.sampled_from(["system", "user"]), "content": contents})


@given(
    conversations=callers(st.lists(messages, min_size=1, max_size=3)),
    total=replies.usages(),
    random=st.randoms(use_true_random=False),
)
def test_each_caller_gets_its_own_chat_answer(conversations, total, random):
    shared = {"model": "m", "max_tokens": 5}
    merged = merge(CHAT, [{**shared, "messages": own} for own in conversations], "vllm")
    assert merged.reroute(CHAT) == CHAT + "/batch"
    assert json.loads(merged.body) == {**shared, "messages": conversations}

    reply = chat_completion(conversations, usage=total)
    random.shuffle(reply["choices"])
    parts = merged.split(dump(reply), {})

    for own, part in zip(conversations, parts, strict=True):
        body = load(part.body)
        assert body == chat_completion([own], id=body["id"], usage=body["usage"])
    assert_shared_out(parts, total)


@pytest.mark.parametrize(
    "fields",
    [
        *({"prompt": value} for value in ("", [], None, ["a", 1], ["a", ""], "\ud83d")),
        *({"n": value} for value in (0, True, "2", 1.0, 129)),
        {"seed": 0},
        {"best_of": "2"},
        {"best_of": 2, "stream": True},
        {"stream": "yes"},
        {"stream_options": {"include_usage": True}},
        {"stream": True, "stream_options": {"include_usage": 1}},
        {"rid": "mine"},
        {"cache_salt": ["one"]},
        {"prompt_embeds": "AAAA"},
        {"use_beam_search": True},
        {"n_predict": 500},
        {"vendor": 2**70},
    ],
    ids=ascii,
)
def test_completions_that_go_alone(fields):
    assert recognise(PATH, {"prompt": "a", **fields}) is None


def test_completions_merge_with_empty_options_but_not_where_lists_are_refused():
    body = {"prompt": "a", "seed": None, "n": None, "logit_bias": {}, "cache_salt": "s"}
    assert recognise(PATH, body)
    assert recognise(PATH, body, "ollama") is None


@pytest.mark.parametrize(
    ("fields", "short"),
    [
        ({}, False),
        ({"max_tokens": 0}, True),
        ({"max_tokens": 32}, True),
        ({"max_tokens": 33}, False),
        ({"max_tokens": -1}, False),
        ({"max_completion_tokens": 5}, False),
        ({"stream": True}, True),
    ],
)
def test_which_completions_are_short(fields, short):
    assert recognise(PATH, {"prompt": "a", **fields}).short is short


def test_hidden_candidates_are_charged_for():
    batch_input = recognise(PATH, {"prompt": [[1, 2], [3]], "max_tokens": 10, "n": 2, "best_of": 5})
    assert batch_input.tokens == 3 + 2 * 5 * 10


@pytest.mark.parametrize(
    "fields",
    [
        {"stream": True},
        {"n": 2},
        {"n": True},
        {"seed": 1},
        {"tools": [{"type": "function"}]},
        {"use_beam_search": True},
        {"return_token_ids": True},
        {"unheard_of": 1},
        {"messages": []},
        {"messages": [HELLO]},
        {"messages": [{"role": "tool", "content": "a"}]},
        {"messages": [{"role": "assistant", "content": "a", "tool_calls": []}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
    ],
    ids=str,
)
def test_chats_that_go_alone(fields):
    assert recognise(CHAT, {"messages": HELLO, **fields}, "vllm") is None


def test_chat_merges_only_on_vllm_and_is_short_by_its_limit():
    body = {"messages": HELLO, "n": 1, "stream": False, "tools": None}
    assert recognise(CHAT, body) is None
    limits = ({}, {"max_completion_tokens": 32}, {"max_tokens": 33})
    assert [recognise(CHAT, body | x, "vllm").short for x in limits] == [False, True, False]


@pytest.mark.parametrize(
    "reply",
    [
        completion("a"),
        completion("abc"),
        completion("ab", 2),
        {"choices": completion("a")["choices"] * 2},
        {"choices": [{"index": 0}, {"index": 1}]},
        completion("ab", error={"message": "b"}),
        completion("ab", vendor=["a", "b"]),
        completion("ab", prompt_token_ids=[1, 2, 3]),
        completion("ab", prompt_filter_results=verdicts("abc")),
        completion("ab", prompt_filter_results=[{"content_filter_results": {}}]),
        [completion("a")],
        [completion("a"), completion("b")],
        [{"index": 0, "content": "a"}, {"index": 1, "content": "b"}],
        "<html>",
    ],
)
def test_replies_that_are_not_split(reply):
    with pytest.raises(SplitError):
        split("ab", reply)


def test_token_ids_make_the_shares_exact():
    reply = completion("xy", usage=usage(10, 6))
    for choice, given_tokens, made in zip(reply["choices"], (9, 1), (2, 4), strict=True):
        choice.update(prompt_token_ids=[0] * given_tokens, token_ids=[0] * made)
    assert [body["usage"] for body in split("xy", reply)] == [usage(9, 2), usage(1, 4)]


def test_a_choice_that_was_cut_off_is_charged_its_limit():
    bodies = split("ab", completion("ab", usage=usage(2, 9)))
    assert [body["usage"]["completion_tokens"] for body in bodies] == [8, 1]


@pytest.mark.parametrize("kind", ["llamacpp", "generic"])
@pytest.mark.parametrize("reported_output", [8, 24], ids=["first_only", "summed"])
def test_llamacpp_usage_of_the_first_prompt_is_extended_to_the_others(kind, reported_output):
    prompts = [[1] * 5, [[2] * 12, [3] * 3]]
    counts = {**usage(5, reported_output), "prompt_tokens_details": {"cached_tokens": 4}}
    reply = completion("aaa", usage=counts, timings={"prompt_n": 1})
    first, second = split(prompts, reply, kind)
    assert first["usage"] == {**usage(5, 8), "prompt_tokens_details": {"cached_tokens": 4}}
    assert second["usage"] == {**usage(15, 16), "prompt_tokens_details": {"cached_tokens": 0}}
    assert (first["timings"], second["timings"]) == ({"prompt_n": 1}, {"prompt_n": 0})


def test_llamacpp_estimates_go_by_words_and_digits_rather_than_length():
    reply = completion("aa", usage=usage(4, 8))
    bodies = split(["January February March April", "1234"], reply, "llamacpp")
    assert [body["usage"]["prompt_tokens"] for body in bodies] == [4, 4]


def test_an_absurd_limit_does_not_become_an_absurd_estimate():
    for path, body in ((PATH, {"prompt": "a"}), (CHAT, {"messages": HELLO})):
        absurd = recognise(path, {**body, "max_tokens": 2**63}, "vllm")
        assert absurd.tokens == recognise(path, body, "vllm").tokens


def test_older_llamacpp_answers_with_a_list_of_completions():
    rows = completion("abc")["choices"]
    reply = [completion("", choices=[row], usage=usage(row["index"] + 1, 2)) for row in rows]
    merged = merge(PATH, [{"prompt": "a"}, {"prompt": ["b", "c"]}], "llamacpp")
    first, second = merged.split(dump(reply), {})
    assert load(first.body)["choices"] == completion("a")["choices"]
    assert [whole["choices"][0] for whole in load(second.body)] == completion("bc")["choices"]
    assert [(part.usage.input_tokens, part.usage.output_tokens) for part in (first, second)] == [
        (1, 2),
        (5, 4),
    ]
