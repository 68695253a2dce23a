"""One server process on loopback: start it, measure it, signal it, stop it."""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

import psutil

from loadtest.client import HOST, fetch, get
from loadtest.load import RunError

ROOT = Path(__file__).resolve().parent.parent
START_TIMEOUT_S = 120

_handed_out: set[int] = set()


def free_port() -> int:
    while True:
        with socket.create_server((HOST, 0)) as probe:
            port = probe.getsockname()[1]
        if port not in _handed_out:
            _handed_out.add(port)
            return port


def is_taken(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return True
    return False


def _inherited_environment() -> dict[str, str]:
    """Without the user's own settings, exporters and proxies, which would change the run."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("BATCHGATE_", "OTEL_")) and not name.upper().endswith("_PROXY")
    }


class Server:
    """It is ready when its port accepts a connection."""

    _process: subprocess.Popen[bytes] | None = None

    def __init__(
        self,
        command: Sequence[object],
        port: int,
        log: Path,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.port, self.log = port, log
        self.url = f"http://{HOST}:{port}"
        self._command = [str(word) for word in command]
        self._environment = {**_inherited_environment(), **(environment or {})}

    async def start(self) -> None:
        with self.log.open("ab") as log:
            # A group of its own: Ctrl-C reaches only the run, and a signal reaches all workers.
            self._process = subprocess.Popen(  # noqa: ASYNC220
                self._command,
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline_s = monotonic() + START_TIMEOUT_S
        while not await self.is_ready():
            if self.exit_status is not None or monotonic() > deadline_s:
                ending = self.log.read_text(errors="replace")[-1500:]
                raise RunError(f"{self.log.stem} did not start. {self.log} ends:\n{ending}")
            await asyncio.sleep(0.05)

    async def is_ready(self) -> bool:
        try:
            _, writer = await asyncio.open_connection(HOST, self.port)
        except OSError:
            return False
        writer.close()
        return True

    @property
    def exit_status(self) -> int | None:
        return self._process.poll() if self._process else None

    def send_signal(self, number: signal.Signals) -> None:
        if self._process and self.exit_status is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        if self._process:
            self._process.wait()

    def _process_tree(self) -> list[psutil.Process]:
        if self._process is None or self.exit_status is not None:
            raise RunError(f"{self.log.stem} is not running: see {self.log}")
        parent = psutil.Process(self._process.pid)
        return [parent, *parent.children(recursive=True)]

    def cpu_s(self) -> float:
        """User and system time so far, workers included."""
        return sum(sum(process.cpu_times()[:2]) for process in self._process_tree())

    def local_ports(self) -> set[int]:
        return {link.laddr.port for link in self._process_tree()[0].net_connections("tcp")}

    def memory_mb(self) -> float:
        return sum(process.memory_info().rss for process in self._process_tree()) / 1e6

    def peak_memory_mb(self) -> float | None:
        """The most that was ever resident, in the gateway's MB of 2**20 bytes. Only Linux tells."""
        if not psutil.LINUX:
            return None
        status = Path(f"/proc/{self._process_tree()[0].pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


class Gateway(Server):
    admin_port: int

    async def is_ready(self) -> bool:
        try:
            return (await fetch(self.admin_port, get("/readyz"), timeout_s=2)).status == 200
        except OSError:
            return False
