"""The ledger's tables as they are today. Times are seconds by the ledger's clock; flags are 0 or 1."""

import secrets
from typing import Any

import sqlalchemy as sa

TEXT, BYTES, NUMBER, REAL = sa.Text, sa.LargeBinary, sa.BigInteger, sa.Double
ROW_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_ALL = sa.MetaData()
_INDEXES: list[str] = []


def create(connection: sa.Connection, revision: str) -> None:
    """Make a new ledger. Only an older one needs Alembic, which takes long to load."""
    _ALL.create_all(connection, checkfirst=False)
    run = connection.exec_driver_sql
    for statement in _INDEXES:
        run(statement)
    run(f"INSERT INTO meta VALUES ('id', '{secrets.token_hex(8)}'), ('retried', '')")
    run(f"INSERT INTO alembic_version VALUES ('{revision}')")
    if connection.dialect.name == "postgresql":
        run("ALTER TABLE bodies ALTER COLUMN body SET STORAGE EXTERNAL")
        run("ALTER TABLE slices SET (fillfactor = 30)")


def table(name: str, key: str, /, **columns: Any) -> None:
    """A column given as an int is a number with that default."""
    sa.Table(
        name,
        _ALL,
        *(
            sa.Column(column, NUMBER, nullable=False, server_default=str(kind))
            if isinstance(kind, int)
            else sa.Column(column, kind)
            for column, kind in columns.items()
        ),
        sa.PrimaryKeyConstraint(*key.split()),
    )


def index(name: str, columns: str, where: str | None = None, unique: bool = False) -> None:
    on, only = name.split("_")[0], f"WHERE {where}" if where else ""
    _INDEXES.append(f"CREATE {'UNIQUE ' * unique}INDEX {name} ON {on} ({', '.join(columns.split())}) {only}")


table("alembic_version", "version_num", version_num=sa.String(32))
table("meta", "name", name=TEXT, value=TEXT)
table("topics", "name", name=TEXT, identity=TEXT, trimmed=REAL)  # those that Tokenbus created

table(
    "workers",
    "id",
    id=TEXT,
    host=TEXT,
    pid=NUMBER,
    born=REAL,
    renewed=REAL,
    lease=REAL,
    idle=0,
    groups=TEXT,
)
table(
    "subscriptions",
    "grp topic",
    grp=TEXT,
    topic=TEXT,
    profile=TEXT,
    days=REAL,
    reader=TEXT,
    identity=TEXT,
)
table("cursors", "grp topic part", grp=TEXT, topic=TEXT, part=0, pos=0, lost=REAL)
table("lanes", "fanout grp lane", fanout=TEXT, grp=TEXT, lane=0, counter=0, touched=REAL)
index("lanes_touched", "touched")

table(
    "fanouts",
    "seq",
    seq=ROW_ID,
    id=TEXT,
    run=TEXT,
    parent=TEXT,
    role=TEXT,
    root=0,
    awaited=1,
    plain=0,  # nothing hangs on its end
    topic=TEXT,
    grp=TEXT,
    profile=TEXT,
    key=BYTES,
    lanes=1,
    payload=TEXT,
    created=REAL,
    ended=REAL,
    state=TEXT,  # open; called, when its own calls have ended; done, when all that follows has too
    halt=0,
    unsent=0,
    sender=TEXT,
    sender_until=REAL,
    partitions=NUMBER,
    spooled=0,  # the bytes of its tokens that are sent
    total=0,
    sent=0,
    taken=0,
    done=0,
    skipped=0,
    children=0,
    documents=0,
    muted=0,  # something below it was cancelled
    gaps=TEXT,  # the profiles with a skipped or cancelled job, here or below
    results=BYTES,
    answered=0,
    error=TEXT,
    failed_call=NUMBER,
    spec=BYTES,
    outbox=BYTES,
)
index("fanouts_id", "id", unique=True)
index("fanouts_run", "run")
index("fanouts_roots", "seq", "root = 1")
index("fanouts_unfinished", "run", "state <> 'done'")
index("fanouts_ended", "ended", "state = 'done'")
index("fanouts_halted", "run", "halt > 0")
index("fanouts_cancelling", "seq", "halt > 1 AND state = 'open'")
index("fanouts_unsent", "seq", "unsent = 1")
index("fanouts_keyed", "topic key seq", "state = 'open' AND key IS NOT NULL")
index("fanouts_keyed_unsent", "topic key seq", "unsent = 1 AND key IS NOT NULL")
index("fanouts_keyed_lanes", "topic key seq", "state = 'open' AND key IS NOT NULL AND lanes > 1")
table("readers", "fanout grp", fanout=TEXT, grp=TEXT, remaining=0, days=REAL)
table("closers", "scope id", scope=TEXT, id=TEXT, created=REAL, spec=BYTES)

table("files", "name", name=TEXT, days=REAL, keep_until=REAL)
index("files_keep", "keep_until")
table("holds", "holder name", holder=TEXT, name=TEXT)
index("holds_name", "name")

table(
    "slices",
    "id",
    id=ROW_ID,
    grp=TEXT,
    topic=TEXT,
    part=0,
    replay=TEXT,
    queue=BYTES,
    sharing=0,
    run=TEXT,  # when all its messages have the same
    low=0,  # messages before this offset are counted as finished
    pos=0,  # and those before this one are finished
    high=0,
    size=0,
    state=TEXT,  # behind, ready, running, waiting, failed or dead
    due=REAL,
    epoch=NUMBER,
    worker=TEXT,
    runner=TEXT,
    lease=REAL,
    stop=0,
    # The rest is about the job at `pos`.
    since=REAL,
    attempt=0,
    spent=0,
    span=1,
    job=TEXT,
    job_run=TEXT,
    job_key=BYTES,
    waits_for=TEXT,
    fails=TEXT,
    plan=BYTES,
)
index("slices_queue", "grp queue id")
index("slices_heads", "grp queue", "state <> 'behind'")
index("slices_state", "state due")
index("slices_epoch", "epoch", "epoch IS NOT NULL", unique=True)
index("slices_partition", "grp topic part high")
index("slices_run", "run")
index("slices_replay", "replay", "replay <> ''")
index("slices_waits", "waits_for", "waits_for IS NOT NULL")
index("slices_fails", "fails", "fails IS NOT NULL")
table("bodies", "id", id=ROW_ID, body=BYTES)  # apart, so that a job's progress rewrites a small row

table("gates", "seq", seq=ROW_ID, grp=TEXT, fanout=TEXT, staging_until=REAL)
table("drops", "seq", seq=ROW_ID, grp=TEXT, topic=TEXT, part=0, upto=0, key=BYTES)
table(
    "failures",
    "job attempt",
    job=TEXT,
    attempt=0,
    grp=TEXT,
    run=TEXT,
    fanout=TEXT,
    counter=0,
    happened=REAL,
    skipped=0,
    error=TEXT,
    traceback=TEXT,
)
index("failures_fanout", "fanout")
index("failures_happened", "happened")
table("notes", "run id", run=TEXT, id=TEXT, kind=TEXT, body=TEXT, written=REAL)
table("ticks", "minute grp", minute=0, grp=TEXT, done=0, failed=0)
