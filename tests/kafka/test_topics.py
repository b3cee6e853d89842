"""Topics: those that Tokenbus makes, those of others, and what happens when records vanish."""

import pytest

from tests.kafka.test_records import AUDIT
from tests.servers.base import fresh_name
from tests.site import Site, until
from tokenbus import UsageError
from tokenbus.consumers.worker import retention

NOTING = "def audit(job): note(job.read().decode())"


def errors(status):
    return [failure.error for group in status.groups for failure in group.failures]


def test_only_its_own_topics_are_set_up_and_trimmed(on_kafka, stranger):
    theirs, own = on_kafka.prefix + "events", on_kafka.prefix + "audit"
    stranger.create(theirs, 3, retention_ms=86_400_000)
    before = stranger.settings(theirs)
    project = on_kafka.open("history_days = 0\n" + AUDIT, NOTING)
    for topic in (theirs, own):
        project.publish(topic, topic)
    assert project.work(drain=True, processes=1).ok
    project.call(retention.prune(project.stores))

    assert (stranger.settings(theirs), len(stranger.partitions(theirs))) == (before, 3)
    assert [each.value for each in project.tail(theirs)] == [theirs.encode()]
    assert project.tail(own) == []
    wanted = {"retention.ms": "-1", "retention.bytes": "-1", "cleanup.policy": "delete"}
    assert stranger.settings(own).items() >= wanted.items()
    assert len(stranger.partitions(own)) == 2


def test_more_copies_than_brokers_are_refused_with_the_cause(on_kafka):
    on_kafka.write("kafka.replication = 3\n" + AUDIT, NOTING)
    assert "replication factor" in on_kafka.command("publish", "audit", status=1).stderr.lower()


def test_a_second_ledger_on_one_namespace_is_refused(on_kafka, stranger):
    on_kafka.open(AUDIT, NOTING).publish("audit", "first")
    second = on_kafka.open('ledger = "sqlite:///second.db"\n' + AUDIT, NOTING)
    for attempt in (lambda: second.publish("audit", "second"), second.work):
        with pytest.raises(UsageError, match="belongs to another ledger"):
            attempt()
    assert on_kafka.open(AUDIT, NOTING).work(drain=True, processes=1).ok
    assert on_kafka.notes() == ["first"]


def test_a_second_ledger_on_one_embedded_bus_is_refused(embedded):
    embedded.open(AUDIT).publish("audit")
    with pytest.raises(UsageError, match="belongs to another ledger"):
        embedded.open('ledger = "sqlite:///second.db"\n' + AUDIT).publish("audit")


def test_records_deleted_unread_are_reported_with_their_range(site):
    project, topic = site.open(AUDIT, NOTING), site.prefix + "events"
    bus = project.stores.bus
    project.call(bus.create(topic, 1))
    project.publish(topic, "0\n1\n", lines=True)
    assert project.work(drain=True, processes=1).ok
    project.publish(topic, "2\n3\n4\n5\n", lines=True)
    project.call(bus.trim(topic, {0: 5}))

    status = project.work(drain=True, processes=1)
    assert errors(status) == [
        f'offsets 2 to 4 of partition 0 of the topic "{topic}" were deleted before they were read'
    ]
    assert site.notes() == ["0", "1"]
    assert project.skip(profile="audit") == 1
    assert project.work(drain=True, processes=1).ok
    assert site.notes() == ["0", "1", "5"]


def test_a_topic_made_anew_under_a_worker_is_reported_and_read_from_its_start(on_kafka, stranger):
    project, topic = on_kafka.open(AUDIT, NOTING), on_kafka.prefix + "events"
    stranger.create(topic)
    stranger.send(topic, b"old 0", b"old 1")
    worker = on_kafka.start("work", "--processes", 1)
    until(lambda: len(on_kafka.notes()) == 2)

    stranger.delete(topic)
    until(lambda: "it has been deleted" in worker.log.read_text())
    assert not stranger.partitions(topic)  # its reader has not had the broker create it
    stranger.create(topic)
    stranger.send(topic, b"new 0", b"new 1", b"new 2")
    [error] = until(lambda: errors(project.status()))
    assert "was deleted and made anew; what it held from offset 2 on is lost" in error
    project.skip(profile="audit")
    until(lambda: len(on_kafka.notes()) == 5)
    assert on_kafka.notes()[2:] == ["new 0", "new 1", "new 2"]


def test_an_embedded_bus_made_anew_is_reported(embedded):
    embedded.write("kafka.partitions = 1\n" + AUDIT, NOTING)
    embedded.command("publish", "audit", "-", input="read")
    embedded.command("work", "--drain")
    embedded.command("publish", "audit", "-", input="lost")
    for file in embedded.folder.glob(".tokenbus/bus.db*"):
        file.unlink()
    assert "what it held from offset 1 on is lost" in embedded.command("work", "--drain", status=1).stderr


def test_a_worker_finds_partitions_that_are_added(on_kafka, stranger):
    topic = on_kafka.prefix + "events"
    stranger.create(topic)
    stranger.send(topic, b"before")
    on_kafka.write(AUDIT, NOTING)
    on_kafka.start("work", "--processes", 1)
    until(on_kafka.notes)
    stranger.grow(topic, 2)
    stranger.send(topic, {"value": b"after", "partition": 1})
    until(lambda: on_kafka.notes() == ["before", "after"])


def test_two_hosts_share_kafka_postgresql_and_s3_only(kafka, postgres_url, s3, s3_url, tmp_path_factory):
    settings = """
        [profiles.split]
        handler = "steps:split"
        backup_days = 0
        routes = [{ target = "load", parameters = "chunks", content = "output" }]

        [profiles.load]
        handler = "steps:load"
        backup_days = 0
    """
    handlers = """
        def split(job):
            job.output().write(job.open_text().read().upper())
            job.vars["chunks"] = [[n * 100_000, "x" * 20_000] for n in range(30)]

        def load(job):
            with job.open() as data:
                data.seek(job.token[0])
                note(data.read(10).decode())
    """
    stores = {
        "bus": kafka.url,
        "namespace": fresh_name(),
        "ledger": postgres_url,
        "payloads": s3_url + "/a/b",
    }

    def objects():
        listed = s3.client().list_objects_v2(Bucket=s3_url.removeprefix("s3://"))
        return sorted(each["Key"][:4] + each["Key"][36:] for each in listed.get("Contents", []))

    with Site(tmp_path_factory.mktemp("a"), **stores) as a, Site(tmp_path_factory.mktemp("b"), **stores) as b:
        first, second = a.open(settings, handlers), b.open(settings, handlers)
        run = first.publish("split", "".join(f"row {n:05}\n" for n in range(100_000)) * 3)
        assert objects() == ["a/b/.payload"]
        assert second.work("split", drain=True, processes=1).ok
        assert objects() == ["a/b/.payload", "a/b/.tokens"]
        assert first.work("load", drain=True, processes=1).ok
        assert a.notes() == [f"ROW {n * 10_000 % 100_000:05}\n" for n in range(30)]
        assert second.status(run).state == "done"
        assert objects() == a.stored() == b.stored() == []
