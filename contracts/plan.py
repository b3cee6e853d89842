"""Following a job's route plan: which routes run, and how the job ends. No I/O of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokenbus.contracts.fanout import Answer, FanOut, Leg, Plan


class Verdict(NamedTuple):
    """With neither field set, the job is done."""

    error: str | None = None
    waits_for: str | None = None
    """The synchronous fan-out that the job waits for; with `error`, the one that a retry goes on with."""


def follow(plan: Plan, send: Callable[[FanOut], Answer | None]) -> Verdict:
    """Go through the routes from the first. `send` starts a fan-out unless it has begun, and gives its
    answer, or None while the caller has to wait for one.
    """
    ended: dict[str | None, str] = {}
    counters: dict[str, Any] = {}
    errors: list[Verdict] = []
    for leg in plan.legs:
        if not _is_due(leg, ended, plan.void):
            continue
        counters.pop(leg.counter or "", None)
        failure = Verdict(leg.error) if leg.error else None
        for fanout in leg.fanouts:
            answer = send(replace(fanout, overrides=counters.copy()) if counters else fanout)
            if answer is None:
                return Verdict(waits_for=fanout.id)
            if leg.counter and fanout.total:
                counters[leg.counter] = answer.counter or fanout.total
            if answer.error:
                failure = Verdict(answer.error, fanout.id)
                break
        ended[leg.route] = "error" if failure else "success"
        if failure:
            errors.append(failure._replace(error=f'route "{leg.route}": {failure.error}'))
    if not errors:
        return Verdict()
    return Verdict(
        "\n".join(str(each.error) for each in errors),
        next((e.waits_for for e in errors if e.waits_for), None),
    )


def _is_due(leg: Leg, ended: dict[str | None, str], void: bool) -> bool:
    if leg.on_error:
        return ended.get(leg.on_error) == "error"
    if void and leg.error:
        return True
    if leg.on_success:
        return ended.get(leg.on_success) == "success"
    return not void


def cannot_succeed(plan: Plan) -> bool:
    """Whether a route is in error even if every call should succeed."""
    return any(leg.error for leg in plan.legs) and follow(plan, lambda _: Answer()).error is not None


def has_to_wait(plan: Plan) -> bool:
    """Tell whether only the ledger can say how the job ends: a route is in error, or is synchronous."""
    return any(leg.error or (leg.fanouts and leg.fanouts[0].waited_for) for leg in plan.legs)
