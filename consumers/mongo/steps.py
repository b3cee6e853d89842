"""The import's three handlers: `plan` cuts it into ranges, `load` stages one, and `finish` publishes all."""

from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from tokenbus.consumers import tuning
from tokenbus.consumers.mongo import runs, standalone
from tokenbus.consumers.mongo.decode.rows import Tally
from tokenbus.consumers.mongo.loading import RangeLoader
from tokenbus.consumers.mongo.preparing import Preparation, collections_of, sweep
from tokenbus.consumers.mongo.runs import Caller
from tokenbus.consumers.mongo.sources.query import could_become, variables
from tokenbus.consumers.mongo.targets import summaries, target_for
from tokenbus.consumers.mongo.targets.base import Table
from tokenbus.consumers.mongo.targets.catalog import Catalog, locked, refusals
from tokenbus.consumers.mongo.targets.state import Loaded, Plan, Run, digest
from tokenbus.consumers.mongo.targets.summaries import Summary
from tokenbus.consumers.mongo.task import Scope, Task
from tokenbus.contracts.errors import DataError, UsageError
from tokenbus.contracts.import_summaries import add_summary
from tokenbus.contracts.mongo import MongoImport
from tokenbus.contracts.variables import PREFIX, called, handed_on, lookup

if TYPE_CHECKING:
    from tokenbus.consumers.job import Job

_PLAN = "import_plan"  # the `Plan` for one collection; those for a pattern are in the catalog
_ENDING = "import_ending"
_PER = "import_per"  # the variables that set apart the several ends of an earlier import in this chain


class _Ending(msgspec.Struct):
    """What `finish` gets if there is no single plan."""

    finalizer: str
    per: list[str]
    failed: list[str]  # the collections of a sync that could not be planned


def _settings(job: "Job") -> MongoImport:
    assert job.step.profile.mongo_import is not None
    return job.step.profile.mongo_import


def _task(job: "Job") -> Task:
    return Task(job.step.config, _settings(job), partial(lookup, job.vars), job.step.database)


def _fingerprints(job: "Job") -> dict[str, str]:
    values = msgspec.to_builtins(handed_on(job.vars), enc_hook=lambda tokens: "a token list")
    return {name: digest(value) for name, value in values.items()}


def _table_variables(job: "Job") -> list[str]:
    """An import with a table for each token runs its routes for each, and those are not one fan-out."""
    settings = _settings(job)
    mine = [name.removeprefix(PREFIX) for name in variables(settings.table or settings.collection)]
    if settings.table and "collection" in mine:
        mine += [name.removeprefix(PREFIX) for name in variables(settings.collection)]
    if settings.mode in ("replace", "sync") and (
        lacking := set(job.vars.get(called(_PER), ())).difference(mine)
    ):
        raise UsageError(
            f'this import follows one that ends once for each "{min(lacking)}", so each would replace the '
            "rows of the last; call both imports from the fan-out, or this one from its on_complete"
        )
    return (
        [name for name in mine if name != "collection" or not settings.is_pattern] if job.step.nested else []
    )


def _finalizer(job: "Job", task: Task) -> str:
    """The key that the imports which are to end together have in common."""
    if task.settings.mode == "sync":
        return digest(job.id)
    if task.regex:
        return digest(task.table_name("*"))
    with locked(task.database) as catalog:
        return ".".join(catalog.target.canonical(task.table(catalog.target, task.collection)))


async def plan(job: "Job") -> None:
    tuning.keep_heap()
    step, task, per = job.step, _task(job), _table_variables(job)
    scope = Scope(step.root, step.ledger_id, step.began, step.is_open)
    caller = Caller(scope, job.id, _finalizer(job, task), _fingerprints(job), per)
    sweep(task, scope)
    if not (collections := await collections_of(task)):
        step.warn(f'no collection of "{task.source().database.name}" matches "{task.collection}"')
    isolates = task.settings.mode == "sync" and task.settings.is_pattern
    preparation = Preparation(task, caller, step.warn, isolates)
    prepared = await preparation.prepare(collections, task.settings.full)

    for name in (_PLAN, _ENDING):  # those of an earlier import in this chain
        job.vars.pop(called(name), None)
    job.vars["closing_key"] = caller.finalizer
    if prepared and not task.regex:
        job.vars.update({"ranges": prepared[0].tokens, _PLAN: msgspec.json.encode(prepared[0].plan).decode()})
        return
    job.vars[_ENDING] = msgspec.json.encode(
        _Ending(caller.finalizer, per, list(preparation.failures))
    ).decode()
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
    text = job.vars.get(called(_PLAN))
    return msgspec.json.decode(text, type=Plan) if text else None


