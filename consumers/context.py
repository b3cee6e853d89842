"""What the jobs of one claim share, and what the engine keeps for each while its handler runs."""

import os
from contextlib import suppress
from functools import cached_property
from typing import Any, BinaryIO, TextIO

from msgspec import json
from sqlalchemy import Engine

from tokenbus.backends.ledger import fanouts, history, scopes
from tokenbus.backends.ledger.slices import Place
from tokenbus.backends.payloads import disk, scratch
from tokenbus.backends.sql import Database
from tokenbus.backends.stores import Stores
from tokenbus.consumers.transaction import Transaction
from tokenbus.contracts.fanout import FanOut, derive_id
from tokenbus.contracts.messages import Message
from tokenbus.contracts.profile import Step
from tokenbus.contracts.text import printable
from tokenbus.producers.routes import Origin
from tokenbus.producers.spool import TokenList


class Attempt:
    """One call of a handler. Once it has ended, its jobs can change nothing."""

    ended = False


class Context:
    def __init__(
        self,
        stores: Stores,
        step: Step,
        place: Place,
        transaction: Transaction | None,
        unpacked: dict[str, BinaryIO],
    ) -> None:
        self.stores, self.step, self.place, self.transaction, self.unpacked = (
            stores,
            step,
            place,
            transaction,
            unpacked,
        )
        self.plain = not step.unpack
        self.attempt = 1
        self.views: dict[int, StepView] = {}
        """By offset, for the jobs in flight that have asked for one."""
        self._sources: dict[str | None, FanOut | None] = {}

    def _fanout(self, fanout_id: str | None) -> FanOut | None:
        if fanout_id and fanout_id not in self._sources:
            if len(self._sources) > 16:  # each may hold a megabyte of variables
                self._sources.clear()
            with self.stores.ledger.read() as tx:
                self._sources[fanout_id] = fanouts.get(tx, fanout_id)
        return self._sources.get(fanout_id)

    def source(self, message: Message) -> FanOut | None:
        """The fan-out that sent the message."""
        return self._fanout(message.fanout)

    @property
    def replay(self) -> FanOut | None:
        return self._fanout(self.place.replay)

    def variables(self, message: Message) -> dict[str, Any]:
        if not (source := self.source(message)):
            return {}
        values: dict[str, Any] = json.decode(source.variables)
        for name, listed in source.lists.items():
            if name != source.token_variable:
                values[name] = (
                    json.decode(listed.json) if listed.json else TokenList(self.stores.payloads, listed)
                )
        if source.overrides:
            values |= json.decode(json.encode(source.overrides))  # a copy, which the handler may change
        if source.token_variable:
            values[source.token_variable] = message.token
        if source.counter_variable:
            values[source.counter_variable] = message.counter
        return values

    def view(self, message: Message) -> "StepView":
        if message.offset not in self.views:
            self.views[message.offset] = StepView(self, message)
        return self.views[message.offset]

    def new_sheet(self, message: Message) -> TextIO:
        file = scratch(self.stores.config)
        # A descriptor of its own, so that the handler may close the sheet.
        sheet = open(os.dup(file.fileno()), "w", encoding=self.step.encoding, newline="")  # noqa: SIM115
        self.view(message).sheets.append((sheet, file))
        return sheet

    def end_jobs(self) -> None:
        for view in self.views.values():
            view.discard_sheets()
        self.views.clear()


class StepView:
    """A job as the engine sees it."""

    def __init__(self, context: Context, message: Message) -> None:
        self._context, self._message, self._ledger = context, message, context.stores.ledger
        self.config, self.profile = context.stores.config, context.step
        self.sheets: list[tuple[TextIO, BinaryIO]] = []
        self.routes = True
        """A handler sets it to False when its routes are not to run."""

    def finished_sheets(self) -> list[BinaryIO]:
        with disk(self.config.home):
            for sheet, _ in self.sheets:
                sheet.close()
        return [file for _, file in self.sheets]

    def discard_sheets(self) -> None:
        for sheet, file in self.sheets:
            with suppress(OSError):
                sheet.close()
            file.close()

    @cached_property
    def origin(self) -> Origin:
        context, message = self._context, self._message
        origin = Origin(context.place.job_id(message), context.place.run_id(message), key=message.key)
        if parent := dict(message.headers).get("traceparent"):
            origin.traceparent = parent[:200].decode(errors="replace")
        if source := context.source(message):
            origin.depth, origin.role = source.depth, "alert" if source.role == "alert" else "call"
            origin.key = (
                source.key if source.carries_key or (not source.target.group and source.lanes == 1) else None
            )
        if above := context.replay or (
            source if source and source.target.group == context.place.grp else None
        ):
            origin.parent, origin.scope, origin.began, origin.awaited = (
                above.id,
                above.scope,
                above.began,
                above.awaited,
            )
        return origin

    @property
    def closes(self) -> str | None:
        source = self._context.source(self._message)
        return source.closes if source else None

    @property
    def scope(self) -> str:
        """The id of the outermost fan-out; with none yet, of the one that the job is about to start."""
        return self.closes or self.origin.scope or self.origin.fanout_id(self.profile.routes[0])

    @property
    def nested(self) -> bool:
        """Whether the job runs under a fan-out."""
        return self.origin.scope is not None

    @property
    def began(self) -> float:
        """When the run began, by the ledger's clock."""
        if not self.origin.began:
            with self._ledger.read() as tx:
                self.origin.began = tx.now
        return self.origin.began

    @cached_property
    def _scope_row(self) -> Any:
        with self._ledger.read() as tx:
            return scopes.state(tx, self.scope)

    @property
    def cancelled(self) -> bool:
        return bool(self._scope_row and self._scope_row.halt >= fanouts.Halt.CANCELLED)

    @property
    def skipped(self) -> set[str]:
        """The profiles of which a job under the scope was skipped or cancelled."""
        return fanouts.gaps_of(self._scope_row) if self._scope_row else set()

    @property
    def ledger_id(self) -> str:
        return self._ledger.id

    @property
    def database(self) -> Database:
        assert self._context.transaction
        return self._context.transaction.database

    @property
    def engine(self) -> Engine:
        return self.database.engine

    def is_open(self, scope: str) -> bool:
        """Whether a scope is unfinished, or a job that may yet start it is."""
        steps = self.config.steps.values()
        routes = {
            step.topic: step.routes[0] for step in steps if step.name == step.owner and step.mongo_import
        }

        def would_start(group: str, job: str) -> bool:
            return Origin(job, "").fanout_id(routes[group]) == scope

        with self._ledger.read() as tx:
            return scopes.is_open(tx, scope, list(routes), would_start)

    def count(self, documents: int) -> None:
        """Add to the run's progress bar."""
        with self._ledger.write() as tx:
            scopes.count_documents(tx, self._message.fanout, documents)

    def warn(self, text: str) -> None:
        text = printable(self.config.redact(text))
        with self._ledger.write() as tx:
            history.note(tx, self.origin.run, derive_id(text), "warning", text)

    def summary(self, facts: dict[str, Any]) -> None:
        with self._ledger.write() as tx:
            history.note(tx, self.origin.run, self.origin.job, "summary", json.encode(facts).decode())
