import pytest

pytest.register_assert_rewrite("tests.browser.chromium")

from tests.browser.chromium import find_chromium, open_tab  # noqa: E402


@pytest.fixture
async def tab(http, tmp_path):
    if not find_chromium():
        advice = "Install it (on Debian: apt-get install chromium), or set TEST_CHROMIUM."
        pytest.exit(f"Chromium was not found. {advice}", 2)
    async with open_tab(http, tmp_path / "profile") as opened:
        await opened.emulate(1280)
        yield opened
