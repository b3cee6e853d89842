"""Notes on runs, the topics that Tokenbus made, and forgetting what is finished and old."""

from tokenbus.backends.ledger import cursors
from tokenbus.backends.ledger.connection import Tx

STEP = 2000


def note(tx: Tx, run: str, note_id: str, kind: str, body: str) -> None:
    row = {"run": run, "id": note_id, "kind": kind, "body": body, "written": tx.now}
    tx.insert("notes", row, conflict="ON CONFLICT (run, id) DO UPDATE SET body = :body")


def remember_topic(tx: Tx, name: str, identity: str) -> None:
    row = {"name": name, "identity": identity}
    tx.insert("topics", row, conflict="ON CONFLICT (name) DO UPDATE SET identity = :identity")


def bus_identity(tx: Tx) -> str | None:
    identity: str | None = tx.value("SELECT value FROM meta WHERE name = 'bus'")
    return identity


def remember_bus(tx: Tx, identity: str) -> None:
    tx.insert(
        "meta", {"name": "bus", "value": identity}, conflict="ON CONFLICT (name) DO UPDATE SET value = :value"
    )


def own_topics(tx: Tx) -> dict[str, str]:
    return dict(tx.all("SELECT name, identity FROM topics"))


def mark_trimmed(tx: Tx, topic: str, before: float) -> None:
    tx.run("UPDATE topics SET trimmed = :before WHERE name = :name", name=topic, before=before)


def finished_before(tx: Tx, topic: str, limits: dict[int, int]) -> dict[int, int]:
    """The limits, lowered to what every group on the topic has finished."""
    for group in tx.column("SELECT grp FROM subscriptions WHERE topic = :topic", topic=topic):
        firsts = cursors.unfinished_from(tx, group, topic)
        limits = {part: min(limit, firsts.get(part, 0)) for part, limit in limits.items()}
    if tx.value(
        "SELECT 1 FROM fanouts WHERE state <> 'done' AND grp = :topic AND taken < sent LIMIT 1", topic=topic
    ):
        read = cursors.positions(tx, topic, topic)  # its profile may never have run
        limits = {part: min(limit, read.get(part, 0)) for part, limit in limits.items()}
    return limits


def prune(tx: Tx, before: float) -> bool:
    """Forget one step's worth of what ended before this time. True if there may be more."""
    old = tx.all(  # a cancelled fan-out stays while any of its messages may still be met
        """SELECT id, run FROM fanouts f WHERE state = 'done' AND ended < :before
           AND NOT EXISTS (SELECT 1 FROM fanouts o WHERE o.run = f.run AND o.state <> 'done')
           AND NOT EXISTS (SELECT 1 FROM readers r WHERE r.fanout = f.id)
           AND NOT EXISTS (SELECT 1 FROM slices s WHERE s.run = f.run)
           AND (halt = 0 OR (grp IS NULL OR taken >= sent)
                            AND NOT EXISTS (SELECT 1 FROM slices WHERE run IS NULL))
           AND topic NOT IN (SELECT topic FROM slices WHERE replay <> '')
           AND NOT EXISTS (SELECT 1 FROM gates WHERE staging_until IS NOT NULL) LIMIT :step""",
        before=before,
        step=STEP,
    )
    if old:
        tx.run("DELETE FROM fanouts WHERE id IN :ids", ids=[row.id for row in old])
    gone = "NOT EXISTS (SELECT 1 FROM fanouts f WHERE {})".format
    standing = "SELECT job FROM slices WHERE state <> 'behind' AND job IS NOT NULL"
    counts = [len(old)]
    for table, key, condition in (
        ("lanes", "fanout, grp, lane", f"touched < :before AND {gone('f.id = x.fanout')}"),
        (
            "failures",
            "job, attempt",
            f"happened < :before AND {gone('f.run = x.run')} AND job NOT IN ({standing})",
        ),
        ("notes", "run, id", f"written < :before AND {gone('f.run = x.run')}"),
    ):
        some = f"SELECT {key} FROM {table} x WHERE {condition} LIMIT :step"
        delete = f"DELETE FROM {table} WHERE ({key}) IN ({some}) RETURNING 1"
        counts.append(len(tx.all(delete, before=before, step=STEP)))
    tx.run("DELETE FROM ticks WHERE minute < :minute", minute=int(tx.now // 60) - 24 * 60)
    tx.run("DELETE FROM workers WHERE renewed < :now - 8 * 86400")
    for drop in tx.all("SELECT seq, grp, topic, part, upto FROM drops"):
        if cursors.unfinished_from(tx, drop.grp, drop.topic).get(drop.part, 0) >= drop.upto:
            tx.run("DELETE FROM drops WHERE seq = :seq", seq=drop.seq)
    return max(counts) >= STEP
