"""Reports on groups, for `status`."""

from collections.abc import Mapping

from sqlalchemy import case, func, select

from tokenbus.backends.bus import Bounds
from tokenbus.backends.ledger import permits, refusals, schedules, sources, subscriptions, workers
from tokenbus.backends.ledger.queries import jobs, waiting
from tokenbus.backends.ledger.queries.waiting import SHOWN
from tokenbus.backends.ledger.selection import has_failed
from tokenbus.backends.ledger.tables import FANOUTS, SLICES, SUBSCRIPTIONS
from tokenbus.backends.ledger.transaction import P, Tx
from tokenbus.contracts.config import Config
from tokenbus.contracts.profile import Step
from tokenbus.contracts.schedule import Schedule
from tokenbus.contracts.states import FanOutState, SliceState
from tokenbus.contracts.status import GroupStatus, ScheduleStatus

TopicBounds = Mapping[str, Mapping[int, Bounds]]


def groups(tx: Tx, config: Config) -> dict[str, list[str]]:
    """Give the topics of each group: those of the project, and any other that the ledger knows."""
    found = {step.topic: step.topics for step in config.steps.values()}
    subscribed = tx.all(lambda: select(SUBSCRIPTIONS.c.group_name, SUBSCRIPTIONS.c.topic))
    called = tx.column(
        lambda: select(FANOUTS.c.group_name).where(FANOUTS.c.state != FanOutState.DONE).distinct()
    )
    for group, topic in (*sorted(subscribed), *((group, group) for group in called if group)):
        if topic not in found.setdefault(group, []):
            found[group].append(topic)
    return found


def lag(tx: Tx, step: Step | None, group: str, topics: list[str], bounds: TopicBounds) -> int:
    """Count a group's unfinished messages: queued in the ledger, or unread on the bus."""
    queued = tx.value(
        lambda: select(func.sum(SLICES.c.size)).where(
            SLICES.c.group_name == P.group, SLICES.c.state != SliceState.DEAD
        ),
        group=group,
    )
    count = int(queued or 0)
    for topic in step.topics if step else topics:
        read = subscriptions.positions(tx, group, topic)
        if read or topic == group or not step or step.start != "latest":
            for number, (start, end) in bounds.get(topic, {}).items():
                count += max(0, end - max(start, read.get(number, 0)))
    return count


def group_status(tx: Tx, config: Config, group: str, topics: list[str], bounds: TopicBounds) -> GroupStatus:
    step, profile = config.by_topic.get(group), jobs.profile_of(tx, config, group)
    failed, held = tx.one(
        lambda: select(
            func.sum(SLICES.c.span), func.sum(case((SLICES.c.state == SliceState.HELD, SLICES.c.span)))
        ).where(has_failed(), SLICES.c.group_name == P.group),
        group=group,
    )
    unfinished, running = lag(tx, step, group, topics, bounds), jobs.running(tx, profile, group)
    oldest = tx.all(lambda: jobs.oldest_failing(SLICES.c.group_name == P.group), group=group)
    unreadable, refused = refusals.reads(tx, [group]), refusals.sends(tx, owners=[group], limit=SHOWN)
    behind, error = sources.progress(tx, group) if step and step.source else (None, None)
    return GroupStatus(
        name=group,
        profile=profile,
        in_project=step is not None,
        topics=topics,
        lag=unfinished,
        waiting=max(0, unfinished - int(held or 0) - sum(job.span for job in running)),
        workers=workers.per_group(tx)[group],
        running=running,
        failed=int(failed or 0) + len(unreadable) + (refusals.count_sends(tx, group) if refused else 0),
        failures=jobs.failures(
            tx, config, [*unreadable, *refused, *sorted(oldest, key=lambda row: row.since)]
        ),
        replaying=waiting.replaying(tx, group),
        seconds_behind=behind,
        follow_error=error,
        paused=bool(permits.paused_among(tx, [group])),
        schedule=_schedule(tx, group) if step and step.schedule else None,
    )


def _schedule(tx: Tx, group: str) -> ScheduleStatus | None:
    if not (row := schedules.of(tx, [group]).get(group)) or not row.rule:
        return None
    in_the_way = waiting.obstacles(tx, row.last_run) if row.last_run else []
    return ScheduleStatus(
        rule=row.rule,
        timezone=row.timezone,
        next_tick=Schedule(row.rule, row.timezone).local(row.next_tick),
        last_run=row.last_run,
        is_blocked=any(not isinstance(each, waiting.Pause) for each in in_the_way),
    )
