"""One target under atheris: python -m tests.fuzz.worker NAME FOLDER SECONDS."""

import re
import sys
import traceback
from pathlib import Path
from time import process_time

import atheris

with atheris.instrument_imports(include=["gateway"]):
    from tests.fuzz.target import random_for
    from tests.fuzz.targets import TARGETS

MAX_INPUT_BYTES = 4096
HUNG_S = 20
# Eight times the bytes take 8 times as long if the work is linear, and 64 if it is quadratic.
GROWN_BYTES = (2**14, 2**17)
MAX_SLOWDOWN = 24
# Below this, a slowdown is noise.
MIN_SLOW_S = 0.05
GROWING_SHARE = 0.3


class Worker:
    """Goes on after a failure, and keeps the shortest input for each line that raises."""

    def __init__(self, check, folder):
        self._check, self._folder = check, folder
        self._shortest = {}
        self._started_s, self._growing_s = process_time(), 0.0

    def try_input(self, data):
        self._timed(data)
        if len(data) > 1 and self._growing_s < GROWING_SHARE * (process_time() - self._started_s):
            start_s = process_time()
            self._grow(data)
            self._nest(data)
            self._growing_s += process_time() - start_s

    def _grow(self, data):
        """Repeat a part of the input, and see how the time grows."""
        rng = random_for(data)
        start = rng.randrange(1, len(data))
        part = data[start : start + rng.choice((1, 2, rng.randint(1, 16), rng.randint(1, 200)))]
        small, large = (
            data[:start] + part * (size // len(part)) + data[start:] for size in GROWN_BYTES
        )
        if all(
            self._timed(large) > max(MIN_SLOW_S, MAX_SLOWDOWN * self._timed(small))
            for _ in range(2)
        ):
            self._keep("slow", large, f"The time is not linear in the repeats of {part!r}.\n")

    def _nest(self, data):
        """Bury a number in objects, about as deep as a decoder goes, which mutation never does."""
        rng = random_for(data)
        if numbers := list(re.finditer(rb"(?<=:) ?\d+", data)):
            start, end = rng.choice(numbers).span()
            depth = sys.getrecursionlimit() - rng.choice((300, rng.randrange(40)))
            self._timed(data[:start] + b'{"a":' * depth + b"1" + b"}" * depth + data[end:])

    def _timed(self, data):
        start_s = process_time()
        try:
            self._check(data)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            name = f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
            self._keep(name, data, traceback.format_exc(limit=-6))
            return 0.0
        return process_time() - start_s

    def _keep(self, name, data, why):
        if len(data) < self._shortest.get(name, sys.maxsize):
            self._shortest[name] = len(data)
            (self._folder / f"failed-{name}").write_bytes(data)
            (self._folder / f"why-{name}.txt").write_text(why)


def main():
    name, folder, seconds = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    check, seeds = TARGETS[name]
    corpus = folder / "corpus"
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    words = {word for seed in seeds for word in re.findall(rb'"\w+":|\\u\w{4}', seed)}
    words |= {b"null", b"true", b"[]", b"{}", b'""', b"-1", b"1e308", b"9" * 20, b"\r\n", b"\n\n"}
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in sorted(words))
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    options = {
        "max_total_time": seconds,
        "max_len": MAX_INPUT_BYTES,
        "timeout": HUNG_S,
        "dict": folder / "words",
        "artifact_prefix": folder / "failed-",
    }
    arguments = [sys.argv[0], str(corpus), *(f"-{key}={value}" for key, value in options.items())]
    atheris.Setup(arguments, Worker(check, folder).try_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
