"""What the bus has refused: fan-outs that it will not take, and topics that a group may not read.

A refused fan-out stays in the outbox until it is retried, skipped or cancelled. Its cause is a row of
`failures`, whose job is the fan-out's id. A refused subscription is a note that belongs to no run.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tokenbus.backends.ledger import fanouts, history, outbox
from tokenbus.backends.ledger.connection import Tx

_REFUSED = f"f.unsent = 1 AND f.sender = '{outbox.REFUSED}'"
_WITH_CAUSE = f"""FROM fanouts f JOIN failures x ON x.job = f.id
    WHERE {_REFUSED} AND x.attempt = (SELECT max(attempt) FROM failures WHERE job = f.id)"""
_NO_RUN = ""


class RefusedSend(NamedTuple):
    id: str
    """That of the fan-out."""
    run: str
    topic: str
    key: bytes | None
    total: int
    sent: int
    is_calls: bool
    """A profile counts its records, so none can be left out from among the others."""
    owner: str
    """The group that it is shown under: its target, or else its caller. Empty if it has neither."""
    counter: int
    """The one record that was refused, or 0 if the cause applies to all."""
    attempt: int
    happened: float
    error: str


class RefusedRead(NamedTuple):
    id: str
    group: str
    topic: str
    happened: float
    error: str


def refuse_send(tx: Tx, sending: outbox.Sending, owner: str, counter: int, error: str) -> bool:
    """Hold a fan-out, and with it the later ones of its key. False if it has moved on in the meantime."""
    fanout = sending.fanout
    if not tx.value(
        "UPDATE fanouts SET sender = :refused, sender_until = :never"
        " WHERE id = :id AND unsent = 1 AND sent = :sent AND sender <> :refused RETURNING 1",
        refused=outbox.REFUSED,
        never=outbox.NEVER,
        id=fanout.id,
        sent=sending.sent,
    ):
        return False
    attempts = tx.value("SELECT max(attempt) FROM failures WHERE job = :id", id=fanout.id) or 0
    row = {"job": fanout.id, "attempt": attempts + 1, "grp": owner, "run": fanout.run, "fanout": fanout.id}
    tx.insert("failures", row | {"counter": counter, "happened": tx.now, "error": error})
    return True


def sends(
    tx: Tx,
    *,
    run: str | None = None,
    owners: Sequence[str] = (),
    key: bytes | None = None,
    id: str | None = None,
    limit: int | None = None,
) -> list[RefusedSend]:
    """The refused fan-outs that match all that is given, oldest first."""
    given = {"f.run = :run": run, "x.grp IN :owners": owners, "f.id = :id": id}
    where = "".join(f" AND {test}" for test, value in given.items() if value)
    if key is not None:
        where += " AND f.key = :key"
    rows = tx.all(
        "SELECT f.id, f.run, f.topic, f.key, f.total, f.sent, f.grp IS NOT NULL AS is_calls, x.grp,"
        f" x.counter, x.attempt, x.happened, x.error {_WITH_CAUSE}{where} ORDER BY f.seq"
        + (f" LIMIT {limit}" if limit else ""),
        run=run,
        owners=list(owners),
        key=key,
        id=id,
    )
    return [RefusedSend(*row) for row in rows]


def count_sends(tx: Tx, owner: str) -> int:
    return int(tx.value(f"SELECT count(*) {_WITH_CAUSE} AND x.grp = :owner", owner=owner))


def holding(tx: Tx, fanout_id: str) -> RefusedSend | None:
    """The refusal that holds this fan-out: its own, or that of an earlier one of its key."""
    held_by = tx.value(f"SELECT {outbox.HELD_BY} FROM fanouts f WHERE id = :id AND unsent = 1", id=fanout_id)
    return next(iter(sends(tx, id=held_by)), None) if held_by else None


def holding_run(tx: Tx, run: str, limit: int) -> list[RefusedSend]:
    """The refusals that hold fan-outs of this run, also those that it does not wait for."""
    held = f"SELECT {outbox.HELD_BY} AS held_by, seq FROM fanouts f WHERE run = :run AND unsent = 1"
    ids = tx.column(
        f"SELECT held_by FROM ({held}) held WHERE held_by IS NOT NULL"
        f" GROUP BY held_by ORDER BY min(seq) LIMIT {limit}",
        run=run,
    )
    return [refused for fanout_id in ids for refused in sends(tx, id=fanout_id)]


def delayed_keys(tx: Tx, topic: str) -> set[bytes]:
    """The topic's keys with a fan-out that has been refused and is still unsent, retried or not."""
    return set(
        tx.column(
            "SELECT DISTINCT key FROM fanouts f WHERE topic = :topic AND unsent = 1 AND key IS NOT NULL"
            " AND EXISTS (SELECT 1 FROM failures WHERE job = f.id)",
            topic=topic,
        )
    )


