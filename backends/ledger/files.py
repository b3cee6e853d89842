"""Who still needs each stored file. A file is named here before it is written, so none is left behind."""

import secrets
from collections.abc import Collection, Iterable

from sqlalchemy import Update, case, delete, func, select, update

from tokenbus.backends.ledger.tables import FILE_REFS, FILES
from tokenbus.backends.ledger.transaction import P, Tx, among
from tokenbus.backends.processes import Identity

_BEING_DELETED = -1.0
_DAY = 86_400


def register(tx: Tx, name: str, holder: str) -> None:
    tx.insert(FILES, [{"name": name, "days": 0.0}])
    hold(tx, [(holder, name)])


def hold(tx: Tx, refs: Iterable[tuple[str, str]]) -> None:
    """Keep files, each given after its holder."""
    tx.upsert(FILE_REFS, [{"holder": holder, "name": name} for holder, name in refs])


def release(tx: Tx, holders: Collection[str], days: float = 0) -> None:
    """Let go of files. Each is kept from now for the longest time that any of its holders asked for."""

    def keep() -> Update:
        longest = case((FILES.c.days > P.days, FILES.c.days), else_=P.days)
        is_kept = func.coalesce(FILES.c.keep_until, 0) >= 0
        return (
            update(FILES)
            .where(FILES.c.name == P.name, is_kept)
            .values(days=longest, keep_until=P.now + _DAY * longest)
        )

    refs = tx.over(
        lambda: delete(FILE_REFS).where(among(FILE_REFS.c.holder, P.some)).returning(FILE_REFS.c.name),
        holders,
    )
    tx.each(keep, [{"name": name, "days": float(days)} for name in sorted({ref.name for ref in refs})])


def publisher(now: float, process: Identity) -> str:
    """Name a holder for the files of a publish that is not yet in the outbox."""
    return f"publisher|{now}|{secrets.token_hex(4)}|{process}"


def dead_publishers(tx: Tx) -> list[str]:
    """Find the holders whose publisher has died. For another host's, only a week's silence says so."""
    holders = tx.column(
        lambda: (
            select(FILE_REFS.c.holder)
            .where(FILE_REFS.c.holder >= "publisher", FILE_REFS.c.holder < "publishes")
            .distinct()
        )
    )
    return [
        each for each in holders if float(each.split("|")[1]) < tx.now - 7 * _DAY or Identity.parse(each).gone
    ]


def missing(tx: Tx, names: set[str]) -> set[str]:
    kept = tx.over(
        lambda: select(FILES.c.name).where(
            among(FILES.c.name, P.some), func.coalesce(FILES.c.keep_until, 0) >= 0
        ),
        names,
    )
    return names - {row.name for row in kept}


def unneeded(tx: Tx) -> list[str]:
    return tx.column(
        lambda: (
            select(FILES.c.name)
            .where(
                FILES.c.keep_until <= P.now,
                ~select(FILE_REFS).where(FILE_REFS.c.name == FILES.c.name).exists(),
            )
            .limit(500)
        )
    )


def begin_deleting(tx: Tx) -> list[str]:
    """Give the files to delete. From here on no replay can take them back."""
    names = sorted(unneeded(tx))
    tx.update(FILES.c.name, {name: {"keep_until": _BEING_DELETED} for name in names})
    return names


def forget(tx: Tx, names: list[str]) -> None:
    tx.over(lambda: delete(FILES).where(among(FILES.c.name, P.some)), names)
