"""Runs the gateway of another commit, with this interpreter and its packages."""

import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

from loadtest.load import RunError
from loadtest.processes import ROOT


class RevisionUnavailable(RunError):
    """There is no git, or no such commit, as in a shallow clone or an sdist."""


class Checkout(NamedTuple):
    revision: str
    folder: Path

    @property
    def environment(self) -> dict[str, str]:
        """Under these variables, `python -m gateway` runs this checkout from any directory."""
        # Without PYTHONSAFEPATH, a `gateway` in the working directory would come first.
        return {"PYTHONPATH": str(self.folder), "PYTHONSAFEPATH": "1"}


def unpack(revision: str, folder: Path) -> Checkout:
    """Writes that commit's `gateway` package into `folder`."""
    command = ["git", "archive", "--format=zip", "--end-of-options", revision, "gateway"]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except OSError as error:
        raise RevisionUnavailable(f"unpacking {revision} needs git: {error}") from None
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip()
        raise RevisionUnavailable(f"git cannot unpack {revision}: {reason}") from None
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder)
    checkout = Checkout(revision, folder.resolve())
    # An installed copy that took its place would be compared with itself, and always pass.
    if not (found := imported_package(checkout)).is_relative_to(checkout.folder):
        raise RunError(f"Python imports {found}, and not the copy of {revision} in {folder}")
    return checkout


def imported_package(checkout: Checkout) -> Path:
    """The file that a new process imports as `gateway` under the checkout's variables."""
    script = "from importlib.util import find_spec; print(find_spec('gateway').origin)"
    environment = {**os.environ, **checkout.environment}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment)
    return Path(os.fsdecode(printed).strip())
