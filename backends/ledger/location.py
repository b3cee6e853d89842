"""Where the ledger is and which bus is its own, so that no other ledger, and no copy, acts in its place."""

from pathlib import Path

from sqlalchemy import column, func, make_url, select, table, update

from tokenbus.backends.ledger.tables import CLAIMS, META, WORKERS
from tokenbus.backends.ledger.transaction import P, Tx
from tokenbus.backends.processes import Identity
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import UsageError


def _meta(tx: Tx) -> dict[str, str]:
    return dict(tx.all(lambda: select(META)))


def _remember(tx: Tx, values: dict[str, str]) -> None:
    tx.upsert(META, [{"name": name, "value": value} for name, value in values.items()], replacing=("value",))


def bus_identity(tx: Tx) -> str | None:
    """Give the identity of the topic in which this ledger was last found to own the namespace."""
    return _meta(tx).get("bus")


def remember_bus(tx: Tx, identity: str) -> None:
    _remember(tx, {"bus": identity})


def _file(url: str) -> str | None:
    return str(Path(str(make_url(url).database)).resolve()) if url.startswith("sqlite") else None


def _here(tx: Tx, config: Config) -> dict[str, str]:
    return {
        "ledger_location": _file(config.ledger_url) or tx.value(lambda: select(func.current_database())),
        "bus_location": _file(config.bus_url) or "kafka",
    }


def has_moved(tx: Tx, config: Config) -> bool:
    """Tell whether the ledger is new, or was last used in another place."""
    return not _here(tx, config).items() <= _meta(tx).items()


def adopt(tx: Tx, config: Config) -> None:
    """Record the ledger's place. Refuse a copy that would share its bus with the original."""
    stored, here = _meta(tx), _here(tx, config)
    original = stored.get("ledger_location")
    if original != here["ledger_location"]:
        if original and stored["bus_location"] == here["bus_location"] and _exists(tx, config, original):
            raise UsageError(
                f"the ledger {here['ledger_location']} is a copy of {original}, and the two would run every "
                "job twice. For a second project, start with an empty ledger and another namespace. "
                "To go on with this copy, stop the original's workers and rename or delete the original"
            )
        # These processes may work for the original, so nobody here may end them or their sessions.
        tx.run(lambda: update(WORKERS).values(host=""))
        for epoch in tx.column(lambda: select(CLAIMS.c.epoch)):
            tx.update(CLAIMS.c.epoch, {epoch: {"runner": str(Identity("", epoch, 0))}})
    _remember(tx, here)


def _exists(tx: Tx, config: Config, location: str) -> bool:
    if here := _file(config.ledger_url):
        return Path(location).exists() and not Path(location).samefile(here)
    return bool(
        tx.value(
            lambda: select(func.count()).select_from(table("pg_database")).where(column("datname") == P.name),
            name=location,
        )
    )
