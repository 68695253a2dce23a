"""Runs outside programs, and installs the missing ones into .scratch/deploy/."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.environments import PROJECT

HOME = PROJECT / ".scratch" / "deploy"
TOOLS = HOME / "tools" / "bin"
PROMTOOL = HOME / "prometheus" / "usr" / "bin" / "promtool"
BATCHGATE = Path(sys.executable).with_name("batchgate")

PACKAGES = {
    "kube-apiserver": "kubernetes-server=1.34",
    "kubectl": "kubernetes-client=1.34",
    "etcd": "etcd",
    "helm": "kubernetes-helm",
    "docker-compose": "docker-compose",
}


def attempt(*command, timeout=100, **options):
    words = list(map(str, command))
    return subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_offline(environ):
    done = attempt(BATCHGATE, "check", "--offline", env=environ, cwd=PROJECT)
    assert (done.returncode, done.stderr) == (0, "")


def promtool():
    return shutil.which("promtool") or PROMTOOL


def install():
    HOME.mkdir(parents=True, exist_ok=True)
    if not all((TOOLS / program).exists() for program in PACKAGES):
        advice = f"Put micromamba on the PATH, or put {', '.join(PACKAGES)} in {TOOLS}."
        channel = ["-c", "conda-forge"]
        _step(
            advice, "micromamba", "create", "-y", "-p", TOOLS.parent, *channel, *PACKAGES.values()
        )
    if not Path(promtool()).exists():
        advice = "Put promtool on the PATH, or on Debian or Ubuntu run `apt-get update` first."
        _step(advice, "apt-get", "download", "prometheus")
        for package in HOME.glob("prometheus_*.deb"):
            _step(advice, "dpkg", "-x", package, HOME / "prometheus")
            package.unlink()
        if not PROMTOOL.exists():
            pytest.exit(f"This system's prometheus package has no promtool. {advice}", 2)


def _step(advice, *command):
    if not shutil.which(command[0]):
        pytest.exit(f"{command[0]} is not installed. {advice}", 2)
    print("$", *command, flush=True)
    done = attempt(*command, cwd=HOME, timeout=1800)
    if done.returncode:
        pytest.exit(f"{done.stderr[-2000:]}\n{command[0]} failed. {advice}", 2)
