"""Taking over another client's consumer group: by `start`, or under the profile's own group name."""

import subprocess
from pathlib import Path

import pytest

from benchmarks.bus import PEERS
from benchmarks.harness import peer_python
from tests.servers.base import fresh_name
from tests.servers.programs import run
from tokenbus import TokenbusError
from tokenbus.consumers.worker.intake import check_takeovers

NOTING = "def audit(job): note(int(job.read()))"
NEW_PROTOCOL_MEMBER = """
import sys
from confluent_kafka import Consumer

bootstrap, topic, group = sys.argv[1:]
settings = {"group.id": group, "group.protocol": "consumer", "auto.offset.reset": "earliest"}
consumer = Consumer({"bootstrap.servers": bootstrap, "enable.auto.commit": False, **settings})
consumer.subscribe([topic])
consumer.commit(consumer.poll(), asynchronous=False)
print("joined", flush=True)
sys.stdin.read()
consumer.close()
"""


def open_project(site, start="earliest"):
    profile = f'[profiles.audit]\nhandler = "steps:audit"\nsubscribe = ["NS.orders"]\nstart = "{start}"'
    return site.open(profile, NOTING)


def drain(project):
    return project.work(drain=True, processes=1)


def check(project):
    return project.call(check_takeovers(project.stores))


@pytest.fixture
def orders(on_kafka, stranger):
    """A topic with the numbers up to 99 in the first of two partitions."""
    topic = on_kafka.prefix + "orders"
    stranger.create(topic, 2)
    stranger.send(topic, *({"key": b"k", "value": b"%d" % number} for number in range(100)))
    return topic


@pytest.fixture
def old_group():
    return fresh_name()


def test_a_group_stopped_at_90_of_100_leaves_ten_jobs(on_kafka, stranger, orders, old_group):
    project = open_project(on_kafka, f"group:{old_group}")
    with stranger.member(old_group, orders, read=90):
        with pytest.raises(TokenbusError, match=f'"{old_group}" cannot be taken over .* live members'):
            check(project)
        assert "live members" in on_kafka.command("work", "--drain", "--processes", 1, status=1).stderr
    assert check(project) == [f'profile "audit" takes over the group "{old_group}" on "{orders}": ok']
    assert drain(project).ok
    assert on_kafka.notes() == list(range(90, 100))
    assert stranger.committed(old_group) == {(orders, 0): 90}

    stranger.send(orders, b"100")
    with stranger.member(old_group, orders, read=11):  # the old group no longer matters
        assert check(project) == []
        assert drain(project).ok
    assert on_kafka.notes() == list(range(90, 101))


@pytest.mark.slow
def test_a_faststream_consumer_stopped_at_90_of_100_leaves_ten_jobs(on_kafka, kafka, orders, old_group):
    service = Path(__file__).with_name("faststream_consumer.py")
    consumed = run(peer_python(*PEERS), service, kafka.bootstrap, orders, old_group, 90)
    assert consumed.split() == [str(number) for number in range(90)]
    open_project(on_kafka, f"group:{old_group}")
    on_kafka.command("work", "--drain", "--processes", 1)
    assert on_kafka.notes() == list(range(90, 100))


@pytest.mark.slow
def test_a_live_member_with_the_new_consumer_protocol_is_noticed(on_kafka, kafka, orders, old_group):
    project = open_project(on_kafka, f"group:{old_group}")
    command = [peer_python(*PEERS), "-c", NEW_PROTOCOL_MEMBER, kafka.bootstrap, orders, old_group]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as member:
        assert member.stdout.readline() == "joined\n"
        with pytest.raises(TokenbusError, match="live members"):
            check(project)
    assert drain(project).ok
    assert on_kafka.notes() == list(range(1, 100))


def test_only_another_clients_offsets_under_the_own_name_are_taken_over(on_kafka, stranger, orders):
    project, group = open_project(on_kafka, "latest"), on_kafka.prefix + "audit"
    with stranger.member(group, orders, read=98), pytest.raises(TokenbusError, match="live members"):
        check(project)
    stranger.send(orders, {"value": b"100", "partition": 1})  # which has no offset
    assert drain(project).ok
    assert sorted(on_kafka.notes()) == [98, 99, 100]
    assert stranger.committed(group)[orders, 0] == 100

    on_kafka.open('[profiles.audit]\nhandler = "steps:nothing"').cancel(profile="audit", topic=orders)
    with pytest.raises(TokenbusError, match="no other client has left offsets"):
        check(open_project(on_kafka, f"group:{group}"))
    assert drain(open_project(on_kafka, "earliest")).ok
    assert sorted(on_kafka.notes()[3:]) == list(range(101))


def test_no_offset_makes_a_profile_pass_over_its_calls(on_kafka, stranger):
    project, own = open_project(on_kafka), on_kafka.prefix + "audit"
    call = project.publish("audit", "7")
    stranger.commit(own, own, {0: 1, 1: 1})
    assert drain(project).ok
    assert (on_kafka.notes(), project.status(call).state) == ([7], "done")


def test_records_deleted_before_the_group_read_them_are_reported(on_kafka, stranger, orders, old_group):
    stranger.commit(old_group, orders, {0: 90})
    stranger.delete_records(orders, 95)
    [group] = drain(open_project(on_kafka, f"group:{old_group}")).groups
    assert [failure.error for failure in group.failures] == [
        f'offsets 90 to 94 of partition 0 of the topic "{orders}" were deleted before they were read'
    ]


def test_a_group_without_usable_offsets_is_refused_by_name(on_kafka, stranger, orders, old_group):
    project = open_project(on_kafka, f"group:{old_group}")
    with pytest.raises(TokenbusError, match=f'"{old_group}" .* "{orders}": it has no offsets there'):
        check(project)
    stranger.commit(old_group, orders, {0: 500})
    with pytest.raises(TokenbusError, match="it is at offset 500 of partition 0, which ends at 100"):
        check(project)


def test_the_embedded_bus_refuses_a_group(embedded):
    project = open_project(embedded, "group:billing")
    with pytest.raises(TokenbusError, match=r'"billing" .* needs Kafka'):
        check(project)
    assert "needs Kafka" in embedded.command("work", "--drain", "--processes", 1, status=1).stderr


def test_a_group_needs_a_subscription(embedded):
    project = embedded.open('[profiles.audit]\nhandler = "steps:nothing"\nstart = "group:billing"')
    with pytest.raises(TokenbusError, match="is for the topics in subscribe, and there are none"):
        check(project)
