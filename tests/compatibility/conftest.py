import os
import runpy
import sys
from typing import NamedTuple

import pytest


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def batchgate(monkeypatch, capsys):
    """Runs `python -m gateway` in this process, which saves a second of imports each time."""
    for name in [name for name in os.environ if name.startswith("BATCHGATE_")]:
        monkeypatch.delenv(name)

    def run(*words, **variables):
        status = 0
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["batchgate", *map(str, words)])
            for name, value in variables.items():
                patch.setenv(name, str(value))
            try:
                runpy.run_module("gateway", run_name="__main__")
            except SystemExit as ending:
                status = ending.code
        return Finished(status, *capsys.readouterr())

    return run
