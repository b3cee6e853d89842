"""Tars, archives inside archives, members, and the formats that are refused by name."""

import io
import random
import shutil
import struct
import tarfile
import tempfile
import time
import tracemalloc

import pytest

from tests.files.archives import NESTED, PACKERS, gzipped, relabelled, tar_of, tarred, zip_of, zipped
from tokenbus import tokens
from tokenbus.contracts import limits
from tokenbus.contracts.errors import DataError
from tokenbus.producers.files.lines import read_lines
from tokenbus.producers.files.unpack import Unpacker, unpacked
from tokenbus.testing import make_job

CSV = b"id,name\n1,Ana\n2,Bo\n"


def text_of(data, limit=None):
    return unpacked(io.BytesIO(data), limit, as_text=True).read()


def members(data, pattern="*.csv", limit=None):
    archive, sink = io.BytesIO(data), io.BytesIO()
    found = tokens.members(pattern).extract(
        Unpacker(archive, limit, tempfile.TemporaryFile),
        archive,
        sink,
        lambda member, sink, _: shutil.copyfileobj(member, sink),
    )
    return [(each["name"], sink.getvalue()[each["start"] : each["end"]]) for each in found]


@pytest.mark.parametrize("pack", [tarred, *(PACKERS | NESTED).values()], ids=["tar", *PACKERS, *NESTED])
def test_whatever_reads_text_opens_every_layer(pack):
    data = pack(CSV)
    assert make_job(data).open_text().read() == CSV.decode()
    assert [row["name"] for row in make_job(data, unpack=True).rows()] == ["Ana", "Bo"]
    assert list(read_lines(io.BytesIO(data), None, "it")) == [CSV.split()]


def test_elsewhere_one_layer_is_removed():
    assert make_job(gzipped(tarred(CSV)), unpack=True).read() == tarred(CSV)
    assert make_job(zipped(gzipped(CSV)), unpack=True).read() == gzipped(CSV)
    assert make_job(tarred(CSV), unpack=True).read() == tarred(CSV)
    assert make_job(b"%PDF-1.7\n", unpack=True).read() == b"%PDF-1.7\n"


