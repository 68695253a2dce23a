import json
import math

import pytest

from gateway.batching.agreement import answer_in, distance
from gateway.cli.compare.samples import InputError, Template, read_samples

TEXTS = ["café", "one\u2028line"]
BODIES = [{"model": "m", "messages": [{"role": "user", "content": text}]} for text in TEXTS]
FORMS = {
    "text": TEXTS,
    "bodies": BODIES,
    "openai": [{"custom_id": "a", "url": "/v1/chat/completions", "body": body} for body in BODIES],
    "anthropic": [{"custom_id": "a", "params": body} for body in BODIES],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("gap", ["\n", "\r\n", "\r", " \n\n\t\n", "\n\ufeff"])
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, form, encoding, gap):
    lines = [x if form == "text" else json.dumps(x, ensure_ascii=False) for x in FORMS[form]]
    path = tmp_path / "requests"
    path.write_bytes((gap.join(lines) + gap).encode(encoding))
    assert [sample.body for sample in read_samples(str(path), Template(model="m"))] == BODIES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "has no requests"),
        (b'{"input": "a"}\n[1]', "line 2 is not a standard JSON object"),
        (b'{"input": "a"}\n{"text": "b"}', "line 2 is not a request"),
        (b'{"messages": "hello"}', "line 1 has messages that are not a list"),
        (b'{"input": "a"}\n{"prompt": "b"}', "line 2 is for /v1/completions"),
        (b'{"url": "v1/embeddings", "body": {"input": "a"}}', "line 1 has a url"),
        (b'{"input": "a"}\n{"input": "caf\xe9"}', "not UTF-8 at line 2"),
        ('{"input": "a"}'.encode("utf-16-le"), "line 1 is not text in a known encoding"),
    ],
)
def test_a_bad_line_is_named(tmp_path, content, message):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_samples(str(path), Template(model="m"))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="absent cannot be read"):
        read_samples(str(tmp_path / "absent"), Template())


def chat(text):
    return {"id": text, "choices": [{"message": {"content": text}}]}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (chat("yes\n"), chat(" yes"), 0),
        (chat("yes"), chat("Yes"), math.inf),
        (chat('{"a": 1, "b": 2}'), chat('{"b":2,"a":1}'), 0),
        ({"choices": [{"text": "a"}]}, {"choices": [{"text": "b"}]}, math.inf),
        ([[3, 4]], [[3.0, 3.5]], 0.1),
        ([[3, 4]], [[3, 4, 0]], math.inf),
        ({"embeddings": {"float": [[0, 2]]}}, {"embeddings": {"float": [[0, 1]]}}, 0.5),
        ({"results": [{"hate": 0.25}]}, {"results": [{"hate": 0.5}]}, 0.25),
        ({"results": [{"flagged": True}]}, {"results": [{"flagged": False}]}, math.inf),
    ],
)
def test_how_far_apart_two_replies_are(first, second, expected):
    answers = [answer_in(json.dumps(reply).encode()) for reply in (first, second)]
    assert None not in answers
    assert distance(*answers) == pytest.approx(expected)
