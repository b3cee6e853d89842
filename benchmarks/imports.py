"""MongoDB into SQL: the whole command, with default settings, beside Sling, dlt and a pymongoarrow script."""

import platform
import random
import socket
from datetime import datetime, timedelta
from functools import partial
from urllib.parse import urlsplit

import pymongo
from bson import Decimal128

from benchmarks.harness import TOKENBUS, expect, peer_python, row
from benchmarks.measure import measure
from benchmarks.workloads import PROGRAMS
from tokenbus.backends.sql import connect

PEERS = (
    "dlt[postgres]==1.31.0",
    "orjson",
    "pymongoarrow==1.15.0",
    "adbc-driver-postgresql==1.13.0",
    "adbc-driver-sqlite==1.13.0",
    # The last release whose wheel holds the program; later ones download it when they first run.
    f"sling-linux-{'arm64' if platform.machine() == 'aarch64' else 'amd64'}==1.4.11",
)
SCRIPT = "pymongoarrow + ADBC"
CITIES = ["Zürich", "Lisboa", "Kraków", "Leeds", "Malmö", "Torino", "Gent"]
documents = partial(row, group="imports", size=1_000_000, unit="documents")


def flat(n, dice):
    """Eleven fields, with the `_id` that the driver adds."""
    return {
        "n": n,
        "customer": f"Customer {dice.randrange(100_000)}",
        "email": f"buyer{dice.getrandbits(30)}@example.com",
        "city": dice.choice(CITIES),
        "status": dice.choice(["new", "paid", "shipped", "returned"]),
        "quantity": dice.randrange(1, 20),
        "price": round(dice.random() * 500, 2),
        "paid": dice.random() < 0.8,
        "created": datetime(2024, 1, 1) + timedelta(milliseconds=dice.getrandbits(35)),
        "note": "leave at the door, " * dice.randrange(4),
    }


def nested(n, dice):
    return flat(n, dice) | {
        "total": Decimal128(f"{dice.randrange(1_000_000)}E-2"),
        "address": {"street": f"{n % 300} High Street", "city": dice.choice(CITIES), "zip": n % 90_000},
        "items": [
            {"sku": f"SKU-{dice.randrange(9999)}", "count": k + 1, "price": round(dice.random() * 90, 2)}
            for k in range(dice.randrange(1, 6))
        ],
    }


def sparse(n, dice):
    fields = sorted(dice.sample(range(300), 10))
    return {"n": n} | {f"f{k}": (n, f"text {n}", n / 4)[k % 3] for k in fields}


def misfit(n, dice):
    """The sample sees none of the misfits, so a column has to be widened at the end."""
    return flat(n, dice) | ({"quantity": "many"} if n > 1000 and n % 1000 == 0 else {})


def fill(collection, shape, size):
    """Gives the names of the fields. Past 100,000 documents the server repeats them, with their own `n`."""
    dice, block = random.Random(1), min(size, 100_000)
    made = [shape(n, dice) for n in range(block)]
    collection.database.block.insert_many(made)
    for first in range(0, size, block):
        copy = [{"$limit": size - first}, {"$unset": "_id"}, {"$set": {"n": {"$add": ["$n", first]}}}]
        collection.database.block.aggregate(
            [*copy, {"$merge": {"into": collection.name, "whenMatched": "fail"}}]
        )
    collection.database.block.drop()
    return set().union(*made)


class Orders:
    """A collection, and each tool's way to import it."""

    def __init__(self, bench, shape, size):
        self.bench, self.size, self.uri = bench, size, bench.database(bench.mongo)
        with pymongo.MongoClient(self.uri) as client:
            self.fields = fill(client.get_default_database().orders, shape, size)
            client.admin.command("fsync")  # or the first contender would pay for it

    def target(self, kind):
        if kind == "sqlite":
            return f"sqlite:///{self.bench.folder() / 'target.db'}"
        server = getattr(self.bench, kind)
        if kind == "postgres":
            server.execute("CHECKPOINT")  # nobody pays for the one before
        return self.bench.database(server)

    def checked(self, sample, url, whole):
        engine = connect(url).engine
        with engine.connect() as db:
            found = db.exec_driver_sql("SELECT count(*), count(DISTINCT _id), sum(n) FROM orders").one()
            columns = db.exec_driver_sql("SELECT * FROM orders LIMIT 0").keys()
        engine.dispose()
        expect("fields with no column", self.fields - {*columns} if whole else set(), set())
        expect("rows, keys and their sum", tuple(found), (self.size, self.size, sum(range(self.size))))
        sample.count = self.size
        return sample

    def tokenbus(self, url, *flags):
        state = {"XDG_STATE_HOME": str(self.bench.folder())}
        return measure(TOKENBUS, "import", self.uri, "orders", "--to", url, *flags, env=state)

    def script(self, url):
        return measure(peer_python(*PEERS), PROGRAMS / "arrow_import.py", self.uri, "orders", url)

    def dlt(self, url):
        folder = self.bench.folder()
        command = [peer_python(*PEERS), PROGRAMS / "dlt_import.py", self.uri, "orders", url]
        return measure(*command, cwd=folder, env={"DLT_DATA_DIR": str(folder)})

    def sling(self, url, *flags):
        program = next(peer_python(*PEERS).parents[1].glob("lib/*/site-packages/sling_*/bin/sling-*"))
        database, parts = urlsplit(self.uri).path[1:], urlsplit(url)
        table, url = {
            "sqlite": ("main.orders", url.replace("////", "///")),
            "postgresql": ("public.orders", f"{url}?sslmode=disable"),
            "mysql": (f"{parts.path[1:]}.orders", url.replace("mysql://", "mariadb://")),
        }[parts.scheme]
        # Sling asks for its latest version even with telemetry off. A proxy that refuses keeps that at home.
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            env = dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), f"http://127.0.0.1:{closed.getsockname()[1]}")
            env |= {"NO_PROXY": "127.0.0.1", "AWS_EC2_METADATA_DISABLED": "true"}
            env |= {"SLING_HOME_DIR": str(self.bench.folder()), "SLING_LOADED_AT_COLUMN": "false"}
            source = ["--src-conn", "SOURCE", "--src-stream", f"{database}.orders"]
            source += ["--src-options", '{"flatten": 1}']  # a column for each top-level field
            target = ["--tgt-conn", "TARGET", "--tgt-object", table, *(flags or ["--mode", "full-refresh"])]
            return measure(program, "run", *source, *target, env=env | {"SOURCE": self.uri, "TARGET": url})

    def into(self, kind, tool, *flags, again=False):
        """A contender. With `again` it fills the table first, and only the second import counts."""

        def contender():
            url = self.target(kind)
            if again:
                tool(url, *flags)
            return self.checked(tool(url, *flags), url, whole="--pipeline" not in flags)

        return contender


