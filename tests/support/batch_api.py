"""The simulated upstream, with OpenAI's, Azure's and Anthropic's Batch APIs.

An input that contains "poison" is refused with 400, in a batch or not. The input "unreadable" fails
its whole batch. A batch ends when it is first looked at after `batch_s`, unless `holds_batches` is
set. Each new batch meets the fault that `next_fault` gives:

    lost_reply   it is created, and then the connection breaks
    lost_create  the connection breaks, and it is not created
    busy         429
    bad_key      401
    refused      404, as from a server that has no such API
    queue_full   token_limit_exceeded: later on OpenAI, and at once on Azure
    expires      every other line is answered, and the rest expire
    loses        every other line is answered, one has status 0, and the rest are in no file
    lags         its results are missing when it is first seen to have ended
    invalid      it fails validation
"""

import json
import re
import secrets
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from types import SimpleNamespace

from aiohttp import web

from tests.support.upstream import Seen, SimulatedUpstream, refusal, text_for

_ROUTE = re.compile(r"(/openai)?/v1/(files|batches|messages/batches)(?:/([^/]+))?(?:/(\w+))?")
_POISON = {"type": "invalid_request_error", "message": "Poison", "code": "poison"}


def jsonl(rows):
    return b"".join(json.dumps(row).encode() + b"\n" for row in rows)


@dataclass
class SimulatedBatch:
    id: str
    endpoint: str
    # By custom_id.
    bodies: dict
    order: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    fault: str | None = None
    status: str = "in_progress"
    created_at: float = field(default_factory=time.time)
    shown: dict = field(default_factory=dict)
    results: bytes | None = None
    is_deleted: bool = False
    succeeded: int = 0

    def lags(self):
        if does := self.fault == "lags" and self.status == "completed":
            self.fault = None
        return does

    @property
    def is_anthropic(self):
        return self.endpoint == "/v1/messages"

    def call(self, custom_id):
        http = SimpleNamespace(path=self.endpoint, raw_path=self.endpoint)
        return Seen(http, b"", self.bodies[custom_id], 0)

    @property
    def items(self):
        return [item for custom_id in self.bodies for item in self.call(custom_id).items]


