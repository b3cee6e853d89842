"""Applies one change stream to any number of tables, each of which commits by itself."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from tokenbus.consumers.mongo.loading import require_same_collection
from tokenbus.consumers.mongo.sources.changes import Changes, ChangeStream, PositionLost, time_of, why_refused
from tokenbus.consumers.mongo.sources.server import Refusal
from tokenbus.consumers.mongo.synced_table import NeedsFullRead, NoStream, SyncedTable
from tokenbus.consumers.mongo.targets.catalog import locked
from tokenbus.consumers.mongo.targets.summaries import Summary
from tokenbus.consumers.mongo.task import Task
from tokenbus.contracts.errors import DataError, UsageError

_CATCH_UP_WAIT = 0.05  # seconds for which the server waits for more, which is how a call learns of the end

Stopped = NeedsFullRead | DataError | UsageError


class Sync:
    """A table that cannot go on leaves `tables` for `stopped`, and the others go on."""

    def __init__(
        self, task: Task, stream: ChangeStream, applied: Callable[[Summary], None] | None = None
    ) -> None:
        self._task, self._stream, self._applied = task, stream, applied
        self.tables: dict[str, SyncedTable] = {}
        """By collection, like `stopped`."""
        self.stopped: dict[str, Stopped] = {}

    async def catch_up(self, began: float) -> None:
        """Apply all changes that were made before this call. A busy stream never goes quiet."""
        if not self.tables:
            return
        now = await self._stream.source.cluster_time()
        async with aclosing(self.run(_CATCH_UP_WAIT, lambda: began)) as batches:
            async for changes in batches:
                if self._stream.has_reached(changes, now):
                    break
        self.store_positions()

    async def run(self, wait: float, began: Callable[[], float]) -> AsyncGenerator[Changes, None]:
        """Apply batch after batch, from the oldest position on, while any table is left."""
        while self.tables:
            try:
                async with aclosing(self._stream.read(self._oldest(), wait)) as batches:
                    async for changes in batches:
                        await self._apply(changes, began())
                        yield changes
                        if not self.tables:
                            return
            except PositionLost as error:
                oldest = self._oldest()
                for name in [name for name, table in self.tables.items() if table.position.token == oldest]:
                    self._stop(name, NeedsFullRead(str(error)))
            except Refusal as error:
                for name in list(self.tables):
                    self._stop(name, NoStream(why_refused(error)))

    def _oldest(self) -> str:
        return min(table.position.token for table in self.tables.values())

    def _stop(self, collection: str, why: Stopped) -> None:
        del self.tables[collection]
        self.stopped[collection] = why

    async def _apply(self, changes: Changes, began: float) -> None:
        now = await self._stream.source.cluster_time()
        current_at = time.time() - max(now.time - time_of(changes.token).time, 0)
        for name, table in list(self.tables.items()):
            if changes.token < table.position.token:
                continue
            position = replace(table.position, token=changes.token, current_at=current_at)
            try:
                if max(changes.drops.get(name, ""), changes.drops.get(None, "")) > table.position.token:
                    await require_same_collection(self._task.source(name), position)
                    raise NeedsFullRead("the collection was renamed, and renamed back")
                if name in changes.keys and changes.token > table.position.token:
                    summary = await table.apply(changes.keys[name], now, position, began)
                    if self._applied:
                        self._applied(summary)
                else:
                    table.position = position
            except (NeedsFullRead, DataError, UsageError) as error:
                self._stop(name, error)

    def store_positions(self) -> None:
        """Record how far the quiet tables have come, or their positions would fall off the oplog."""
        if not (moved := [table for table in self.tables.values() if table.position != table.stored]):
            return
        with locked(self._task.database) as catalog:
            stored = [
                table for table in moved if catalog.move_position(table.table, table.stored, table.position)
            ]
        for table in stored:  # any other was overtaken, which its next change will show
            table.stored = table.position
