"""Runs the benchmark's rows, each on servers of its own."""

import argparse
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from loadtest.bench import (
    adaptive,
    audits,
    composite,
    generated,
    jobs,
    limited,
    model,
    no_gain,
    overhead,
    peers,
    pool,
    quiet_sidecar,
    reindex,
    report,
    scale,
)
from loadtest.bench.row import Result, RunLength
from loadtest.command import Figure, run, show
from loadtest.load import RunError
from loadtest.revisions import Checkout, unpack
from loadtest.rig import OUTPUT, Rig

# A row's docstring is its title.
ROWS: dict[str, Callable[[Rig, RunLength], Awaitable[Result]]] = {
    "cpu": overhead.cpu,
    "redis-cpu": overhead.redis_cost,
    "redis-lone": quiet_sidecar.redis_lone,
    "lone": overhead.lone,
    "limit": limited.configured,
    "limit-learned": limited.learned,
    "sidecars": limited.sidecars,
    "serial": adaptive.serial,
    "unlimited": adaptive.unlimited,
    "no-gain": no_gain.no_gain,
    "generated": generated.first_come,
    "generated-shared": generated.shared,
    "model": model.throughput,
    "model-fleet": model.fleet,
    "batch-size": model.batch_size,
    "grouping": model.grouping,
    "reindex": reindex.reindex,
    "pool": pool.pool,
    "composite-long": composite.long_answers,
    "composite-short": composite.short_answers,
    "composite-template": composite.template,
    "composite-garbled": composite.garbled,
    "audits": audits.audits,
    "job-file": jobs.file_on_sqlite,
    "job-file-postgres": jobs.file_on_postgres,
    "job-model": jobs.embedding_job,
    "scale": scale.scale,
    "memory": overhead.memory,
    "peers": peers.peers,
}


async def bench(
    names: list[str], length: RunLength, folder: Path, baseline: Checkout | None
) -> bool:
    rows = ROWS | {"cpu": partial(overhead.cpu, baseline=baseline)}
    missed, start_s = [], monotonic()
    for name in names:
        title = ROWS[name].__doc__ or name
        print(f"\n[{monotonic() - start_s:3.0f} s] {name}: {title}")
        try:
            with Rig.named(f"bench-{name}") as rig:
                result = await rows[name](rig, length)
        except (RunError, OSError) as error:
            result = Result([Figure("could not be measured", str(error) or repr(error), met=False)])
        if not show(result.figures):
            missed.append(name)
        report.record(folder, name, title, result, length.quick)
    verdict = f"Missed: {', '.join(missed)}" if missed else "No target missed"
    print(f"\n{verdict}. {monotonic() - start_s:.0f} s. Table, JSON and charts: {folder}")
    return not missed


def _row_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in ROWS:
            raise argparse.ArgumentTypeError(f"no row {name!r}; choose from {', '.join(ROWS)}")
    return names


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m loadtest.bench",
        description="Measures every speed and memory target beside its baseline.",
        epilog="rows:\n" + "\n".join(f"  {name:18} {row.__doc__}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--only", type=_row_names, metavar="NAME,...", help="run these rows")
    parser.add_argument("--quick", action="store_true", help="shorter runs and rougher figures")
    parser.add_argument("--output", type=Path, default=OUTPUT / "bench", metavar="FOLDER")
    parser.add_argument(
        "--baseline",
        metavar="REV",
        help="in the cpu row, also run this commit's gateway, and allow "
        f"{overhead.BASELINE_LIMIT:g} times its CPU per request",
    )
    options = parser.parse_args()
    names, revision = options.only or list(ROWS), options.baseline
    if revision is not None and "cpu" not in names:
        parser.error("--baseline applies only to the cpu row: add cpu to --only")
    with TemporaryDirectory(prefix="batchgate-baseline-") as folder:

        def prepare() -> Awaitable[bool]:
            baseline = None if revision is None else unpack(revision, Path(folder))
            return bench(names, RunLength(options.quick), options.output, baseline)

        run(prepare)


if __name__ == "__main__":
    main()
