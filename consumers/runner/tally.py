"""What a runner gathers about its attempts between one `apply` and the next, and then reports."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping

from tokenbus.backends.ledger import Applied
from tokenbus.consumers.runner.attempt import Attempt
from tokenbus.contracts.errors import OutageError
from tokenbus.contracts.outcomes import Done, Interrupted, Routing
from tokenbus.contracts.profile import Step
from tokenbus.contracts.protocol import JobsEnded, OutageBegan, OutageEnded, Report


def reports_of(
    applied: Applied, steps: Mapping[str, Step], seconds: Mapping[str, list[float]]
) -> list[Report]:
    """Tell what an `apply` has ended. `steps` and `seconds` go by group."""
    found: list[Report] = [*applied.failures]
    for group in {*applied.done, *applied.failed, *seconds} & steps.keys():
        done, failed = applied.done[group], applied.failed[group]
        found.append(JobsEnded(steps[group].owner, done, failed, seconds.get(group, [])))
    return found


class Tally:
    def __init__(self, report: Callable[[Report], None]) -> None:
        self._report = report
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._receipts: dict[str, list[str]] = defaultdict(list)
        self._worked: set[str] = set()
        self._outages: dict[str, OutageBegan] = {}
        self._lock = threading.Lock()

    def add(self, attempt: Attempt) -> None:
        context, outcome = attempt.context, attempt.outcome
        if attempt.seconds is not None:
            self._seconds[context.step.topic].append(attempt.seconds)
        if type(outcome) is not Interrupted:
            self._worked.add(context.step.name)
        if context.database and type(outcome) in (Done, Routing) and attempt.may_have_receipts:
            self._receipts[str(context.step.transaction)] += map(context.partition.job_id, attempt.messages)

    def met_outage(self, step: Step, outage: OutageError) -> None:
        """For any thread."""
        with self._lock:
            self._outages[step.name] = OutageBegan(step.name, outage.what, outage.cause)

    def is_in_outage(self, step: Step) -> bool:
        return step.name in self._outages

    def close(self, applied: Applied | None, steps: Mapping[str, Step]) -> Mapping[str, list[str]]:
        """Report, and start afresh. Gives the jobs, by connection, whose receipts are no longer needed."""
        with self._lock:
            outages, self._outages = self._outages, {}
        for report in reports_of(applied, steps, self._seconds) if applied else ():
            self._report(report)
        for outage in outages.values():
            self._report(outage)
        for step in self._worked - outages.keys():
            self._report(OutageEnded(step))
        receipts = self._receipts if applied else {}
        self._seconds, self._receipts, self._worked = defaultdict(list), defaultdict(list), set()
        return receipts
