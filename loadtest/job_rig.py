"""What the runs of jobs share: a store of either kind, input lines, and a check of the results."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import orjson
import psutil
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from loadtest.load import RunError
from loadtest.processes import Server
from tests.support.postgres import PostgresServer, programs_folder

STORES = ("sqlite", "postgres")
ENDED = ("completed", "failed", "expired", "cancelled")


@dataclass
class JobStore:
    location: str
    server: PostgresServer | None = None

    def cpu_s(self) -> float:
        """Of its server, if it has one."""
        if not self.server:
            return 0
        pid = int((self.server.folder / "data" / "postmaster.pid").read_text().split()[0])
        parent = psutil.Process(pid)
        return sum(sum(each.cpu_times()[:4]) for each in (parent, *parent.children()))


@contextmanager
def job_store(kind: str, folder: Path) -> Iterator[JobStore]:
    """An empty one, which syncs to disk as in production."""
    if kind == "sqlite":
        # Not in the system's temporary folder, which may be in memory.
        own = mkdtemp(dir=folder)
        try:
            yield JobStore(f"{own}/jobs.db")
        finally:
            shutil.rmtree(own)
        return
    try:
        programs_folder()
    except RuntimeError as error:
        raise RunError(str(error)) from None
    with PostgresServer(fsync=True) as server:
        yield JobStore(server.new_database(), server)


def sdk(gateway: Server) -> AsyncOpenAI:
    """It never retries, so no failure is hidden."""
    return AsyncOpenAI(
        base_url=f"{gateway.url}/v1",
        api_key="sk-loadtest",
        max_retries=0,
        http_client=DefaultAsyncHttpxClient(trust_env=False),
    )


def input_line(custom_id: str, endpoint: str, body: Mapping[str, Any]) -> bytes:
    line = {"custom_id": custom_id, "method": "POST", "url": endpoint, "body": body}
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)


def check_results(
    custom_ids: Iterable[str], rows: Iterable[bytes], is_answer: Callable[[str, Any], bool]
) -> Counter[str]:
    """Counts the lines that are right, wrong, failed, missing, repeated or unknown."""
    is_seen, verdicts = dict.fromkeys(custom_ids, False), Counter[str]()
    for row in map(orjson.loads, rows):
        custom_id, response = row["custom_id"], row["response"]
        if custom_id not in is_seen:
            verdicts["unknown"] += 1
            continue
        if is_seen[custom_id]:
            verdicts["repeated"] += 1
        elif not response or response["status_code"] != 200:
            verdicts["failed"] += 1
        else:
            verdicts["right" if is_answer(custom_id, response["body"]) else "wrong"] += 1
        is_seen[custom_id] = True
    return verdicts + Counter(missing=sum(not each for each in is_seen.values()))
