"""A MongoDB import with no project file: a project of one profile, whose stores last as long as its run."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import psutil
from pydantic import ValidationError

from tokenbus.consumers.mongo import default_processes
from tokenbus.consumers.worker.supervisor import Observer
from tokenbus.contracts import variables
from tokenbus.contracts.config import Config, expand
from tokenbus.contracts.errors import DataError, TokenbusError, UsageError
from tokenbus.contracts.mongo import (
    MONGODB_SCHEMES,
    MongoImport,
    target_kind,
)
from tokenbus.contracts.profile import Profile
from tokenbus.contracts.status import RunStatus
from tokenbus.contracts.text import suggestion
from tokenbus.import_progress import NAME, drop_stale_progress, opened, settings_of
from tokenbus.portal import Portal
from tokenbus.project import Project

Location = str | os.PathLike[str]
P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger("tokenbus")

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
    if not (path.is_file() or path.is_dir()) or path.is_relative_to("/dev/fd") or text == "/dev/stdin":
        raise UsageError(
            "a dump is read twice and by several processes, so it cannot be piped; name its file"
        )
    return {"source": str(path), **named}, {}


def configure(
    uri: Location, collection: str | None, to: Location, vars: Mapping[str, Any], **given: Any
) -> Config:
    """Refuses what is wrong on its face, before any server is asked."""
    unpack_limit = given.pop("unpack_limit", None)
    known = MongoImport.model_fields.keys() - {"connection", "source", "target", "topic", "format"}
    if unknown := given.keys() - known:
        raise UsageError(f'an import has no setting "{min(unknown)}"{suggestion(min(unknown), known)}')
    source, connections = _ends(uri, collection)
    connections["target"] = os.fspath(to)
    kind = target_kind(url := expand(connections["target"], "the target"))
    if kind == "sql" and "://" not in url:
        raise UsageError(
            "the target is no database URL, such as postgresql://host/db, sqlite:///file.db or "
            "duckdb:///file.duckdb, and no file that ends in .parquet, .bson or .bson.gz"
        )
    try:
        settings = MongoImport(target="target", **source, **given)
        settings.check_target(kind)
        profile = Profile(mongo_import=settings, unpack_limit=unpack_limit)
    except ValidationError as error:
        first = error.errors()[0]
        where = [".".join(map(str, first["loc"][:2]))] if first["loc"] else []
        raise UsageError(": ".join([*where, first["msg"].removeprefix("Value error, ")])) from None
    except ValueError as error:
        raise UsageError(str(error)) from None
    config = Config(connections=connections, profiles={NAME: profile})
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


def carry_out(config: Config, vars: Mapping[str, Any], run: Callable[[Project], RunStatus]) -> RunStatus:
    """`run` runs `NAME` with the id `NAME`, which resumes what a crash has left, or raises."""
    drop_stale_progress(config, vars)
    with opened(config, vars) as (project, resumed):
        status = run(project)
    # A sync that was resumed has yet to apply what has changed since the earlier call.
    is_behind = settings_of(config).mode == "sync" and not (
        settings_of(config).full or settings_of(config).source
    )
    if not resumed or (status.summaries[-1]["published"] and not is_behind):
        return status
    log.info("that was the end of the earlier call; %s", "catching up" if is_behind else "importing afresh")
    with opened(config, vars) as (project, _):
        return run(project)


@contextmanager
def _redacted(config: Config) -> Iterator[None]:
    try:
        yield
    except TokenbusError as error:
        raise (UsageError if error.exit_status == 2 else TokenbusError)(config.redact(str(error))) from None


def preview(config: Config, vars: Mapping[str, Any]) -> dict[str, Any]:
    from tokenbus.consumers.mongo import direct

    with closing(Portal()) as portal, _redacted(config):
        return portal.call(direct.dry_run(config, settings_of(config), partial(variables.lookup, vars)))


def compare(config: Config, vars: Mapping[str, Any]) -> dict[str, Any]:
    from tokenbus.consumers.mongo import direct

    with closing(Portal()) as portal, _redacted(config):
        return portal.call(direct.compare(config, settings_of(config), partial(variables.lookup, vars)))


async def keep_following(config: Config, vars: Mapping[str, Any]) -> None:
    """Apply changes until cancelled."""
    from tokenbus.consumers.mongo.following import Follower

    with _redacted(config):
        await Follower(config, settings_of(config), partial(variables.lookup, vars)).run()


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
