"""Where the ledger is, so that a copy does not act as the original."""

from pathlib import Path

from sqlalchemy import make_url

from tokenbus.backends.ledger.connection import Tx
from tokenbus.backends.processes import Identity
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import UsageError


def _file(url: str) -> str | None:
    return str(Path(str(make_url(url).database)).resolve()) if url.startswith("sqlite") else None


def _here(tx: Tx, config: Config) -> dict[str, str]:
    return {
        "ledger_location": _file(config.ledger_url) or tx.value("SELECT current_database()"),
        "bus_location": _file(config.bus_url) or "kafka",
    }


def _stored(tx: Tx) -> dict[str, str]:
    return dict(tx.all("SELECT name, value FROM meta WHERE name IN ('ledger_location', 'bus_location')"))


def has_changed(tx: Tx, config: Config) -> bool:
    """Tell whether the ledger is new, or was last used in another place."""
    return _stored(tx) != _here(tx, config)


def adopt(tx: Tx, config: Config) -> None:
    """Record the ledger's place. Refuse a copy that would share its bus with the original."""
    stored, here = _stored(tx), _here(tx, config)
    original = stored.get("ledger_location")
    if original != here["ledger_location"]:
        if original and stored["bus_location"] == here["bus_location"] and _exists(tx, config, original):
            raise UsageError(
                f"the ledger {here['ledger_location']} is a copy of {original}, and the two would run every "
                "job twice. For a second project, start with an empty ledger and another namespace. "
                "To go on with this copy, stop the original's workers and rename or delete the original"
            )
        # These processes may work for the original, so nobody here may end them or their sessions.
        tx.run("UPDATE workers SET host = ''")
        tx.run("UPDATE slices SET runner = :nobody WHERE state = 'running'", nobody=str(Identity("", 0, 0)))
    rows = [{"name": name, "value": value} for name, value in here.items()]
    tx.insert("meta", *rows, conflict="ON CONFLICT (name) DO UPDATE SET value = :value")


def _exists(tx: Tx, config: Config, location: str) -> bool:
    if here := _file(config.ledger_url):
        return Path(location).exists() and not Path(location).samefile(here)
    return bool(tx.value("SELECT 1 FROM pg_database WHERE datname = :name", name=location))
