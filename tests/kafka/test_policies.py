"""A broker whose policy refuses topic settings, as managed services do. TopicPolicy.java has its rules."""

import pytest

from tests.kafka.stranger import Stranger
from tests.servers.base import fresh_name
from tests.site import Site
from tokenbus import TokenbusError

PROFILE = '[profiles.greet]\nhandler = "steps:nothing"'
SAFE = {
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "cleanup.policy": "delete",
    "min.insync.replicas": "1",
    "unclean.leader.election.enable": "false",
}


@pytest.fixture
def under_policy(own_kafka, tmp_path):
    if not own_kafka.has_plugins:
        pytest.skip("the policy is a plugin of the broker")
    with Site(tmp_path, bus=own_kafka.url) as site:

        def configure(policy):
            site.prefix = f"{policy}-{fresh_name()}."
            site.stores |= {"namespace": site.prefix.removesuffix("."), "kafka.partitions": 3}
            return site

        yield configure


@pytest.mark.parametrize("policy", ["managed", "explicit"])
def test_a_refused_setting_is_left_out_where_the_default_is_as_safe(under_policy, own_kafka, policy):
    site, stranger = under_policy(policy), Stranger(own_kafka.bootstrap)
    project, topic = site.open(PROFILE), site.prefix + "greet"
    project.publish("greet")
    assert stranger.settings(topic).items() >= SAFE.items()
    assert len(stranger.partitions(topic)) == 3
    assert topic in project.stores.ledger.own_topics()


def test_a_refused_retention_is_named_and_a_topic_made_by_hand_serves(under_policy, own_kafka):
    site, stranger = under_policy("expiring"), Stranger(own_kafka.bootstrap)
    project = site.open(PROFILE)
    said = site.command("check", status=1).stderr
    for name in ("_ledger", "greet"):
        topic = site.prefix + name
        assert (
            f'"{topic}": its policy does not allow retention.ms = -1 (not on this plan), '
            "and its default is 604800000; create the topic yourself"
        ) in said
        assert not stranger.partitions(topic)
        stranger.create(topic)
    assert "retention.bytes" not in said
    project.publish("greet")
    assert len(stranger.values(site.prefix + "greet")) == 1


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("narrow", r"does not allow partitions = 3 .* its default is 1; change partitions under \[kafka\]"),
        (
            "replicated",
            r"allows neither .* replication = 1, .*not on this plan.* change partitions or replic",
        ),
    ],
)
def test_refused_partitions_and_copies_are_named(under_policy, policy, cause):
    with pytest.raises(TokenbusError, match=cause):
        under_policy(policy).open(PROFILE).publish("greet")