class SimulatedProvider(SimulatedUpstream):
    """`calls` has only its ordinary calls."""

    def __init__(self, *details, **named):
        super().__init__(*details, **named)
        self.batches, self.files, self.batch_calls = [], {}, []
        # The inputs that it has billed, once for each time.
        self.half_price, self.full_price = [], []
        # The second has the statuses with which the next polls are refused.
        self.faults, self.poll_refusals = [], []
        self.next_fault = lambda: self.faults.pop(0) if self.faults else None
        self.holds_batches = self.loses_upload_reply = False
        self.answered_when_cancelled = self.batch_s = 0
        self.token_limit = None
        # Called with each new batch, for example to add others after it.
        self.on_create = lambda batch: None
        self.behave = self.answer_ordinary

    @property
    def batched(self):
        return [item for batch in self.batches for item in batch.items]

    def add_batch(self, endpoint, bodies, **fields):
        self.batches.append(SimulatedBatch(self._id("batch_"), endpoint, bodies, **fields))
        return self.batches[-1]

    def end_batches(self):
        """A batch that nobody looks at is billed all the same."""
        for batch in self.batches:
            if batch.status in ("in_progress", "cancelling"):
                self._end(batch)

    def _id(self, prefix):
        return f"{prefix}simulated{secrets.token_hex(6)}"

    def _answer(self, call, bill):
        if any("poison" in str(item) for item in call.items):
            return 400, {"type": "error", "error": _POISON}
        bill += call.items
        if not call.http.path.endswith("/messages"):
            return 200, call.document()
        content = [{"type": "text", "text": text_for(call.items[0])}]
        usage = {"input_tokens": 2, "output_tokens": 1}
        return 200, {"type": "message", "role": "assistant", "content": content, "usage": usage}

    async def answer_ordinary(self, call):
        status, body = self._answer(call, self.full_price)
        return None if call.body.get("stream") else web.json_response(body, status=status)

    async def _handle(self, http):
        if not (found := _ROUTE.fullmatch(http.path)):
            return await super()._handle(http)
        http = http.clone(client_max_size=2**28)
        self.batch_calls.append(http)
        azure, collection, name, action = found.groups()
        if collection == "files":
            return await self._serve_files(http, name, action)
        if name is None and http.method == "POST":
            return self._create(http, await http.json(), collection, azure)
        listed = [b for b in self.batches if b.is_anthropic == (collection != "batches")]
        listed = [batch for batch in listed if not batch.is_deleted]
        if name is None:
            after = http.query.get("after") or http.query.get("after_id")
            ids = [batch.id for batch in listed]
            rest = listed[: ids.index(after) if after else None][::-1]
            data = [self._show(each, azure) for each in rest[: min(int(http.query["limit"]), 20)]]
            return web.json_response({"data": data, "has_more": len(rest) > len(data)})
        if not (batch := next((each for each in listed if each.id == name), None)):
            return refusal(404)
        if self.poll_refusals and http.method == "GET":
            return refusal(self.poll_refusals.pop(0))
        if action == "results":
            return web.Response(body=b"" if batch.lags() else batch.results)
        if action == "cancel" and batch.status == "in_progress":
            batch.status = "cancelling"
        batch.is_deleted = http.method == "DELETE"
        return web.json_response(self._show(batch, azure))

    async def _serve_files(self, http, name, action):
        if name is None and http.method == "POST":
            form = await http.post()
            with form["file"].file as file:
                shown = self._add_file(file.read(), form["purpose"], form["file"].filename)
            shown["form"] = {name: value for name, value in form.items() if name != "file"}
            if self.loses_upload_reply:
                self.loses_upload_reply = False
                http.transport.abort()
            return web.json_response(shown)
        if name is None:
            return web.json_response({"data": [shown for shown, _ in self.files.values()]})
        if name not in self.files:
            return refusal(404)
        shown, content = self.files.pop(name) if http.method == "DELETE" else self.files[name]
        return web.Response(body=content) if action else web.json_response(shown)

    def _add_file(self, content, purpose, filename="results.jsonl"):
        shown = {"id": self._id("file-"), "purpose": purpose, "filename": filename}
        self.files[shown["id"]] = shown, content
        return shown

    def _create(self, http, order, collection, azure):
        if collection == "batches":
            rows = list(map(json.loads, self.files[order["input_file_id"]][1].splitlines()))
            endpoint, bodies = rows[0]["url"], {row["custom_id"]: row["body"] for row in rows}
            assert len({body["model"] for body in bodies.values()}) == 1
        else:
            assert "anthropic-version" in http.headers
            rows, endpoint = order.pop("requests"), "/v1/messages"
            bodies = {row["custom_id"]: row["params"] for row in rows}
        assert len(bodies) == len(rows)
        assert all(re.fullmatch(r"[\w-]{1,64}", custom_id) for custom_id in bodies)
        too_large = self.token_limit and len(json.dumps([*bodies.values()])) > 4 * self.token_limit
        fault = "queue_full" if too_large else self.next_fault()
        if status := {"busy": 429, "bad_key": 401, "refused": 404}.get(fault):
            return refusal(status)
        if fault == "queue_full" and azure:
            return refusal(400, self._full_message(), "token_limit_exceeded")
        if fault in ("lost_reply", "lost_create"):
            http.transport.abort()
        if fault == "lost_create":
            return refusal(500)
        batch = self.add_batch(endpoint, bodies, order=order, headers=http.headers, fault=fault)
        self.on_create(batch)
        return web.json_response({"id": batch.id})

    def _full_message(self):
        limit = self.token_limit or 2_000_000
        return f"Enqueued token limit reached in organization org-private. Limit: {limit:,} tokens."

    def _show(self, batch, azure):
        is_due = not self.holds_batches and time.time() >= batch.created_at + self.batch_s
        if batch.status == "cancelling" or (batch.status == "in_progress" and is_due):
            self._end(batch)
        date = datetime.fromtimestamp(batch.created_at, UTC).isoformat()
        if batch.is_anthropic:
            status = "in_progress" if batch.status == "in_progress" else "ended"
            counts = {
                "processing": len(batch.bodies) - batch.succeeded,
                "succeeded": batch.succeeded,
            }
            shown = {"processing_status": status, "request_counts": counts, "created_at": date}
            return {"id": batch.id, "results_url": "/elsewhere", **shown}
        shown = {"id": batch.id, "status": batch.status, "created_at": int(batch.created_at)}
        if azure:
            shown |= {"status": batch.status.title(), "created_at": date, "output_file_id": ""}
        shown["request_counts"] = {"completed": batch.succeeded}
        return batch.order | shown | ({} if batch.lags() else batch.shown)

    def _end(self, batch):
        ids, is_cancelled = list(batch.bodies), batch.status == "cancelling"
        if batch.fault in ("queue_full", "invalid") and not batch.is_anthropic:
            code = "token_limit_exceeded" if batch.fault == "queue_full" else "invalid_request"
            batch.shown["errors"] = {"data": [{"code": code, "message": self._full_message()}]}
            batch.status = "failed"
            return
        if "unreadable" in batch.items:
            line = batch.items.index("unreadable") + 1
            batch.shown["errors"] = {"data": [{"code": "invalid_json_line", "line": line}]}
            batch.status = "failed"
            return
        run = ids[::2] if batch.fault in ("expires", "loses") else ids
        run = ids[: self.answered_when_cancelled] if is_cancelled else run
        results = {x: self._answer(batch.call(x), self.half_price) for x in reversed(run)}
        rest = [custom_id for custom_id in ids if custom_id not in results]
        if batch.fault == "loses":
            results, rest = results | dict.fromkeys(rest[:1], (0, {})), []
        batch.succeeded = sum(status == 200 for status, _ in results.values())
        has_expired = batch.fault == "expires"
        batch.status = "cancelled" if is_cancelled else "expired" if has_expired else "completed"
        (self._write_anthropic if batch.is_anthropic else self._write_openai)(batch, results, rest)

    def _write_openai(self, batch, results, unanswered):
        expired = {"response": None, "error": {"code": "batch_expired"}}
        good, bad = [], [{"custom_id": custom_id, **expired} for custom_id in unanswered]
        for custom_id, (status, body) in results.items():
            response = {"status_code": status, "request_id": self._id("req_"), "body": body}
            (good if status == 200 else bad).append({"custom_id": custom_id, "response": response})
        for name, rows in (("output_file_id", good), ("error_file_id", bad)):
            if rows:
                batch.shown[name] = self._add_file(jsonl(rows), "batch_output")["id"]

    def _write_anthropic(self, batch, results, unanswered):
        rows = {custom_id: {"type": "expired"} for custom_id in unanswered}
        for custom_id, (status, body) in results.items():
            good, bad = {"type": "succeeded", "message": body}, {"type": "errored", "error": body}
            rows[custom_id] = good if status == 200 else bad
        batch.results = jsonl({"custom_id": x, "result": result} for x, result in rows.items())
