"""What the page's buttons do. Each is a method of Project, as on the command line."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints

from tokenbus.contracts.errors import UsageError
from tokenbus.project import Project

Name = Annotated[str, StringConstraints(min_length=1, max_length=300, pattern=r"^[^\x00]*$")]


class Action(BaseModel):
    model_config = ConfigDict(extra="forbid")

    verb: Literal["retry", "skip", "cancel", "replay"]
    run: Name | None = None
    job: Name | None = None
    topic: Name | None = None
    profile: Name | None = None
    start: Name | None = None
    dry_run: bool = False


def _some(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


async def perform(project: Project, action: Action) -> dict[str, str]:
    """Gives the sentence to show."""
    if action.verb == "replay":
        return {"message": await _replay(project, action)}
    if action.dry_run:
        raise UsageError("only a replay has a dry run")
    if action.verb == "cancel":
        if not action.run:
            raise UsageError("cancel needs a run")
        return {"message": f"cancelled {_some(await project.cancel.aio(action.run), 'job')}."}
    if not (action.run or action.job):
        raise UsageError(f"{action.verb} needs a run or a job")
    method = project.retry if action.verb == "retry" else project.skip
    if not (count := await method.aio(action.run, job=action.job)):
        return {"message": "nothing was changed: that is no longer failed."}
    jobs = _some(count, "job")
    done = f"{jobs} will run again." if action.verb == "retry" else f"skipped {jobs}."
    return {"message": done + await _who_works(project)}


async def _who_works(project: Project) -> str:
    """The page only changes the ledger, so with no worker nothing would seem to happen."""
    alive = await project.stores.ledger.any_worker_alive.aio()
    return "" if alive else " No worker is running: start one with tokenbus work."


async def _replay(project: Project, action: Action) -> str:
    if not (action.topic and action.profile):
        raise UsageError("replay needs a topic and a profile")
    replay = await project.replay.aio(
        action.topic, action.profile, start=action.start, run=action.run, dry_run=action.dry_run
    )
    messages = _some(replay.messages, "message")
    if not action.dry_run:
        return f"replaying {messages} as run {replay.run}.{await _who_works(project)}"
    if not replay.messages:
        raise UsageError(f'there is nothing to replay: "{action.profile}" has run none of these messages yet')
    which = f"run {action.run}" if action.run else f"partition {action.start}".replace(":", ", from offset ")
    return (
        f'"{action.profile}" runs {messages} again ({which}), with its routes and its job.db writes. '
        "Its newer work waits meanwhile."
    )
