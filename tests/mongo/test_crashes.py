"""Kills and restarts, while a reader looks on."""

import os
import random
import signal
import threading
import time
from contextlib import contextmanager

import psutil
import pytest
from sqlalchemy.exc import DBAPIError

from tests.mongo.world import World, others_when_slow
from tests.servers import MongoDB, janitor
from tests.site import until

COUNT = 3000
OLD, NEW = (10, 10, 1), (COUNT, COUNT, 2)


def prepare(world):
    """Ten old rows, and new documents whose misfits give the import's end work to do."""
    world.fill(*({"_id": n, "v": 1, "mixed": 0} for n in range(10)))
    world.run()
    late = {"mixed": "text", "late": True}
    world.fill(*({"_id": n, "v": 2, "mixed": n} | (late if n % 500 == 499 else {}) for n in range(COUNT)))


def command(world, *flags):
    cut = ["--chunk-rows", 100, "--sample", 10, "--processes", 2]
    return "import", world.mongo_url, "things", "--to", world.target_url, *cut, *flags


def look(world, sql):
    """Without the write lock that a SQLite target takes for each transaction."""
    with world.database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
        return tuple(db.exec_driver_sql(sql).one())


def contents(world):
    return look(world, "SELECT count(*), count(DISTINCT _id), min(v) FROM things")


def loaded(world):
    return look(world, "SELECT count(*) FROM tokenbus_imports WHERE kind = 'load'")[0]


@contextmanager
def reader(world):
    """Gives the set of all that it has seen."""
    seen, ended = set(), threading.Event()

    def poll():
        while True:
            last = ended.is_set()
            try:
                seen.add(contents(world))
            except DBAPIError as error:
                seen.add(str(error))
            if last:
                return
            ended.wait(0.01)

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield seen
    finally:
        ended.set()
        thread.join()


def kill(process):
    psutil.wait_procs(janitor.kill_tree(psutil.Process(process.pid))[1:], timeout=0.2)
    process.wait()


def storm(site, world, state, seed, mode, kills):
    prepare(world)
    dice = random.Random(seed)
    whole = (COUNT + 10, COUNT, 1) if mode == "append" else NEW
    # The last kill comes when all ranges are loaded, so it meets the widening or the publishing.
    moments = [*sorted(dice.sample(range(1, 25), kills - 1)), COUNT // 100]
    with reader(world) as seen:
        for moment in moments:
            process = site.start(*command(world, "--mode", mode))
            until(lambda: loaded(world) >= moment or contents(world) != OLD)  # noqa: B023
            time.sleep(dice.random() * 0.15)
            if process.poll() is None:
                kill(process)
            if not list(state.glob("*/ledger.db")):  # it got to its end
                break
        else:
            assert "resuming the import" in site.command(*command(world, "--mode", mode)).stderr
    assert seen == {OLD, whole}
    assert (contents(world), world.tables()) == (whole, ["things"])
    assert look(world, "SELECT count(*) FROM things WHERE mixed = 'text' AND _extra IS NOT NULL") == (6,)


@others_when_slow("postgres")
def test_sigkill_and_the_same_command_again(embedded, world, state):
    storm(embedded, world, state, seed=1, mode="replace", kills=2 if world.dialect == "postgresql" else 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(9))
def test_sigkill_at_many_moments(embedded, world, state, seed):
    storm(embedded, world, state, seed, mode=["replace", "append", "upsert"][seed % 3], kills=3)


@pytest.fixture
def own(postgres_url):
    """A MongoDB to stop."""
    with MongoDB() as server, World(server.create_database(), postgres_url) as world:
        prepare(world)
        world.mongo_url += "?serverSelectionTimeoutMS=500"
        yield server, world


def test_a_mongodb_restart_fails_the_command_and_the_next_goes_on(embedded, own):
    server, world = own
    held = {"failCommands": ["find"], "blockConnection": True, "blockTimeMS": 60_000}
    world.mongo.client.admin.command("configureFailPoint", "failCommand", mode={"skip": 10}, data=held)
    with reader(world) as seen:
        process = embedded.start(*command(world, "--lanes", 2))
        until(lambda: loaded(world) >= 5)
        world.mongo.client.admin.command("fsync")
        server.kill()
        assert process.wait() == 1
        assert "error: MongoDB cannot be reached" in process.log.read_text()
        assert seen == {OLD}
        done = loaded(world)

        server.start()
        world.mongo.command("profile", 2)
        embedded.command(*command(world, "--lanes", 2))
    assert seen == {OLD, NEW}
    assert (
        0 < sum(each.get("nreturned", 0) for each in world.mongo.system.profile.find()) == COUNT - 100 * done
    )


def test_ctrl_c_says_how_to_go_on(embedded, lite):
    prepare(lite)
    slow = command(lite, "--chunk-rows", 5)
    process = embedded.start(*slow)
    until(lambda: loaded(lite))
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert "go on with: the same command" in process.log.read_text()
    assert contents(lite) == OLD


@pytest.mark.slow
def test_a_call_whose_earlier_try_was_overtaken_imports_afresh(embedded, lite, state):
    prepare(lite)
    process = embedded.start(*command(lite))
    until(lambda: loaded(lite))
    kill(process)
    lite.run()
    lite.things.update_many({}, {"$set": {"v": 3}})
    assert "importing afresh" in embedded.command(*command(lite)).stderr
    assert (contents(lite), lite.tables(), list(state.iterdir())) == ((COUNT, COUNT, 3), ["things"], [])


def age(state, minutes):
    """Make it look as if all calls so far had been that much earlier."""
    for file in state.glob("*/*"):
        earlier = file.stat().st_mtime - 60 * minutes
        os.utime(file, (earlier, earlier))


def crash_and_change(site, world):
    """Kill an import of version 2 once it has staged a range. The documents then become version 3."""
    prepare(world)
    process = site.start(*command(world))
    until(lambda: loaded(world))
    kill(process)
    world.things.update_many({}, {"$set": {"v": 3}})


@pytest.mark.parametrize(
    ("minutes", "told", "oldest"),
    [pytest.param(55, "resuming", 2, marks=pytest.mark.slow), (65, "starting afresh", 3)],
)
def test_a_call_resumes_only_within_an_hour(embedded, lite, state, minutes, told, oldest):
    crash_and_change(embedded, lite)
    age(state, minutes)
    assert told in embedded.command(*command(lite)).stderr
    assert (contents(lite), lite.tables(), list(state.iterdir())) == ((COUNT, COUNT, oldest), ["things"], [])


@pytest.mark.slow
def test_calls_that_get_no_further_do_not_renew_the_hour(embedded, own, state):
    server, world = own
    crash_and_change(embedded, world)
    server.stop()
    age(state, 40)
    assert "resuming" in embedded.command(*command(world), status=1).stderr
    server.start()
    age(state, 40)
    assert "starting afresh" in embedded.command(*command(world)).stderr
    assert (contents(world), world.tables()) == ((COUNT, COUNT, 3), ["things"])
