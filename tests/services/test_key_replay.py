"""`replay --key` keeps only that key waiting."""

import pytest

from tests.site import kafka_when_slow, until

SETTINGS = '[profiles.job]\nhandler = "steps:job"\nsubscribe = ["NS.in"]\n'
HANDLERS = """
    def job(job):
        name = job.read().decode() + "r" * job.replayed
        note(name)
        if name == "a2":
            wait_for("go")
        assert not job.replayed or Path("fixed").exists()
"""


@kafka_when_slow
@pytest.mark.parametrize("concurrency", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_other_keys_go_on_while_a_keys_replay_waits_or_is_held(site, concurrency):
    site.stores["kafka.partitions"] = 1
    project = site.open(SETTINGS + f"concurrency = {concurrency}", HANDLERS)
    topic = site.prefix + "in"

    def publish(*names):
        return [project.publish(topic, name, key=name[0]) for name in names]

    site.start("work", "--processes", 2)
    publish("a1", "a2")
    until(lambda: site.notes() == ["a1", "a2"])
    replay = project.replay(topic, "job", key="a")
    publish("a3", "b1")
    until(lambda: "b1" in site.notes())
    assert site.notes() == ["a1", "a2", "b1"]  # the replay does not run beside its key's job in flight

    site.touch("go")
    until(lambda: project.status(replay.run).state == "held")
    publish("a4", "b2")
    until(lambda: "b2" in site.notes())
    assert not project.work(drain=True, processes=1).ok  # it does not wait for the parked key
    site.touch("fixed")
    project.retry(replay.run)
    until(lambda: "a4" in site.notes())
    assert site.notes()[3:] == ["a1r", "b2", "a1r", "a2r", "a3", "a4"]


def test_a_runner_that_goes_on_to_the_next_slice_leaves_the_replayed_key_out(embedded):
    embedded.stores["kafka.partitions"] = 1
    handlers = """
        def job(job):
            note(job.read().decode() + "r" * job.replayed)
            if job.replayed or job.read() == b"b1":
                wait_for("go")
    """
    project = embedded.open(SETTINGS + "concurrency = 8", handlers)
    embedded.start("work", "--processes", 1)
    project.publish("in", "a1", key="a")
    until(lambda: embedded.notes() and not project.status().groups[0].lag)
    project.replay("in", "job", key="a")
    until(lambda: "a1r" in embedded.notes())
    project.publish("in", "b1", key="b")
    until(lambda: "b1" in embedded.notes())
    project.publish("in", "a2", key="a")
    project.publish("in", "c1", key="c")
    until(lambda: "c1" in embedded.notes())
    assert "a2" not in embedded.notes()
    embedded.touch("go")
    until(lambda: "a2" in embedded.notes())
