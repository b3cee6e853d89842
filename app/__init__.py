"""Tokenbus: a message bus for bulk data."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenbus import testing as testing
    from tokenbus import tokens as tokens
    from tokenbus.consumers.job import Job
    from tokenbus.consumers.worker.supervisor import Observer
    from tokenbus.contracts.config import Config
    from tokenbus.contracts.errors import DataError, OutageError, Reject, Retry, TokenbusError, UsageError
    from tokenbus.contracts.events import TOMBSTONE, Event
    from tokenbus.contracts.kafka import Kafka
    from tokenbus.contracts.mongo import MongoImport
    from tokenbus.contracts.profile import Profile, Route
    from tokenbus.importing import import_collection
    from tokenbus.project import Project

__all__ = [
    "TOMBSTONE",
    "Config",
    "DataError",
    "Event",
    "Job",
    "Kafka",
    "MongoImport",
    "Observer",
    "OutageError",
    "Profile",
    "Project",
    "Reject",
    "Retry",
    "Route",
    "TokenbusError",
    "UsageError",
    "import_collection",
]

# Each is imported when it is first asked for, so that `tokenbus --help` pays for none.
_HOMES = {
    "consumers.job": "Job",
    "consumers.worker.supervisor": "Observer",
    "contracts.config": "Config",
    "contracts.kafka": "Kafka",
    "contracts.errors": "DataError OutageError Reject Retry TokenbusError UsageError",
    "contracts.events": "Event TOMBSTONE",
    "contracts.mongo": "MongoImport",
    "contracts.profile": "Profile Route",
    "importing": "import_collection",
    "project": "Project",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("tokens", "testing"):
            return importlib.import_module(f"tokenbus.{name}")
        for module, names in _HOMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"tokenbus.{module}"), name)
        raise AttributeError(f"module 'tokenbus' has no attribute {name!r}")