async def load(job: "Job") -> None:
    tuning.keep_heap()
    step, token = job.step, job.token

    async def load_range(plan: Plan, range_: Any) -> None:
        with refusals(step.database):
            await RangeLoader(step.config, _settings(job), catalog, plan, job.id).load(range_, step.count)

    with refusals(step.database):
        catalog = Catalog(target_for(job.db.dialect.name)(job.db))
        if single := _single_plan(job):
            return await load_range(single, token)
        if (found := catalog.plan(token["run"], token["part"])) is None:
            raise DataError(
                f'the plan for "{token["collection"]}" is gone; cancel the run, and start it again'
            )
        if found.run.mode != "sync":
            return await load_range(found, token["range"])
        try:
            with job.db.begin_nested():
                return await load_range(found, token["range"])
        except DataError:  # the other tables go on, and `finish` tries this one again and tells why it fails
            return catalog.save_load(found.run, job.id, Loaded(found.part.id, 0, 0, Tally(), failed=True), 0)


def _could_have_filled(job: "Job", table: Table) -> bool:
    """Whether a skipped job would have led to an import into this table.

    A skipped load needs no guess: its range is missing from the run's records.
    """
    config, mine = job.step.config, _settings(job)
    skipped = [name for name in job.step.skipped if not name.endswith((".load", ".finish"))]
    for name in config.reach(skipped):
        other = config.steps[name].mongo_import if name in config.steps else None
        if other and config.connections[other.target] == config.connections[mine.target]:
            template = other.table or other.collection.replace("*", "{collection}")
            if could_become(template, table.name) or could_become(template, ".".join(table)):
                return True
    return False


def _end(job: "Job", run: Run) -> Run:
    why_not = None
    if job.step.cancelled:
        why_not = "the run was cancelled"
    elif _could_have_filled(job, run.table):
        why_not = runs.SKIPPED
    return runs.end(job.step.database, run.table, run.id, why_not)


async def _end_all(job: "Job", ending: _Ending) -> tuple[list[Run], list[str]]:
    """End each run that waits for this job. Gives those that have ended, and the errors of the others."""
    step, again, ended, errors = job.step, list(ending.failed), [], []
    with locked(step.database) as catalog:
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
            ended.append(_end(job, run))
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


def _as_variables(summary: Summary) -> dict[str, Any]:
    return {name: value for name, value in summary.items() if name != "text"} | {"summary": summary["text"]}


def _together(each: list[Summary]) -> Summary:
    """One summary for the tables of a pattern, as a fan-out's `on_complete` gets it for its tables."""
    total: dict[str, Any] = {}
    for summary in each:
        total = add_summary(total, handed_on(_as_variables(summary)))
    plain = {name.removeprefix(PREFIX): value for name, value in total.items()}
    nothing = summaries.empty("") | {"summaries": [], "summary": "no table was filled"}
    together = {name: plain.get(name, value) for name, value in nothing.items() if name != "warnings"}
    together["text"] = together.pop("summary")
    return together


async def finish(job: "Job") -> None:
    step = job.step
    errors: list[str] = []
    if single := _single_plan(job):
        ended, per = [_end(job, single.run)], single.per
    else:
        ending = msgspec.json.decode(job.vars[called(_ENDING)], type=_Ending)
        (ended, errors), per = await _end_all(job, ending), ending.per
    each = [dict(run.summary or {}) for run in ended]
    for summary in each:
        for warning in summary.pop("warnings"):
            step.warn(warning)
    total = _together(each) if _settings(job).is_pattern or len(each) != 1 else each[0]
    step.summary(total | {"text": "\n".join(summary["text"] for summary in each) or total["text"]})
    if errors:
        more = f"; and {len(errors) - 5:,} more" if len(errors) > 5 else ""
        raise DataError(f"the import failed for {'; for '.join(errors[:5])}{more}")

    step.routes = total["published"] and bool(each)
    for name in list(job.vars):  # the first part's token does not stand for them all
        if not all(name in run.shared for run in ended if not run.is_leased):
            del job.vars[name]
    if per:
        job.vars[called(_PER)] = [*job.vars.get(called(_PER), ()), *per]
    job.vars.update(_as_variables(total))
    results = step.earlier_results
    for summary in each:
        results = add_summary(results, handed_on(_as_variables(summary)))
    step.results = results
