"""`status`, `retry`, `skip` and `cancel`: from what a user names to the ledger and the bus."""

from collections.abc import Collection
from typing import NamedTuple

from tokenbus.backends.bus import Bounds
from tokenbus.backends.ledger import Ledger, Selection
from tokenbus.backends.stores import Stores
from tokenbus.consumers.worker import recovery
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import OutageError, UsageError
from tokenbus.contracts.messages import key_bytes
from tokenbus.contracts.status import GroupStatus, RunStatus, Status


async def run_status(stores: Stores, run: str) -> RunStatus:
    found = await stores.ledger.run_status.aio(stores.config, run) if run.isprintable() else None
    if not found:
        raise UsageError(f'there is no run "{run}"; tokenbus status lists the recent ones')
    return found


async def status(stores: Stores, only: Collection[str] | None = None) -> Status:
    """With the bus unavailable it still tells what the ledger knows."""
    config, outage = stores.config, None
    known = await stores.ledger.groups.aio(config)
    groups = {group: topics for group, topics in known.items() if only is None or group in only}
    topics = list({topic for each in groups.values() for topic in each})
    bounds: dict[str, dict[int, Bounds]] = {}
    try:
        bounds = await stores.visible_bounds(topics)
    except OutageError as error:
        outage = config.redact(str(error))

    def read(ledger: Ledger) -> Status:
        found = [ledger.group_status(config, group, each, bounds) for group, each in groups.items()]
        found = [group for group in found if group.in_project or group.lag or group.failed or group.workers]
        runs = [ledger.run_status(config, run) for run in ledger.recent_runs()]
        warnings = [_stranded(group) for group in found if not group.in_project and not group.workers]
        warnings += [
            f'the profile "{step.name}" no longer subscribes to "{topic}", but keeps its place there; '
            f"let it go with: tokenbus cancel --profile {step.name} --topic {topic}"
            for step in config.steps.values()
            for topic in groups.get(step.topic, ())
            if topic not in step.topics
        ]
        failed, failures = ledger.refused_publications(config)
        return Status(
            runs=list(filter(None, runs)),
            groups=found,
            failed=failed + sum(group.failed for group in found),
            failures=[*(each for group in found for each in group.failures), *failures],
            delayed=ledger.count_delayed(),
            warnings=warnings,
            outage=outage,
        )

    return await stores.ledger.in_snapshot(read)


def _stranded(group: GroupStatus) -> str:
    return (
        f'the project file has no profile "{group.profile}", for which {group.lag + group.failed:,} messages '
        f"wait; bring it back, or drop them with: tokenbus cancel --profile {group.profile}"
    )


class Choice(NamedTuple):
    run: str | None
    profile: str | None
    key: str | bytes | None
    job: str | None = None


def _groups(ledger: Ledger, config: Config, profile: str) -> list[str]:
    """Also of a profile that has left the project file."""
    if profile not in config.steps:
        names = {group: ledger.profile_of(config, group) for group in ledger.groups(config)}
        if found := [group for group, name in names.items() if profile in (name, name.partition(".")[0])]:
            return found
    return [step.topic for step in config.steps_of([profile])]


async def _select(stores: Stores, choice: Choice) -> Selection:
    run, profile, key, job = choice
    if not (run or profile or job):
        raise UsageError("name a run, or a profile with --profile" + " beside the key" * (key is not None))
    if job and not job.isalnum():
        raise UsageError(f'there is no job "{job}"')
    if run:
        await run_status(stores, run)
    groups = await stores.ledger.in_snapshot(_groups, stores.config, profile) if profile else []
    return Selection(run, tuple(groups), None if key is None else key_bytes(key), job)


async def retry(stores: Stores, choice: Choice) -> int:
    single = [step.topic for step in stores.config.steps.values() if step.single_instance]
    return await stores.ledger.retry.aio(await _select(stores, choice), single)


async def skip(stores: Stores, choice: Choice) -> int:
    count = await stores.ledger.skip.aio(await _select(stores, choice))
    await recovery.clean_up(stores)
    return count


async def cancel(stores: Stores, choice: Choice) -> int:
    if choice.run and (choice.profile or choice.key is not None):
        raise UsageError("cancel takes a run or a profile, not both")
    selection = await _select(stores, choice)
    if selection.run:
        count = await stores.ledger.cancel_run.aio(selection.run)
    else:
        count = await _cancel_groups(stores, selection)
    await recovery.clean_up(stores)
    return count


async def unsubscribe(stores: Stores, choice: Choice, topic: str) -> int:
    if not choice.profile or choice.run or choice.key is not None:
        raise UsageError("--topic goes with --profile alone")
    step = stores.config.step(choice.profile)
    if topic in step.topics:
        raise UsageError(f'the profile "{step.name}" reads "{topic}"; take it out of the project file first')
    await stores.ledger.unsubscribe.aio([step.topic], topic)
    await recovery.clean_up(stores)
    return 0


async def _cancel_groups(stores: Stores, selection: Selection) -> int:
    config = stores.config
    await stores.connect()
    topics = await stores.ledger.groups.aio(config)
    ends = {
        (group, topic): {part: bounds.end for part, bounds in partitions.items()}
        for group in selection.groups
        for topic, partitions in (await stores.visible_bounds(topics[group])).items()
        if not (group in config.by_topic and config.by_topic[group].is_finalizer)  # those still clean up
    }
    count = await stores.ledger.cancel_groups.aio(selection, ends)
    if selection.key is None and (
        gone := [group for group in selection.groups if group not in config.by_topic]
    ):
        await stores.ledger.forget_groups.aio(gone)
    return count
