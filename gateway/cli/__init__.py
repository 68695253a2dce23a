"""The `batchgate` command: serve, check, keygen and compare."""

from gateway.cli.commands import main

__all__ = ["main"]
