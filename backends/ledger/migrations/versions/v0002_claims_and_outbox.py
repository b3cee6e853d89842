"""Give claims, outcomes, runs, groups and the outbox tables of their own, and the others checked states.

It makes its tables from `schema.py`, and packs messages as today's code does. Before a later revision
changes either, copy them here as they are.
"""

import re

from alembic import op
from msgspec import json, msgpack
from sqlalchemy import Connection, Row, text

from tokenbus.backends.ledger import schema, tables
from tokenbus.backends.packing import pack, unpack
from tokenbus.backends.processes import Identity
from tokenbus.contracts.causes import cause_of
from tokenbus.contracts.errors import TokenbusError
from tokenbus.contracts.fanout import Plan
from tokenbus.contracts.import_summaries import add_summary
from tokenbus.contracts.messages import Message
from tokenbus.contracts.outcomes import Done

revision = "0002"
down_revision = "0001"

_REPLACED = (
    *("workers", "subscriptions", "cursors", "lanes", "fanouts", "readers", "closers"),
    *("holds", "slices", "gates", "drops", "failures", "ticks"),
)
_KEPT = ("alembic_version", "meta", "topics", "files", "bodies", "notes")
_COPIES = (
    "DELETE FROM meta WHERE name = 'retried'",
    """INSERT INTO groups (name, profile, backup_days)
       SELECT grp, max(profile), max(days) FROM old_subscriptions GROUP BY grp""",
    """INSERT INTO groups (name, profile, backup_days)
       SELECT grp, max(profile), 0 FROM old_fanouts
       WHERE role = 'replay' AND grp NOT IN (SELECT name FROM groups) GROUP BY grp""",
    """INSERT INTO subscriptions (group_name, topic, identity)
       SELECT grp, topic, identity FROM old_subscriptions""",
    # Where a subscription began is not known, so any may have passed over what was published before now.
    """INSERT INTO cursors (group_name, topic, "partition", next_offset, passed_over)
       SELECT grp, topic, part, pos, CASE WHEN grp = topic THEN lost ELSE :now END FROM old_cursors""",
    """INSERT INTO lanes (list_id, group_name, lane, fanout, counter, touched)
       SELECT fanout, grp, lane, fanout, counter, touched FROM old_lanes""",
    """INSERT INTO cancel_marks (group_name, topic, "partition", end_offset, key)
       SELECT grp, topic, part, upto, key FROM old_drops ORDER BY seq""",
    """INSERT INTO replay_barriers (group_name, fanout, staging_until)
       SELECT grp, fanout, staging_until FROM old_gates ORDER BY seq""",
    # A replay's dead letter that has been retried now needs a barrier too.
    """INSERT INTO replay_barriers (group_name, fanout)
       SELECT DISTINCT grp, replay FROM old_slices
       WHERE replay <> '' AND state <> 'dead' AND replay NOT IN (SELECT fanout FROM old_gates)""",
    """UPDATE groups SET replay = (SELECT CASE WHEN staging_until IS NULL THEN fanout END FROM replay_barriers
                                   WHERE group_name = groups.name ORDER BY seq LIMIT 1)
       WHERE name IN (SELECT group_name FROM replay_barriers)""",
    """INSERT INTO runs (id, created, is_listed, cancelled)
       SELECT run, min(created), max(root) = 1, CASE WHEN max(halt) = 3 THEN max(created) END
       FROM old_fanouts GROUP BY run HAVING max(root) = 1 OR max(halt) = 3 ORDER BY min(seq)""",
    # A row with no topic only stood for the cancel of a lone event.
    """INSERT INTO fanouts (id, list_id, run, parent, role, is_awaited, is_plain, topic, group_name,
           profile, key, lanes, payload, created, ended, state, halt, total, sent, spooled, taken, done,
           skipped, children, items_read, has_cancelled_part, incomplete, results, is_answered, error,
           failed_call, spec)
       SELECT id, id, run, parent, role, awaited = 1, plain = 1, topic, grp, profile, key,
           lanes, payload, created, ended,
           CASE WHEN state <> 'open' THEN state WHEN unsent = 1 THEN 'unsent' ELSE 'sent' END,
           CASE WHEN halt = 1 THEN 'skipped' WHEN halt > 1 THEN 'cancelled' END,
           total, sent, spooled, taken, done, skipped, children,
           documents, muted = 1, gaps, results, answered = 1, error, failed_call, spec
       FROM old_fanouts WHERE topic <> '-' OR total > 0 ORDER BY seq""",
    # Newer events of a key travel in their topic's stream, and must not pass these.
    """INSERT INTO outbox (fanout, topic, key, partitions, body, is_diverted)
       SELECT id, topic, key, partitions, outbox, key IS NOT NULL AND grp IS NULL FROM old_fanouts
       WHERE state = 'open' AND unsent = 1 ORDER BY seq""",
    "INSERT INTO finalizers (root, id, created, spec) SELECT scope, id, created, spec FROM old_closers",
    """INSERT INTO pending_subscribers (fanout, group_name, remaining, backup_days)
       SELECT fanout, grp, remaining, days FROM old_readers""",
    "INSERT INTO file_refs (holder, name) SELECT holder, name FROM old_holds",
    """INSERT INTO failures
           (job, attempt, group_name, run, fanout, counter, happened, is_skipped, error, traceback)
       SELECT job, attempt, grp, run, fanout, counter, happened, skipped = 1, error, traceback
       FROM old_failures""",
    """INSERT INTO throughput (minute, group_name, shard, done, failed)
       SELECT minute, grp, 0, done, failed FROM old_ticks""",
    # Any worker takes these over, since theirs is gone.
    """INSERT INTO claims (epoch, worker, runner, lease)
       SELECT epoch, worker, runner, lease FROM old_slices WHERE state = 'running'""",
)
# A key's queue is now of one partition, so one that spanned several has become several.
_PROMOTE = """UPDATE slices SET state = 'ready' WHERE state = 'behind'
              AND id IN (SELECT min(id) FROM slices WHERE state <> 'dead' GROUP BY group_name, queue)"""
