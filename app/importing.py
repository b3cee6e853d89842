"""A MongoDB import with no project file: a project of one profile, whose stores last as long as its run."""

import asyncio
import fcntl
import hashlib
import logging
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import psutil
from pydantic import ValidationError

from tokenbus.consumers.mongo import default_processes
from tokenbus.consumers.mongo.targets import records
from tokenbus.consumers.worker.supervisor import Observer
from tokenbus.contracts import variables
from tokenbus.contracts.config import Config, expand
from tokenbus.contracts.errors import DataError, TokenbusError, UsageError
from tokenbus.contracts.mongo import (
    MONGODB_SCHEMES,
    STALE_SECONDS,
    MongoImport,
    MongoUnavailable,
    target_kind,
)
from tokenbus.contracts.profile import Profile
from tokenbus.contracts.status import RunStatus, StepProgress
from tokenbus.contracts.text import suggestion
from tokenbus.portal import Portal
from tokenbus.project import Project

Location = str | os.PathLike[str]
P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger("tokenbus")

NAME = "import"
"""Of the profile, and of its one run."""
_CANCELLED: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)
"""In a call through `aio`: it is set once the caller no longer waits."""


def _ends(source: Location, collection: str | None) -> tuple[dict[str, Any], dict[str, str]]:
    """Give the settings and the connections that name a server or a dump."""
    named, text = {"collection": collection} if collection else {}, os.fspath(source)
    if expand(text, "the source").startswith(MONGODB_SCHEMES):
        return {"connection": "MongoDB", **named}, {"MongoDB": text}
    if not (path := Path(text).expanduser().absolute()).exists():
        shown = "the source" if "@" in text else f'"{text}"'  # a mistyped URI may have a password
        raise UsageError(
            f"{shown} is no file or folder, and a MongoDB URI begins with mongodb:// or mongodb+srv://"
        )
    return {"source": str(path), **named}, {}


def configure(
    uri: Location, collection: str | None, to: Location, vars: Mapping[str, Any], **given: Any
) -> Config:
    """Refuses what is wrong on its face, before any server is asked."""
    known = MongoImport.model_fields.keys() - {"connection", "source", "target", "topic", "format"}
    if unknown := given.keys() - known:
        raise UsageError(f'an import has no setting "{min(unknown)}"{suggestion(min(unknown), known)}')
    source, connections = _ends(uri, collection)
    connections["target"] = os.fspath(to)
    kind = target_kind(url := expand(connections["target"], "the target"))
    if kind == "sql" and "://" not in url:
        raise UsageError(
            "the target is no database URL, such as postgresql://host/db or sqlite:///file.db, "
            "and no file that ends in .parquet, .bson or .bson.gz"
        )
    try:
        settings = MongoImport(target="target", **source, **given)
        settings.check_target(kind)
    except ValidationError as error:
        first = error.errors()[0]
        where = [".".join(map(str, first["loc"][:2]))] if first["loc"] else []
        raise UsageError(": ".join([*where, first["msg"].removeprefix("Value error, ")])) from None
    except ValueError as error:
        raise UsageError(str(error)) from None
    config = Config(connections=connections, profiles={NAME: Profile(mongo_import=settings)})
    if kind == "duckdb":
        _refuse_if_open_here(config.connection("target").removeprefix("duckdb:///"))
    if settings.filter or settings.pipeline:
        from tokenbus.consumers.mongo.sources import query

        try:
            query.parse(settings, partial(variables.lookup, vars))
        except DataError as error:
            raise UsageError(str(error)) from None
    return config


def _refuse_if_open_here(file: str) -> None:
    """Refuse a DuckDB file that the caller has open, since the import's processes would wait for ever."""
    if any(each.path == os.path.realpath(file) for each in psutil.Process().open_files()):
        raise UsageError(f"this process has {file} open, and DuckDB lets in only one; close that connection")


def _settings(config: Config) -> MongoImport:
    settings = config.profiles[NAME].mongo_import
    assert settings is not None
    return settings


def _versions(dump: str) -> list[str]:
    """Describe the files of a dump, so that a call on a new one does not resume that on the old."""
    path = Path(dump)
    files = [path, *path.glob("*"), *path.glob("*/*")] if dump else []
    dumped = (
        file for file in files if file.is_file() and (file == path or re.search(r"\.[bj]son", file.name))
    )
    return sorted(f"{file} {file.stat().st_size} {file.stat().st_mtime_ns}" for file in dumped)


def _home(config: Config, vars: Mapping[str, Any]) -> Path:
    """The same for the same call, also with a new password."""
    urls = [config.redact(config.connection(name)) for name in config.connections]
    settings = _settings(config)
    if settings.source or config.target_kind(settings) in ("parquet", "bson"):
        urls += [str(config.root), *_versions(settings.source)]
    call = variables.to_json([urls, config.profiles[NAME].model_dump(), sorted(vars.items())], "a variable")
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state.absolute() / "tokenbus/imports" / hashlib.sha256(call).hexdigest()[:20]


