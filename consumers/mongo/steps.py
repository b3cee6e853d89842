"""The import's three handlers: `plan` cuts it into ranges, `load` stages one, and `finish` publishes all."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tokenbus.backends.sql.database import Server
from tokenbus.consumers import tuning
from tokenbus.consumers.mongo import folders, jobs, runs, standalone
from tokenbus.consumers.mongo.decode.rows import Tally
from tokenbus.consumers.mongo.dumps.reader import DumpReader
from tokenbus.consumers.mongo.folders import Folder
from tokenbus.consumers.mongo.loading import RangeLoader, Staging, server_reader
from tokenbus.consumers.mongo.preparing import Preparation, collections_of, sweep
from tokenbus.consumers.mongo.runs import Caller
from tokenbus.consumers.mongo.stages import OVERTAKEN, Stage
from tokenbus.consumers.mongo.targets import target_for
from tokenbus.consumers.mongo.targets.catalog import Catalog, locked, refusals
from tokenbus.consumers.mongo.targets.state import Loaded, Plan, Run, digest
from tokenbus.consumers.mongo.task import Scope, Task, open_database, parquet_stage
from tokenbus.contracts.errors import DataError, UsageError
from tokenbus.contracts.variables import lookup

if TYPE_CHECKING:
    from tokenbus.consumers.job import Job

_PLAN = "import_plan"  # the `Plan` for one collection; those for a pattern are in the catalog
_ENDING = "import_ending"
_STAGE = "import_stage"


class _ParquetStage(msgspec.Struct):
    folder: str
    root: str
    stage: Stage

    @property
    def place(self) -> Folder:
        return Folder(Path(self.folder), Path(self.root))


class _Ending(msgspec.Struct):
    """What `finish` gets if there is no single plan."""

    finalizer: str
    per: list[str]
    failed: list[str]  # the collections of a sync that could not be planned


def _parquet_stage(job: "Job") -> _ParquetStage | None:
    return jobs.handed_on_as(job, _STAGE, _ParquetStage)


async def _open_parquet_stage(job: "Job") -> _ParquetStage | None:
    if (reading := jobs.reading_of(job)).kind != "parquet":
        return None
    folder, stage = Folder.around(reading), jobs.new_stage(job, folders.files_name(reading))
    await folder.sweep(job.step.ledger_id, job.step.is_open)
    await folder.mark(stage.name)
    return _ParquetStage(str(folder.path), str(reading.config.root), stage)


def _database(job: "Job") -> Server:
    step, name = job.step, jobs.settings_of(job).target
    if staged := _parquet_stage(job):
        return parquet_stage(step.config, staged.place.stage_path(staged.stage))
    if step.config.target_kind(jobs.settings_of(job)) == "sql":
        return step.database
    return open_database(step.config.connection(name), f'the connection "{name}"')


def _task(job: "Job") -> Task:
    return Task(job.step.config, jobs.settings_of(job), partial(lookup, job.vars), _database(job))


def _finalizer(job: "Job", task: Task) -> str:
    """The key that the imports which are to end together have in common."""
    if task.settings.mode == "sync":
        return digest(job.id)
    if staged := _parquet_stage(job):
        return staged.stage.key
    if task.regex:
        return digest(task.table_name("*"))
    with locked(task.database) as catalog:
        return ".".join(catalog.target.canonical(task.table(catalog.target, task.collection)))


async def plan(job: "Job") -> None:
    tuning.keep_heap()
    variables = jobs.fingerprints(job)
    jobs.hand_on(job, _STAGE, await _open_parquet_stage(job))
    step, task = job.step, _task(job)
    per = jobs.target_variables(job, task)
    jobs.open_source(job, task)
    scope = Scope(step.root, step.ledger_id, step.began, step.is_open)
    caller = Caller(scope, job.id, _finalizer(job, task), variables, per)
    sweep(task, scope)
    if not (collections := await collections_of(task)):
        step.warn(f'no collection of "{task.source().database.name}" matches "{task.collection}"')
    isolates = task.settings.mode == "sync" and task.settings.is_pattern and not task.dump
    preparation = Preparation(task, caller, step.warn, isolates)
    prepared = await preparation.prepare(collections, task.settings.full)

    single = prepared[0] if prepared and not task.regex else None
    jobs.hand_on(job, _PLAN, single and single.plan)
    jobs.hand_on(job, _ENDING, None if single else _Ending(caller.finalizer, per, list(preparation.failures)))
    job.vars["closing_key"] = caller.finalizer
    if single:
        job.vars["ranges"] = single.tokens
        return
    job.vars["ranges"] = [
        {
            "collection": each.plan.collection,
            "run": each.plan.run.id,
            "part": each.plan.part.id,
            "range": token,
        }
        for each in prepared
        for token in each.tokens
    ]


def _single_plan(job: "Job") -> Plan | None:
    return jobs.handed_on_as(job, _PLAN, Plan)


def _plan_and_range(job: "Job", catalog: Catalog) -> tuple[Plan, Any]:
    token = job.token
    if single := _single_plan(job):
        return single, token
    if (found := catalog.plan(token["run"], token["part"])) is None:
        raise DataError(f'the plan for "{token["collection"]}" is gone; cancel the run, and start it again')
    return found, token["range"]


async def _load_range(job: "Job", staging: Staging, plan: Plan, range_: Any, spent: float) -> None:
    settings = jobs.settings_of(job)
    reader = server_reader(job.step.config, settings, plan, spent) if plan.database else DumpReader(job.open)
    await RangeLoader(settings, staging, plan, job.id).load(reader, range_, job.step.count)


async def load(job: "Job") -> None:
    tuning.keep_heap()
    if job.step.config.target_kind(jobs.settings_of(job)) != "sql":
        return await _load_for_duckdb(job)
    database = job.step.database
    with refusals(database):
        catalog = Catalog(target_for(job.db.dialect.name)(job.db))
        found, range_ = _plan_and_range(job, catalog)
        if found.run.mode != "sync" or _single_plan(job) or not found.database:
            return await _load_range(job, catalog, found, range_, catalog.spent(found))
        try:
            with job.db.begin_nested(), refusals(database):
                return await _load_range(job, catalog, found, range_, catalog.spent(found))
        except DataError:  # the other tables go on, and `finish` tries this one again and tells why it fails
            return catalog.save_load(found.run, job.id, Loaded(found.part.id, 0, 0, Tally(), failed=True), 0)


async def _load_for_duckdb(job: "Job") -> None:
    from tokenbus.consumers.mongo.targets.deferred import DeferredStaging

    database, found, range_, spent = _database(job), _single_plan(job), job.token, 0.0
    if not found or found.part.time_limit:
        with locked(database) as catalog:
            found, range_ = _plan_and_range(job, catalog)
            spent = catalog.spent(found)
    with DeferredStaging(database) as staging:
        await _load_range(job, staging, found, range_, spent)
        staging.commit(found.run, found.part.id, job.id)


async def _end(job: "Job", run: Run) -> Run:
    why_not = jobs.why_not_published(job, run.table.name, ".".join(run.table))
    staged = _parquet_stage(job)
    if staged and await staged.place.is_overtaken(staged.stage, run.table.name):
        why_not = why_not or OVERTAKEN
    ended = runs.end(_database(job), run.table, run.id, why_not)
    if staged and ended.summary and ended.summary["published"]:
        await staged.place.overtake(staged.stage, run.table.name)
    return ended


async def _end_all(job: "Job", ending: _Ending) -> tuple[list[Run], list[str]]:
    """End each run that waits for this job. Gives those that have ended, and the errors of the others."""
    step, again, ended, errors = job.step, list(ending.failed), [], []
    with locked(_database(job)) as catalog:
        mine = [run for run in catalog.runs() if (run.ledger, run.scope) == (step.ledger_id, step.root)]
        mine = [run for run in mine if ending.finalizer in run.finalizers]
        broken = {
            run.id: found.collection
            for run in mine
            for loaded in catalog.loads(run)
            if loaded.failed and (found := catalog.plan(run.id, loaded.part))
        }
    for run in sorted(mine, key=lambda run: run.table):
        if run.id in broken and not step.cancelled:
            again.append(broken[run.id])
            runs.step_aside(step.database, run)
            continue
        try:
            ended.append(await _end(job, run))
        except (DataError, UsageError) as error:
            errors.append(f'"{run.table.name}": {error}')
    if again and not step.cancelled:
        task = _task(job)
        with standalone.leased(task) as caller:
            failures = await standalone.sync_now(
                task, caller, again, step.warn, ended.append, full=task.settings.full
            )
        errors += [f'"{collection}": {error}' for collection, error in failures.items()]
    return ended, errors


async def finish(job: "Job") -> None:
    step, errors, staged = job.step, list[str](), _parquet_stage(job)
    single = _single_plan(job)
    ending = single or jobs.handed_on_as(job, _ENDING, _Ending)
    assert ending
    # A stage goes with its records, so an attempt that follows finds them in the ledger.
    ended = step.records(f"{staged.stage.name} ended", list[Run]).get("") if staged else None
    if ended is None and isinstance(ending, _Ending):
        ended, errors = await _end_all(job, ending)
    elif ended is None:
        assert single
        ended = [await _end(job, single.run)]
    if staged and not errors:
        step.record(f"{staged.stage.name} ended", ended)
        await staged.place.clear(staged.stage)
    shared = [run.shared for run in ended if not run.is_leased]
    jobs.report(job, [run.summary or {} for run in ended], shared, ending.per, errors)
