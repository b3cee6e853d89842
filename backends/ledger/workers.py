"""Workers, their heartbeats, and which of them reads each subscription."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tokenbus.backends.ledger import claims, outbox
from tokenbus.backends.ledger.connection import Tx
from tokenbus.backends.processes import Identity
from tokenbus.contracts.profile import Step

ALIVE = "SELECT id FROM workers WHERE renewed + lease > :now"
_LAPSED = "NOT EXISTS (SELECT 1 FROM workers w WHERE w.id = s.worker AND w.renewed + s.lease > :now)"
_LONGEST_READER_LEASE = 10


def lease_of(steps: Sequence[Step]) -> float:
    """How long a silent worker stays the reader of its subscriptions."""
    return min(_LONGEST_READER_LEASE, *(step.lease for step in steps))


def heartbeat(
    tx: Tx, worker: str, process: Identity, steps: Sequence[Step], idle: int
) -> set[tuple[str, str]]:
    """Renew the worker's leases, and take up subscriptions that nobody reads. Gives those that are its."""
    row = {"id": worker, **process._asdict(), "renewed": tx.now, "lease": lease_of(steps), "idle": idle}
    row["groups"] = " ".join(step.topic for step in steps)
    tx.insert("workers", row, conflict="ON CONFLICT (id) DO UPDATE SET renewed = :renewed, idle = :idle")
    wanted = {(step.topic, topic) for step in steps for topic in step.topics}
    free = f"FROM subscriptions WHERE reader IS NULL OR reader = :me OR reader NOT IN ({ALIVE})"
    mine = [row for row in tx.all(f"SELECT * {free}", me=worker) if (row.grp, row.topic) in wanted]
    tx.many(
        "UPDATE subscriptions SET reader = :me WHERE grp = :grp AND topic = :topic",
        [{"me": worker, "grp": row.grp, "topic": row.topic} for row in mine if row.reader != worker],
    )
    return {(row.grp, row.topic) for row in mine}


def others(tx: Tx, worker: str) -> list[tuple[str, Identity, bool]]:
    """Each other worker with its process, and whether its lease has run out."""
    rows = tx.all(
        "SELECT id, host, pid, born, renewed + lease < :now FROM workers WHERE id <> :me", me=worker
    )
    return [(row[0], Identity(*row[1:4]), bool(row[4])) for row in rows]


def per_group(tx: Tx) -> Counter[str]:
    """How many live workers serve each group."""
    rows = tx.column(f"SELECT groups FROM workers WHERE id IN ({ALIVE})")
    return Counter(group for groups in rows for group in groups.split())


def leave(tx: Tx, worker: str) -> None:
    """The worker is gone, and so are its leases."""
    tx.run("DELETE FROM workers WHERE id = :id", id=worker)
    outbox.give_back(tx, worker)


def lapsed(tx: Tx, groups: list[str]) -> Sequence[Any]:
    running = "FROM slices s WHERE state = 'running' AND grp || '' IN :groups"
    return tx.all(f"SELECT epoch, grp, runner {running} AND {_LAPSED}", groups=groups)


def take_over(tx: Tx, epoch: int) -> int:
    return claims.take_back(tx, "epoch = :epoch", epoch=epoch)


def any_alive(tx: Tx) -> bool:
    return bool(tx.value(f"{ALIVE} LIMIT 1"))