def _lock(home: Path) -> int:
    """The folder's descriptor, once no other process uses the folder."""
    while True:
        try:
            home.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise TokenbusError(
                f"cannot keep the import's progress in {home}: {error.strerror}; set XDG_STATE_HOME"
            ) from None
        with suppress(FileNotFoundError):  # its last holder has just removed it
            folder = os.open(home, os.O_RDONLY)
            try:
                try:
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    log.info("waiting for the same import in another process")
                    fcntl.flock(folder, fcntl.LOCK_EX)
                if os.path.samestat(os.fstat(folder), home.stat()):
                    return os.dup(folder)
            finally:
                os.close(folder)


def _status(project: Project) -> RunStatus | None:
    with suppress(UsageError):  # there is no run yet
        status: RunStatus = project.status(NAME)
        return status
    return None


def _loads(status: RunStatus) -> StepProgress | None:
    return next((step for step in status.steps if step.name.endswith(".load")), None)


def _abandon(project: Project, vars: Mapping[str, Any]) -> None:
    """Remove what the run has staged in the target."""
    from tokenbus.consumers.mongo import direct  # which takes a while to load

    config, variable = project.config, partial(variables.lookup, vars)
    with closing(Portal()) as portal:
        portal.call(direct.abandon(config, _settings(config), variable, project.stores.ledger.id))


def _remove(project: Project, home: Path) -> None:
    project.close()
    gone = home.rename(home.with_suffix(f".{os.getpid()}"))  # at once, unlike its files
    shutil.rmtree(gone)


def _interrupted(home: Path, status: RunStatus, last_write: float) -> float:
    """When the run was interrupted. A later call counts only if it read documents and finished a range.

    The time is kept as that of an empty file, which is named after how far the run had come.
    """
    loads = _loads(status)
    ranges, documents = loads.done if loads else 0, status.documents
    notes = [*home.glob(f"interrupted-{ranges}-*"), *home.glob(f"interrupted-*-{documents}")]
    when = max((note.stat().st_mtime for note in notes), default=last_write)
    note = home / f"interrupted-{ranges}-{documents}"
    note.touch()
    os.utime(note, (when, when))
    return when


def _drop_stale_progress(config: Config, vars: Mapping[str, Any]) -> None:
    """Give up a run that was interrupted long ago, since its ranges would pass for fresh ones."""
    home = _home(config, vars)
    folder = _lock(home)
    try:
        # Before the ledger is opened, which writes to it.
        if not (writes := [file.stat().st_mtime for file in home.iterdir()]):
            return
        with Project(config.at(config.root, home=home)) as project:
            if not (status := _status(project)):
                return
            interrupted = _interrupted(home, status, max(writes))
            if time.time() - interrupted > STALE_SECONDS:
                when = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(interrupted))
                log.warning(
                    "the same import was interrupted at %s UTC, over an hour ago; starting afresh", when
                )
                _abandon(project, vars)
                _remove(project, home)
    finally:
        os.close(folder)


def _wind_up(project: Project, vars: Mapping[str, Any]) -> bool:
    """False if the run is to be resumed: it was stopped, or MongoDB broke off after some ranges."""
    status = _status(project)
    if status and status.state == "running":
        return False
    if not status:
        return True
    is_sql = project.config.target_kind(_settings(project.config)) == "sql"
    if not status.ok:
        loads = _loads(status)
        if (
            loads
            and loads.done
            and all(MongoUnavailable.caused(failure.error) for failure in status.failures)
        ):
            log.info("the ranges that were loaded are kept; the same call goes on with the rest")
            return False
        if loads or _settings(project.config).is_pattern or not is_sql:  # else nothing was staged
            _abandon(project, vars)
        return True
    if not is_sql:
        if project.config.connection("target").startswith("duckdb:"):  # it has the run's last record
            _abandon(project, vars)
        return True
    target = project.stores.database("target")
    try:
        records.forget(target, project.stores.ledger.id)
    finally:
        target.engine.dispose()
    return True


def carry_out(config: Config, vars: Mapping[str, Any], run: Callable[[Project], RunStatus]) -> RunStatus:
    """`run` runs `NAME` with the id `NAME`, which resumes what a crash has left, or raises."""
    _drop_stale_progress(config, vars)
    with _opened(config, vars) as (project, resumed):
        status = run(project)
    # A sync that was resumed has yet to apply what has changed since the earlier call.
    is_behind = _settings(config).mode == "sync" and not (_settings(config).full or _settings(config).source)
    if not resumed or (status.summaries[-1]["published"] and not is_behind):
        return status
    log.info("that was the end of the earlier call; %s", "catching up" if is_behind else "importing afresh")
    with _opened(config, vars) as (project, _):
        return run(project)


