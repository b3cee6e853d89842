"""One suite for both buses, and one for both payload stores."""

import asyncio
import inspect
import io
import random
import sqlite3
import time
from contextlib import closing

import pytest

from tests.servers.base import fresh_name
from tokenbus.backends.bus import Bounds, OutOfRangeError, open_bus
from tokenbus.backends.payloads import new_name, open_store
from tokenbus.contracts import limits
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import DataError, OutageError, TokenbusError, UsageError


@pytest.fixture(params=["embedded", "kafka"])
def config(request, tmp_path):
    on_kafka = request.param == "kafka"
    stores = {"bus": request.getfixturevalue("kafka").url, "namespace": fresh_name()} if on_kafka else {}
    return Config(**stores, kafka={"partitions": 3}).at(tmp_path)


def on_a_bus(test):
    """Run an async test with an open bus and a new topic. Closing the bus must leave no task behind."""

    async def scenario(config):
        bus, topic = open_bus(config), fresh_name()
        try:
            assert await bus.create(topic)
            await test(bus, topic, *[config][: len(inspect.signature(test).parameters) - 2])
        finally:
            await bus.close()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            assert not (await asyncio.wait(others, timeout=2))[1]

    def run(config):
        asyncio.run(scenario(config))

    return run


def numbered(numbers, size=0):
    return [(None, (b"%d" % number).ljust(size), []) for number in numbers]


async def read(bus, topic, ranges=None):
    found = {}
    async for partition, records in bus.scan(topic, ranges or await bus.bounds(topic)):
        found.setdefault(partition, []).extend(records)
    return found


async def numbers(bus, topic, ranges=None):
    found = await read(bus, topic, ranges)
    return {partition: [int(each.value) for each in records] for partition, records in found.items()}


async def polled(reader, partitions):
    while not (found := await reader.poll(partitions, 1)):
        pass
    return {partition: [int(each.value) for each in got.records] for partition, got in found.items()}


@on_a_bus
async def test_a_topic_is_created_once(bus, topic):
    info = await bus.describe(topic)
    assert info.partitions == 3
    assert not await bus.create(topic, 7)
    assert await bus.describe(topic) == info
    assert await bus.bounds(topic) == dict.fromkeys(range(3), (0, 0))

    other = fresh_name()
    assert sorted(await asyncio.gather(*(bus.create(other, 1) for _ in range(3)))) == [False, False, True]
    assert (await bus.describe(other)).partitions == 1
    assert (await bus.describe(other)).identity != info.identity


@on_a_bus
async def test_looking_for_a_topic_does_not_create_it(bus, _):
    missing = fresh_name()
    assert await bus.describe(missing) is None
    assert await bus.bounds(missing) == {}
    assert await bus.offsets_at(missing, 0) == {}
    for attempt in (bus.send(missing, {0: numbered([1])}), read(bus, missing, {0: Bounds(0, 1)})):
        with pytest.raises((TimeoutError, TokenbusError)):
            await asyncio.wait_for(attempt, 0.5)
    assert await bus.describe(missing) is None


@on_a_bus
async def test_a_missing_partition_is_an_outage_and_the_next_send_works(bus, topic):
    with pytest.raises(OutageError, match=topic):
        await bus.send(topic, {3: numbered([1])})
    await bus.send(topic, {2: numbered([2])})
    assert await numbers(bus, topic) == {2: [2]}


@on_a_bus
async def test_a_record_comes_back_as_it_was_sent(bus, topic):
    records = [
        (None, None, []),
        (b"", b"", [("", b"")]),
        (b"\xff\x00", bytes(range(256)), [("a", b"1"), ("a", b"\xff"), ("ä", None)]),
        (b"k" * limits.KEY_BYTES, b"v" * limits.EVENT_BYTES, [("h", b"x" * limits.HEADERS_BYTES)]),
        (b"last", b"v" * limits.EVENT_BYTES, []),
    ]
    before = time.time()
    await bus.send(topic, {1: records, 2: []})
    found = await read(bus, topic)
    assert found.keys() == {1}
    assert [(each.key, each.value, list(each.headers)) for each in found[1]] == records
    assert [each.offset for each in found[1]] == [0, 1, 2, 3, 4]
    assert all(before - 1 < each.timestamp / 1000 < time.time() + 1 for each in found[1])


