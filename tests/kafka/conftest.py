import pytest

from tests.kafka.stranger import Stranger
from tests.servers.base import fresh_name
from tests.site import Site


@pytest.fixture
def on_kafka(kafka, tmp_path):
    with Site(tmp_path, bus=kafka.url, namespace=fresh_name(), **{"kafka.partitions": 2}) as site:
        yield site


@pytest.fixture
def stranger(kafka):
    return Stranger(kafka.bootstrap)
