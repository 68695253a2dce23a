"""Embeddings from llama.cpp, Ollama and infinity-emb, directly and through the gateway."""

import asyncio
import shutil

import openai
import pytest
from langchain_openai import OpenAIEmbeddings

from tests.real import install
from tests.real.clients import OPTIONS, Reply, assert_one_batch, each, embed, post, refusal
from tests.real.tap import tapped
from tests.support.valkey import RedisServer

TEXTS = [
    "The train leaves at seven.",
    "Put the bread in the oven and wait for half an hour before you take it out again.",
    "Water",
    'Ein "Café" in 東京\nmit Aussicht',
    "My account number is on the letter.",
    "The court will hear the case next year.",
]
INPUTS = [TEXTS[0], TEXTS[1:4], [TEXTS[4]], TEXTS[5]]
# Batching changes llama.cpp's rounding by about 1e-4; unrelated texts differ by about 0.1.
TOLERANCE = 2e-3


def vectors(reply):
    assert [row.index for row in reply.body.data] == list(range(len(reply.body.data)))
    return [row.embedding for row in reply.body.data]


def assert_close(got, expected):
    assert got == [pytest.approx(vector, abs=TOLERANCE) for vector in expected]


def assert_same_vectors(replies, direct):
    for reply, expected in zip(replies, direct, strict=True):
        assert_close(vectors(reply), vectors(expected))


def prompt_tokens(replies):
    return [reply.body.usage.prompt_tokens for reply in replies]


# Left to itself, the SDK asks for base64 and decodes it.
@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
async def test_merged_calls_get_their_own_vectors_and_share_usage(embedder, start_gateway, fields):
    direct = await each(embed, embedder.url, INPUTS, **fields)
    merged = await each(embed, start_gateway(embedder), INPUTS, **fields)

    assert_one_batch(merged)
    assert_same_vectors(merged, direct)
    assert sum(prompt_tokens(merged)) == sum(prompt_tokens(direct))
    for share, alone in zip(prompt_tokens(merged), prompt_tokens(direct), strict=True):
        assert alone / 2 <= share <= alone * 2


async def test_the_default_policy_merges_a_burst(embedder, start_gateway):
    texts = [f"{text} ({number})" for number in range(4) for text in TEXTS]
    direct = await embed(embedder.url, texts)
    replies = await each(embed, start_gateway(embedder, adaptive="", max_wait_ms=""), texts)

    assert "native" in {reply.mode for reply in replies}
    assert_close([vector for reply in replies for vector in vectors(reply)], vectors(direct))


@pytest.fixture
async def valkey(tmp_path):
    server = RedisServer(tmp_path)
    try:
        yield await server.start()
    finally:
        server.kill()


async def test_two_gateways_fill_one_batch_through_valkey(infinity, valkey, start_gateway):
    direct = await each(embed, infinity.url, INPUTS)
    async with tapped(infinity.url) as tap:
        fleet = {"through": tap, "redis_url": valkey.url, "fleet_secret": "0123456789abcdef" * 2}
        gateways = [start_gateway(infinity, **fleet) for _ in range(2)]
        merged = await asyncio.gather(*map(embed, gateways * 2, INPUTS))

    assert_one_batch(merged)
    assert [sorted(call.request["input"]) for call in tap.calls] == [sorted(TEXTS)]
    assert_same_vectors(merged, direct)
    assert sum(prompt_tokens(merged)) == sum(prompt_tokens(direct))


async def test_callers_that_ask_for_other_dimensions_are_kept_apart(infinity, start_gateway):
    gateway = start_gateway(infinity)
    full, short = await asyncio.gather(
        each(embed, gateway, TEXTS[:2]), each(embed, gateway, TEXTS[2:5], dimensions=64)
    )

    assert_one_batch(full)
    assert_one_batch(short)
    assert_same_vectors(full, await each(embed, infinity.url, TEXTS[:2]))
    assert_same_vectors(short, await each(embed, infinity.url, TEXTS[2:5], dimensions=64))


@pytest.mark.parametrize(
    ("server", "words", "status"),
    [("llama_minilm", 600, 400), ("llama_minilm", 3000, 500), ("infinity", 25_000, 422)],
)
async def test_an_over_long_item_fails_alone(request, start_gateway, server, words, status):
    upstream = request.getfixturevalue(server)
    too_long = "word " * words
    direct = await each(embed, upstream.url, TEXTS)
    direct_error = await refusal(embed(upstream.url, too_long))
    assert direct_error.status_code == status

    async with tapped(upstream.url) as tap:
        # Room for the long item, or the gateway would never put it in with the others.
        gateway = start_gateway(upstream, through=tap, max_batch_tokens=100_000)
        replies, error = await asyncio.gather(
            each(embed, gateway, TEXTS), refusal(embed(gateway, too_long))
        )

    first = tap.calls[0]
    assert (sorted(first.request["input"]), first.status) == (sorted([*TEXTS, too_long]), status)
    if server == "infinity":
        assert TEXTS[0].encode() in first.reply, "infinity quotes every input, so it could leak"
    assert_same_vectors(replies, direct)
    assert (error.status_code, error.response.text) == (status, direct_error.response.text)


