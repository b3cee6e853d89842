"""A full disk is a clear error, and nothing is lost."""

import subprocess
from contextlib import suppress

import pytest

from tests.site import until
from tokenbus import OutageError

PROJECT = """
    kafka.partitions = 1

    [profiles.copy]
    handler = "steps:copy"
    backup_days = 0
    routes = [{ target = "keep", content = "output" }]

    [profiles.keep]
    handler = "steps:keep"
    backup_days = 0
"""
HANDLERS = """
    def copy(job):
        if job.counter == 3:
            note("waiting")
            wait_for("full")
        job.output().write(str(job.counter) * 600_000)

    def keep(job):
        note("kept", job.read()[:1].decode(), len(job.read()))
"""


@pytest.fixture
def disk(embedded):
    """A small file system, in the place of the project's `.tokenbus`."""
    (folder := embedded.folder / ".tokenbus").mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder], capture_output=True)
    if mount.returncode:
        pytest.skip(f"a small file system cannot be mounted here: {mount.stderr.decode()}")
    yield folder
    embedded.close()
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    with suppress(OSError), open(folder / "ballast", "wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(65536))
    return folder / "ballast"


@pytest.mark.parametrize("ledger", [".tokenbus/ledger.db", "elsewhere.db"])
def test_a_worker_waits_for_room(embedded, disk, ledger):
    embedded.stores["ledger"] = f"sqlite:///{ledger}"
    project = embedded.open(PROJECT, HANDLERS)
    run = project.publish("copy", tokens=range(5))
    worker = embedded.start("work", "--processes", 1)
    until(lambda: embedded.notes("waiting"))
    ballast = fill(disk)
    embedded.touch("full")
    until(lambda: "is full" in (said := worker.log.read_text()) or "No space left" in said)

    ballast.unlink()
    until(lambda: project.status(run).state != "running")
    assert project.status(run).state == "done"
    assert sorted(embedded.notes("kept")) == [[str(number), 600_000] for number in range(1, 6)]
    assert "attempt" not in worker.log.read_text()
    until(lambda: not embedded.stored())


@pytest.mark.parametrize("size", [100_000, 5_000_000], ids=["in the message", "in the store"])
def test_a_publish_fails_whole_and_can_be_repeated(embedded, disk, size):
    project = embedded.open(PROJECT, HANDLERS)
    project.publish("keep", b"a")
    ballast = fill(disk)
    with pytest.raises(OutageError, match=r"is full|No space left"):
        project.publish("keep", b"b" * size, id="second")
    ballast.unlink()
    project.publish("keep", b"b" * size, id="second")
    assert project.work(drain=True, processes=1).ok
    assert embedded.notes("kept") == [["a", 1], ["b", size]]
    assert embedded.stored() == []
