"""A copy's three handlers: `plan` cuts it into ranges, `load` stages one, and `finish` replaces the targets.

They keep their records in the ledger, since a file has no room for any.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from tokenbus.consumers import tuning
from tokenbus.consumers.mongo import folders, jobs
from tokenbus.consumers.mongo.copies.bson_file import BsonFile
from tokenbus.consumers.mongo.copies.collection import Collection, MongoDatabase
from tokenbus.consumers.mongo.copies.interface import Assembled, Copier
from tokenbus.consumers.mongo.decode.scan import Batch
from tokenbus.consumers.mongo.folders import Folder
from tokenbus.consumers.mongo.jobs import Selection
from tokenbus.consumers.mongo.reading import Reading
from tokenbus.consumers.mongo.sources.server import time_is_up
from tokenbus.consumers.mongo.stages import OVERTAKEN, SKIPPED, Stage
from tokenbus.consumers.mongo.targets import summaries
from tokenbus.consumers.mongo.targets.state import digest
from tokenbus.consumers.mongo.targets.summaries import Summary
from tokenbus.contracts.errors import DataError, UsageError
from tokenbus.contracts.variables import called

if TYPE_CHECKING:
    from tokenbus.consumers.job import Job

_PLAN = "import_copy"


class _Plan(msgspec.Struct):
    stage: Stage
    folder: str | None  # None if the target is MongoDB
    selection: Selection
    per: list[str]


class _Part(msgspec.Struct):
    """The copy of one collection, by one plan."""

    target: str
    ranges: int
    variables: dict[str, str]
    prepared: str


class _Loaded(msgspec.Struct):
    documents: int
    seconds: float


def target_of(reading: Reading, collection: str) -> str:
    if reading.kind == "bson":
        return folders.file_name(reading, collection)
    return reading.filled(reading.template, collection)


def _copier(job: "Job", plan: _Plan) -> Copier:
    config = job.step.config
    if plan.folder:
        return BsonFile(Folder(Path(plan.folder)), plan.stage, config.root)
    return Collection(MongoDatabase(config.connection(jobs.settings_of(job).target)), plan.stage)


def _plan_of(job: "Job") -> _Plan:
    return msgspec.json.decode(job.vars[called(_PLAN)], type=_Plan)


async def plan(job: "Job") -> None:
    step, reading = job.step, jobs.reading_of(job)
    per, variables = jobs.target_variables(job, reading), jobs.fingerprints(job)
    jobs.open_source(job, reading)
    folder = str(Folder.around(reading).path) if reading.kind == "bson" else None
    stage = jobs.new_stage(job, target_of(reading, reading.collection))
    planned = _Plan(stage, folder, Selection.of(reading), per)
    copier, tokens, sources = _copier(job, planned), [], dict[str, str]()
    await copier.place.sweep(step.ledger_id, step.is_open)
    if not (collections := await reading.collections()):
        raise DataError(f'no collection of "{planned.selection.database}" matches "{reading.collection}"')
    for collection in collections:
        target, part = target_of(reading, collection), digest(job.id, collection)
        if (other := sources.setdefault(target, collection)) != collection:
            raise UsageError(
                f'"{other}" and "{collection}" would both fill "{target}"; put {{collection}} in it'
            )
        ranges = await reading.tokens(collection)
        prepared = await copier.prepare(target, reading, collection)
        step.record(f"{stage.name} part {part}", _Part(target, len(ranges), variables, prepared))
        tokens += [
            {"collection": collection, "target": target, "piece": f"{part}-{number}", "range": each}
            for number, each in enumerate(ranges)
        ]
    jobs.hand_on(job, _PLAN, planned)
    job.vars.update(ranges=tokens, closing_key=stage.key)


async def load(job: "Job") -> None:
    tuning.keep_heap()
    planned, token, loaded = _plan_of(job), job.token, _Loaded(0, 0)
    reader = planned.selection.reader(job, token["collection"])

    async def counted(batches: AsyncIterator[Batch]) -> AsyncIterator[Batch]:
        async for batch in batches:
            yield batch
            loaded.documents += len(batch)
            job.step.count(len(batch))

    async with aclosing(reader.batches(token["range"])) as batches:
        await _copier(job, planned).write(token["target"], token["piece"], counted(batches))
    loaded.seconds = reader.seconds
    job.step.record(f"{planned.stage.name} load {token['piece']}", loaded)


async def _end(job: "Job", copier: Copier, target: str, parts: dict[str, _Part]) -> Summary:
    """Replace a target, unless there is a reason not to."""
    step, stage = job.step, copier.stage
    loads = step.records(f"{stage.name} load ", _Loaded)
    pieces = [f"{id_}-{number}" for id_, part in parts.items() for number in range(part.ranges)]
    documents = sum(loads[piece].documents for piece in pieces if piece in loads)
    record = f"{stage.name_for(target)} assembled"
    if not (assembled := step.records(record, Assembled).get("")):
        why_not = jobs.why_not_published(job, target)
        why_not = why_not or (SKIPPED if not loads.keys() >= set(pieces) else None)
        if why_not or await copier.place.is_overtaken(stage, target):
            return summaries.unpublished(target, stage.began / 1000, why_not or OVERTAKEN)
        limit = jobs.settings_of(job).time_limit
        if limit and sum(loads[piece].seconds for piece in pieces) > limit * len(parts):
            raise time_is_up(limit)
        assembled = await copier.assemble(target, pieces, documents, next(iter(parts.values())).prepared)
        step.record(record, assembled)
    await copier.place.overtake(stage, target)
    await copier.install(target)
    summary = summaries.of_documents(target, stage.began / 1000, documents, "replace")
    warnings = [] if documents else [f'the source gave no documents, so "{target}" is now empty']
    return summary | {"removed": assembled.old_documents, "warnings": assembled.warnings + warnings}


async def finish(job: "Job") -> None:
    step, planned = job.step, _plan_of(job)
    copier, stage = _copier(job, planned), planned.stage
    by_target: dict[str, dict[str, _Part]] = {}
    for id_, part in step.records(f"{stage.name} part ", _Part).items():
        by_target.setdefault(part.target, {})[id_] = part
    ended = step.records(f"{stage.name} ended ", Summary)
    for target, parts in by_target.items():
        if digest(target) not in ended:
            ended[digest(target)] = await _end(job, copier, target, parts)
            step.record(f"{stage.name} ended {digest(target)}", ended[digest(target)])
    await copier.place.clear(stage)
    shared = jobs.common([part.variables for parts in by_target.values() for part in parts.values()])
    jobs.report(job, list(ended.values()), [shared], planned.per)
