"""Reports as text."""

import json
import shlex
from collections.abc import Sequence
from textwrap import indent
from typing import TYPE_CHECKING

from tokenbus.cli.options import given
from tokenbus.contracts.text import printable, shorten

if TYPE_CHECKING:
    from tokenbus.contracts.status import Failure, GroupStatus, JobStatus, RunStatus, Status

_FATES = {"held": "holds its key", "dead": "is a dead letter", "retrying": "will be retried"}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def steps(status: "RunStatus") -> str:
    return ", ".join(
        f"{step.name} {step.done:,}/{step.total:,}" + f" ({step.skipped:,} skipped)" * bool(step.skipped)
        for step in status.steps
    )


def _job(job: "JobStatus") -> str:
    parts = [f'profile "{job.profile}"']
    if job.counter and job.total and job.total > 1:
        parts.append(f"call {job.counter:,} of {job.total:,}")
    elif not job.counter:
        parts.append(f"{job.topic} {job.partition}:{job.offset}")
    if job.token is not None:
        parts.append(f"token {shorten(json.dumps(job.token, ensure_ascii=False), 120)}")
    elif job.key is not None:
        parts.append(f'key "{shorten(one_line(job.key), 120)}"')
    return ", ".join(parts)


def _command(failed: "Failure") -> str:
    return given.command(*shlex.split(failed.command)[1:])


def _refused_send(failed: "Failure") -> list[str]:
    parts = [f'profile "{failed.profile}"'] if failed.profile else []
    parts.append(f"run {failed.run}")
    if failed.total and failed.total > 1:
        parts.append(f"record {failed.counter:,} of {failed.total:,}")
    if failed.key is not None:
        parts.append(f'key "{shorten(one_line(failed.key), 120)}"')
    behind = f", with {counted(failed.behind, 'record')} behind it" if failed.behind else ""
    return [
        f"{', '.join(parts)}: {failed.error}",
        f"Sending has failed after {counted(failed.attempt, 'attempt')}{behind}.",
        f"Send it again (or skip {counted(failed.span, 'record')}, or cancel): {_command(failed)}",
    ]


def _refused_read(failed: "Failure") -> list[str]:
    return [
        f'profile "{failed.profile}": {failed.error}',
        f"Once that is fixed, a running worker reads on by itself; or start one: {_command(failed)}",
    ]


def failure(failed: "Failure", *, traceback: bool) -> str:
    if failed.refused:
        lines = _refused_send(failed) if failed.refused == "send" else _refused_read(failed)
    else:
        lines = _failed_job(failed, traceback=traceback)
    return indent("\n".join(lines), "  ").lstrip()


def _failed_job(failed: "Failure", *, traceback: bool) -> list[str]:
    batch = f"a batch of {counted(failed.span, 'job')}, from " if failed.span > 1 else ""
    lines = [f"{batch}{_job(failed)}: {failed.error}"]
    if traceback and failed.traceback:
        lines.append(failed.traceback.rstrip())
    behind = f", with {counted(failed.behind, 'job')} behind it" if failed.behind else ""
    lines.append(f"It {_FATES[failed.state]} after {counted(failed.attempt, 'attempt')}{behind}.")
    if failed.state != "retrying":
        lines.append(f"Run it again (or skip, or cancel): {_command(failed)}")
    return lines


def headline(status: "RunStatus") -> str:
    took = (
        f" in {duration((status.ended - status.started).total_seconds())}"
        if status.ended and status.started
        else ""
    )
    if status.state == "delayed" and status.due:
        took = f" until {status.due:%Y-%m-%d %H:%M:%S} UTC"
    return f"run {status.id} is {status.state}{took}" + f": {steps(status)}" * bool(status.steps)


def pause(profile: str) -> str:
    return f'profile "{profile}" is paused; let it go on with: {given.command("resume", profile)}'


def schedule(group: "GroupStatus") -> list[str]:
    if not (found := group.schedule):
        return []
    line = f'profile "{group.profile}": next tick at {found.next_tick.isoformat(" ")}'
    return [f"{line}, but none starts while run {found.last_run} is held" if found.is_blocked else line]


def run(status: "RunStatus") -> str:
    lines = [headline(status), *(each["text"] for each in status.summaries if each.get("text"))]
    lines += [*map(pause, status.paused), *(f"warning: {each}" for each in status.warnings)]
    return "\n".join(lines + [failure(each, traceback=True) for each in status.failures])


def _group(group: "GroupStatus") -> list[str]:
    lines = [f"running for {duration(job.age)}: {_job(job)}" for job in group.running]
    lines += [failure(each, traceback=False) for each in group.failures]
    if (more := group.failed - len(group.failures)) > 0:
        lines.append(f'profile "{group.profile}": {counted(more, "more failed job")}')
    if group.replaying:
        lines.append(f'profile "{group.profile}": its newer work waits for the replay {group.replaying}')
    if group.seconds_behind is not None:
        lines.append(
            f'profile "{group.profile}" follows, and is at most {duration(group.seconds_behind)} behind'
        )
    if group.follow_error:
        lines.append(f'profile "{group.profile}" cannot follow: {group.follow_error}')
    if group.paused and "." not in group.profile:  # an import's steps are paused together
        lines.append(pause(group.profile))
    return lines + schedule(group)


def _refused_publications(status: "Status") -> list[str]:
    lines = [failure(each, traceback=False) for each in status.failures if not each.profile]
    if (more := status.failed - sum(group.failed for group in status.groups) - len(lines)) > 0:
        lines.append(counted(more, "more refused publication"))
    return lines


def overview(status: "Status") -> str:
    runs = [
        (each.id, each.state, f"{each.started:%Y-%m-%d %H:%M:%S}" if each.started else "", steps(each))
        for each in status.runs
    ]
    groups = [
        (each.profile, f"{each.lag:,}", f"{len(each.running)}", f"{each.failed:,}", f"{each.workers}")
        for each in status.groups
    ]
    parts = [
        _table([("RUN", "STATE", "STARTED (UTC)", "DONE"), *runs]) if runs else "No runs yet.",
        _table([("PROFILE", "LAG", "RUNNING", "FAILED", "WORKERS"), *groups]),
        "\n".join(line for group in status.groups for line in _group(group)),
        "\n".join(_refused_publications(status)),
        counted(status.delayed, "delayed event") if status.delayed else "",
        "\n".join(f"warning: {each}" for each in status.warnings),
    ]
    return "\n\n".join(filter(None, parts))
