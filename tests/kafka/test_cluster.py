"""Three brokers."""

import pytest

from tests.kafka.stranger import Stranger
from tests.kafka.test_records import AUDIT
from tests.servers import KafkaCluster
from tests.site import Site, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_topics_get_three_copies_and_outlive_their_leader(tmp_path):
    with KafkaCluster() as cluster, Site(tmp_path, bus=cluster.url, namespace="shop") as site:
        project, stranger = (
            site.open(AUDIT, "def audit(job): note(int(job.read()))"),
            Stranger(cluster.bootstrap),
        )
        site.start("work", "--processes", 1)
        published = 0

        def publish(count):
            """No publish may fail, and each must run."""
            nonlocal published
            for published in range(published + 1, published + count + 1):  # noqa: B020
                project.publish("audit", str(published), key="key")
            until(lambda: len(site.notes()) >= published)

        publish(20)
        [last] = project.tail("audit", limit=1)
        assert {len(each["replicas"]) for each in stranger.partitions("shop.audit")} == {3}
        assert stranger.settings("shop.audit")["min.insync.replicas"] == "2"

        for _ in range(2):
            leader = cluster.broker(stranger.partitions("shop.audit")[last.partition]["leader"])
            leader.kill()
            publish(20)
            project.publish(topic := f"shop.made-without-{leader.node_id}")
            assert {len(each["replicas"]) for each in stranger.partitions(topic)} == {3}
            leader.start()
            until(lambda: all(len(each["isr"]) == 3 for each in stranger.partitions("shop.audit")))

        assert site.notes() == list(range(1, 61))
        assert project.status().ok