@contextmanager
def _opened(config: Config, vars: Mapping[str, Any]) -> Iterator[tuple[Project, bool]]:
    home = _home(config, vars)
    folder = _lock(home)
    try:
        with Project(config.at(config.root, home=home)) as project:
            if status := _status(project) if any(home.iterdir()) else None:
                began = f"{status.started:%Y-%m-%d %H:%M:%S} UTC"
                log.info("resuming the import that began at %s, whose progress is in %s", began, home)
                project.retry(NAME)
            try:
                yield project, bool(status)
            finally:
                with suppress(TokenbusError):  # then the next call finds the run, and cleans up
                    if _wind_up(project, vars):
                        _remove(project, home)
    finally:
        os.close(folder)


@contextmanager
def _redacted(config: Config) -> Iterator[None]:
    try:
        yield
    except TokenbusError as error:
        raise (UsageError if error.exit_status == 2 else TokenbusError)(config.redact(str(error))) from None


def preview(config: Config, vars: Mapping[str, Any]) -> dict[str, Any]:
    from tokenbus.consumers.mongo import direct

    with closing(Portal()) as portal, _redacted(config):
        return portal.call(direct.dry_run(config, _settings(config), partial(variables.lookup, vars)))


def compare(config: Config, vars: Mapping[str, Any]) -> dict[str, Any]:
    from tokenbus.consumers.mongo import direct

    with closing(Portal()) as portal, _redacted(config):
        return portal.call(direct.compare(config, _settings(config), partial(variables.lookup, vars)))


async def keep_following(config: Config, vars: Mapping[str, Any]) -> None:
    """Apply changes until cancelled."""
    from tokenbus.consumers.mongo.following import Follower

    with _redacted(config):
        await Follower(config, _settings(config), partial(variables.lookup, vars)).run()


def implied(settings: Mapping[str, Any], *, dry_run: bool, verify: bool, follow: bool) -> dict[str, Any]:
    """The settings, with the mode that following implies. Refuses a call that asks for two things."""
    if dry_run + verify + follow > 1:
        raise UsageError("a dry run, verify and follow exclude each other")
    return {"mode": "sync", **settings, "follow": True} if follow else dict(settings)


class _Blocking(Generic[P, T]):
    """Call it to block, or await its `aio`, as with the commands of a Project."""

    def __init__(self, function: Callable[P, T]) -> None:
        self._function = function
        update_wrapper(self, function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._function(*args, **kwargs)

    async def aio(self, *args: P.args, **kwargs: P.kwargs) -> T:
        cancelled = threading.Event()
        context = copy_context()
        context.run(_CANCELLED.set, cancelled)
        call = asyncio.create_task(asyncio.to_thread(self._function, *args, **kwargs), context=context)
        try:
            return await asyncio.shield(call)
        finally:
            cancelled.set()
            if kwargs.get("follow"):  # which ends soon now, and frees its tables
                await asyncio.wait([call])


async def _follow_until(cancelled: threading.Event | None, config: Config, vars: Mapping[str, Any]) -> None:
    following = asyncio.create_task(keep_following(config, vars))
    try:
        while not following.done() and not (cancelled and cancelled.is_set()):
            await asyncio.wait([following], timeout=0.25)
    finally:
        following.cancel()
        with suppress(asyncio.CancelledError):
            await following


@_Blocking
def import_collection(
    uri: Location,
    collection: str | None = None,
    *,
    to: Location,
    vars: Mapping[str, Any] | None = None,
    processes: int | None = None,
    dry_run: bool = False,
    verify: bool = False,
    follow: bool = False,
    observer: Observer | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Import a server's collection, or a dump, into a database or a file. `settings` are `MongoImport`'s.

    Gives the summary, or raises a TokenbusError and leaves the table as it was. The same call resumes
    within an hour of a crash. A dry run writes nothing, and gives the query, the columns and the plan.
    `verify` writes nothing either, and gives the differences. `follow` syncs until it is interrupted,
    or until the task that awaits `aio` is cancelled.
    """
    vars, settings = vars or {}, implied(settings, dry_run=dry_run, verify=verify, follow=follow)
    config = configure(uri, collection, to, vars, **settings)
    if dry_run:
        return preview(config, vars)
    if verify:
        return compare(config, vars)
    if follow:
        with closing(Portal()) as portal:
            portal.call(_follow_until(_CANCELLED.get(), config, vars))
        return {}
    processes = default_processes(config.connection("target")) if processes is None else processes

    def run(project: Project) -> RunStatus:
        status = project.run(NAME, vars=vars, id=NAME, processes=processes, observer=observer)
        if not status.ok:
            raise TokenbusError(status.cause or "the import was stopped; the same call resumes it")
        return status

    status = carry_out(config, vars, run)
    return {**status.summaries[-1], "warnings": status.warnings}
