"""What `tokenbus check` asks of an import's source, and of a target that is no SQL server."""

import asyncio

from tokenbus.consumers.mongo.sources import query
from tokenbus.consumers.mongo.sources.server import Source, disconnect
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import require
from tokenbus.contracts.mongo import MongoUnavailable
from tokenbus.contracts.profile import Profile


async def check(config: Config, profile: Profile) -> None:
    """Reach each MongoDB of the profile and log in, or raise within 10 seconds."""
    settings = profile.mongo_import
    assert settings is not None
    query.check(settings)
    if (kind := config.target_kind(settings)) in ("duckdb", "parquet"):
        require("duckdb", kind)
    try:
        async with asyncio.timeout(9.5):
            if settings.connection:
                await Source(config.connection(settings.connection), settings.database, "any").connect()
            if kind == "mongodb":
                await Source(config.connection(settings.target), None, "any").connect()
    except TimeoutError:
        raise MongoUnavailable(
            f"{MongoUnavailable.UNREACHABLE}: it gave no answer within 10 seconds"
        ) from None
    finally:
        disconnect()
