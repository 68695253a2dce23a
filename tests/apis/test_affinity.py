"""What ties a request to one endpoint."""

import json

import pytest

from gateway.apis.affinity import conversation_key, keeps_state
from gateway.apis.registry import find_route

SYSTEM, REPLY = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "Yes"}


def key(**fields):
    return conversation_key(json.dumps(fields).encode())


def user(text):
    return {"role": "user", "content": text}


def cached_blocks(text):
    return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]


CONVERSATIONS = {
    "chat": lambda first: (
        {"messages": [SYSTEM, user(first)]},
        {"messages": [SYSTEM, user(first), *[REPLY, user("more")] * 40], "stream": True},
    ),
    "Anthropic, whose cache marker moves": lambda first: (
        {"system": cached_blocks("Be brief."), "messages": [user(cached_blocks(first))]},
        {"system": "Be brief.", "messages": [user(first), REPLY, user(cached_blocks("more"))]},
    ),
    "Responses": lambda first: ({"input": first}, {"input": [user(first), REPLY, user("more")]}),
    "Gemini": lambda first: (
        {"contents": [{"parts": [{"text": first}]}]},
        {"contents": [{"role": "user", "parts": [{"text": t}]} for t in (first, "more")]},
    ),
    "a cache key": lambda first: (
        {"prompt_cache_key": first, "messages": [user("one")]},
        {"prompt_cache_key": first, "messages": [user("two")]},
    ),
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_the_turns_of_a_conversation_share_a_key_that_others_do_not_have(name):
    (first, later), (other, _) = CONVERSATIONS[name]("é one"), CONVERSATIONS[name]("é two")
    unescaped = json.dumps(later, ensure_ascii=False, indent=1).encode()
    assert key(**first) == conversation_key(unescaped) != key(**other)


def test_the_system_prompt_is_part_of_the_key():
    assert key(system="a", messages=[user("hi")]) != key(system="b", messages=[user("hi")])


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b'{"prompt": "a"}', b"[" * 5000])
def test_what_is_no_conversation_has_no_key(body):
    assert conversation_key(body) == b""


@pytest.mark.parametrize("messages", [7, None, [], [None, 1], [{"role": 1, "content": {"a": 1}}]])
def test_odd_messages_raise_nothing(messages):
    assert key(messages=messages) == key(messages=messages, model="m")


FILE = user([{"type": "file", "file": {"file_id": "file-1"}}])


@pytest.mark.parametrize(
    ("path", "fields", "is_kept"),
    [
        ("/v1/responses", {"input": "a"}, True),
        ("/v1/responses", {"input": "a", "store": False, "previous_response_id": None}, False),
        ("/v1/responses", {"store": False, "previous_response_id": "resp_1"}, True),
        ("/v1/responses", {"store": False, "tools": [{"vector_store_ids": ["vs_1"]}]}, True),
        ("/v1/chat/completions", {"messages": [user('{"file_id": "quoted"}')]}, False),
        ("/v1/chat/completions", {"tools": [{"properties": {"file_id": {"type": "a"}}}]}, False),
        ("/v1/chat/completions", {"messages": [FILE]}, True),
        ("/v1/chat/completions", {"store": True}, True),
        ("/v1/completions", {"prompt": "a"}, False),
        ("/v1/embeddings", {"input": "a"}, False),
        ("/v1/files", {"store": False}, True),
        ("/v1/unheard-of", {"store": False}, True),
    ],
)
def test_which_requests_keep_state(path, fields, is_kept):
    assert keeps_state(find_route("POST", path).api, json.dumps(fields).encode()) is is_kept
