"""The rows for jobs: what a large file costs, and how fast lines run on the demo's real model."""

import asyncio
import base64
import itertools
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from loadtest import real_model
from loadtest.bench.row import Panel, Result, RunLength, at_most
from loadtest.client import Client
from loadtest.command import Figure
from loadtest.job_rig import ENDED, check_results, input_line, job_store, sdk
from loadtest.load import RunError, Tally, ask
from loadtest.processes import Gateway
from loadtest.questions import EMBEDDINGS_PATH, MODEL, Workload
from loadtest.rig import Rig
from loadtest.simulated import answers
from tests.support.batch_api import SimulatedProvider
from tests.support.upstream import packed_vector_of

FILE_LINES, LINE_BYTES = 50_000, 4000
# Small settings, so that the bound is below the file's size.
MEMORY_SETTINGS = {"MAX_QUEUED_MB": 16, "MAX_BODY_MB": 16}
MAX_MEMORY_MB = 128 + 4 * 16
MODEL_LINES, HAND_MADE = 1024, ((2, 16), (1, 32))
_MAX_RUN_S, _POLL_S = 900, 0.1


def _line(custom_id: str, text: str, model: str = MODEL) -> bytes:
    body = {"model": model, "input": text, "encoding_format": "base64"}
    return input_line(custom_id, EMBEDDINGS_PATH, body)


async def _run_file(gateway: Gateway, source: Path, output: Path) -> float:
    """Uploads, runs and downloads it with the official SDK. Returns the seconds."""
    async with sdk(gateway) as client, asyncio.timeout(_MAX_RUN_S):
        start_s = monotonic()
        with source.open("rb") as stream:
            file = await client.files.create(file=stream, purpose="batch")
        batch = await client.batches.create(
            input_file_id=file.id, endpoint=EMBEDDINGS_PATH, completion_window="24h"
        )
        while batch.status not in ENDED:
            await asyncio.sleep(_POLL_S)
            batch = await client.batches.retrieve(batch.id)
        if not batch.output_file_id:
            raise RunError(f"the batch is {batch.status}, with no output: {batch.errors}")
        async with client.files.with_streaming_response.content(batch.output_file_id) as download:
            await download.stream_to_file(output)
        return monotonic() - start_s


def _require_right(output: Path, ids: Iterable[str], is_vector: Callable[[str, str], bool]) -> None:
    def is_answer(custom_id: str, body: Any) -> bool:
        return len(body["data"]) == 1 and is_vector(custom_id, body["data"][0]["embedding"])

    with output.open("rb") as rows:
        verdicts = check_results(ids, rows, is_answer)
    if set(verdicts) != {"right"}:
        raise RunError(f"the results are not all right: {dict(verdicts)}")


class _Cost(NamedTuple):
    cpu_us: float
    elapsed_us: float
    peak_mb: float | None
    output_mb: float


def _long_text(custom_id: str) -> str:
    return custom_id.ljust(LINE_BYTES - len(_line(custom_id, "")), "x")


@asynccontextmanager
async def _way_out(
    rig: Rig, way: str
) -> AsyncIterator[tuple[Any, dict[str, str], Callable[[str], str]]]:
    """A simulated upstream, the gateway's settings for it, and its vector for a text."""
    if way == "queue":
        upstream = await rig.simulated()
        yield upstream, {}, lambda text: answers.packed(text, answers.DIMENSIONS)
        upstream.kill()
        return
    async with SimulatedProvider() as provider:
        settings = {"UPSTREAM_KIND": "openai", "UPSTREAM_API_KEY": "simulated"}
        yield provider, settings, packed_vector_of
        if provider.calls:
            raise RunError("some lines did not go through the provider's Batch API")


async def _file_cost(rig: Rig, folder: Path, store_kind: str, way: str, lines: int) -> _Cost:
    """On a new gateway and an empty store, which a first small batch has warmed up."""
    source, output = folder / "input.jsonl", folder / "output.jsonl"
    with job_store(store_kind, folder) as store:
        async with _way_out(rig, way) as (upstream, settings, vector):
            gateway = await rig.gateway(
                upstream, JOB_STORE=store.location, **MEMORY_SETTINGS, **settings
            )
            for count in (100, lines):
                ids = [f"line-{count}-{number}" for number in range(count)]
                with source.open("wb") as stream:
                    stream.writelines(_line(each, _long_text(each)) for each in ids)
                before_s = gateway.cpu_s() + store.cpu_s()
                elapsed_s = await _run_file(gateway, source, output)
            cpu_s, peak_mb = gateway.cpu_s() + store.cpu_s() - before_s, gateway.peak_memory_mb()
            gateway.kill()
    _require_right(output, ids, lambda custom_id, got: got == vector(_long_text(custom_id)))
    return _Cost(1e6 * cpu_s / lines, 1e6 * elapsed_s / lines, peak_mb, output.stat().st_size / 1e6)


