import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.batching.base import SplitError
from gateway.batching.sse import DONE
from tests.batching import replies
from tests.batching.replies import callers, cut, dump, items_of, load, mark, merge, vector

ENVELOPE = {"id": "cmpl-1", "object": "text_completion", "created": 1, "model": "m"}
ASKS = {"stream_options": {"include_usage": True}}


def event(payload):
    return b"data: " + dump(payload) + b"\n\n"


def chunk(index, text, finish=None, **fields):
    choice = {"index": index, "text": text, "finish_reason": finish}
    return event({**ENVELOPE, "choices": [choice], **fields})


def usage(given, made):
    return {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}


def merged_for(prompts, asking, kind="generic", minimal=False, trusted=True, **fields):
    bodies = [
        {"prompt": prompt, "stream": True, **(ASKS if asks else {}), **fields}
        for prompt, asks in zip(prompts, asking, strict=True)
    ]
    merged = merge("/v1/completions", bodies, kind, minimal=minimal)
    merged.numbers_choices |= trusted
    return merged


def run(merged, chunks):
    """Every piece, and whether the stream was given up."""
    demux, pieces = merged.demux(), []
    try:
        for data in chunks:
            pieces += demux.feed(data)
        pieces += demux.end()
    except SplitError:
        return pieces, True
    return pieces, False


def events_of(pieces, member):
    raw = b"".join(piece.data for piece in pieces if piece.member == member)
    return [load(line[6:]) for line in raw.removesuffix(DONE).split(b"\n\n") if line]


def ended(pieces):
    return [piece.member for piece in pieces if piece.last]


def steps(prompt, sample):
    words = [f"{mark(prompt)}/{sample}", "日本語 🙂", ""]
    return [
        {"text": word, "logprobs": vector(prompt), "finish_reason": None if word else "stop"}
        for word in words
    ]


