"""The bus: a log of records, embedded or on Kafka, behind one small interface."""

from pathlib import Path

from tokenbus.backends.bus.interface import (
    Access,
    Bounds,
    Bus,
    Fetched,
    OutOfRangeError,
    Reader,
    RefusedError,
    TopicInfo,
)
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import UsageError

__all__ = [
    "Access",
    "Bounds",
    "Bus",
    "Fetched",
    "OutOfRangeError",
    "Reader",
    "RefusedError",
    "TopicInfo",
    "open_bus",
]


def open_bus(config: Config) -> Bus:
    """The project's bus. It connects at first use."""
    url = config.bus_url
    if url.startswith("sqlite:///"):
        from tokenbus.backends.bus.embedded import EmbeddedBus

        return EmbeddedBus(Path(url.removeprefix("sqlite:///")), config.kafka.partitions)
    if not url.startswith("kafka://"):
        raise UsageError("bus takes kafka://host:port or sqlite:///file; leave it out for the embedded bus")
    if not config.namespace:
        raise UsageError('a project on Kafka needs a name for its topics; set namespace = "NAME" beside bus')
    from tokenbus.backends.bus.kafka import KafkaBus

    return KafkaBus(config)