@on_a_bus
async def test_a_send_of_many_batches_keeps_its_order_and_a_poll_is_bounded(bus, topic):
    for start in range(0, 12_000, 2000):
        await bus.send(topic, {part: numbered(range(start, start + 2000), 1000) for part in (0, 2)})
    found = {0: [], 2: []}
    reader = await bus.reader(topic, dict.fromkeys(found, 0))
    while sum(map(len, found.values())) < 24_000:
        got = await polled(reader, found)
        assert sum(map(len, got.values())) * 1000 < 8_000_000
        for partition, more in got.items():
            found[partition] += more
    await reader.close()
    assert found[0] == found[2] == list(range(12_000))


@on_a_bus
async def test_senders_side_by_side_each_keep_their_order(bus, topic):
    async def send(first):
        for start in range(first, first + 1000, 50):
            await bus.send(topic, {0: numbered(range(start, start + 50))})

    await asyncio.gather(*map(send, range(0, 5000, 1000)))
    found = (await numbers(bus, topic))[0]
    assert sorted(found, key=lambda number: number // 1000) == list(range(5000))


@on_a_bus
async def test_a_scan_gives_its_ranges_only(bus, topic):
    await bus.send(topic, dict.fromkeys(range(3), numbered(range(10))))
    ranges = {0: Bounds(3, 5), 1: Bounds(4, 4), 2: Bounds(9, 10)}
    assert await numbers(bus, topic, ranges) == {0: [3, 4], 2: [9]}


@on_a_bus
async def test_a_partition_that_is_left_out_of_a_poll_loses_nothing(bus, topic):
    await bus.send(topic, {0: numbered([1, 2]), 1: numbered([3])})
    reader = await bus.reader(topic, {0: 0, 1: 0}, fresh_name())
    assert await polled(reader, [1]) == {1: [3]}
    assert await reader.poll([1], 0.2) == {}
    assert await polled(reader, [0, 1]) == {0: [1, 2]}
    await reader.close()


@on_a_bus
async def test_a_waiting_reader_hears_another_sender(bus, topic, config):
    reader, sender = await bus.reader(topic, {0: 0}, fresh_name()), open_bus(config)
    waiting = asyncio.create_task(reader.poll([0], 100))
    await sender.send(topic, {0: numbered([7])})
    assert (await asyncio.wait_for(waiting, 20))[0].position == 1
    await sender.close()
    await reader.close()


@on_a_bus
async def test_a_reader_begins_where_it_is_told_whatever_was_committed(bus, topic):
    await bus.send(topic, {0: numbered(range(5))})
    group = fresh_name()
    for _ in range(2):
        reader = await bus.reader(topic, {0: 2}, group)
        assert await polled(reader, [0]) == {0: [2, 3, 4]}
        await reader.commit({0: 4})
        await reader.close()


@on_a_bus
async def test_groups_read_one_partition_each_from_its_own_position(bus, topic):
    await bus.send(topic, {0: numbered(range(5))})
    starts = [0, 3, 3, 4]
    readers = [await bus.reader(topic, {0: start}, fresh_name()) for start in starts]
    found = await asyncio.gather(*(polled(reader, [0]) for reader in readers))
    assert found == [{0: list(range(start, 5))} for start in starts]
    await readers.pop(1).close()
    await bus.send(topic, {0: numbered([5])})
    assert await asyncio.gather(*(polled(reader, [0]) for reader in readers)) == [{0: [5]}] * 3
    for reader in readers:
        await reader.close()


@on_a_bus
async def test_offsets_by_time(bus, topic):
    await bus.send(topic, {0: numbered([0, 1]), 1: numbered([0])})
    between = (await read(bus, topic))[0][-1].timestamp + 20
    while time.time() * 1000 <= between:
        await asyncio.sleep(0.005)
    await bus.send(topic, {0: numbered([2, 3])})
    assert await bus.offsets_at(topic, between) == {0: 2, 1: 1, 2: 0}
    assert await bus.offsets_at(topic, -5) == {0: 0, 1: 0, 2: 0}
    assert await bus.offsets_at(topic, between + 3_600_000) == {0: 4, 1: 1, 2: 0}


@on_a_bus
async def test_trimmed_records_are_gone_and_a_reader_is_told(bus, topic):
    await bus.send(topic, {0: numbered(range(10)), 1: numbered([0])})
    await bus.trim(topic, {0: 4})
    await bus.trim(topic, {0: 2})
    assert await bus.bounds(topic) == {0: (4, 10), 1: (0, 1), 2: (0, 0)}
    assert await numbers(bus, topic) == {0: [4, 5, 6, 7, 8, 9], 1: [0]}
    assert (await bus.offsets_at(topic, 0))[0] == 4
    for position in (3, 11):
        with pytest.raises(OutOfRangeError):
            await read(bus, topic, {0: Bounds(position, 20)})
    await bus.trim(topic, {0: 10})
    await bus.send(topic, {0: numbered([10])})
    assert [each.offset for each in (await read(bus, topic))[0]] == [10]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bus": "amqp://127.0.0.1"}, "bus takes kafka://"),
        ({"bus": "kafka://127.0.0.1:9"}, "set namespace"),
        ({"bus": "kafka://me:secret@127.0.0.1:9", "namespace": "a"}, "a login belongs under"),
        ({"bus": "kafka://127.0.0.1:nine", "namespace": "a"}, "bus takes kafka://"),
        ({"bus": "kafka://127.0.0.1:99999", "namespace": "a"}, "bus takes kafka://"),
        ({"bus": "kafka://", "namespace": "a"}, "bus takes kafka://"),
        ({"bus": "kafka://127.0.0.1:9", "namespace": "a", "kafka": {"ca_file": "no.pem"}}, "no.pem"),
    ],
)
def test_a_wrong_address_is_refused_before_any_connection(settings, message):
    with pytest.raises(UsageError, match=message):
        open_bus(Config(**settings))


