"""Archives, members, file names and sheets on their way from a publisher to a follow-up."""

import pytest

from tests.files.archives import NESTED, PACKERS, gzipped, tar_of, zip_of
from tokenbus import Event
from tokenbus.testing import Sandbox, make_job, outputs

CSV = "ID; Name\n1;Zoë\n  \n2;Bo\n"
ROWS = [{"ID": "1", "Name": "Zoë"}, {"ID": "2", "Name": "Bo"}]
SETTINGS = """
[profiles.members]
handler = "steps:members"
encoding = "cp1252"
routes = [
    { target = "raw", parameters = "parts" },
    { target = "split", parameters = "parts", content = "unpacked" },
]

[profiles.split]
handler = "steps:split"
unpack_limit = "1MB"
routes = [{ target = "load", parameters = "parts" }]

[profiles.convert]
handler = "steps:split"
encoding = "cp1252"
routes = [{ target = "load", parameters = "parts", content = "unpacked" }]

[profiles.write]
handler = "steps:write"
encoding = "utf-16"
routes = [
    { topic = "written", content = "output" },
    { target = "raw", content = "output", on_complete = "report" },
]

[profiles.load]
handler = "steps:load"
[profiles.raw]
handler = "steps:raw"
subscribe = ["files"]
[profiles.report]
handler = "steps:report"
"""
HANDLERS = """
from tokenbus import tokens

def members(job):
    job.vars["parts"] = tokens.members("*.csv*")

def split(job):
    job.vars["parts"] = tokens.csv_chunks(size=1, **job.vars.get("dialect", {}))

def load(job):
    for row in job.rows():
        note("row", job.filename, row)

def raw(job):
    note("raw", job.filename, job.read().hex(), job.headers)

def write(job):
    if data := job.read():
        job.output(binary=True).write(data)

def report(job):
    note("report", job.vars["MSG_CALL_done"])
"""


@pytest.fixture
def project(embedded):
    embedded.write(SETTINGS, HANDLERS)
    with Sandbox(embedded.folder) as sandbox:
        yield sandbox


@pytest.mark.parametrize(("profile", "encoding"), [("split", "utf-8"), ("convert", "cp1252")])
def test_chunks_of_an_archive(project, embedded, profile, encoding):
    packers = [NESTED["tar.gz"], NESTED["gz in zip"], PACKERS["zstd"]]
    for pack in packers:
        (file := embedded.folder / "März.dat").write_bytes(pack(CSV.encode(encoding)))
        assert project.run(profile, file).ok
    assert embedded.notes("row") == [["März.dat", row] for row in ROWS] * len(packers)


def test_the_limit_of_the_profile_that_cuts_covers_every_layer(project):
    [failure] = project.run("split", NESTED["gz in zip"](b"a\n" * 600_000)).failures
    assert "unpack_limit" in failure.error


def test_a_chunk_is_read_by_the_dialect_that_cut_it(project, embedded):
    dialect = {"delimiter": ":", "escapechar": "\\", "skip_lines": 1}
    run = project.run("split", 'Title\na:b\n1:"x\\"\ny"\n2\n', vars={"dialect": dialect})
    assert embedded.notes("row") == [[None, {"a": "1", "b": 'x"\ny'}]]
    assert run.failures[0].error.startswith("line 5: the record has 1 field")


@pytest.mark.parametrize("pack", [zip_of, lambda files: gzipped(tar_of(files))])
def test_each_member_is_a_payload_that_can_be_cut_in_turn(project, embedded, pack):
    files = {"../../a.csv": CSV.encode("cp1252"), "z/b.csv.gz": gzipped(CSV.encode("cp1252"))}
    assert project.run("members", pack({"notes.txt": b"x"} | dict(reversed(files.items())))).ok
    assert embedded.notes("raw") == [[name, data.hex(), {}] for name, data in files.items()]
    assert sorted(embedded.notes("row"), key=str) == [[name, row] for name in files for row in ROWS]


def test_an_event_has_the_name_of_its_file(project, embedded):
    (file := embedded.folder / "a.txt").write_bytes(b"a")
    with file.open("rb") as opened:
        project.publish("files", opened, key="k")
    project.publish_many("files", [Event(file, key="k"), Event(b"a", key="k")])
    project.work(drain=True)
    assert embedded.notes("raw") == [["a.txt", "61", {}], ["a.txt", "61", {}], [None, "61", {}]]
    assert make_job(file).filename == "a.txt"


def test_no_sheet_makes_no_call_and_a_binary_one_is_not_converted(project, embedded):
    assert project.run("write").ok
    assert (project.published("written"), embedded.notes()) == ([], [["report", 0]])
    data = gzipped(bytes(range(256)))
    assert project.run("write", data).ok
    assert [event.data for event in project.published("written")] == [data]
    assert {note[1] for note in embedded.notes("raw")} == {data.hex()}


def test_a_made_job_shows_both_kinds_of_sheet():
    job = make_job()
    job.output().write("é")
    job.output(binary=True).write(b"\xff")
    assert outputs(job) == ["é", b"\xff"]
