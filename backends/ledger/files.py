"""Who still needs each stored file. A file is named here before it is written, so none is left behind."""

import secrets
from collections.abc import Iterable

from tokenbus.backends.ledger.connection import Tx
from tokenbus.backends.processes import Identity

_DOOMED = -1.0
_PUBLISHER = "publisher|"


def register(tx: Tx, name: str, holder: str) -> None:
    tx.insert("files", {"name": name, "days": 0.0})
    hold(tx, [name], holder)


def hold(tx: Tx, names: Iterable[str], holder: str) -> None:
    tx.insert(
        "holds", *({"holder": holder, "name": name} for name in names), conflict="ON CONFLICT DO NOTHING"
    )


def release(tx: Tx, holder: str, days: float = 0) -> None:
    """The files are kept from now for the longest time that any of their holders asked for."""
    longest = "CASE WHEN days > :days THEN days ELSE :days END"
    if names := tx.column("DELETE FROM holds WHERE holder = :holder RETURNING name", holder=holder):
        tx.many(
            f"UPDATE files SET days = {longest}, keep_until = :time + 86400 * {longest}"
            " WHERE name = :name AND coalesce(keep_until, 0) >= 0",
            [{"name": name, "days": float(days), "time": tx.now} for name in names],
        )


def publisher(now: float, process: Identity) -> str:
    """A holder for the files of a publish that is not yet in the outbox."""
    return f"{_PUBLISHER}{now}|{secrets.token_hex(4)}|{process}"


def abandoned(tx: Tx) -> list[str]:
    """The holders whose publisher has died. For another host's, only a week's silence says so."""
    sql = "SELECT DISTINCT holder FROM holds WHERE holder >= 'publisher' AND holder < 'publishes'"
    return [
        holder
        for holder in tx.column(sql)
        if float(holder.split("|")[1]) < tx.now - 7 * 86400 or Identity.parse(holder).gone
    ]


def missing(tx: Tx, names: set[str]) -> set[str]:
    kept = "SELECT name FROM files WHERE name IN :names AND coalesce(keep_until, 0) >= 0"
    return names - set(tx.column(kept, names=list(names))) if names else set()


def unneeded(tx: Tx) -> list[str]:
    return tx.column(
        "SELECT name FROM files f WHERE keep_until <= :now"
        " AND NOT EXISTS (SELECT 1 FROM holds h WHERE h.name = f.name) LIMIT 500"
    )


def doom(tx: Tx) -> list[str]:
    """The files to delete. From here on no replay can take them back."""
    names = unneeded(tx)
    tx.many(
        "UPDATE files SET keep_until = :doomed WHERE name = :name",
        [{"name": n, "doomed": _DOOMED} for n in names],
    )
    return names


def forget(tx: Tx, names: list[str]) -> None:
    tx.run("DELETE FROM files WHERE name IN :names", names=names)
