"""A real PostgreSQL server on loopback. TEST_POSTGRES_BIN may name the folder of its programs."""

import asyncio
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.valkey import free_port

# PostgreSQL refuses to run as root.
_USER = "nobody" if os.geteuid() == 0 else None


def programs_folder():
    if chosen := os.environ.get("TEST_POSTGRES_BIN"):
        return Path(chosen)
    if found := shutil.which("postgres"):
        return Path(found).resolve().parent
    # Debian keeps them off the PATH.
    if installed := sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres")):
        return installed[-1].parent
    raise RuntimeError("PostgreSQL is not installed: install it, or set TEST_POSTGRES_BIN")


class PostgresServer:
    """Use it in `with`. Its data is in a temporary folder, which is removed at the end."""

    def __init__(self, *, fsync=False):
        self.port, self._fsync, self._numbers = free_port(), fsync, itertools.count()
        self._reused = None

    def __enter__(self):
        self._programs, self.folder = programs_folder(), Path(tempfile.mkdtemp(prefix="postgres-"))
        if _USER:
            shutil.chown(self.folder, _USER)
        self._run("initdb", "-D", "data", "-U", "batchgate", "-A", "trust", "-E", "UTF8", "-N")
        self.start()
        return self

    def __exit__(self, *_):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments, given=b""):
        command = [self._programs / program, *arguments]
        environ = {"PATH": os.defpath, "LC_ALL": "C"}
        done = subprocess.run(
            command, cwd=self.folder, user=_USER, env=environ, input=given, capture_output=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self):
        """Also after `crash`, with the same data. Returns when it takes connections."""
        options = f"-p {self.port} -h 127.0.0.1 -c unix_socket_directories= -c fsync={self._fsync}"
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def crash(self):
        """Ends it with no checkpoint, so the next start has to recover."""
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    async def restart(self, down_s=0):
        await asyncio.to_thread(self.crash)
        await asyncio.sleep(down_s)
        await asyncio.to_thread(self.start)

    def new_database(self):
        """Returns its URL."""
        name = f"jobs_{next(self._numbers)}"
        self._run("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "batchgate", name)
        return f"postgresql://batchgate@127.0.0.1:{self.port}/{name}"

    def emptied_database(self):
        """The same one each time, since a hundred take minutes to delete. Returns its URL."""
        self._reused = self._reused or self.new_database()
        others = "FROM pg_stat_activity WHERE application_name = 'batchgate'"
        sql = f"SELECT pg_terminate_backend(pid) {others}; DROP SCHEMA IF EXISTS batchgate CASCADE;"
        self.restore(self._reused, sql.encode())
        return self._reused

    def dump(self, url):
        return self._run("pg_dump", "--no-owner", url)

    def restore(self, url, dump):
        self._run("psql", "-X", "-v", "ON_ERROR_STOP=1", url, given=dump)