_SHARING = ("key", "partition", "single")
_OLD_QUEUE = re.compile(rb"(\w*\|[^|]*\|)(.)(.*)", re.DOTALL)


def upgrade() -> None:
    connection = op.get_bind()
    now = op.get_context().config.attributes["now"]  # type: ignore[union-attr]
    _refuse_beside_a_live_worker(connection, now)
    for name in _REPLACED:  # copied, since a renamed table would keep the names of its indexes
        connection.execute(text(f"CREATE TABLE old_{name} AS SELECT * FROM {name}"))
        connection.execute(text(f"DROP TABLE {name}"))
    schema.create_tables(connection, leaving_out=_KEPT)
    for statement in _COPIES:
        connection.execute(text(statement), {"now": now})
    last = 0
    while rows := connection.execute(
        text(f"SELECT * FROM old_slices WHERE id > {last} ORDER BY id LIMIT 2000")
    ).all():
        connection.execute(tables.SLICES.insert(), [_slice(connection, row) for row in rows])
        last = rows[-1].id
    connection.execute(text(_PROMOTE))
    _name_causes(connection)
    if connection.dialect.name == "postgresql":
        connection.execute(text(f"SELECT setval('slices_id_seq', {last + 1})"))
    for name in _REPLACED:
        connection.execute(text(f"DROP TABLE old_{name}"))


def _name_causes(connection: Connection) -> None:
    rows = connection.execute(text("SELECT job, attempt, error FROM failures")).all()
    if causes := [{"job": job, "attempt": attempt, "cause": cause_of(error)} for job, attempt, error in rows]:
        statement = "UPDATE failures SET cause = :cause WHERE job = :job AND attempt = :attempt"
        connection.execute(text(statement), causes)


def _refuse_beside_a_live_worker(connection: Connection, now: float) -> None:
    longest_lease = "SELECT max(s.lease) FROM slices s WHERE s.worker = w.id AND s.state = 'running'"
    query = f"SELECT host, pid, born, renewed, lease, ({longest_lease}) AS job_lease FROM workers w"
    for host, pid, born, renewed, lease, job_lease in connection.execute(text(query)).all():
        left = renewed + max(lease, job_lease or 0) - now
        if left > 0 and not Identity(host, pid, born).gone:
            raise TokenbusError(
                f"a worker of Tokenbus 0.1.0 (process {pid} on {host.partition(' ')[0]}) is using this "
                "ledger, which has to be upgraded. Stop every such worker first. One that was killed on "
                f"another host counts until its lease has run out, in {left:,.0f} seconds"
            )


def _slice(connection: Connection, old: Row[tuple[object, ...]]) -> dict[str, object]:
    """Convert a slice's row. Its attempts go into its messages, and its position becomes an outcome."""
    if old.attempt:
        _store_attempts(connection, old)
    if old.pos > old.low:
        finished = msgpack.encode([Done(old.id, old.low, old.pos - 1)])
        connection.execute(tables.OUTCOMES.insert().values(epoch=old.epoch, body=finished))
    same = "id topic replay run low high size due since epoch job job_run job_key span waits_for fails"
    return {name: getattr(old, name) for name in same.split()} | {
        "group_name": old.grp,
        "partition": old.part,
        "gate": old.replay,
        "queue": _queue(old),
        "plan": old.plan and _plan(connection, old),
        "sharing": _SHARING[old.sharing],
        "state": "held" if old.state == "failed" else old.state,
        "has_cancelled": old.state == "running" and old.stop > 0,
        "spent": max(old.spent, old.state in ("failed", "dead")),
    }


def _store_attempts(connection: Connection, old: Row[tuple[object, ...]]) -> None:
    this = tables.BODIES.c.id == old.id
    body = connection.execute(tables.BODIES.select().where(this)).one().body
    messages = msgpack.decode(unpack(body), type=list[Message])
    for message in [each for each in messages if each.offset >= old.pos][: old.span]:
        message.attempts = old.attempt
    connection.execute(tables.BODIES.update().where(this).values(body=pack(messages)))


def _plan(connection: Connection, old: Row[tuple[object, ...]]) -> bytes:
    """Convert a waiting job's plan. A finalizer's results now include those of the finalizers before it."""
    plan = msgpack.decode(old.plan, type=Plan)
    if plan.results:
        body = connection.execute(tables.BODIES.select().where(tables.BODIES.c.id == old.id)).one().body
        call = next(m for m in msgpack.decode(unpack(body), type=list[Message]) if m.offset >= old.pos)
        query = "SELECT results FROM fanouts WHERE id = (SELECT parent FROM fanouts WHERE id = :id)"
        earlier = connection.scalar(text(query), {"id": call.fanout}) or b"{}"
        plan.results = json.encode(add_summary(json.decode(earlier), json.decode(plan.results)))
    return msgpack.encode(plan)


def _queue(old: Row[tuple[object, ...]]) -> bytes:
    if old.state == "dead":
        return b""
    if not (match := _OLD_QUEUE.fullmatch(old.queue)):  # that of a single_instance profile
        return bytes(old.queue)
    topic, kind, name = match.groups()
    return b"%s%d|%s%s" % (topic, old.part, kind, b"" if kind == b"p" else name)
