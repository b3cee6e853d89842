"""`import`: a MongoDB import with no project file."""

import os
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import typer

from tokenbus.cli import output
from tokenbus.cli.options import Vars, pairs, starting_up
from tokenbus.cli.working import follow
from tokenbus.consumers import mongo
from tokenbus.contracts.errors import UsageError


def _option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


def _columns(texts: list[str]) -> dict[str, dict[str, str]]:
    columns = {}
    for text in texts:
        head, equals, field = text.partition("=")
        name, _, type_ = head.rpartition(":")
        if not name:
            raise UsageError(f'--column takes NAME:TYPE or NAME:TYPE=FIELD, not "{text}"')
        if name in columns:
            raise UsageError(f'--column names "{name}" twice')
        columns[name] = {"type": type_} | ({"field": field} if equals else {})
    return columns


def import_command(
    uri: Annotated[str, typer.Argument(metavar="URI", help="mongodb://… or mongodb+srv://…")],
    collection: Annotated[str, typer.Argument(metavar="COLLECTION", help="A collection or a view.")],
    to: Annotated[str, _option("URL", "sqlite:///FILE, postgresql://…, mysql://… or mariadb://…")],
    table: Annotated[str | None, _option("[SCHEMA.]NAME", "Default: the collection's name.")] = None,
    database: Annotated[str | None, _option("NAME", "Default: the one that the URI names.")] = None,
    filter: Annotated[str | None, _option("JSON", "A filter, with {name} for a variable.")] = None,
    pipeline: Annotated[str | None, _option("JSON", "Aggregation stages, in place of a filter.")] = None,
    limit: Annotated[int | None, _option("N", "The most documents to import. [all]")] = None,
    time_limit: Annotated[float | None, _option("SECONDS", "How long MongoDB may read in all.")] = None,
    mode: Annotated[str | None, _option("MODE", "replace, append or upsert. [replace]", "--mode")] = None,
    incremental: Annotated[str | None, _option("FIELD", "Upsert what this field shows as changed.")] = None,
    overlap: Annotated[float | None, _option("SECONDS", "Read from so long before the mark. [60]")] = None,
    column: Annotated[
        list[str] | None,
        _option(
            "NAME:TYPE[=FIELD]",
            "Read only such columns; may be repeated. TYPE is text, integer, float, decimal, boolean, "
            "timestamp, uuid, binary or json.",
        ),
    ] = None,
    sample: Annotated[int | None, _option("N", "The documents whose fields become columns. [1000]")] = None,
    chunk_rows: Annotated[int | None, _option("N", "About how many documents a job loads. [100000]")] = None,
    lanes: Annotated[int | None, _option("N", "The most ranges to load at once.")] = None,
    var: Vars = None,
    processes: Annotated[int | None, _option("N", "Runners. [one for each core, up to 8; SQLite: 1]")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the query, the columns and the plan; write nothing.")
    ] = False,
) -> None:
    """Import a MongoDB collection into a SQL table. Within an hour of a crash, the same command resumes.

    Example: tokenbus import mongodb://localhost/shop orders --to sqlite:///shop.db
    """
    flags = locals()
    from tokenbus.consumers.worker import launch

    variables, columns = pairs(var), _columns(column or [])
    processes = mongo.default_processes(to) if processes is None else processes
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads that nothing here uses
    with starting_up():
        from tokenbus import importing
        from tokenbus.backends import sql
        from tokenbus.contracts.mongo import MongoImport

        with suppress(UsageError):  # which comes again, in its turn
            sql.connect(to)  # loads the driver once for all processes, and connects to nothing
    with launch.head_start(0 if dry_run else processes, mongo.STEPS):
        settings = {name: flags[name] for name in MongoImport.model_fields if flags.get(name) is not None}
        config = importing.configure(uri, to=to, vars=variables, columns=columns, **settings)
        if dry_run:
            output.result(importing.preview(config, variables)["text"])
            return
        name, again = importing.NAME, "the same command"
        run = partial(
            follow, profile=name, vars=variables, id=name, processes=processes, print_id=False, resume=again
        )
        importing.carry_out(config, variables, run)
