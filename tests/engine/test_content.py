"""What a follow-up receives as its payload, and how long payloads are kept."""

import gzip
import hashlib
import os

from tests.site import kafka_when_slow, until

DIGEST = """
        import hashlib
        def digest(job):
            note(job.profile, hashlib.sha256(job.read()).hexdigest())
"""


def sha(data):
    return hashlib.sha256(data).hexdigest()


def receivers(content, **encodings):
    routes = ", ".join(f'{{ target = "{name}", content = "{content}" }}' for name in encodings)
    profiles = (
        f'[profiles.{name}]\nhandler = "steps:digest"\nencoding = "{encoding}"\n'
        for name, encoding in encodings.items()
    )
    return (
        f'[profiles.first]\nhandler = "steps:nothing"\nencoding = "cp1252"\nroutes = [{routes}]\n'
        + "".join(profiles)
    )


def test_every_byte_value_arrives_unchanged_across_encodings(site):
    project = site.open(receivers("as_received", narrow="latin-1", wide="utf-16"), DIGEST)
    data = bytes(range(256)) * 5000
    assert project.run("first", data).ok
    assert sorted(site.notes()) == [["narrow", sha(data)], ["wide", sha(data)]]
    assert len(site.stored()) == 1


@kafka_when_slow
def test_a_euro_sign_is_converted_and_one_that_does_not_fit_fails_with_its_position(site):
    project = site.open(receivers("unpacked", eight="utf-8", wide="utf-16", narrow="latin-1"), DIGEST)
    text = "plain\r\nprice 5 €\r\n" + "€" * 3_000_000
    status = project.run("first", gzip.compress(text.encode("cp1252")))
    assert sorted(site.notes()) == [["eight", sha(text.encode())], ["wide", sha(text.encode("utf-16"))]]
    [failure] = status.failures
    assert all(part in failure.error for part in ('"€"', "line 2", "latin-1"))


@kafka_when_slow
def test_sheets_go_on_together_or_one_by_one(site):
    project = site.open(
        """
        [profiles.first]
        handler = "steps:write"
        encoding = "cp1252"
        routes = [
            { target = "all", content = "output" },
            { target = "each", content = "output", per_sheet = true },
        ]
        [profiles.all]
        handler = "steps:read"
        encoding = "utf-16"
        [profiles.each]
        handler = "steps:read"
        """,
        """
        def write(job):
            with job.output() as closed:
                closed.write("é\\r\\n")
            job.output().write("€")
        def read(job):
            note(job.profile, job.open_text().read())
        """,
    )
    assert project.run("first").ok
    assert site.notes("all") == ["é\r\n€"]
    assert sorted(site.notes("each")) == ["é\r\n", "€"]


def test_unpack_gives_the_handler_plain_bytes_and_hands_on_the_archive(embedded):
    project = embedded.open(
        """
        [profiles.first]
        handler = "steps:digest"
        unpack = true
        unpack_limit = "1MB"
        routes = [{ target = "second" }]
        [profiles.second]
        handler = "steps:digest"
        """,
        DIGEST,
    )
    packed = gzip.compress(b"rows")
    assert project.run("first", packed).ok
    assert embedded.notes() == [["first", sha(b"rows")], ["second", sha(packed)]]
    assert "unpack_limit" in project.run("first", gzip.compress(bytes(2_000_000))).failures[0].error


KEEPING = """
    [profiles.split]
    handler = "steps:split"
    backup_days = 0
    routes = [{{ target = "load", parameters = "parts" }}]
    [profiles.load]
    handler = "steps:load"
    backup_days = {days}
"""
HOLDING = """
    import hashlib
    def split(job):
        job.vars["parts"] = range(50)
    def load(job):
        assert job.counter != 30 or Path("fixed").exists()
        note(hashlib.sha256(job.read()).hexdigest())
"""


def test_a_payload_is_stored_once_and_goes_with_its_last_job(site):
    project = site.open(KEEPING.format(days=0), HOLDING)
    file, data = site.folder / "input file", os.urandom(700_000)
    file.write_bytes(data)
    held = project.run("split", file)
    assert [stored.read_bytes() for stored in site.stored()] == [data]
    assert file.read_bytes() == data
    file.write_bytes(b"changed afterwards")
    site.touch("fixed")
    project.retry(held.id)
    assert project.run("split", id=held.id).ok
    assert site.notes() == [sha(data)] * 50
    assert site.stored() == []
    assert file.read_bytes() == b"changed afterwards"


@kafka_when_slow
def test_a_cancel_frees_the_payload_and_the_longest_backup_days_keep_it(site):
    project = site.open(KEEPING.format(days=0), HOLDING)
    project.cancel(project.run("split", b"data").id)
    assert site.stored() == []
    site.touch("fixed")
    assert site.open(KEEPING.format(days=1), HOLDING).run("split", b"data").ok
    assert len(site.stored()) == 1


def test_a_large_event_stays_until_each_subscriber_has_run_it(site):
    subscriber = '[profiles.{}]\nhandler = "steps:digest"\nsubscribe = ["NS.big"]\nbackup_days = 0\n'.format
    project = site.open(subscriber("one") + subscriber("two"), DIGEST)
    data = os.urandom(600_000)
    project.publish(f"{site.prefix}big", data)
    project.work("one", drain=True)
    assert len(site.stored()) == 1
    project.work("two", drain=True)
    assert site.notes() == [["one", sha(data)], ["two", sha(data)]]
    assert site.stored() == []


def test_pruning_forgets_finished_work_and_keeps_unfinished_work(site):
    project = site.open(
        """
        history_days = 0
        [profiles.job]
        handler = "steps:job"
        """,
        """
        def job(job):
            assert job.read() != b"bad" or Path("fixed").exists()
            note(job.read().decode())
        """,
    )
    good, bad, waiting = (project.publish("job", value, key="k") for value in ("good", "bad", "waiting"))
    worker = site.start("work")
    until(lambda: [run.id for run in project.status().runs] == [bad, waiting])
    assert [message.value for message in project.tail("job")] == [b"bad", b"waiting"]
    assert good in site.command("status", good, status=2).stderr
    site.touch("fixed")
    project.retry(bad)
    until(lambda: site.notes() == ["good", "bad", "waiting"])
    assert worker.poll() is None


@kafka_when_slow
def test_what_has_left_the_project_file_keeps_its_payloads_until_it_is_let_go(site):
    subscriber = '[profiles.{}]\nhandler = "steps:nothing"\nsubscribe = {}\nbackup_days = 0\n'.format
    topic = f"{site.prefix}big"
    site.open(subscriber("one", [topic]) + subscriber("two", [topic])).publish(topic, bytes(600_000))
    project = site.open(subscriber("one", []))
    warnings = project.status().warnings
    assert len(warnings) == 2
    for warning in warnings:
        assert len(site.stored()) == 1
        site.command(*warning.partition(": tokenbus ")[2].split())
    assert (project.status().warnings, site.stored()) == ([], [])