@given(
    inputs=callers(replies.text_inputs) | callers(replies.token_inputs),
    n=st.integers(1, 2),
    total=replies.usages(),
    random=st.randoms(use_true_random=True),
)
def test_each_caller_gets_its_own_stream(inputs, n, total, random):
    asking = [random.random() < 0.7 for _ in inputs]
    merged = merged_for(inputs, asking, trusted=random.random() < 0.5, n=n)
    sent = json.loads(merged.body)
    assert sent.get("stream_options") == (ASKS["stream_options"] if any(asking) else None)
    scripts = [steps(prompt, sample) for prompt in sent["prompt"] for sample in range(n)]
    turns = [index for index, script in enumerate(scripts) for _ in script]
    random.shuffle(turns)
    rows = [{"index": index, **scripts[index].pop(0)} for index in turns]
    groups = cut(rows, random.sample(range(len(rows)), len(rows) * 2 // 3))
    raw = b"".join(event({**ENVELOPE, "choices": group}) for group in groups)
    raw += event({**ENVELOPE, "choices": [], "usage": total}) + DONE

    pieces, failed = run(merged, cut(raw, random.sample(range(len(raw)), 20)))

    assert not failed
    ids, shares = [], []
    for member, value in enumerate(inputs):
        own = [piece for piece in pieces if piece.member == member]
        assert [piece.last for piece in own] == [False] * (len(own) - 1) + [True]
        assert own[-1].data.endswith(DONE)
        events = events_of(pieces, member)
        ids += {chunk["id"] for chunk in events}
        if asking[member]:
            assert events[-1]["choices"] == []
            shares.append(events.pop()["usage"])
            replies.assert_consistent(shares[-1])
        got = [[] for _ in range(len(items_of(value)) * n)]
        for payload in events:
            for row in payload.pop("choices"):
                got[row.pop("index")].append(row)
            assert payload == {**ENVELOPE, "id": ids[-1]}
        assert got == [steps(prompt, sample) for prompt in items_of(value) for sample in range(n)]
    assert len(set(ids)) == len(ids) == len(inputs)
    if all(asking):
        replies.assert_adds_up(shares, total)


ENDINGS = {
    "usage": chunk(1, "", "stop") + event({"choices": [], "usage": usage(4, 3)}) + DONE,
    "error": event({"error": {"message": "no"}}) + DONE,
    "nothing": b"",
}


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_result_is_the_same_however_the_bytes_are_cut(newline, ending):
    raw = chunk(1, "語") + b": ping\n\n" + chunk(0, "🙂", "stop") + ENDINGS[ending]
    raw = raw.replace(b"\n", newline)
    merged = merged_for("ab", [False, True])

    def outcome(places):
        pieces, failed = run(merged, cut(raw, places))
        return [x._replace(data=re.sub(rb"cmpl-\w+", b"", x.data)) for x in pieces], failed

    whole = outcome([])
    assert (ended(whole[0]), whole[1]) == ([0, 1] if ending == "usage" else [0], ending == "error")
    assert outcome(range(len(raw))) == whole
    for place in range(len(raw)):
        assert outcome([place]) == whole


def test_a_stream_ends_when_its_own_choices_do():
    demux = merged_for("ab", [True, False], n=2).demux()
    assert ended(demux.feed(chunk(0, "x", usage=None) + chunk(3, "y", "stop", usage=None))) == []
    pieces = demux.feed(chunk(2, "z", "length", usage=None))
    assert ended(pieces) == [1]
    assert "usage" not in events_of(pieces, 1)[0]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_running_usage_lets_a_caller_who_asked_leave_early_with_exact_counts(kind):
    merged = merged_for("abc", [True, False, True], kind, n=2)
    assert json.loads(merged.body)["stream_options"]["continuous_usage_stats"] is True
    raw = chunk(0, "x", usage=usage(7, 1)) + chunk(2, "y", usage=usage(3, 1))
    raw += chunk(1, "x", "stop", usage=usage(7, 1)) + chunk(0, "x", "stop", usage=usage(7, 2))
    pieces = merged.demux().feed(raw)
    assert ended(pieces) == [0]
    assert [payload["usage"] for payload in events_of(pieces, 0)] == [None] * 3 + [usage(7, 3)]
    assert "usage" not in events_of(pieces, 1)[0]


def test_running_usage_is_added_only_when_needed_and_can_be_left_out():
    refusal = b"unknown field continuous_usage_stats"
    assert "stream_options" not in json.loads(merged_for("ab", [False] * 2, "vllm").body)
    assert merged_for("ab", [True] * 2, "vllm").refuses_optional_fields(400, refusal)
    assert not merged_for("ab", [True] * 2, "vllm").refuses_optional_fields(
        400, b"the prompt is too long"
    )
    minimal = merged_for("ab", [True] * 2, "vllm", minimal=True)
    assert json.loads(minimal.body)["stream_options"] == {"include_usage": True}
    assert not minimal.refuses_optional_fields(400, refusal)


def test_callers_who_ask_for_running_usage_see_it():
    options = {"include_usage": True, "continuous_usage_stats": True}
    merged = merged_for("ab", [True] * 2, "vllm", stream_options=options)
    pieces = merged.demux().feed(chunk(1, "x", "stop", usage=usage(7, 1)))
    assert [payload["usage"] for payload in events_of(pieces, 1)] == [usage(7, 1)] * 2


@pytest.mark.parametrize("kind", ["llamacpp", "generic"])
@pytest.mark.parametrize("asks", [True, False])
def test_llamacpp_usage_stays_on_the_last_chunk_of_its_choice(kind, asks):
    own = {"usage": usage(5, 2), "timings": {"prompt_n": 5}}
    pieces = merged_for("ab", [True, asks], kind).demux().feed(chunk(1, "", "length", **own))
    [payload] = events_of(pieces, 1)
    assert {name: payload[name] for name in own} == own
    assert ended(pieces) == [1]


def test_a_total_on_the_last_choice_is_shared_out():
    raw = chunk(0, "x", "stop") + chunk(1, "y", "stop", usage=usage(6, 2)) + DONE
    pieces, _ = run(merged_for("ab", [True] * 2), [raw])
    for member in (0, 1):
        assert [x["usage"] for x in events_of(pieces, member) if x.get("usage")] == [usage(3, 1)]


def test_azure_annotations_reach_their_own_caller_even_after_its_last_token():
    blank = {"id": "", "object": "", "created": 0, "model": ""}
    verdicts = [{"prompt_index": index, "about": text} for index, text in enumerate("ab")]
    late = {"index": 1, "finish_reason": None, "content_filter_results": {"about": "b"}}
    raw = event({**blank, "choices": [], "prompt_filter_results": verdicts})
    raw += chunk(1, "y", "stop") + chunk(0, "x", "stop") + event({**blank, "choices": [late]})
    pieces, _ = run(merged_for("ab", [False] * 2, "azure"), [raw + DONE])
    first, _, last = events_of(pieces, 1)
    own = [{"prompt_index": 0, "about": "b"}]
    assert first == {**blank, "choices": [], "prompt_filter_results": own}
    assert last == {**blank, "choices": [{**late, "index": 0}]}
    assert '"b"' not in json.dumps(events_of(pieces, 0))
    assert ended(pieces) == [0, 1]


def test_nothing_follows_the_end_of_a_stream():
    raw = chunk(0, "x", "stop") + event({**ENVELOPE, "choices": [{"index": 0, "verdict": 1}]})
    pieces, failed = run(merged_for("ab", [False] * 2), [raw])
    assert ([piece.last for piece in pieces], failed) == ([False, True], False)


@pytest.mark.parametrize(
    "fault",
    [
        event({"error": {"message": "secret"}}),
        event({"object": "error", "message": "secret"}),
        b"event: error\n" + chunk(1, "secret"),
        b"data: secret\n\n",
        chunk(1, "secret", error="secret"),
        chunk(1, "y", vendor=["secret", "b"]),
        chunk(1, "secret", usage=3),
        *(chunk(index, "secret") for index in (0, 2, -1, None, True)),
        event({"choices": [{"text": "secret"}]}),
    ],
)
def test_a_doubtful_event_reaches_nobody_and_stops_the_stream(fault):
    raw = chunk(0, "x", "stop") + fault + chunk(1, "y", "stop") + DONE
    pieces, failed = run(merged_for("ab", [False] * 2), [raw])
    assert failed
    assert [(piece.member, piece.last) for piece in pieces] == [(0, False), (0, True)]


@pytest.mark.parametrize("ending", [b"", DONE])
def test_an_unfinished_stream_is_not_made_to_look_complete(ending):
    pieces, _ = run(merged_for("ab", [False] * 2), [chunk(0, "x") + ending])
    assert [(piece.member, piece.last) for piece in pieces] == [(0, False)]


def test_a_stream_that_answers_only_the_first_prompt_counts_as_a_refusal():
    pieces, failed = run(merged_for("ab", [False] * 2), [chunk(0, "x", "stop") + DONE])
    assert (ended(pieces), failed) == ([0], True)


@pytest.mark.parametrize("ending", [b"", DONE, chunk(0, "x" * 2**22)], ids=["eof", "done", "long"])
def test_an_unknown_server_that_numbers_every_choice_0_mixes_no_callers(ending):
    raw = chunk(0, "for a") + chunk(0, "for b") + ending + chunk(0, "", "stop")
    assert run(merged_for("ab", [False] * 2, trusted=False), [raw]) == ([], bool(ending))


def test_an_unknown_server_is_trusted_once_it_shows_a_second_prompt():
    demux = merged_for("ab", [False] * 2, trusted=False, n=2).demux()
    assert demux.feed(chunk(0, "w") + chunk(1, "x")) == []
    assert [piece.member for piece in demux.feed(chunk(2, "y"))] == [0, 0, 1]
    assert [piece.member for piece in demux.feed(chunk(0, "z"))] == [0]


def test_usage_that_never_came_is_not_invented():
    pieces, _ = run(merged_for("ab", [True] * 2), [chunk(0, "x", "stop") + chunk(1, "y", "stop")])
    assert [piece.data for piece in pieces if piece.last] == [b"", b""]