def unsent_records(tx: Tx, refused: RefusedSend) -> int:
    """How many of the fan-out's records the bus does not have."""
    lanes = tx.value("SELECT lanes FROM fanouts WHERE id = :id", id=refused.id) or 1
    ahead = outbox.lanes_ahead(tx, refused.id).values()
    return refused.total - refused.sent - sum(len(range(last, refused.sent, -lanes)) for last in ahead)


def records_behind(tx: Tx, refused: RefusedSend) -> int:
    """The records of the later fan-outs of its key."""
    if refused.key is None:
        return 0
    later = """SELECT sum(total - sent) FROM fanouts
               WHERE topic = :topic AND key = :key AND key IS NOT NULL AND unsent = 1 AND id <> :id"""
    return int(tx.value(later, topic=refused.topic, key=refused.key, id=refused.id) or 0)


def records_to_skip(tx: Tx, refused: RefusedSend) -> int:
    """How many `skip` passes over: one event if only that was refused, else all that is unsent."""
    return 1 if refused.counter and not refused.is_calls else unsent_records(tx, refused)


def retry(tx: Tx, refused: RefusedSend) -> int:
    tx.update("fanouts", refused.id, sender="", sender_until=0.0)
    return 1


def skip(tx: Tx, refused: RefusedSend) -> int:
    """Pass over what was refused, so that the key goes on. Gives the number of records."""
    count, unsent = records_to_skip(tx, refused), unsent_records(tx, refused)
    lanes = tx.value(
        "UPDATE fanouts SET skipped = skipped + :count, sender = '', sender_until = 0"
        " WHERE id = :id RETURNING lanes",
        id=refused.id,
        count=count,
    )
    if count < unsent:
        outbox.record_lanes(tx, refused.id, {(refused.counter - 1) % lanes: refused.counter})
    else:
        tx.update("fanouts", refused.id, sent=refused.total - unsent, unsent=0, outbox=None)
        fanouts.progress(tx, refused.id)
    return count


def refuse_read(tx: Tx, group: str, topic: str, error: str) -> None:
    history.note(tx, _NO_RUN, f"{group} {topic}", "refusal", error)


def reads(tx: Tx, groups: Collection[str]) -> list[RefusedRead]:
    """The subscriptions of these groups that the bus refused at the last try."""
    rows = tx.all(
        "SELECT n.id, s.grp, s.topic, n.written, n.body FROM notes n JOIN subscriptions s"
        " ON n.id = s.grp || ' ' || s.topic WHERE n.run = :run ORDER BY n.id",
        run=_NO_RUN,
    )
    return [RefusedRead(*row) for row in rows if row.grp in groups]


def forget_reads(tx: Tx, groups: Collection[str], topic: str | None = None) -> None:
    for refused in reads(tx, groups):
        if topic in (None, refused.topic):
            tx.run("DELETE FROM notes WHERE run = :run AND id = :id", run=_NO_RUN, id=refused.id)


def any_stands(tx: Tx) -> bool:
    sql = f"""SELECT EXISTS (SELECT 1 FROM fanouts f WHERE {_REFUSED})
              OR EXISTS (SELECT 1 FROM notes WHERE run = :run)"""
    return bool(tx.value(sql, run=_NO_RUN))
