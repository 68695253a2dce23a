"""What the real command writes to stderr."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

from aiohttp import web

from gateway.telemetry.logs import Throttle
from tests.support.replica import embed_all, inputs
from tests.support.upstream import refusal, text_for
from tests.support.watching import Collector, fetch, running

PROJECT = Path(__file__).parents[2]
IN_PAIRS = {
    "BATCHGATE_LOG_LEVEL": "debug",
    "BATCHGATE_ADAPTIVE": "false",
    "BATCHGATE_MAX_WAIT_MS": "25000",
    "BATCHGATE_MAX_BATCH_SIZE": "2",
}


async def test_lines_carry_the_ids_that_the_caller_has(http, upstream, tmp_path):
    async with running(http, upstream, tmp_path / "log", **IN_PAIRS) as gateway:
        reply, _ = await asyncio.gather(
            gateway.embed("a", headers={"X-Request-Id": "mine-1"}),
            gateway.embed("b", headers={"X-Request-Id": "not usable"}),
        )
        await gateway.stop()
    assert all({"event", "level", "timestamp"} <= line.keys() for line in gateway.events())
    requests, [call] = gateway.events("request"), gateway.events("call")
    [made] = {line["request_id"] for line in requests} - {"mine-1"}
    assert re.fullmatch(r"[0-9a-f]{16}", made)
    batch_ids = [line["batch_id"] for line in (*requests, call)]
    assert batch_ids == [reply.headers["X-Batchgate-Batch-Id"]] * 3


async def test_no_prompt_answer_or_key_is_logged_or_shown(http, upstream, tmp_path):
    async def behave(call):
        if "SECRET refused" in call.items:
            return refusal(400, f"cannot take {call.items} for {call.http.headers}")
        if "SECRET garbled" in call.items:
            return web.json_response({"data": call.items})
        if "SECRET dropped" in call.items:
            call.http.transport.write(b"SECRET is no status line\r\n\r\n")
        return None

    upstream.behave = behave
    async with Collector() as collector:
        variables = IN_PAIRS | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        variables |= {"OTEL_EXPORTER_OTLP_HEADERS": "Authorization: Bearer SECRET"}
        async with running(http, upstream, tmp_path / "log", **variables) as gateway:
            for fate in ("answered", "refused", "garbled", "dropped"):
                texts = (f"SECRET {fate}", "SECRET too")
                await asyncio.gather(*(gateway.embed(x, key="sk-SECRET") for x in texts))
            await gateway.chat("SECRET", {"stream": True}, key="sk-SECRET")
            await gateway.send("/v1/SECRET?key=SECRET", b'{"SECRET', priority="SECRET")
            await embed_all(gateway, inputs(2), {"user": "SECRET"}, headers={"X-Own": "SECRET"})
            reader, writer = await asyncio.open_connection(*gateway.url[7:].split(":"))
            writer.write(b"GET / HTTP/1.1\r\nAuthorization Bearer SECRET\r\n\r\n")
            assert b" 400 " in await reader.readline()
            writer.close()
            shown = await fetch(gateway, "/metrics") + await fetch(gateway, "/stats")
            await gateway.stop()
    events = {line["event"] for line in gateway.events()}
    assert {"merged_call_refused", "unsplittable_reply", "call_failed", "request"} <= events
    assert "an OTEL_*_HEADERS variable is malformed" in events
    for text in (gateway.log.read_text(), shown):
        assert "secret" not in text.lower() and text_for("SECRET") not in text


LIBRARY = """
import logging, warnings
from gateway.telemetry.logs import configure_logs

configure_logs("debug", "json")
library = logging.getLogger("library")
library.debug("sending SECRET")
for _ in range(3):
    library.warning("it is %s\\n<Request SECRET>", "slow")
warnings.warn("it is old")
try:
    int("SECRET")
except ValueError:
    library.exception("it broke")
"""


def test_a_librarys_warnings_come_as_json_without_what_they_quote():
    done = subprocess.run([sys.executable, "-c", LIBRARY], capture_output=True, text=True)
    slow, old, broke = map(json.loads, done.stderr.splitlines())
    assert (slow["event"], slow["logger"], slow["level"]) == ("it is slow", "library", "warning")
    assert "it is old" in old["event"]
    assert (broke["exception"], broke["where"]) == ("ValueError", ["<string>:12 <module>"])
    assert "SECRET" not in done.stderr


def test_a_place_speaks_once_a_minute_and_says_what_was_held_back():
    throttle, here, there = Throttle(), ("a.py", 1, ""), ("a.py", 2, "")
    assert [throttle.admit(here, at_s) for at_s in (0, 1, 59, 60, 61)] == [0, None, None, 2, None]
    assert throttle.admit(there, 61) == 0


def test_the_manual_lists_every_event():
    source = "".join(path.read_text() for path in (PROJECT / "gateway").rglob("*.py"))
    logged = re.findall(r'\b(?:log\.\w+|report)\(\s*"(\w+)"', source)
    table = (PROJECT / "docs" / "observability.md").read_text().partition("| Event |")[2]
    cells = re.findall(r"^\| (.*?) \|", table, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == set(logged)