async def file_on_sqlite(rig: Rig, length: RunLength) -> Result:
    """A 200 MB file of 50,000 lines, uploaded, run and downloaded: SQLite, simulated upstreams"""
    return await _large_file(rig, length, "sqlite")


async def file_on_postgres(rig: Rig, length: RunLength) -> Result:
    """A 200 MB file of 50,000 lines, uploaded, run and downloaded: PostgreSQL, simulated"""
    return await _large_file(rig, length, "postgres")


async def _large_file(rig: Rig, length: RunLength, store: str) -> Result:
    figures, lines = [], FILE_LINES // (5 if length.quick else 1)
    for way in ("queue", "provider"):
        with TemporaryDirectory(dir=rig.folder) as folder:
            # The short run comes before and after the long one, in case the machine's speed drifts.
            before, large, after = [
                await _file_cost(rig, Path(folder), store, way, count)
                for count in (lines // 10, lines, lines // 10)
            ]
        name, small_us = f"through the {way}", (before.cpu_us + after.cpu_us) / 2
        detail = f"times that with {lines // 10:,} ({large.cpu_us:.0f} and {small_us:.0f} µs)"
        small_elapsed_us = (before.elapsed_us + after.elapsed_us) / 2
        figures += [
            at_most(f"{name}: CPU a line with {lines:,}", large.cpu_us / small_us, 1.3, detail),
            Figure(
                f"{name}: time",
                f"{large.elapsed_us * lines / 1e6:.0f} s for {lines * LINE_BYTES / 1e6:.0f} MB in "
                f"and {large.output_mb:.0f} MB out, which is "
                f"{large.elapsed_us / small_elapsed_us:.2f} times as long a line",
            ),
        ]
        if peak_mb := large.peak_mb:
            value, target = f"{peak_mb:.0f} MB", f"under {MAX_MEMORY_MB}"
            figures.append(Figure(f"{name}: peak memory", value, target, peak_mb < MAX_MEMORY_MB))
    return Result(figures)


async def _by_hand(port: int, workload: Workload, callers: int, calls: int) -> float:
    """Returns the seconds."""
    client, questions = Client(port), iter(list(itertools.islice(workload, calls)))
    tally, start_s = Tally(), monotonic()

    async def call() -> None:
        tally.samples.extend([await ask(client, each, _MAX_RUN_S) for each in questions])

    await asyncio.gather(*(call() for _ in range(callers)))
    client.hang_up()
    tally.all_served()
    return monotonic() - start_s


async def embedding_job(rig: Rig, length: RunLength) -> Result:
    """A batch of embeddings against hand-made batches: the real model, SQLite, MAX_IN_FLIGHT=2"""
    model = await rig.model_server(*real_model.download())
    reference = await real_model.reference_vectors(model.port, real_model.passages(MODEL_LINES))
    texts = {str(number): text for number, text in enumerate(reference)}

    def is_vector(custom_id: str, packed: str) -> bool:
        got = np.frombuffer(base64.b64decode(packed), "<f4")
        return real_model.Vectors(got) == real_model.Vectors(reference[texts[custom_id]])

    job_s, by_hand_s, calls = 0.0, dict.fromkeys(HAND_MADE, 0.0), 0
    with job_store("sqlite", rig.folder) as store, TemporaryDirectory(dir=rig.folder) as folder:
        source, output = Path(folder) / "input.jsonl", Path(folder) / "output.jsonl"
        with source.open("wb") as stream:
            stream.writelines(_line(*each, real_model.MODEL) for each in texts.items())
        gateway = await rig.gateway(model, JOB_STORE=store.location, MAX_IN_FLIGHT=2)
        for _ in (rounds := length.rounds(3)):
            before = await model.counts()
            job_s += await _run_file(gateway, source, output)
            calls += (await model.counts() - before)["calls"]
            _require_right(output, texts, is_vector)
            for callers, items in HAND_MADE:
                workload = real_model.workload(reference, items)
                seconds = await _by_hand(model.port, workload, callers, len(texts) // items)
                by_hand_s[callers, items] += seconds
        gateway.kill()
    lines = len(rounds) * len(texts)
    rates = {
        f"by hand, {callers} of {items}": len(rounds) * (len(texts) // items * items) / seconds
        for (callers, items), seconds in by_hand_s.items()
    }
    ours, best = lines / job_s, max(rates.values())
    figures = [
        Figure(
            "throughput, from upload to download",
            f"{ours / best:.0%} of hand-made batches ({ours:.0f} and {best:.0f} items/s)",
            "at least 80%",
            ours >= 0.8 * best,
        ),
        Figure("lines in a call", f"{lines / calls:.0f}"),
    ]
    bars = [("job", ours), *rates.items()]
    return Result(figures, [Panel("all-MiniLM-L6-v2", "", "items/s", {"": bars})])