def test_an_embedded_bus_that_is_damaged_or_newer_is_named(tmp_path):
    async def describe():
        bus = open_bus(Config(bus="sqlite:///bus.db").at(tmp_path))
        try:
            await bus.describe("orders")
        finally:
            await bus.close()

    with closing(sqlite3.connect(tmp_path / "bus.db")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(TokenbusError, match="newer Tokenbus"):
        asyncio.run(describe())
    (tmp_path / "bus.db").write_bytes(b"no database" * 100)
    with pytest.raises(OutageError, match="the embedded bus is unavailable: file is not a database"):
        asyncio.run(describe())


@pytest.fixture(params=["folder", "s3"])
def place(request):
    return request.getfixturevalue("s3_url") + "/some/prefix" if request.param == "s3" else "payloads"


@pytest.fixture
def store(place, tmp_path):
    store = open_store(Config(payloads=place).at(tmp_path))
    store.check()
    return store


def stored(store, *pieces):
    with store.create(name := new_name("payload")) as sink:
        for piece in pieces:
            sink.write(piece)
    return name


@pytest.mark.parametrize("size", [0, 1, 20_000_000])
def test_a_file_comes_back_as_it_was_written(store, size):
    data = random.Random(size).randbytes(size)
    with store.open(stored(store, data[:7], bytearray(data[7:]))) as file:
        assert file.read() == data
        assert file.read(1) == b""


def test_a_file_can_be_read_from_anywhere(store):
    dice = random.Random(1)
    model = io.BytesIO(data := dice.randbytes(3_000_000))
    with store.open(stored(store, data)) as file:
        for offset, whence in [(2_999_990, 0), (5, 0), (1_500_000, 1), (-3, 2), (10, 2), (-2_000_000, 1)]:
            assert file.seek(offset, whence) == model.seek(offset, whence)
            assert (file.read(100), file.readline()) == (model.read(100), model.readline())
            assert file.tell() == model.tell()
        with pytest.raises(OSError, match=r"Errno 22"):
            file.seek(-4_000_000, 2)


@pytest.mark.parametrize("size", [10, 9_000_000])
def test_a_file_whose_writing_fails_is_not_there(store, size):
    name = new_name("tokens")
    with pytest.raises(KeyError), store.create(name) as sink:
        sink.write(bytes(size))
        raise KeyError
    del sink
    with pytest.raises(DataError, match=name):
        store.open(name)


def test_a_deleted_file_is_named_and_can_be_deleted_again(store):
    name = stored(store, b"x")
    store.delete(name)
    store.delete(name)
    with pytest.raises(DataError, match=f"{name} is not in"):
        store.open(name)


@pytest.mark.parametrize(
    "name", ["../tokenbus.toml", "/" + "0" * 32 + ".payload", "0" * 32 + ".payload\n", ""]
)
def test_only_names_that_tokenbus_makes_reach_the_store(store, name):
    for use in (store.open, store.delete, lambda name: store.create(name).__enter__()):
        with pytest.raises(DataError, match="is no name in the payload store"):
            use(name)


def test_a_missing_store_is_an_outage_and_not_a_lost_file(place, tmp_path):
    store = open_store(Config(payloads=place.replace("s3://", "s3://missing-")).at(tmp_path))
    with pytest.raises(OutageError, match="the payload store"):
        store.open(new_name("payload"))
