"""Another commit's gateway is what runs, or the run says why not."""

import pytest

from loadtest.load import RunError
from loadtest.revisions import Checkout, RevisionUnavailable, unpack
from loadtest.rig import Rig


def test_an_unknown_commit_is_named(tmp_path):
    with pytest.raises(RevisionUnavailable, match="no-such-commit"):
        unpack("no-such-commit", tmp_path)


def test_a_missing_git_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RevisionUnavailable, match="needs git"):
        unpack("HEAD", tmp_path)


async def test_a_checkout_runs_in_place_of_the_working_tree(tmp_path):
    package = tmp_path / "gateway"
    package.mkdir()
    (package / "__init__.py").write_text("raise SystemExit('this is the checkout')")
    with Rig(tmp_path) as rig, pytest.raises(RunError, match="this is the checkout"):
        await rig.gateway(await rig.simulated(), checkout=Checkout("other", tmp_path))
