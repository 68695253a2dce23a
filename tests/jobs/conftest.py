import pytest

from gateway.jobs import provider_policy, provider_runner
from tests.support.jobs import location, postgres, start, upstream  # noqa: F401


@pytest.fixture
def quick_polls(monkeypatch):
    """A provider batch's seconds pass in hundredths."""
    for name in ("_MIN_POLL_S", "_MAX_POLL_S", "_FIRST_RETRY_S"):
        monkeypatch.setattr(provider_policy, name, 0.02)
    monkeypatch.setattr(provider_runner, "POLL_S", 0.04)
