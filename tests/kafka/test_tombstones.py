"""A record with no value still has none after a route, so that it deletes its key on a compacted topic."""

ROUTES = """
    [profiles.forward]
    handler = "steps:forward"
    subscribe = ["NS.in"]
    routes = [
        { topic = "NS.as_received" },
        { topic = "NS.unpacked", content = "unpacked" },
        { topic = "NS.output", content = "output" },
        { target = "second", content = "output" },
    ]

    [profiles.second]
    handler = "steps:nothing"
    routes = [{ topic = "NS.called" }]
"""
FORWARD = """
    def forward(job):
        if job.key != "deleted":
            job.output().write("written")
"""


def test_routes_keep_a_tombstone_apart_from_an_empty_value(on_kafka, stranger):
    project, prefix = on_kafka.open(ROUTES, FORWARD), on_kafka.prefix
    stranger.create(prefix + "in")
    stranger.create(prefix + "as_received", cleanup_policy="compact")
    stranger.send(prefix + "in", {"key": b"deleted"}, {"key": b"empty", "value": b""}, {"key": b"replaced"})
    assert project.work(drain=True, processes=1).ok
    project.replay(prefix + "in", "forward")
    assert project.work(drain=True, processes=1).ok

    def found(topic):
        records = stranger.records(prefix + topic)
        assert len(records) == 6  # once more for the replay
        return {(each.key, each.value) for each in records}

    as_received = {(b"deleted", None), (b"empty", b""), (b"replaced", None)}
    assert found("as_received") == found("unpacked") == as_received
    assert (
        found("output")
        == found("called")
        == {
            (b"deleted", None),
            (b"empty", b"written"),
            (b"replaced", b"written"),
        }
    )
