"""`make fuzz`: each of the gateway's own parsers under atheris, one at a time."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.fuzz.targets import TARGETS

OUTPUT = Path(".scratch/fuzz")


def fuzz(name, seconds):
    """Whether it found nothing."""
    folder = OUTPUT / name
    folder.mkdir(parents=True, exist_ok=True)
    for old in [*folder.glob("failed-*"), *folder.glob("why-*")]:
        old.unlink()
    log = folder / "log"
    with log.open("wb") as output:
        command = [sys.executable, "-m", "tests.fuzz.worker", name, folder, str(seconds)]
        subprocess.run(command, stdout=output, stderr=output, check=False)
    done = re.search(rb"^Done (\d+) runs", log.read_bytes(), re.MULTILINE)
    print(f"{name}: {int(done[1]):,} inputs" if done else f"{name}: did not finish, see {log}")
    failures = sorted(folder.glob("failed-*"))
    for failure in failures:
        print(f"  {failure}")
    sys.stdout.flush()
    return bool(done) and not failures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--only", metavar="NAME,...", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=45, help="for each (default: %(default)s)")
    options = parser.parse_args()
    names = options.only.split(",") if options.only else list(TARGETS)
    if unknown := [name for name in names if name not in TARGETS]:
        parser.error(f"--only: no such target: {', '.join(unknown)}")
    if not 1 <= options.seconds <= 3600:
        parser.error("--seconds: must be from 1 to 3600")
    os.nice(10)
    results = [fuzz(name, options.seconds) for name in names]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