@pytest.mark.parametrize("pack", [bytes, gzipped])
@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"7z\xbc\xaf\x27\x1c\0\4", "7z archive"),
        (b"Rar!\x1a\x07\x01\0", "RAR archive"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Excel workbook"),
        (zip_of({"[Content_Types].xml": b"", "xl/workbook.xml": b""}), "Excel workbook"),
        (zip_of({"mimetype": b"", "content.xml": b""}), "OpenDocument workbook"),
        (relabelled(b"secret", CSV, 0, flags=1), "encrypted"),
        (b"PAR1\x15\4", "Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_cannot_be_read_is_named(data, name, pack):
    job = make_job(pack(data), encoding="latin-1")
    for read in job.open_text, lambda: list(job.rows()), lambda: members(pack(data)):
        with pytest.raises(DataError, match=name):
            read()


@pytest.mark.parametrize("kind", NESTED)
def test_the_limit_covers_nested_archives(kind):
    data = NESTED[kind](bytes(300_000))
    assert len(text_of(data, 400_000)) == 300_000
    with pytest.raises(DataError, match="unpack_limit"):
        text_of(data, 200_000)


def test_layers_have_a_limit():
    data = gzipped(gzipped(gzipped(gzipped(CSV))))
    assert text_of(data) == CSV
    with pytest.raises(DataError, match="more than 4 archives"):
        text_of(gzipped(data))


@pytest.mark.parametrize("pack", [zip_of, tar_of, lambda files: gzipped(tar_of(files))])
def test_members_come_in_name_order_and_names_are_only_text(pack, tmp_path, monkeypatch):
    (work := tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(work)
    wanted = {"b/Ä.CSV": b"1", "../../x.csv": b"2", f"{tmp_path}/x.csv": b"3", "a.csv": b""}
    others = {"notes.txt": b"n", "__MACOSX/a.csv": b"m", "b/._a.csv": b"m", "a.csv.d/x": b"d"}
    assert members(pack(others | wanted)) == sorted(wanted.items())
    assert not list(tmp_path.rglob("*.csv"))
    with pytest.raises(DataError, match=r"no member matches '\*.csv'.*2 files \('notes.txt'"):
        members(pack(others))
    with pytest.raises(DataError, match="unpack_limit"):
        members(pack({f"{number}.csv": bytes(40_000) for number in range(3)}), limit=100_000)
    with pytest.raises(DataError, match=r"holds 4 files.*tokens.members"):
        text_of(pack(wanted))


def test_links_and_devices_in_a_tar_are_left_out():
    data = tar_of({"soft.csv": "2", "hard.csv": "1", "pipe.csv": "6", "a.csv": CSV})
    assert members(data) == [("a.csv", CSV)]
    assert text_of(data) == CSV


def test_a_tar_that_loses_a_member_is_an_error():
    data = tar_of({"a.csv": CSV, "b.csv": CSV})
    for broken in data[:1024], data[:1030], data[:1024] + b"x" + data[1025:], data + data:
        with pytest.raises(DataError, match=r"tar archive is (cut short|damaged)"):
            members(broken)


def test_a_huge_tar_header_is_not_read():
    with pytest.raises(DataError, match="header is longer"):
        members(tar_of({"x" * 200_000: CSV}))


def empty_members(kind, count):
    if kind == "tar":
        return gzipped(tarfile.TarInfo("a.csv").tobuf() * 1000) * (count // 1000) + gzipped(bytes(1024))
    one = zip_of({"a.csv": b""})
    start, end = one.index(b"PK\x01\x02"), one.index(b"PK\x05\x06")
    directory = one[start:end] * count
    return one[:start] + directory + b"PK\5\6" + struct.pack("<4xHHIIH", 1, 1, len(directory), start, 0)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_members_have_a_limit(kind, monkeypatch):
    monkeypatch.setattr(limits, "MEMBERS", 1000)
    assert len(members(empty_members(kind, 1000))) == 1000
    with pytest.raises(DataError, match="limit of 1,000 members"):
        members(empty_members(kind, 2000))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_million_empty_members_are_refused_in_time(kind):
    data, began = empty_members(kind, 1_000_000), time.process_time()
    with pytest.raises(DataError, match="limit of 100,000 members"):
        members(data)
    assert time.process_time() - began < 20


@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_fuzzed_archives_give_their_content_or_an_error(rounds):
    pick, content = random.Random(15), CSV * 30
    archives = [pack(content) for pack in (PACKERS | NESTED).values()]
    began, errors = time.process_time(), 0
    tracemalloc.start()
    try:
        for archive in archives * rounds:
            data = bytearray(archive)
            for _ in range(pick.randint(1, 3)):
                at = pick.randrange(10, len(data))  # past the magic, without which it is no archive
                data[at : at + pick.choice([1, 1, 4])] = pick.randbytes(pick.choice([1, 1, 4]))
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            try:
                assert text_of(bytes(data), 1_000_000) == content
            except DataError:
                errors += 1
            assert tracemalloc.get_traced_memory()[1] - before < 600_000_000  # a window may have 512 MiB
    finally:
        tracemalloc.stop()
    assert errors > len(archives) * rounds / 2
    assert time.process_time() - began < rounds / 4


@pytest.mark.parametrize("pattern", ["m\xe4rz*", "MA\u0308RZ*", "M?rz*"])
def test_a_pattern_matches_accents_as_macos_stores_them(pattern):
    names = ["Ma\u0308rz 1.csv", "M\xe4rz 2.csv"]
    found = members(zip_of(dict.fromkeys(names, b"")), pattern)
    assert [name for name, _ in found] == names