def beside_peers(name, title, shape, kind, peers, **options):
    @documents(name, title, **options)
    def contenders(bench, size):
        orders = Orders(bench, shape, size)
        peer_python(*PEERS)
        tools = {"Tokenbus": orders.tokenbus, SCRIPT: orders.script, "Sling": orders.sling, "dlt": orders.dlt}
        yield {tool: orders.into(kind, tools[tool]) for tool in ("Tokenbus", *peers)}


BOTH, WIDE = (SCRIPT, "Sling"), {"group": "imports-wide", "size": 200_000}
ALL = (*BOTH, "dlt")
beside_peers("import-flat", "Flat documents into PostgreSQL", flat, "postgres", ALL, goals={"Tokenbus": 2})
beside_peers(
    "import-nested", "Nested documents into PostgreSQL", nested, "postgres", ALL, goals={"Tokenbus": 4.6}
)
beside_peers("import-small", "A small import into SQLite", flat, "sqlite", BOTH, **WIDE | {"size": 100})
beside_peers("import-sqlite", "Flat documents into SQLite", flat, "sqlite", BOTH, **WIDE)
beside_peers("import-mariadb", "Flat documents into MariaDB", flat, "mariadb", ["Sling"], **WIDE)
beside_peers("import-sparse", "300 sparse fields into PostgreSQL", sparse, "postgres", BOTH, **WIDE)
# Sling stops at the first misfit, and the script has no way to widen a column.
beside_peers("import-misfits", "One misfit in 1,000, into PostgreSQL", misfit, "postgres", [], **WIDE)


@documents("import-again", "Replace the rows of a PostgreSQL table", **WIDE)
def again(bench, size):
    """The script drops the table and makes it anew, with no regard for its indexes, grants and views."""
    orders = Orders(bench, flat, size)
    tools = {"Tokenbus": orders.tokenbus, SCRIPT: orders.script}
    yield {name: orders.into("postgres", tool, again=True) for name, tool in tools.items()}


@documents("import-upsert", "Upsert every row of a PostgreSQL table", **WIDE)
def upsert(bench, size):
    orders = Orders(bench, flat, size)
    by_key = ("--mode", "incremental", "--primary-key", "_id")
    yield {
        "Tokenbus": orders.into("postgres", orders.tokenbus, "--mode", "upsert", again=True),
        "Sling": orders.into("postgres", orders.sling, *by_key, again=True),
    }


@documents("import-pipeline", "A pipeline into PostgreSQL", **WIDE)
def pipeline(bench, size):
    orders = Orders(bench, flat, size)
    each = '[{"$addFields": {"amount": {"$multiply": ["$price", "$quantity"]}}}]'
    grouped = '[{"$group": {"_id": "$n", "n": {"$first": "$n"}, "amount": {"$sum": "$price"}}}]'
    yield {
        "Tokenbus, $addFields": orders.into("postgres", orders.tokenbus, "--pipeline", each),
        "Tokenbus, $group": orders.into("postgres", orders.tokenbus, "--pipeline", grouped),
    }


# At most twelve times as long is at least 0.83 times the rate.
@documents(
    "import-scale",
    "Ten times the documents, into PostgreSQL",
    group="scale",
    size=10_000_000,
    goals={"Tokenbus, all documents": 0.83},
)
def scale(bench, size):
    many, few = Orders(bench, flat, size), Orders(bench, flat, size // 10)

    def in_200_mb():
        sample = many.into("postgres", many.tokenbus)()
        expect(f"at most 200 MB in a process ({sample.largest:,} bytes)", sample.largest <= 200e6, True)
        return sample

    yield {
        "Tokenbus, all documents": in_200_mb,
        "a tenth of them": few.into("postgres", few.tokenbus),
    }
