from contextlib import ExitStack

import pytest

from tests.servers.base import fresh_name
from tests.site import Site
from tests.ui.browser import chromium
from tests.ui.shop import HANDLERS, SETTINGS, link_of, working


@pytest.fixture(scope="package")
def page():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="package", params=["embedded", pytest.param("kafka", marks=pytest.mark.slow)])
def shop(request, tmp_path_factory):
    with ExitStack() as stack:
        stores = {}
        if request.param == "kafka":
            ledger = stack.enter_context(request.getfixturevalue("postgres").database())
            stores = {
                "bus": request.getfixturevalue("kafka").url,
                "namespace": fresh_name(),
                "ledger": ledger,
            }
            stores["kafka.partitions"] = 4
        site = stack.enter_context(Site(tmp_path_factory.mktemp("shop"), **stores))
        site.project = site.open(SETTINGS, HANDLERS)
        stack.enter_context(working(site.project))
        site.link = link_of(site)
        yield site
