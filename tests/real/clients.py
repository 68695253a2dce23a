"""Calls through the official SDKs that keep the reply's headers next to what the SDK parsed."""

import asyncio
from dataclasses import dataclass
from typing import Any

import aiohttp
import anthropic
import openai
import pytest

# Without retries, which would hide a failed reply.
OPTIONS = {"api_key": "unchecked", "max_retries": 0, "timeout": 100}


@dataclass
class Reply:
    headers: Any
    body: Any

    @property
    def mode(self):
        return self.headers["X-Batchgate-Mode"]

    @property
    def batch_size(self):
        return int(self.headers["X-Batchgate-Batch-Size"])


async def read(method, request):
    """Makes one call. A stream's body is the list of its events."""
    async with method(**request) as response:
        body = await response.parse()
        if request.get("stream"):
            body = [event async for event in body]
        return Reply(response.headers, body)


def openai_client(url):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", **OPTIONS)


async def embed(url, items, **fields):
    async with openai_client(url) as client:
        request = {"model": "minilm", "input": items, **fields}
        return await read(client.embeddings.with_streaming_response.create, request)


async def complete(url, prompt, **fields):
    async with openai_client(url) as client:
        request = {"model": "smol", "prompt": prompt, "temperature": 0, "max_tokens": 3, **fields}
        return await read(client.completions.with_streaming_response.create, request)


async def chat(url, question, shared=(), **fields):
    messages = [*shared, {"role": "user", "content": question}]
    async with openai_client(url) as client:
        request = {"model": "smol", "messages": messages, "temperature": 0, **fields}
        return await read(client.chat.completions.with_streaming_response.create, request)


async def message(url, question, **fields):
    messages = [{"role": "user", "content": question}]
    async with anthropic.AsyncAnthropic(base_url=url, **OPTIONS) as client:
        request = {"model": "smol", "messages": messages, "extra_body": {"temperature": 0}}
        return await read(client.messages.with_streaming_response.create, request | fields)


async def post(url, items, path, **fields):
    """For a server's own route, which the SDKs lack. The body has the status of an error."""
    async with aiohttp.request("POST", url + path, json={"input": items, **fields}) as response:
        error = {} if response.ok else {"status": response.status}
        return Reply(response.headers, await response.json() | error)


async def each(call, url, inputs, **fields):
    return await asyncio.gather(*(call(url, item, **fields) for item in inputs))


async def refusal(call):
    """The SDK's error for a call that has to fail."""
    with pytest.raises(openai.APIStatusError) as caught:
        await call
    return caught.value


def chat_answer(reply):
    """The text and finish reason of a chat reply, streamed or not."""
    if not isinstance(reply.body, list):
        [choice] = reply.body.choices
        return choice.message.content, choice.finish_reason
    choices = [choice for chunk in reply.body for choice in chunk.choices]
    [finish_reason] = [choice.finish_reason for choice in choices if choice.finish_reason]
    return "".join(choice.delta.content or "" for choice in choices), finish_reason


def message_answer(reply):
    """The text and stop reason of an Anthropic reply, streamed or not."""
    if not isinstance(reply.body, list):
        return "".join(block.text for block in reply.body.content), reply.body.stop_reason
    assert (reply.body[0].type, reply.body[-1].type) == ("message_start", "message_stop")
    [end] = [event for event in reply.body if event.type == "message_delta"]
    deltas = [event.delta.text for event in reply.body if event.type == "content_block_delta"]
    return "".join(deltas), end.delta.stop_reason


def reply_id(reply):
    [only] = {part.id for part in (reply.body if isinstance(reply.body, list) else [reply.body])}
    return only


def usage(reply):
    if not isinstance(reply.body, list):
        return reply.body.usage
    [only] = [chunk.usage for chunk in reply.body if chunk.usage]
    return only


def assert_one_batch(replies, mode="native"):
    assert {(reply.mode, reply.batch_size) for reply in replies} == {(mode, len(replies))}
    assert len({reply.headers["X-Batchgate-Batch-Id"] for reply in replies}) == 1
