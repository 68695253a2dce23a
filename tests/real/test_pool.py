"""Two llama.cpp servers as one pool."""

import asyncio
import contextlib
import itertools

from tests.real import servers
from tests.real.clients import chat, chat_answer, embed, usage
from tests.real.conftest import Upstream
from tests.real.test_embeddings import TEXTS, assert_close, vectors

NO_WAIT = {"adaptive": "true", "max_wait_ms": 20}
# An odd number, or round robin would keep each conversation on one server by accident.
TOPICS = ("bread", "trains", "courts", "rivers", "stars", "violins", "glaciers")
TURNS = 3


async def test_killing_a_server_under_load_fails_no_embedding(start_gateway):
    with servers.llama_embedder() as survivor, servers.llama_embedder() as victim:
        expected = vectors(await embed(survivor, TEXTS))
        gateway = start_gateway(Upstream(f"{survivor},{victim}", "llamacpp"), **NO_WAIT)
        answered = itertools.count(1)

        async def caller(place):
            for _ in range(20):
                assert_close(vectors(await embed(gateway, TEXTS[place])), [expected[place]])
                if next(answered) == 80:
                    await kill_while_busy(victim)

        await asyncio.gather(*map(caller, [*range(len(TEXTS))] * 2))
        assert victim.process.returncode is not None


async def kill_while_busy(server):
    """It is frozen first, so that calls are certain to be under way on it."""
    server.freeze()
    await asyncio.sleep(0.5)
    server.kill()


async def cached_tokens(next_url):
    """Of the turns after the first, in conversations that take turns with each other."""
    histories = {
        topic: [{"role": "system", "content": f"{topic.title()} are all that you talk about. " * 4}]
        for topic in TOPICS
    }
    cached = prompts = 0
    for turn, (topic, history) in itertools.product(range(TURNS), histories.items()):
        question = f"Tell me fact {turn + 1} about {topic}."
        reply = await chat(next_url(), question, history, max_tokens=6)
        answer = reply.body.choices[0].message.content
        assert chat_answer(reply)
        history += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        if turn:
            cached += usage(reply).prompt_tokens_details.cached_tokens
            prompts += usage(reply).prompt_tokens
    return cached, prompts


@contextlib.contextmanager
def two_generators():
    with servers.llama_generator() as first, servers.llama_generator() as second:
        yield first, second


async def test_conversations_reuse_their_prompt_cache(start_gateway):
    with two_generators() as urls:
        in_turn, _ = await cached_tokens(itertools.cycle(urls).__next__)
    with two_generators() as urls:
        gateway = start_gateway(Upstream(",".join(urls), "llamacpp"), **NO_WAIT)
        pooled, prompts = await cached_tokens(lambda: gateway)
    print(f"cached prompt tokens of {prompts}: {pooled} in a pool, {in_turn} by round robin")
    assert pooled >= 2 * in_turn
