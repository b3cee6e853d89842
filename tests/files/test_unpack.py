import gzip
import io
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.files.archives import PACKERS, STREAMS, zipped
from tests.files.streams import seeded
from tokenbus.contracts.errors import DataError
from tokenbus.producers.files import unpack
from tokenbus.producers.files.unpack import is_packed, unpacked


def read(data, limit=None):
    with unpacked(io.BytesIO(data), limit) as content:
        return content.read()


@pytest.mark.parametrize("kind", PACKERS)
@pytest.mark.parametrize("size", [0, 1, 256 * 1024, 600_000])
def test_content_arrives_whole(kind, size):
    data = random.Random(size).randbytes(size // 8) + b"x" * (size - size // 8)
    stream = io.BytesIO(PACKERS[kind](data))
    assert is_packed(stream)
    assert stream.tell() == 0
    with unpacked(stream, None) as content:
        assert content.read() == data
    assert not stream.closed


@pytest.mark.parametrize("text", [b"", b"PK", b"PK;name\n1;a\n", b"BZh", b"BZh91 is a postcode", b"\x1f"])
def test_plain_data_is_left_alone(text):
    stream = io.BytesIO(text)
    assert not is_packed(stream)
    assert unpacked(stream, 1) is stream
    assert stream.read() == text


@seeded
@given(
    st.sampled_from(list(STREAMS)),
    st.lists(st.binary(), min_size=1, max_size=4),
    st.sampled_from([0, 4, 9000]),
)
def test_every_member_is_read(kind, members, padding):
    assert read(b"".join(STREAMS[kind](member) + bytes(padding) for member in members)) == b"".join(members)


@pytest.mark.parametrize("kind", PACKERS)
def test_damage_anywhere_is_an_error_or_harmless(kind):
    data = b"id,name\n" * 20
    packed = PACKERS[kind](data)
    if kind in STREAMS:
        packed, data = packed * 2, data * 2
    cut = [packed[:end] for end in range(10, len(packed)) if kind not in STREAMS or end != len(packed) // 2]
    flipped = [
        packed[:at] + bytes([packed[at] ^ bit]) + packed[at + 1 :]
        for at in range(10, len(packed))
        for bit in (1, 16)
    ]
    errors = []
    for damaged in cut + flipped:
        try:
            assert read(damaged) == data
        except DataError as error:
            errors.append(str(error))
    assert len(errors) > len(cut)
    assert all("archive" in error for error in errors)


def test_a_failed_reader_never_reads_as_finished():
    content = unpacked(io.BytesIO(gzip.compress(b"abc")[:-3]), None)
    for _ in range(2):
        with pytest.raises(DataError, match="gzip archive is cut short"):
            content.read()


def test_folders_and_finder_files_do_not_count():
    assert read(zipped(b"a", others=["export/", "__MACOSX/export/._orders.csv", "export/.DS_Store"])) == b"a"


def test_several_files_are_listed():
    with pytest.raises(DataError, match=r"2 files \('notes.txt', 'export/orders.csv'\)"):
        read(zipped(b"a", others=["notes.txt"]))


def test_an_empty_zip_is_an_error():
    with pytest.raises(DataError, match="holds no file"):
        read(b"PK\x05\x06" + bytes(18))


@pytest.mark.parametrize("kind", PACKERS)
def test_the_limit_names_its_setting(kind):
    packed = PACKERS[kind](bytes(1000))
    assert len(read(packed, 1000)) == 1000
    with pytest.raises(DataError, match=r"more than 999 bytes.*unpack_limit"):
        read(packed, 999)


def test_the_default_limit_grows_with_the_archive(monkeypatch):
    monkeypatch.setattr(unpack, "_ALWAYS_ALLOWED", 100_000)
    assert len(read(gzip.compress(bytes(100_000)))) == 100_000
    assert len(read(gzip.compress(random.Random(1).randbytes(200_000)))) == 200_000
    with pytest.raises(DataError, match="unpack_limit"):
        read(gzip.compress(bytes(100_001)))


@pytest.mark.parametrize("kind", ["gzip", "bz2", "xz", "zstd", "lz4", "zip", "zip-bz2"])
def test_memory_stays_flat(kind):
    content = unpacked(io.BytesIO(PACKERS[kind](bytes(20_000_000))), None)
    tracemalloc.start()
    try:
        assert sum(map(len, iter(lambda: content.read(65536), b""))) == 20_000_000
        assert tracemalloc.get_traced_memory()[1] < 6_000_000
    finally:
        tracemalloc.stop()
