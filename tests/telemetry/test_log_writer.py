"""Logging to a pipe that nobody reads."""

import asyncio
import json
import os
import subprocess
import sys

from gateway.telemetry.log_writer import LogWriter

FLOOD = """
import logging, sys, structlog
from gateway.telemetry.logs import configure_logs, dropped_lines

configure_logs("error", "json")
for _ in range(3000):
    structlog.get_logger().error("ours", padding="x" * 1000)
logging.getLogger("library").error("theirs")
print(dropped_lines(), flush=True)
sys.stdin.read()
"""


def flood():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", FLOOD], **pipes)


def test_a_process_exits_though_its_log_is_never_read():
    with flood() as child:
        child.stdin.close()
        assert child.wait(30) == 0


def test_every_line_is_written_or_counted():
    with flood() as child:
        dropped, written, reported = int(child.stdout.readline()), 0, 0
        while written + reported < 3001:
            line = json.loads(child.stderr.readline())
            reported += line.get("lines", 0)
            written += line["event"] != "logs_dropped"
        assert reported == dropped > 0 and written + reported == 3001


async def test_lines_for_a_closed_pipe_are_counted():
    reading, writing = os.pipe()
    os.close(reading)
    writer = LogWriter(writing, str)
    writer.write("one\ntwo\n")
    await asyncio.to_thread(writer.finish)
    os.close(writing)
    assert writer.dropped == 2
