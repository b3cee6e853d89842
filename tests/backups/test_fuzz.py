"""Damaged dumps, seeded: never a crash, a hang or a wrong document."""

import random
import tracemalloc

import bson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backups.tools import DEPRECATED, ONLY_AS_BYTES, insert, mongo_tool, ordinary, read_dump
from tests.mongo.test_any_documents import NAMES, values
from tokenbus import TokenbusError
from tokenbus.consumers.mongo.decode.checked import MalformedError, checked
from tokenbus.consumers.mongo.decode.extjson import to_json
from tokenbus.consumers.mongo.dumps import bson_stream, json_stream

DOCUMENTS = [*map(ordinary, range(30)), *DEPRECATED, *ONLY_AS_BYTES]
SIZES = {1: 8, 6: 0, 7: 12, 9: 8, 10: 0, 16: 4, 17: 8, 18: 8, 19: 16, 127: 0, 255: 0}
rounds = pytest.mark.parametrize("rounds", [300, pytest.param(5000, marks=pytest.mark.slow)])


def after_text(data, at):
    size = int.from_bytes(data[at : at + 4], "little")
    assert size and data[at + 3 + size] == 0
    return at + 4 + size


def after_document(data, at):
    """The BSON grammar, one element at a time. It fails where the bytes do not follow that."""
    end, at = at + int.from_bytes(data[at : at + 4], "little"), at + 4
    while code := data[at]:
        at = data.index(0, at + 1) + 1
        if code in (2, 12, 13, 14):
            at = after_text(data, at) + 12 * (code == 12)
        elif code in (3, 4):
            at = after_document(data, at)
        elif code == 5:
            at += 5 + int.from_bytes(data[at : at + 4], "little")
        elif code == 8:
            assert data[at] < 2
            at += 1
        elif code == 11:
            at = data.index(0, data.index(0, at) + 1) + 1
        elif code == 15:
            start, at = at, after_document(data, after_text(data, at + 4))
            assert at - start == int.from_bytes(data[start : start + 4], "little")
        else:
            at += SIZES[code]
    assert at + 1 == end
    return end


def first_malformed(data):
    at = 0
    while at < len(data):
        try:
            at = after_document(data, at)
        except (AssertionError, LookupError, ValueError):
            return at
    return None


def damage(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 1, 2, 5])):
        at, how = dice.randrange(len(data)), dice.randrange(8)
        if how == 0:
            del data[at + 1 :]
        elif how == 1:
            del data[at + 1 : at + dice.randrange(2, 9)]
        else:
            data[at] = dice.choice(
                [0, 1, 255, data[at] + 1 & 255, data[at] - 1 & 255, dice.randrange(256), *b'"{}\\']
            )
    return bytes(data)


@pytest.fixture(autouse=True)
def in_little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000_000


@rounds
def test_the_scanner_takes_exactly_what_the_grammar_does(rounds):
    dice, refused = random.Random(1), 0
    for _ in range(rounds):
        data = damage(b"".join(dice.choices(DOCUMENTS, k=dice.choice([1, 3, 40]))), dice)
        try:
            batch = checked(data)
        except MalformedError as error:
            assert error.offset == first_malformed(data), data
            refused += 1
        else:
            assert first_malformed(data) is None, data
            assert len(to_json(batch.as_cells())) == len(batch)  # and all else can rely on it
    assert rounds // 10 < refused < rounds


@rounds
@pytest.mark.parametrize("form", ["archive", "lines", "array"])
def test_a_damaged_file_fails_or_keeps_its_other_documents(lite, tmp_path, form, rounds):
    documents, file = DOCUMENTS[24:37], tmp_path / "things"
    insert(lite.things, documents)
    if form == "archive":
        mongo_tool("mongodump", lite.mongo_url, f"--archive={file}")
    else:
        mongo_tool(
            "mongoexport", lite.mongo_url, "-c", "things", "-o", file, *["--jsonArray"] * (form == "array")
        )
    dice, whole, refused = random.Random(2), file.read_bytes(), 0
    for _ in range(rounds // 2):
        data = damage(whole, dice)
        try:
            found = [document for each in read_dump(data).values() for document in each]
        except TokenbusError:
            refused += 1
            continue
        assert first_malformed(b"".join(found)) is None
        if form != "lines":  # which is whole after any line
            assert len(found) == len(documents), data
        assert len(set(found) - set(documents)) <= 5, data  # each damage changes one at most
    assert rounds // 20 < refused


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.dictionaries(st.sampled_from(NAMES), values, max_size=4), min_size=1, max_size=8),
    st.integers(5, 200),
    st.sampled_from([("", "\n", "\n"), ("[", ",", "]"), (" [\n", " ,\r\n", "\n]\n")]),
)
def test_any_documents_are_cut_between_them_at_any_block_size(documents, size, frame):
    documents = [{"_id": n, **each} for n, each in enumerate(documents)]
    encoded = list(map(bson.encode, documents))
    spelled = [
        bson.json_util.dumps(each, json_options=bson.json_util.CANONICAL_JSON_OPTIONS) for each in documents
    ]
    text = frame[0] + frame[1].join(spelled) + frame[2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bson_stream, "BATCH_BYTES", size)
        patch.setattr(json_stream, "BATCH_BYTES", size)
        assert read_dump(b"".join(encoded), chunk_rows=2) == {"things": encoded}
        exported = read_dump(text.encode(), chunk_rows=2)["things"]
    assert (
        to_json(checked(b"".join(exported)).as_cells()).tolist()
        == to_json(checked(b"".join(encoded)).as_cells()).tolist()
    )
