"""Holding a runner to its limits, and telling what its death means for the jobs that it had in flight."""

import signal
from collections.abc import Sequence

from pydantic import ByteSize

from tokenbus.backends.processes import clock
from tokenbus.consumers.runner.handlers import timeout_error
from tokenbus.consumers.runner.shared_state import InFlight
from tokenbus.consumers.worker.handle import KillReason, RunnerHandle
from tokenbus.contracts.config import Config
from tokenbus.contracts.outcomes import Failed, FailurePolicy, Interrupted, Outcome
from tokenbus.contracts.profile import Step

_SLOW_JOB = 0.1
_OWN_FAULT = "its runner crashed while it recorded the job; the worker's standard error has the cause"


def _under_way(runner: RunnerHandle) -> tuple[InFlight, ...]:
    return tuple(each for each in runner.shared.in_flight() if each.started)


def is_frozen_for_good(runner: RunnerHandle, shortest_lease: float) -> bool:
    """Tell whether the process has been stopped for longer than its lease."""
    now = clock()
    runner.frozen_since = (runner.frozen_since or now) if runner.is_frozen() else 0
    return bool(runner.frozen_since and now > runner.frozen_since + (runner.header.lease or shortest_lease))


def broken_limit(runner: RunnerHandle, steps: Sequence[Step]) -> KillReason | None:
    """Give the reason to kill the runner, if it has one."""
    header, now = runner.header, clock()
    if header.has_lapsed(now):
        return KillReason()
    if not (epoch := header.epoch) or header.is_paused:
        return None
    if now > runner.shared.next_deadline():
        jobs = _under_way(runner)
        if late := [each for each in jobs if now > each.deadline]:
            # With one job left by its death, that may be another than the one that was late.
            return KillReason(epoch, jobs, timeout_error(steps[late[0].step]) if len(jobs) == 1 else None)
    if limit := header.memory_limit:
        jobs = _under_way(runner)  # first, since a job that starts later cannot be the cause
        if jobs and runner.memory() > limit:
            own = steps[jobs[0].step].memory_limit
            is_own = own and own <= limit and len(jobs) == 1
            error = (
                f"the handler passed its memory_limit of {ByteSize(own).human_readable(True)}"
                if own and is_own
                else None
            )
            return KillReason(epoch, jobs, error, is_memory=True)
    if not header.is_exclusive and now > header.responded + header.lease and (jobs := _under_way(runner)):
        return KillReason(epoch, jobs)  # a job that does not yield holds up all the others
    return None


def slow_job(runner: RunnerHandle) -> InFlight | None:
    """Give the job that has its process to itself, if it has just turned out to be slow."""
    if runner.header.is_exclusive and (jobs := _under_way(runner)):
        job = jobs[0]._replace(deadline=0)
        if clock() > job.started + _SLOW_JOB and job != runner.made_way_for:
            runner.made_way_for = job
            return job
    return None


def last_outcomes(runner: RunnerHandle, config: Config, steps: Sequence[Step]) -> list[Outcome]:
    """Give an outcome to each job that was in flight when the runner died.

    A job fails only if it was alone. Several suspects run again, with half as much company.
    """
    in_flight = runner.shared.in_flight()
    suspects, error = _suspects(runner, in_flight)
    outcomes: list[Outcome] = []
    for job in in_flight:
        if job not in suspects:
            outcomes.append(Interrupted(*job.jobs))
        elif len(suspects) == 1 and error:
            outcomes.append(Failed(*job.jobs, error, None, FailurePolicy.of(config, steps[job.step])))
        else:
            outcomes.append(Interrupted(*job.jobs, company=(len(suspects) + 1) // 2))
    return outcomes


def _suspects(runner: RunnerHandle, in_flight: list[InFlight]) -> tuple[set[InFlight], str | None]:
    """Find the jobs that may have caused the runner's death, and the error for one that did it alone."""
    reason, code = runner.kill_reason, runner.process.returncode
    under_way = {each for each in in_flight if each.started}
    assert code is not None
    if reason:
        seen = {(each.jobs, each.started) for each in reason.jobs if reason.epoch == runner.header.epoch}
        return {each for each in under_way if (each.jobs, each.started) in seen}, reason.error
    if runner.header.lapsed:
        return set(), None
    if not under_way:  # a fault of Tokenbus's own would come again and again
        return set(in_flight) if code == 1 else set(), _OWN_FAULT
    if -code in signal.valid_signals() and -code < 32:
        hint = "; did the machine run out of memory?" if code == -signal.SIGKILL else ""
        return under_way, f"the handler's process was killed by {signal.Signals(-code).name}{hint}"
    return under_way, f"the handler's process exited with status {code}"
