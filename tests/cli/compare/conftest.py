import argparse
import asyncio
import json
import os
from typing import NamedTuple

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from gateway.cli.compare import command
from gateway.config.settings import PREFIX, add_flags


class Simulated:
    """Answers with an item's upper case, and bills a 1,000-token prompt of which 900 are cached."""

    def __init__(self):
        self.calls = []
        # Takes a request's body, and gives a response or None for the usual one.
        self.script = lambda body: None
        # Takes an item and the number of items in its call.
        self.answer = lambda item, batch_size: item.upper()
        self.vector = lambda item, batch_size: [1.0, float(len(item))]

    async def handle(self, request):
        body = await request.json()
        self.calls.append((request, body))
        if (scripted := self.script(body)) is not None:
            return scripted
        if "input" in body:
            items = [body["input"]] if isinstance(body["input"], str) else body["input"]
            vectors = [self.vector(item, len(items)) for item in items]
            rows = [{"index": n, "embedding": vector} for n, vector in enumerate(vectors)]
            return web.json_response({"data": rows, "usage": {"prompt_tokens": len(items)}})
        last = body["messages"][-1]["content"]
        if last.startswith("{"):
            items = json.loads(last)
            answers = {key: self.answer(item, len(items)) for key, item in items.items()}
            return self.reply(request.path, json.dumps(answers), 6 * len(items))
        return self.reply(request.path, self.answer(last, 1), 1)

    def reply(self, path, text, made):
        if path.endswith("/messages"):
            usage = {"input_tokens": 100, "cache_read_input_tokens": 900, "output_tokens": made}
            return web.json_response({"content": [{"type": "text", "text": text}], "usage": usage})
        usage = {"prompt_tokens": 1000, "completion_tokens": made}
        usage["prompt_tokens_details"] = {"cached_tokens": 900}
        choice = {"index": 0, "message": {"content": text}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "usage": usage})


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def column(self, name):
        return [row[name] for row in self.json["rounds"]]


@pytest.fixture
async def upstream():
    simulated = Simulated()
    app = web.Application()
    app.router.add_post("/{path:.*}", simulated.handle)
    async with Server(app) as simulated.server:
        yield simulated


@pytest.fixture
def compare(upstream, tmp_path, capsys, monkeypatch):
    for name in [name for name in os.environ if name.startswith(PREFIX)]:
        monkeypatch.delenv(name)
    url = str(upstream.server.make_url("/v1"))

    async def run(lines, *flags):
        path = tmp_path / "requests.txt"
        path.write_text("\n".join(lines))
        parser = argparse.ArgumentParser()
        add_flags(parser)
        command.add_arguments(parser)
        args = parser.parse_args([str(path), "--upstream-url", url, *flags])
        return Result(await asyncio.to_thread(command.run, args), *capsys.readouterr())

    return run
