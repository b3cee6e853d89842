import pytest

from tests.ui.browser import chromium


@pytest.fixture(scope="module")
def page():
    with chromium() as opened:
        yield opened