OLLAMA_EMBED = {"path": "/api/embed", "model": "minilm"}


async def test_ollamas_own_route(ollama, start_gateway):
    direct = await each(post, ollama.url, INPUTS, **OLLAMA_EMBED)
    merged = await each(post, start_gateway(ollama), INPUTS, **OLLAMA_EMBED)

    assert_one_batch(merged)
    for reply, expected in zip(merged, direct, strict=True):
        assert reply.body.keys() == expected.body.keys()
        assert_close(reply.body["embeddings"], expected.body["embeddings"])
    counts = [sum(one.body["prompt_eval_count"] for one in replies) for replies in (merged, direct)]
    assert counts[0] == counts[1]


async def test_a_text_that_ollama_may_not_truncate_fails_alone(ollama, start_gateway):
    inputs, fields = [*TEXTS[:3], "word " * 600], OLLAMA_EMBED | {"truncate": False}
    *direct, direct_error = await each(post, ollama.url, inputs, **fields)
    async with tapped(ollama.url) as tap:
        *replies, error = await each(post, start_gateway(ollama, through=tap), inputs, **fields)

    assert (len(tap.calls[0].request["input"]), tap.calls[0].status) == (4, 400)
    assert error.body == direct_error.body and error.body["status"] == 400
    for reply, expected in zip(replies, direct, strict=True):
        assert_close(reply.body["embeddings"], expected.body["embeddings"])


@pytest.fixture
def gpt2_vocabulary(tmp_path, monkeypatch):
    """Fills tiktoken's cache with GPT-2's vocabulary, so that it has nothing to download.

    tiktoken checks both files against its own hashes. It names them by the SHA-1 of their URLs.
    """
    for name, cached_as in [
        ("merges.txt", "6d1cbeee0f20b3d9449abfede4726ed8212e3aee"),
        ("vocab.json", "6c7ea1a7e38e3a7f062df639a5b80947f075ffe6"),
    ]:
        shutil.copy(install.GPT2_VOCABULARY / name, tmp_path / cached_as)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))


async def langchain_embed(url, documents, **options):
    """The vectors as the body, with the headers of the one call that LangChain made."""
    responses = []

    async def record(response):
        responses.append(response)

    async with openai.DefaultAsyncHttpxClient(event_hooks={"response": [record]}) as http:
        client = OpenAIEmbeddings(
            model="minilm", base_url=f"{url}/v1", http_async_client=http, **OPTIONS, **options
        )
        result = await client.aembed_documents(documents)
    [response] = responses
    return Reply(response.headers, result)


async def compare_langchain(upstream, start_gateway, documents, **options):
    """Checks merged against direct vectors, and returns the items of the merged call."""
    direct = await each(langchain_embed, upstream.url, documents, **options)
    async with tapped(upstream.url) as tap:
        gateway = start_gateway(upstream, through=tap)
        merged = await each(langchain_embed, gateway, documents, **options)

    assert_one_batch(merged)
    for reply, expected in zip(merged, direct, strict=True):
        assert_close(reply.body, expected.body)
    [call] = tap.calls
    return call.request["input"]


async def test_langchain_sending_text(embedder, start_gateway):
    documents = [TEXTS[:1], TEXTS[1:4], TEXTS[4:]]
    sent = await compare_langchain(
        embedder, start_gateway, documents, check_embedding_ctx_length=False
    )
    assert sorted(sent) == sorted(TEXTS)


@pytest.mark.usefixtures("gpt2_vocabulary")
async def test_langchain_sending_token_lists(llama_minilm, start_gateway):
    # MiniLM reads GPT-2's ids as other words, which a comparison does not mind. The texts have
    # common words only, whose ids are within MiniLM's smaller vocabulary. Infinity takes no ids.
    documents = [TEXTS[:1], TEXTS[1:3], TEXTS[4:]]
    sent = await compare_langchain(
        llama_minilm, start_gateway, documents, tiktoken_model_name="gpt2"
    )
    assert len(sent) == 5
    assert {type(token) for item in sent for token in item} == {int}
