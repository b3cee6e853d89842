"""For your own tests: a Job to hand to a handler, and a whole project inside the test's process."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import time
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from tokenbus.backends.ledger import Partition
from tokenbus.backends.stores import Stores
from tokenbus.consumers.context import Context, ProcessCache
from tokenbus.consumers.job import Job
from tokenbus.consumers.runner.attempt import Attempt
from tokenbus.consumers.runner.shared_state import SharedState, initial_bytes
from tokenbus.consumers.worker.inline import InlineRunner
from tokenbus.consumers.worker.supervisor import Observer, Worker
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import UsageError
from tokenbus.contracts.messages import Message, key_bytes
from tokenbus.contracts.profile import Profile, Step
from tokenbus.producers.publish import Data, header_list, opened
from tokenbus.project import Project, Source, load

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection


class _MadeJob(Job, dict=True, weakref=True, gc=True):  # so that a test can patch it
    given_token: Any = None
    given_db: Connection | None = None
    given_async_db: Any = None

    @property
    def token(self) -> Any:
        return self.given_token

    @property
    def db(self) -> Connection:
        if self.given_db is None:
            raise UsageError("this job has no database; pass make_job(db=CONNECTION)")
        return self.given_db

    @property
    def async_db(self) -> "AsyncConnection":
        if self.given_async_db is None:
            raise UsageError("this job has no async database; pass make_job(async_db=CONNECTION)")
        connection: AsyncConnection = self.given_async_db
        return connection


def make_job(
    data: Data = None,
    *,
    token: Any = None,
    counter: int = 1,
    vars: Mapping[str, Any] | None = None,
    key: str | bytes | None = None,
    headers: Mapping[str, str | bytes] | None = None,
    db: Connection | None = None,
    async_db: "AsyncConnection | None" = None,
    state: Any = None,
    encoding: str = "utf-8",
    unpack: bool = False,
    attempt: int = 1,
) -> Job:
    """A job that needs no project. `data` is what `publish` takes, and `db` a SQLAlchemy connection."""
    profile = Profile(handler="test:test", encoding=encoding, unpack=unpack)
    config = Config(profiles={"test": profile}).at(Path.cwd(), home=Path(tempfile.gettempdir()))
    stores, step = Stores(config), config.step("test")
    context = Context(stores, step, Partition("test", "test", 0), ProcessCache(stores), [])
    context.state = state
    with opened(data, encoding) as payload:
        message = Message(
            counter - 1, int(time() * 1000), None, payload.read(), counter=counter, attempts=attempt - 1
        )
    message.key, message.headers = None if key is None else key_bytes(key), header_list(headers or {})
    memory = bytearray(initial_bytes([step]))
    made = Attempt(context, [message], SharedState(memory, len(memory)), 0, 0)
    job = _MadeJob(message, made, given_token=token, given_db=db, given_async_db=async_db)
    job.vars.update(vars or {})
    return job


def outputs(job: Job) -> list[str]:
    """The text of each sheet that the handler opened with `job.output()`."""
    texts = []
    for sheet in job.step.finished_sheets():
        sheet.seek(0)
        texts.append(sheet.read().decode(job.step.profile.encoding))
    return texts


class Sandbox(Project):
    """A project on temporary stores, whose handlers run one at a time in this process.

    A SQLite connection becomes an empty temporary file. Any other has to be given in `connections`, so that
    a test cannot reach a real server by accident. Retries do not wait; `timeout` and `memory_limit` are off.
    """

    _runners = InlineRunner

    def __init__(
        self, source: Source = "tokenbus.toml", connections: Mapping[str, str] | None = None
    ) -> None:
        config, given = load(source), dict(connections or {})
        if unknown := given.keys() - config.connections.keys():
            raise UsageError(f'the project has no connection "{min(unknown)}"')
        self._folder = tempfile.TemporaryDirectory(prefix="tokenbus-")
        home = Path(self._folder.name)
        for number, (name, url) in enumerate(config.connections.items()):
            if url.startswith("sqlite:"):
                given.setdefault(name, f"sqlite:///{home}/connection-{number}.db")
        self._real = config.connections.keys() - given.keys()
        sandboxed = Config(
            namespace=config.namespace,
            history_days=config.history_days,
            alert=config.alert,
            connections=config.connections | given,
            profiles={
                name: each.model_copy(update={"retry_delay": 0, "timeout": None})
                for name, each in config.profiles.items()
            },
        )
        super().__init__(sandboxed.at(config.root, home=home))

    @contextmanager
    def _worker(
        self, steps: Sequence[Step], processes: int | None, observer: Observer | None
    ) -> Iterator[Worker]:
        used = {connection for step in steps for connection in step.connections}
        if real := self._real & used:
            name = min(real)
            raise UsageError(
                f'the connection "{name}" is a server; pass Sandbox(connections={{"{name}": URL}})'
            )
        root = self.config.root.resolve()
        self._stand_ins[root] = self
        try:
            with super()._worker(steps, processes, observer) as worker:
                yield worker
        finally:
            self._stand_ins.pop(root, None)

    def query(self, connection: str, sql: str) -> list[tuple[Any, ...]]:
        """Run one statement on a SQL connection, commit it, and give its rows."""
        engine = self.stores.database(connection).engine
        try:
            with engine.begin() as db:
                result = db.exec_driver_sql(sql, execution_options={"no_parameters": True})
                return [tuple(row) for row in result] if result.returns_rows else []
        finally:
            engine.dispose()

    def close(self) -> None:
        super().close()
        self._folder.cleanup()
