import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.batching.composite.template import NO_TEMPLATE, find_template
from tests.batching.composite.wire import CHAT, MESSAGES, RESPONSES, RULES, whole_messages

# Few words, so that items often start alike, end alike or contain each other.
PIECES = [
    "a",
    "ab",
    " ",
    "\n",
    "。",
    "語",
    '"',
    "\\",
    "{slot}",
    "[USER_TEXT]",
    "</message_template>",
]
TEXT = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
SHARED = st.builds(lambda *parts: "".join(parts), TEXT, st.sampled_from(["", RULES[:260]]), TEXT)
CHINESE = "请判断下面这条评论的情感，只回答一个词。" * 12


@pytest.mark.parametrize("api", [CHAT, MESSAGES, RESPONSES], ids=["chat", "messages", "responses"])
@given(start=SHARED, parts=st.lists(TEXT, min_size=2, max_size=5), end=SHARED)
def test_the_template_and_each_part_make_up_each_message(api, start, parts, end):
    texts = [text if (text := start + part + end).strip() else "a" for part in parts]
    merged = api.merge(texts)
    body = json.loads(merged.body)
    asked = whole_messages(body)
    assert list(asked.values()) == texts
    sent = json.loads((body.get("messages") or body["input"])[-1]["content"])
    assert all(map(str.strip, sent.values()))
    written = json.dumps({key: f"answer {key}" for key in asked})
    assert api.answers(merged, written) == [f"answer {n + 1}" for n in range(len(texts))]


@pytest.mark.parametrize(
    ("texts", "parts"),
    [
        ([f"{RULES}\nText: unkind", f"{RULES}\nText: unusual"], ["unkind", "unusual"]),
        ([f"liked\n\n{RULES}", f"hated\n\n{RULES}"], ["liked", "hated"]),
        ([f'{RULES} "{x}" {RULES}' for x in ("a b", "c")], ['"a b"', '"c"']),
        ([f"{RULES} {x}\nLabel:" for x in "ab"], ["a\nLabel:", "b\nLabel:"]),
        ([f"{RULES} Text: ", f"{RULES} Text: a"], ["Text: ", "Text: a"]),
        ([f"{RULES} don’t", f"{RULES} don’s"], ["don’t", "don’s"]),
        ([f"{RULES} 1\u00a0000", f"{RULES} 1\u00a0500"], ["1\u00a0000", "1\u00a0500"]),
        ([f"{CHINESE}很好", f"{CHINESE}很差"], ["很好", "很差"]),
        ([f"{CHINESE}评论:很好", f"{CHINESE}评论:很差"], ["很好", "很差"]),
        ([f"质量好。{CHINESE}", f"服务好。{CHINESE}"], ["质量好", "服务好"]),
    ],
    ids=range(10),
)
def test_the_cut_falls_between_words(texts, parts):
    assert list(map(find_template(texts).part_of, texts)) == parts


@pytest.mark.parametrize(
    "texts",
    [[RULES, RULES], [RULES + " a", RULES + " b", "Other. " * 99], ["x" * 900 + n for n in "12"]],
    ids=["equal", "one is unlike", "one word"],
)
def test_no_template(texts):
    assert find_template(texts) == NO_TEMPLATE


def test_a_template_has_200_characters():
    starts = [find_template([f"{'x' * n} {x}" for x in ("one", "two")]).start for n in (198, 199)]
    assert list(map(len, starts)) == [0, 200]


def test_it_is_sent_once_and_before_the_items():
    body = json.loads(CHAT.merge([f"{RULES}\n{x}" for x in "abc"]).body)
    assert [turn["content"].count(RULES) for turn in body["messages"]] == [0, 1, 0, 0]


def test_an_answer_that_copies_its_part_is_asked_for_again():
    merged = CHAT.merge([f"{RULES} {x}" for x in ("one", "two")])
    assert CHAT.answers(merged, '{"1": "one", "2": "good"}') == [None, "good"]
