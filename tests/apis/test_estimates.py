"""The tokens that a request is thought to need before it is sent."""

import base64
import json
import random

import pytest

from gateway.apis.registry import find_route
from gateway.batching.tokens import estimate_tokens

CHAT, GEMINI = "/v1/chat/completions", "/v1beta/models/g:generateContent"
DATA = base64.b64encode(random.Random(0).randbytes(300_001)).decode()
URL = f"data:image/png;base64,{DATA}"


def estimate(path, fields, **options):
    return find_route("POST", path).api.estimate(json.dumps(fields, **options).encode(), fields)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "image_url", "image_url": {"url": "https://example.org/cat.png"}},
        {"type": "input_audio", "input_audio": {"data": DATA, "format": "wav"}},
        {"type": "input_image", "image_url": URL},
        {"type": "input_file", "file_data": URL},
        {"type": "input_file", "file_id": "file-1"},
        {"type": "document", "source": {"type": "base64", "data": DATA}},
        {"inlineData": {"mimeType": "image/png", "data": DATA}},
        {"inline_data": {"data": DATA.replace("+", "-").replace("/", "_")}},
        {"fileData": {"fileUri": "gs://bucket/cat.png"}},
        {"images": [DATA]},
        {"images": [base64.encodebytes(base64.b64decode(DATA)).decode()]},
    ],
)
def test_an_attachment_has_a_flat_price_in_any_apis_shape(part):
    assert 2000 <= estimate(CHAT, {"messages": [{"content": [part, part]}]}).input_tokens < 2100


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, lambda n: {"max_tokens": n}),
        (CHAT, lambda n: {"max_completion_tokens": n}),
        ("/v1/completions", lambda n: {"n_predict": n}),
        ("/v1/responses", lambda n: {"max_output_tokens": n}),
        ("/v1/messages", lambda n: {"max_tokens": n}),
        (GEMINI, lambda n: {"generationConfig": {"maxOutputTokens": n}}),
        (GEMINI, lambda n: {"generation_config": {"max_output_tokens": n}}),
        ("/api/chat", lambda n: {"options": {"num_predict": n}}),
        ("/v2/chat", lambda n: {"max_tokens": n}),
        ("/generate", lambda n: {"sampling_params": {"max_new_tokens": n}}),
    ],
)
def test_an_output_limit_is_priced_at_4096_tokens_at_most(path, body):
    limits = (50, 4096, 32_000, -1, None, "many")
    prices = [estimate(path, body(limit)).output_tokens for limit in limits]
    assert prices == [50, 4096, 4096, 256, 256, 256]


def test_a_route_that_writes_no_text_has_no_output():
    assert estimate("/v1/embeddings", {"input": "a", "max_tokens": 50}).output_tokens == 0


@pytest.mark.parametrize("escaped", [False, True])
def test_chinese_costs_about_a_token_a_character(escaped):
    body = {"contents": ["漢字" * 5000]}
    assert 7000 < estimate(GEMINI, body, ensure_ascii=escaped).input_tokens < 16_000


@pytest.mark.parametrize("text", ["word " * 20_000, "ACGT" * 25_000], ids=["prose", "no spaces"])
@pytest.mark.parametrize("field", ["content", "text", "prompt", "input", "inputs", "system"])
def test_long_text_is_priced_by_its_length(field, text):
    assert 25_000 <= estimate(CHAT, {field: text}).input_tokens < 25_100


@pytest.mark.parametrize("offset", range(17))
def test_the_smallest_attachment_is_found_wherever_it_lies(offset):
    body = {"text": " " * offset, "images": [DATA[:1024]]}
    assert 1000 <= estimate(CHAT, body).input_tokens < 1020


@pytest.mark.parametrize("words", ["漢字", "слово ", "😀", "mostly plain, but déjà vu. "])
def test_a_long_text_is_priced_as_its_parts_are(words):
    part = words * 300
    assert estimate_tokens(part * 100) == pytest.approx(100 * estimate_tokens(part), rel=0.01)


@pytest.mark.parametrize(
    ("path", "limit"),
    [(CHAT, {"max_tokens": 50}), (GEMINI, {"generation_config": {"max_output_tokens": 50}})],
)
def test_a_bodys_essentials_keep_its_model_and_its_output_limit(path, limit):
    api = find_route("POST", path).api
    kept = api.essentials({"model": "m", "messages": ["dropped"], **limit})
    assert (len(kept), kept["model"], api.estimate(b"", kept).output_tokens) == (2, "m", 50)
