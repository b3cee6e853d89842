"""MongoDB, through Motor. No other module talks to it."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import bson
from bson.raw_bson import RawBSONDocument, _RawArrayBSONDocument
from motor.motor_asyncio import AsyncIOMotorClient
from pymongo import errors

from tokenbus.consumers.mongo.decode.raw import RAW, Document
from tokenbus.consumers.mongo.sources.query import Query
from tokenbus.contracts.errors import DataError, TokenbusError, UsageError
from tokenbus.contracts.text import suggestion

T = TypeVar("T")
_DEFAULTS = {"serverSelectionTimeoutMS": 9000, "connectTimeoutMS": 9000, "appname": "tokenbus"}
# A cursor or an operation was lost or killed; a shard is away; a shutdown or an election.
_INTERRUPTED = {43, 175, 237, 11601, 6, 7, 89, 133, 9001, 91, 189, 11600, 11602}
_clients: dict[tuple[str, asyncio.AbstractEventLoop], AsyncIOMotorClient[Any]] = {}


def _client(url: str) -> AsyncIOMotorClient[Any]:
    if (key := (url, asyncio.get_running_loop())) in _clients:
        return _clients[key]
    if not url.startswith(("mongodb://", "mongodb+srv://")):
        raise UsageError("a MongoDB connection begins with mongodb:// or mongodb+srv://")
    options = url.partition("?")[2].lower()
    defaults: dict[str, Any] = {k: v for k, v in _DEFAULTS.items() if f"{k.lower()}=" not in options}
    if re.search(r"[/?#].*@", url.partition("://")[2].partition("?")[0]):
        raise UsageError(
            'the MongoDB URL is not valid: write "/", "@" and ":" in a password as %2F, %40 and %3A'
        )
    try:
        client: AsyncIOMotorClient[Any] = AsyncIOMotorClient(url, **defaults)
    except (errors.PyMongoError, ValueError, OSError) as error:
        # A password that was not escaped is read as other parts of the URL, which the error may quote.
        login = url.partition("://")[2].rpartition("@")[0]
        cause = "check the escaping of its password" if re.search("[?#]", login) else error
        raise UsageError(f"the MongoDB URL is not valid: {cause}") from None
    _clients[key] = client
    return client


def disconnect() -> None:
    """Close the clients of the running loop, in a process that will do other things."""
    for url, loop in list(_clients):
        if loop is asyncio.get_running_loop():
            _clients.pop((url, loop)).close()


def _unpack_batch(response: Any, *_: Any, **__: Any) -> list[dict[str, Any]]:
    """Stands in for a raw cursor's `_unpack_response`, which makes an object for each document only to
    drop it, and so takes a third of a load's time. It is one reason why PyMongo's version is bounded.
    """
    reply = dict(RawBSONDocument(response.payload_document))
    if "cursor" in reply:
        reply["cursor"] = dict(_RawArrayBSONDocument(reply["cursor"].raw))
        bson._convert_raw_document_lists_to_streams(reply)
    return [reply]


def _suggestion(name: str, known: list[str]) -> str:
    same_letters = [other for other in known if other.casefold() == name.casefold()]
    if same_letters:
        return suggestion(same_letters[0], same_letters)
    return suggestion(name, known)


def time_is_up(limit: float | None) -> DataError:
    which = f"the time limit of {limit:g} seconds" if limit else "MongoDB's time limit"
    return DataError(f"{which} ran out while reading; index the query's fields, or start anew with more time")


class Source:
    """One collection. `spent` adds up the seconds that its reads have waited for the server."""

    def __init__(
        self,
        url: str,
        database: str | None,
        collection: str,
        time_limit: float | None = None,
    ) -> None:
        self.client = _client(url)
        self.time_limit, self.spent = time_limit, 0.0
        self._is_router = False
        try:
            self.database = self.client[database] if database else self.client.get_default_database()
            self.collection = self.database.get_collection(collection, codec_options=RAW)
        except errors.ConfigurationError:
            raise UsageError(
                "the MongoDB URL names no database; end it with /NAME, or set database"
            ) from None
        except errors.InvalidName as error:
            raise UsageError(f'"{database or ""}.{collection}" is no MongoDB name: {error}') from None
        self.server = re.split("[/?]", url.partition("://")[2].partition("?")[0].rpartition("@")[2])[0]
        self.name = f"{self.database.name}.{collection}"

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except errors.ExecutionTimeout:
            raise time_is_up(self.time_limit) from None
        except errors.OperationFailure as error:
            cause = (error.details or {}).get("errmsg", error)
            if error.code in (18, 8000):
                raise TokenbusError(
                    f"MongoDB refused the login ({cause}); check the user, the password and authSource"
                ) from None
            if error.code in _INTERRUPTED:
                raise TokenbusError(f"MongoDB broke off reading {self.name}: {cause}") from None
            raise DataError(f"MongoDB failed to read {self.name}: {cause}") from None
        except errors.PyMongoError as error:
            cause = re.split(r" \(configured timeouts|, Timeout: ", str(error))[0]
            raise TokenbusError(f"MongoDB cannot be reached: {cause}") from None

    def _budget(self, name: str = "maxTimeMS") -> dict[str, Any]:
        if not self.time_limit:
            return {}
        if self.spent >= self.time_limit:
            raise time_is_up(self.time_limit)
        return {name: max(int((self.time_limit - self.spent) * 1000), 1)}

    async def _timed(self, read: Callable[[], Awaitable[T]]) -> T:
        began = time.monotonic()
        with self._translated():
            result = await read()
        self.spent += time.monotonic() - began
        self._budget()
        return result

    async def connect(self) -> int:
        """Log in, outside the time limit. Gives the server's time, in milliseconds since 1970."""
        with self._translated():
            reply = await self.database.command("isMaster")
        self._is_router = reply.get("msg") == "isdbgrid"
        return int(bson.DatetimeMS(reply["localTime"]))

    async def may_repeat_ids(self) -> bool:
        """Whether one `_id` could lie on several shards. It needs `connect` first, and only `find` rights."""
        if not self._is_router:
            return False
        lookup = {"find": self.collection.name, "filter": {"_id": 0}}
        with self._translated():
            reply = await self.database.command(
                "explain", lookup, verbosity="queryPlanner", read_preference=self.database.read_preference
            )
        return len(reply.get("queryPlanner", {}).get("winningPlan", {}).get("shards", ())) > 1

    async def nearest_name(self) -> str:
        """The end of the warning about a missing collection: the nearest one, or the nearest database."""
        with self._translated():
            names = await self.database.list_collection_names(authorizedCollections=True)
        if names:
            return _suggestion(self.collection.name, names)
        with suppress(errors.PyMongoError):  # the user may not be allowed to ask
            names = [name for name in await self.client.list_database_names() if name != self.database.name]
        nearest = _suggestion(self.database.name, names)
        return f'; the database "{self.database.name}" shows no collections{nearest}'

    async def kind(self) -> str | None:
        """The type that MongoDB lists: "collection", "view" or "timeseries". None if it is missing."""
        with self._translated():
            # These options let a user who may read only this collection ask.
            options: dict[str, Any] = {"nameOnly": True, "authorizedCollections": True}
            cursor = await self.database.list_collections(filter={"name": self.collection.name}, **options)
            for found in await cursor.to_list(None):
                return str(found.get("type", "collection"))
            # One that the user may not read is not listed either, but reading it fails.
            return "view" if await self.collection.find_one() is not None else None

    async def size(self) -> int:
        """About how many documents the collection has, without counting them."""
        return await self._timed(lambda: self.collection.estimated_document_count(**self._budget()))

    async def batches(
        self, query: Query, batch_size: int, sort: Document | None = None
    ) -> AsyncGenerator[bytes, None]:
        """The query's documents, as raw BSON. The next batch is fetched while the caller works."""
        cursor: Any
        if query.pipeline is None:
            cursor = self.collection.find_raw_batches(
                query.filter,
                query.projection,
                limit=query.limit,
                batch_size=batch_size,
                sort=sort,
                **self._budget("max_time_ms"),
            )
        else:
            more = {"$sort": sort, "$limit": query.limit, "$project": query.projection}
            stages = [*query.pipeline, *({name: value} for name, value in more.items() if value)]
            cursor = self.collection.aggregate_raw_batches(
                stages, batchSize=batch_size, allowDiskUse=True, **self._budget()
            )

        async def fetch() -> bytes | None:
            while cursor.alive:  # an empty batch is not the end
                cursor.delegate._unpack_response = _unpack_batch  # an aggregation gets its delegate late
                with suppress(StopAsyncIteration):
                    return bytes(await cursor.next())
            return None

        ahead: asyncio.Future[bytes | None] | None = None
        try:
            while (raw := await (ahead or self._timed(fetch))) is not None:
                ahead = None
                if not self.time_limit:  # else the caller's time would count as the server's
                    ahead = asyncio.ensure_future(self._timed(fetch))
                    await asyncio.sleep(0)
                if raw:
                    yield raw
        finally:
            if ahead:
                await asyncio.gather(ahead, return_exceptions=True)
            with suppress(errors.PyMongoError):
                await cursor.close()

    async def documents(self, query: Query, sort: Document | None = None) -> AsyncIterator[RawBSONDocument]:
        async for raw in self.batches(query, 10_000, sort):
            for document in bson.decode_iter(raw, RAW):
                yield document
