"""The ledger's tables as they are today. Times are seconds by the ledger's clock.

A change here also needs a step in the newest revision under `migrations`.
"""

import secrets
from collections.abc import Collection
from enum import StrEnum
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import BigInteger, Boolean, CheckConstraint, Column, Double, LargeBinary, Table, Text

from tokenbus.contracts.states import FanOutState, Halt, Sharing, SliceState

UNEXAMINED = 2**62
"""The turn of an outbox row that no relay has looked at yet."""

_SCHEMA = sa.MetaData()
_ROW_ID = BigInteger().with_variant(sa.Integer, "sqlite")


def _key(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _serial(name: str) -> Column[int]:
    return Column(name, _ROW_ID, sa.Identity(), primary_key=True)


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _count(name: str, default: int = 0) -> Column[int]:
    return Column(name, BigInteger, nullable=False, server_default=sa.text(str(default)))


def _seconds(name: str) -> Column[float]:
    return Column(name, Double, nullable=False, server_default=sa.text("0"))


def _flag(name: str) -> Column[bool]:
    return Column(name, Boolean, nullable=False, server_default=sa.false())


def _one_of(values: type[StrEnum], constraint: str) -> sa.Enum:
    return sa.Enum(*map(str, values), name=constraint, native_enum=False, create_constraint=True, length=12)


ALEMBIC_VERSION = Table("alembic_version", _SCHEMA, _key("version_num", sa.String(32)))
META = Table("meta", _SCHEMA, _key("name"), Column("value", Text))
TOPICS = Table(  # those that Tokenbus created
    "topics",
    _SCHEMA,
    _key("name"),
    Column("identity", Text),
    Column("trimmed", Double),  # records from before this time may be gone
)
WORKERS = Table(
    "workers",
    _SCHEMA,
    _key("id"),
    _required("host", Text),
    _required("pid", BigInteger),
    _required("born", Double),
    _required("renewed", Double),
    _required("lease", Double),
    _count("wanting_work"),  # its runners that have a free place
    _required("groups", Text),
)

# What each group reads.

GROUPS = Table(
    "groups",
    _SCHEMA,
    _key("name"),
    _required("profile", Text),
    _required("backup_days", Double),
    # Whose slices may run: "" for the group's own, a replay's id, or null while a replay is being queued.
    Column("replay", Text, server_default=""),
    _count("code_version"),  # runners look for edited handlers when it changes
    _flag("is_paused"),
    _flag("has_key_barriers"),
    _flag("has_max_running"),
    _seconds("spacing"),  # of its rate limit's slots
    _seconds("last_slot"),
    _seconds("lead"),  # how long before a slot its last taker had to ask
)
SUBSCRIPTIONS = Table(
    "subscriptions",
    _SCHEMA,
    _key("group_name"),
    _key("topic"),
    Column("reader", Text),  # a worker
    Column("identity", Text),  # of the topic, as the group last saw it
    Column("refusal", Text),  # why the bus does not let the group read it
    Column("refused", Double),
)
CURSORS = Table(
    "cursors",
    _SCHEMA,
    _key("group_name"),
    _key("topic"),
    _key("partition", BigInteger),
    _count("next_offset"),
    Column("passed_over", Double),  # when it last moved past records without reading them
)
LANES = Table(  # the last counter that a group has taken in, by which it drops repeats
    "lanes",
    _SCHEMA,
    _key("list_id"),
    _key("group_name"),
    _key("lane", BigInteger),
    _required("fanout", Text),
    _count("counter"),
    _required("touched", Double),
)
CANCEL_MARKS = Table(  # a group drops what it reads before this offset
    "cancel_marks",
    _SCHEMA,
    _serial("seq"),
    _required("group_name", Text),
    _required("topic", Text),
    _required("partition", BigInteger),
    _required("end_offset", BigInteger),
    Column("key", LargeBinary),
)
REPLAY_BARRIERS = Table(  # a group's first that has no key decides its `replay`
    "replay_barriers",
    _SCHEMA,
    _serial("seq"),
    _required("group_name", Text),
    _required("fanout", Text),
    Column("staging_until", Double),
    Column("topic", Text),
    Column("key", LargeBinary),  # set if only this key of the topic has to wait
)
SCHEDULES = Table(
    "schedules",
    _SCHEMA,
    _key("group_name"),
    _required("rule", Text),  # empty if the profile has none any more
    _required("timezone", Text),
    _required("next_tick", Double),
    Column("last_run", Text),
    Column("last_tick", Double),
    Column("previous", Double),  # the tick of the last successful run before that one
)
SOURCES = Table(
    "sources", _SCHEMA, _key("name"), Column("worker", Text), _count("version"), Column("state", LargeBinary)
)

# What is sent.

RUNS = Table(  # a lone event has a row only if it is cancelled
    "runs",
    _SCHEMA,
    _serial("seq"),
    _required("id", Text),
    _required("created", Double),
    _flag("is_listed"),
    Column("cancelled", Double),
)
FANOUTS = Table(
    "fanouts",
    _SCHEMA,
    _serial("seq"),
    _required("id", Text),
    _required("list_id", Text),
    _required("run", Text),
    Column("parent", Text),
    _required("role", Text),
    _flag("is_awaited"),
    _flag("is_plain"),  # nothing but its parent hangs on its end, so its spec need not be read for that
    _flag("is_bundle"),
    _required("topic", Text),
    Column("group_name", Text),  # null for events, which nobody answers
    Column("profile", Text),
    Column("key", LargeBinary),
    _count("lanes", 1),
    Column("payload", Text),
    _required("created", Double),
    Column("ended", Double),
    _required("state", _one_of(FanOutState, "fanouts_state")),
    Column("halt", _one_of(Halt, "fanouts_halt")),
    _count("total"),
    _count("sent"),
    _count("spooled"),  # the bytes of its tokens that are sent
    _count("taken"),  # by its group's intake
    _count("done"),
    _count("skipped"),
    _count("diverted"),  # the events of a bundle that other fan-outs send
    _count("children"),  # the unfinished fan-outs that its calls have started
    _count("items_read"),  # as its jobs report them, for the progress bar
    _flag("has_cancelled_part"),
    Column("incomplete", Text),  # the profiles with a skipped or cancelled job below it
    Column("results", LargeBinary),  # the variables that its finalizers have set
    _flag("is_answered"),  # for a synchronous route, with these two:
    Column("error", Text),
    Column("failed_call", BigInteger),
    _required("spec", LargeBinary),
    CheckConstraint("(state = 'done') = (ended IS NOT NULL)", name="fanouts_ended_when_done"),
)
OUTBOX = Table(
    "outbox",
    _SCHEMA,
    _serial("seq"),
    _required("fanout", Text),
    _required("topic", Text),
    Column("key", LargeBinary),
    _count("turn", UNEXAMINED),  # the order within its key
    Column("waits_for", Text),  # an earlier fan-out of its key, at whose next step it is looked at again
    Column("sender", Text),
    _seconds("leased_until"),
    Column("partitions", BigInteger),  # how many the topic had when it began
    Column("lanes_ahead", LargeBinary),  # the lanes that a broken-off round took beyond `sent`
    Column("refused", Double),  # when the bus refused it; it then waits for `retry`, `skip` or `cancel`
    _count("refusals"),
    Column("refusal", Text),
    _count("refused_counter"),  # the one record that was refused, or 0 for all
    Column("owner", Text),  # the group under which a refusal is shown
    Column("body", LargeBinary),  # its tokens or values, when they are few
    Column("diverted", LargeBinary),  # the counters of a bundle's events that other fan-outs send
    _flag("is_diverted"),  # its key's later events leave their stream too, and queue behind it
)
DELAYED = Table(
    "delayed",
    _SCHEMA,
    _serial("seq"),
    _required("id", Text),
    _required("run", Text),
    _required("topic", Text),
    Column("key", LargeBinary),
    _required("due", Double),
    _required("spec", LargeBinary),
)
RESULTS = Table(
    "results", _SCHEMA, _key("fanout"), _key("counter", BigInteger), _required("value", LargeBinary)
)
FINALIZERS = Table(  # each is started when its root fan-out has nothing else left
    "finalizers",
    _SCHEMA,
    _key("root"),
    _key("id"),
    _required("created", Double),
    _required("spec", LargeBinary),
)
PENDING_SUBSCRIBERS = Table(  # groups that still need a fan-out's files or variables
    "pending_subscribers",
    _SCHEMA,
    _key("fanout"),
    _key("group_name"),
    _count("remaining"),
    _required("backup_days", Double),
)
FILES = Table(
    "files",
    _SCHEMA,
    _key("name"),
    Column("days", Double),  # the longest that a holder has asked to keep it
    Column("keep_until", Double),  # negative once it is being deleted
)
FILE_REFS = Table("file_refs", _SCHEMA, _key("holder"), _key("name"))

# What runs.

CLAIMS = Table(
    "claims",
    _SCHEMA,
    _key("epoch", BigInteger),
    _required("worker", Text),
    _required("runner", Text),
    _required("lease", Double),
    _count("applied"),  # how often its runner has applied outcomes
    _flag("must_apply"),  # someone else has changed its slices, or wants them back
)
PLACES = Table(  # what each claim has of a group's `max_running`
    "places", _SCHEMA, _key("group_name"), _key("epoch", BigInteger), _count("taken"), _count("most")
)
OUTCOMES = Table(  # recorded, and not yet applied
    "outcomes",
    _SCHEMA,
    Column("seq", _ROW_ID, sa.Identity(), nullable=False),
    _required("epoch", BigInteger),
    _required("body", LargeBinary),
    # Each index costs every job. SQLite needs none, since it records in files.
    sa.PrimaryKeyConstraint("seq").ddl_if(dialect="sqlite"),
    sa.Index("outcomes_epoch", "epoch").ddl_if(dialect="postgresql"),
)
SLICES = Table(
    "slices",
    _SCHEMA,
    _serial("id"),  # also the order within its queue
    _required("group_name", Text),
    _required("topic", Text),
    _required("partition", BigInteger),
    _required("replay", Text),
    _required("gate", Text),  # it may run while this is its group's `replay`
    _required("queue", LargeBinary),
    _required("sharing", _one_of(Sharing, "slices_sharing")),
    Column("run", Text),  # when all its messages have the same
    _required("low", BigInteger),  # the offset of its first unfinished message
    _required("high", BigInteger),
    _required("size", BigInteger),
    Column("gone", LargeBinary),  # the later offsets that are still in its body, and have left it
    _required("state", _one_of(SliceState, "slices_state")),
    _required("due", Double),
    Column("since", Double),  # when it was claimed, or its first job failed
    Column("epoch", BigInteger),
    _count("concurrency", 1),  # of its claim's profile, with the next, to tell what is in flight
    _count("batch"),
    _flag("has_cancelled"),  # jobs that may be in flight have been cancelled
    Column("split", LargeBinary),  # how far the halving of a failed batch is
    # The rest is about its first job, if that has failed or waits.
    Column("job", Text),
    Column("job_run", Text),
    Column("job_key", LargeBinary),
    _count("spent"),  # its failures since the last `retry`
    _count("span", 1),  # the size of its batch
    Column("waits_for", Text),  # the synchronous fan-out that it has started
    Column("fails", Text),  # the synchronous fan-out that fails with it
    Column("deferred_since", Double),  # when it first raised `Retry`
    Column("plan", LargeBinary),  # set when its handler has run, and its routes go on
    CheckConstraint("(state = 'running') = (epoch IS NOT NULL)", name="slices_claimed_when_running"),
    CheckConstraint("state <> 'waiting' OR waits_for IS NOT NULL", name="slices_waiting_for_a_route"),
    CheckConstraint("state NOT IN ('held', 'dead') OR spent > 0", name="slices_failed_when_held"),
    CheckConstraint("size > 0", name="slices_not_empty"),
    sqlite_autoincrement=True,  # an id is never used again
)
BODIES = Table(
    "bodies", _SCHEMA, Column("id", _ROW_ID, primary_key=True), Column("body", LargeBinary)
)  # apart, as they are large

# What has happened.

FAILURES = Table(
    "failures",
    _SCHEMA,
    _key("job"),
    _key("attempt", BigInteger),
    _required("group_name", Text),
    _required("run", Text),
    Column("fanout", Text),
    _count("counter"),
    _required("happened", Double),
    _flag("is_skipped"),
    _required("error", Text),
    Column("traceback", Text),
)
NOTES = Table(
    "notes",
    _SCHEMA,
    _key("run"),
    _key("id"),
    Column("kind", Text),
    Column("body", Text),
    Column("written", Double),
)
THROUGHPUT = Table(
    "throughput",
    _SCHEMA,
    _key("minute", BigInteger),
    _key("group_name"),
    _key("shard", BigInteger),  # so that runners do not wait for one row
    _count("done"),
    _count("failed"),
)


class _Index(NamedTuple):
    table: Table
    name: str
    columns: str
    where: str | None = None
    is_unique: bool = False

    def create(self, connection: sa.Connection) -> None:
        # Made only now, and on a stand-in for the table: an option of a dialect loads that dialect.
        names, options = self.columns.split(), dict[str, Any]()
        if self.where:
            options[f"{connection.dialect.name}_where"] = sa.text(self.where)
        index = sa.Index(f"{self.table.name}_{self.name}", *names, unique=self.is_unique, **options)
        Table(self.table.name, sa.MetaData(), *map(Column, names), index)
        index.create(connection)


_INDEXES = [
    _Index(LANES, "touched", "touched"),
    _Index(RUNS, "id", "id", is_unique=True),
    _Index(RUNS, "created", "created"),
    _Index(RUNS, "cancelled", "cancelled", "cancelled IS NOT NULL"),
    _Index(FANOUTS, "id", "id", is_unique=True),
    _Index(FANOUTS, "run", "run seq"),
    _Index(FANOUTS, "unfinished", "run", "state <> 'done'"),
    _Index(FANOUTS, "ended", "ended", "state = 'done'"),
    _Index(FANOUTS, "halted", "state seq", "halt IS NOT NULL"),
    _Index(FANOUTS, "keyed", "topic key seq", "state = 'sent' AND key IS NOT NULL"),
    _Index(FANOUTS, "keyed_lanes", "topic key lanes", "state = 'sent' AND key IS NOT NULL AND lanes > 1"),
    _Index(OUTBOX, "fanout", "fanout", is_unique=True),
    _Index(OUTBOX, "ready", "turn seq", "waits_for IS NULL AND refused IS NULL"),
    _Index(OUTBOX, "keyed", "topic key turn seq", "key IS NOT NULL"),
    _Index(OUTBOX, "waiting", "waits_for", "waits_for IS NOT NULL"),
    _Index(OUTBOX, "refused", "seq", "refusals > 0"),
    _Index(OUTBOX, "diverted", "topic", "is_diverted"),
    _Index(DELAYED, "id", "id", is_unique=True),
    _Index(DELAYED, "run", "run"),
    _Index(DELAYED, "due", "due seq"),
    _Index(PLACES, "epoch", "epoch"),
    _Index(FILES, "keep", "keep_until"),
    _Index(FILE_REFS, "name", "name"),
    _Index(SLICES, "queue", "group_name queue id"),
    _Index(SLICES, "head", "queue group_name", "state <> 'behind' AND state <> 'dead'", is_unique=True),
    _Index(SLICES, "ready", "group_name gate due", "state = 'ready'"),
    _Index(SLICES, "claimed", "epoch", "epoch IS NOT NULL"),
    _Index(SLICES, "unfinished", "group_name topic partition low", "state <> 'dead' AND replay = ''"),
    _Index(SLICES, "shared", "group_name topic partition", "sharing <> 'key' AND replay = ''"),
    _Index(SLICES, "run", "run"),
    _Index(SLICES, "replay", "replay", "replay <> ''"),
    _Index(SLICES, "failing", "group_name id", "spent > 0"),
    _Index(SLICES, "job_run", "job_run", "job_run IS NOT NULL"),
    _Index(SLICES, "waiting", "waits_for", "waits_for IS NOT NULL"),
    _Index(SLICES, "fails", "fails", "fails IS NOT NULL"),
    _Index(FAILURES, "fanout", "fanout"),
    _Index(FAILURES, "happened", "happened"),
]


def create_tables(connection: sa.Connection, leaving_out: Collection[str] = ()) -> None:
    wanted = [table for table in _SCHEMA.sorted_tables if table.name not in leaving_out]
    _SCHEMA.create_all(connection, wanted, checkfirst=False)
    for index in _INDEXES:
        if index.table in wanted:
            index.create(connection)


def create(connection: sa.Connection, revision: str) -> None:
    """Make a new ledger. Only an older one needs Alembic, which takes long to load."""
    create_tables(connection)
    connection.execute(META.insert().values(name="id", value=secrets.token_hex(8)))
    connection.execute(ALEMBIC_VERSION.insert().values(version_num=revision))
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("ALTER TABLE bodies ALTER COLUMN body SET STORAGE EXTERNAL")
