"""What an import's jobs ask of the fan-outs that they run under."""

from collections.abc import Callable
from typing import Any

from tokenbus.backends.ledger.connection import Tx
from tokenbus.backends.ledger.slices import Place, decode


def state(tx: Tx, scope: str) -> Any:
    return tx.one("SELECT profile, skipped, halt, muted, gaps FROM fanouts WHERE id = :id", id=scope)


def is_open(tx: Tx, scope: str, groups: list[str], would_start: Callable[[str, str], bool]) -> bool:
    """Whether it is unfinished, or a job of these groups may yet start it. The check takes group and job."""
    if known := tx.value("SELECT state FROM fanouts WHERE id = :id", id=scope):
        return bool(known != "done")
    for row in tx.all("SELECT * FROM slices WHERE state <> 'behind' AND grp IN :groups", groups=groups):
        body = tx.value("SELECT body FROM bodies WHERE id = :id", id=row.id)
        if not body or any(would_start(row.grp, Place.of(row).job_id(each)) for each in decode(body)):
            return True
    # That job may have ended between the two looks.
    return bool(tx.value("SELECT 1 FROM fanouts WHERE id = :id AND state <> 'done'", id=scope))


def count_documents(tx: Tx, fanout_id: str | None, count: int) -> None:
    tx.run("UPDATE fanouts SET documents = documents + :count WHERE id = :id", id=fanout_id, count=count)
