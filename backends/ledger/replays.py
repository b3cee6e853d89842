"""Queueing stored messages again. The group's gate keeps its other work waiting meanwhile."""

from tokenbus.backends.ledger import claims, cursors, fanouts, files, slices
from tokenbus.backends.ledger.connection import Tx
from tokenbus.backends.ledger.fanouts import Stop
from tokenbus.backends.ledger.slices import Place, Slice
from tokenbus.contracts.errors import TokenbusError
from tokenbus.contracts.fanout import FanOut
from tokenbus.contracts.messages import Kind, Message
from tokenbus.contracts.profile import Step

_LEASE = 30


def begin(tx: Tx, replay: FanOut) -> None:
    fanouts.start(tx, replay, root=True)
    group = replay.target.topic
    tx.insert("gates", {"grp": group, "fanout": replay.id, "staging_until": tx.now + _LEASE})
    tx.run(
        f"UPDATE slices SET stop = {Stop.SOON} WHERE state = 'running' AND grp = :grp AND stop = 0", grp=group
    )


def renew(tx: Tx, replay: FanOut) -> None:
    sql = "UPDATE gates SET staging_until = :now + :lease WHERE fanout = :id RETURNING 1"
    if not tx.value(sql, id=replay.id, lease=_LEASE):
        raise TokenbusError("the replay was cancelled or stalled while it was being queued; nothing has run")


def not_yet_run(tx: Tx, place: Place, first: int, last: int, batch: int) -> set[int]:
    """The offsets in a range that the group has queued, and will run by itself."""
    rows = tx.all(
        "SELECT * FROM slices WHERE grp = :grp AND topic = :topic AND part = :part AND high >= :first"
        " AND low <= :last AND replay = '' AND state <> 'dead'",
        grp=place.grp,
        topic=place.topic,
        part=place.part,
        first=first,
        last=last,
    )
    offsets: set[int] = set()
    for row in rows:
        # A job in flight ends before the replay begins, so the replay has to end with it too.
        queued = [message.offset for message in Slice(tx, row).messages if message.offset >= row.pos]
        offsets.update(queued[batch if row.state in ("running", "waiting") else 0 :])
    return offsets


def vet(tx: Tx, topic: str, messages: list[Message]) -> tuple[list[Message], set[str]]:
    """The messages that can run again, and the stored files that they need. Refuses if one is gone."""
    known = cursors.sources(tx, messages)
    usable = []
    for message in messages:
        if message.kind == Kind.CALL and message.fanout not in known:
            raise TokenbusError(f"the run of the call at offset {message.offset} is no longer in the ledger")
        if not message.problem and not cursors.check(message, known.get(message.fanout or ""), topic, False):
            usable.append(message)
    needed: set[str] = set()
    for fanout_id in {message.fanout for message in usable}:
        if source := fanouts.get(tx, fanout_id):
            names = {*filter(None, [source.payload]), *source.list_files}
            if files.missing(tx, names):
                raise TokenbusError(
                    f"the backup of run {source.run} is gone, since its backup_days have passed"
                )
            needed |= names
    return usable, needed


def stage(tx: Tx, replay: FanOut, step: Step, place: Place, messages: list[Message]) -> int:
    renew(tx, replay)
    messages, needed = vet(tx, place.topic, messages)
    files.hold(tx, needed, replay.id)
    if messages:
        slices.enqueue(tx, place, step, messages)
    return len(messages)


def activate(tx: Tx, replay: FanOut, total: int) -> None:
    renew(tx, replay)
    tx.update("fanouts", replay.id, total=total, sent=total, taken=total)
    tx.run("UPDATE gates SET staging_until = NULL WHERE fanout = :id", id=replay.id)
    claims.ask_for_fresh_code(tx)
    slices.lift_gate(tx, replay.id)
    fanouts.progress(tx, replay.id)


def abandon(tx: Tx, replay_id: str) -> None:
    """Undo a replay that was not queued whole."""
    if tx.value(
        "DELETE FROM gates WHERE fanout = :id AND staging_until IS NOT NULL RETURNING 1", id=replay_id
    ):
        slices.remove(tx, tx.all("SELECT * FROM slices WHERE replay <> '' AND replay = :id", id=replay_id))
        files.release(tx, replay_id)
        tx.run("DELETE FROM fanouts WHERE id = :id", id=replay_id)


def stalled(tx: Tx) -> list[str]:
    return tx.column("SELECT fanout FROM gates WHERE staging_until < :now")


def messages_of(tx: Tx, run: str, topic: str, read_by: str | None) -> int:
    """How many messages a run has sent to a topic; with `read_by`, those that this group has taken in."""
    count = "CASE WHEN grp = :grp THEN taken ELSE 0 END" if read_by else "sent"
    sql = f"SELECT sum({count}) FROM fanouts WHERE run = :run AND topic = :topic AND role <> 'replay'"
    return int(tx.value(sql, run=run, topic=topic, grp=read_by) or 0)


def trimmed_before(tx: Tx, topic: str) -> float | None:
    """For a topic that Tokenbus trims: the time before which its records may be gone."""
    time: float | None = tx.value("SELECT trimmed FROM topics WHERE name = :name", name=topic)
    return time
