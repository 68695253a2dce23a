import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.apis.registry import find_route
from gateway.jobs import input_file
from gateway.jobs.input_file import BadFile, InputFile
from tests.support.batch_api import jsonl
from tests.support.jobs import CHAT, EMBEDDINGS, file_of, line, user


def read(content, endpoint=CHAT, chunk_bytes=2**18, max_line_bytes=10_000):
    reader = InputFile(endpoint, find_route("POST", endpoint).api, max_line_bytes)
    chunks = [content[at : at + chunk_bytes] for at in range(0, len(content), chunk_bytes)]
    return [each for chunk in (*chunks, b"") for each in reader.feed(chunk)]


def in_order(rows, endpoint):
    lines = sorted(read(jsonl(rows), endpoint), key=lambda each: each.sort_key)
    return [json.loads(each.custom_id) for each in lines]


@given(
    st.lists(st.text(min_size=1), min_size=1, max_size=5, unique=True),
    st.sampled_from(["\n", "\r\n", "\n\n", "\r\n \t\r\n", "\n\ufeff"]),
    st.sampled_from(["", "\ufeff", "\n"]),
    st.integers(1, 300),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(texts, separator, start, chunk_bytes):
    content = start + separator.join(json.dumps(line(text), ensure_ascii=False) for text in texts)
    lines = read(content.encode(), chunk_bytes=chunk_bytes)
    got = [(json.loads(each.custom_id), json.loads(each.body)) for each in lines]
    assert got == [(text, line(text)["body"]) for text in texts]


@pytest.mark.parametrize(
    ("bad", "code", "words"),
    [
        (b'{"custom_id": "cut', "invalid_json_line", "truncated"),
        (b"[1]", "invalid_json_line", "one JSON object"),
        (file_of(["b"]).replace(b'"m"', b'"caf\xe9"'), "invalid_json_line", "UTF-8"),
        (file_of(["b"]).decode().encode("utf-16"), "invalid_json_line", "UTF-8"),
        (file_of(["b"], temperature=float("nan")), "invalid_json_line", "(byte "),
        (file_of(["half an emoji \ud83d" + "!" * 9]), "invalid_json_line", "(byte "),
        (file_of(["a"]).replace(b'"a"', b'"\\u0061"'), "duplicate_custom_id", "earlier line"),
        (b'{"body": {}}', "invalid_request", "custom_id"),
        (b'{"custom_id": 7, "body": {}}', "invalid_request", "a string"),
        (file_of(["b" * 3000]), "invalid_request", "2048 bytes"),
        (file_of(["b"], EMBEDDINGS), "url_mismatch", CHAT),
        (jsonl([line("b") | {"method": "GET"}]), "invalid_request", "POST"),
        (jsonl([line("b") | {"body": "{}"}]), "invalid_request", "body"),
        (file_of(["b"], user="x" * 10_000), "invalid_request", "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_by_its_number_in_the_file(bad, code, words):
    with pytest.raises(BadFile) as refused:
        read(file_of(["a"]) + b"\n" + bad.rstrip(b"\n") + b"\n" + file_of(["z"]), chunk_bytes=999)
    problem = refused.value.problem
    assert (problem.code, problem.line) == (code, 3) and words in problem.message


def test_a_file_may_be_neither_empty_nor_too_long(monkeypatch):
    monkeypatch.setattr(input_file, "MAX_LINES", 2)
    assert len(read(file_of("ab"))) == 2
    for content, code in (
        (b"", "empty_file"),
        (b"\r\n", "empty_file"),
        (file_of("abc"), "too_many"),
    ):
        with pytest.raises(BadFile) as refused:
            read(content)
        assert refused.value.problem.code.startswith(code)


def test_azures_endpoint_takes_lines_with_and_without_v1():
    rows = [line("a"), line("b") | {"url": "/chat/completions"}]
    assert len(read(jsonl(rows), "/chat/completions")) == 2


def test_ollama_is_told_not_to_stream():
    [only] = read(jsonl([line("a", "/api/chat")]), "/api/chat")
    assert json.loads(only.body)["stream"] is False


def test_lists_go_by_their_options_and_then_their_length():
    rows = [line(text, EMBEDDINGS, model=text[0]) for text in ("mmm", "nn", "m", "n", "mm")]
    assert in_order(rows, EMBEDDINGS) == ["m", "mm", "mmm", "n", "nn"]


def test_prompts_go_by_how_they_start_and_otherwise_keep_their_order():
    rows = [line(name, messages=[user(name[0] * 300), user(name)]) for name in ("z2", "a1", "z1")]
    assert in_order([*rows, line("y"), line("b")], CHAT) == ["z2", "z1", "a1", "y", "b"]
