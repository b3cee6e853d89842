import pytest

from tests.kafka.administrator import Administrator
from tests.kafka.stranger import Stranger
from tests.servers import Kafka
from tests.servers.base import fresh_name
from tests.site import Site


@pytest.fixture
def on_kafka(kafka, tmp_path):
    with Site(tmp_path, bus=kafka.url, namespace=fresh_name(), **{"kafka.partitions": 2}) as site:
        yield site


@pytest.fixture
def stranger(kafka):
    return Stranger(kafka.bootstrap)


@pytest.fixture(scope="package")
def guarded_kafka():
    """A broker on which the test login may do only what an ACL allows."""
    settings = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    with Kafka(secure=True, settings=settings) as server:
        yield server


@pytest.fixture
def administrator(guarded_kafka):
    found = Administrator(guarded_kafka.bootstrap)
    found.reset()
    return found


@pytest.fixture
def guarded(guarded_kafka, administrator, tmp_path, monkeypatch):
    """A project on that broker, whose login has the ACLs that it cannot work without."""
    monkeypatch.setenv("KAFKA_PASSWORD", guarded_kafka.password)
    stores = {
        "bus": guarded_kafka.secure_url,
        "namespace": fresh_name(),
        "kafka.partitions": 1,
        "kafka.username": guarded_kafka.user,
        "kafka.password": "${KAFKA_PASSWORD}",
        "kafka.ca_file": str(guarded_kafka.ca_file),
    }
    with Site(tmp_path, **stores) as site:
        administrator.allow("topic", site.prefix, "Create", "Read", "Write")
        yield site
