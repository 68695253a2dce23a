"""Installs what is missing, then hands over to pytest. Arguments go to pytest."""

import os
import sys

from tests.real.install import CLIENTS, NO_TELEMETRY, PROJECT, InstallError, install


def main():
    try:
        install()
    except InstallError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run `make test-real` again to carry on.")
    python = CLIENTS / "bin/python"
    os.chdir(PROJECT)
    # As testpaths rather than an argument, so that ARGS can name a single file.
    where = ["-o", "testpaths=tests/real"]
    # A test's time includes starting the servers it is the first to need.
    command = [python, "-m", "pytest", *where, "--timeout=300", "-ra", *sys.argv[1:]]
    os.execve(python, command, os.environ | NO_TELEMETRY)


if __name__ == "__main__":
    main()
