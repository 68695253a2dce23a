"""A gateway in the test's own process, on real sockets, and a client for it."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

from gateway.app import Gateway
from gateway.config.file import load_config
from gateway.config.settings import load_settings
from tests.support.upstream import text_for, vector_of
from tests.support.waiting import until

# The fixed flush rule, with a wait that a busy machine can fill.
FIXED = {"adaptive": "false", "max_wait_ms": 150}

# Long enough that a composite prompt saves tokens.
LONG_PROMPT = "Label it with care. " * 100


def when_full(size):
    """Settings under which a batch goes only once it has this many items."""
    return {"adaptive": "false", "max_wait_ms": 25_000, "max_batch_size": size}


@dataclass
class Got:
    status: int
    headers: dict
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)

    @property
    def mode(self):
        return self.headers.get("X-Batchgate-Mode")

    @property
    def reason(self):
        return self.headers.get("X-Batchgate-Reason")

    @property
    def error(self):
        return self.status, self.json["error"]["code"]

    @property
    def vectors(self):
        assert self.status == 200, self.raw
        rows = {row["index"]: row["embedding"] for row in self.json["data"]}
        return [rows[index] for index in range(len(self.json["data"]))]

    @property
    def text(self):
        assert self.status == 200, self.raw
        if not self.raw.startswith((b"data:", b":")):
            choice = self.json["choices"][0]
            return choice["message"]["content"] if "message" in choice else choice["text"]
        *events, last = [line[6:] for line in self.raw.splitlines() if line[:5] == b"data:"]
        assert last == b"[DONE]"
        choices = [choice for event in events for choice in json.loads(event)["choices"]]
        return "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices)


class Replica:
    def __init__(self, http, settings, environ):
        """`settings` go by their lower-case names."""
        environ = {f"BATCHGATE_{name.upper()}": str(v) for name, v in settings.items()} | environ
        loaded = load_settings(environ)
        self.gateway = Gateway(loaded, load_config(loaded, environ), environ)
        self.http = http

    async def start(self):
        await self.gateway.start()
        self.url, self.admin = (f"http://{address}" for address in self.gateway.addresses)
        if self.dispatcher.redis:
            await until(lambda: self.dispatcher.redis.state == "shared")

    @property
    def planner(self):
        return self.gateway.pipeline.planners["default"]

    @property
    def dispatcher(self):
        return self.planner.dispatcher

    def endpoints_up(self, upstream="default"):
        """The values of batchgate_endpoint_up, in the order of the endpoints."""
        series = self.gateway.recorder.metrics.endpoint_up.series
        return [cell.value for (name, _), cell in series.items() if name == upstream]

    async def rewrite(self, text):
        """Changes its config file, and waits until that has taken effect."""
        before = self.gateway.config
        Path(self.gateway.settings.config).write_text(text)
        self.gateway.reload()
        await until(lambda: self.gateway.config is not before)

    @property
    def admission(self):
        return self.gateway.pipeline.admission

    @property
    def waiting(self):
        return sum(map(sum, self.admission.depth.values()))

    @property
    def is_idle(self):
        gateway = self.gateway
        return not (
            gateway.handler.open
            or self.admission.held_bytes
            or self.waiting
            or self.planner.is_busy
        )

    async def send(self, path, body=None, *, method="POST", key="sk-a", headers=None, **options):
        """Each of `options` is an X-Batchgate-* header."""
        sent = {"Content-Type": "application/json"} if body is not None else {}
        sent |= {"Authorization": f"Bearer {key}"} if key else {}
        sent |= {f"X-Batchgate-{n.replace('_', '-')}": str(value) for n, value in options.items()}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        async with self.http.request(
            method,
            self.url + path,
            data=data,
            headers=sent | (headers or {}),
            allow_redirects=False,
        ) as response:
            return Got(response.status, response.headers, await response.read())

    def embed(self, value, fields=None, **options):
        return self.send(
            "/v1/embeddings", {"model": "m", "input": value, **(fields or {})}, **options
        )

    def chat(self, text, fields=None, *, system="Be brief.", **options):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        body = {"model": "m", "messages": messages, **(fields or {})}
        return self.send("/v1/chat/completions", body, **options)

    def complete(self, prompt, fields=None, **options):
        body = {"model": "m", "prompt": prompt, "max_tokens": 8, **(fields or {})}
        return self.send("/v1/completions", body, **options)


def inputs(count, stem="input"):
    return [f"{stem} {number:03}" for number in range(count)]


async def embed_all(replicas, texts, fields=None, **options):
    """One request per text, dealt out over the replicas. Checks every vector."""
    replicas = replicas if isinstance(replicas, list) else [replicas]
    replies = await asyncio.gather(
        *(replicas[i % len(replicas)].embed(x, fields, **options) for i, x in enumerate(texts))
    )
    assert [reply.vectors for reply in replies] == [[vector_of(text)] for text in texts]
    return replies


async def chat_all(replica, texts, fields=None, **options):
    replies = await asyncio.gather(*(replica.chat(text, fields, **options) for text in texts))
    assert [reply.text for reply in replies] == list(map(text_for, texts))
    return replies
