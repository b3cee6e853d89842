"""A job that cannot finish now waits for a route, retries, holds its key, or becomes a dead letter."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from msgspec import json

from tokenbus.backends.ledger import claims, fanouts, slices
from tokenbus.backends.ledger.connection import Tx
from tokenbus.backends.ledger.slices import Piece, Sharing, Slice
from tokenbus.contracts import limits, variables
from tokenbus.contracts.config import Config
from tokenbus.contracts.fanout import Answer, FanOut, Target, derive_id
from tokenbus.contracts.messages import Kind, Message
from tokenbus.contracts.profile import Step
from tokenbus.contracts.text import printable, shorten

_LONGEST_WAIT = 86_400
Told = dict[str, Any]
"""What the log says of a failure."""


@dataclass
class Failed:
    error: str
    traceback: str | None = None
    span: int = 1
    """The size of the batch."""


def _safe(config: Config, text: str, limit: int) -> str:
    # Twice, so that the first cut saves work and the second cannot show half a password.
    return shorten(printable(config.redact(shorten(text, 4 * limit))), limit)


def _describe(piece: Slice) -> None:
    first = piece.messages[0]
    piece.job |= {
        "job": piece.place.job_id(first),
        "job_run": piece.place.run_id(first),
        "job_key": first.key,
    }


def _record(piece: Slice, entry: dict[str, Any]) -> None:
    first, place = piece.messages[0], piece.place
    row = {"job": piece.job["job"], "run": piece.job["job_run"], "grp": place.grp, "happened": piece.tx.now}
    row |= {"fanout": place.replay or first.fanout, "counter": first.counter}
    piece.tx.insert("failures", row | entry, conflict="ON CONFLICT DO NOTHING")


def _set_aside(piece: Slice, *, in_place: bool, **changes: Any) -> None:
    """Give the first job a new state, in a queue where it stops only its own key."""
    first, tx = piece.messages[0], piece.tx
    if in_place or piece.row.sharing != Sharing.PARTITION:
        piece.release(since=tx.now, **changes)
        return
    moved = piece.hand_over(
        lambda message: message is first or (first.key is not None and message.key == first.key)
    )
    assert moved
    tx.update("slices", moved, since=tx.now, **changes)
    piece.release()


def wait(piece: Slice, plan: bytes, fanout_id: str) -> None:
    """The job's key waits for a synchronous route, and no process does."""
    _describe(piece)
    piece.job |= {"plan": plan, "waits_for": fanout_id, "fails": None}
    _set_aside(piece, in_place=False, state="waiting")


def fail(piece: Slice, config: Config, step: Step, failed: Failed) -> Told | None:
    """Record a failed attempt of the slice's first job, and end the claim."""
    tx, first, place = piece.tx, piece.messages[0], piece.place
    source = fanouts.get(tx, first.fanout)
    direct = source if source and source.target.group == place.grp and not place.replay else None
    given_up = direct and direct.closes and fanouts.is_cancelled(tx, direct.run, direct.closes)
    if given_up or first.offset in claims.doomed(piece):
        piece.pass_over(lambda message: message is first)
        piece.release()
        return None

    _describe(piece)
    job, error = piece.job, _safe(config, failed.error, limits.ERROR_CHARACTERS)
    job |= {
        "attempt": job["attempt"] + 1,
        "spent": job["spent"] + 1,
        "span": min(failed.span, len(piece.messages)),
    }
    traceback = failed.traceback and _safe(config, failed.traceback, limits.TRACEBACK_CHARACTERS)
    entry = {"attempt": job["attempt"], "error": error, "traceback": traceback}
    _record(piece, entry)
    slices.tick(tx, place.grp, failed=1)

    told = {"profile": step.name, "run": job["job_run"], "job": job["job"], "counter": first.counter or None}
    told |= entry

    in_place = bool(step.batch) or first.kind == Kind.LOSS
    if first.problem is None and job["spent"] <= step.retries:
        due = tx.now + min(step.retry_delay * 2 ** min(job["spent"] - 1, 60), _LONGEST_WAIT)
        resume_route(tx, job["waits_for"], due)
        _set_aside(piece, in_place=in_place, state="ready", due=due)
        return told | {"state": "retrying"}

    if step.alert and not (source and source.role == "alert"):
        fanouts.start(tx, _alert(piece, Target.of(config.step(step.alert)), step, source, error))
    # Later calls of a synchronous route must not run, so its failed call always holds its key.
    job["fails"] = direct and (direct.closes or (direct.id if direct.waited_for else None))
    if direct and job["fails"]:
        where = "" if direct.closes else f"call {first.counter} of {direct.total} failed: "
        fanouts.reply(tx, job["fails"], Answer(where + error, None if direct.closes else first.counter))
    goes_on = step.on_failure == "continue" and first.kind != Kind.LOSS and not _is_waited_for(piece)
    if goes_on or first.kind == Kind.UNREADABLE:
        _bury(piece, entry)
        return told | {"state": "dead"}
    _set_aside(piece, in_place=in_place, state="failed")
    return told | {"state": "held"}


def _is_waited_for(piece: Slice) -> bool:
    names = {message.fanout for message in piece.messages[: piece.job["span"]]}
    sources = () if piece.place.replay else (fanouts.get(piece.tx, name) for name in names)
    return any(s and s.target.group == piece.place.grp and (s.waited_for or s.closes) for s in sources)


def _bury(piece: Slice, entry: dict[str, Any]) -> None:
    """A batch becomes a dead letter for each run in it, so that each can be shown and freed."""
    tx, place, span, job = piece.tx, piece.place, piece.job["span"], dict(piece.job)
    queue = place.queue(b"d", job["job"].encode())
    runs = groupby(piece.messages[:span], lambda message: message.fanout and place.run_id(message))
    first = piece.move([Piece(queue, list(messages)) for _, messages in runs], piece.messages[span:])
    for row in tx.all("SELECT * FROM slices WHERE id >= :first", first=first):
        grave = Slice(tx, row)
        grave.job = job | {"span": row.size}
        _describe(grave)
        grave.save(state="dead", since=tx.now)
        _record(grave, entry)
    piece.release()
    if piece.place.replay:
        slices.lift_gate(piece.tx, piece.place.replay)


def _alert(piece: Slice, target: Target, step: Step, source: FanOut | None, error: str) -> FanOut:
    first: Message = piece.messages[0]
    source = source or FanOut(id="", run="", target=target, awaited=False)
    told = dict(source.overrides)
    if source.token_variable:
        told[source.token_variable] = first.token
    if source.counter_variable:
        told[source.counter_variable] = first.counter
    told |= variables.handed_on({"profile": step.owner, "token": first.token, "error": error})
    return FanOut(
        id=derive_id(piece.job["job"], "alert", piece.job["attempt"]),
        run=piece.job["job_run"],
        target=target,
        role="alert",
        caller=step.name,
        depth=source.depth,
        awaited=bool(piece.place.replay) or (source.awaited and source.target.group == piece.place.grp),
        headers=[(name, value) for name, value in first.headers if name == "traceparent" and value],
        variables=json.encode(variables.handed_on(json.decode(source.variables)) | told),
        lists={name: listed for name, listed in source.lists.items() if name not in told},
    )


def free(tx: Tx, row: Any, due: float, *, single: bool = False) -> None:
    """Let a failed job run again, with its retries renewed."""
    if row.fails:
        tx.update("fanouts", row.fails, answered=0)
    resume_route(tx, row.waits_for, due)
    if row.state != "dead":
        tx.update("slices", row.id, state="ready", due=due, spent=0, fails=None)
        return
    # A dead letter has lost its place, and must not run beside its key's newer jobs.
    piece = Slice(tx, row)
    piece.job["spent"] = 0
    queue = piece.place.single_queue if single else piece.place.shared_queue
    piece.move([Piece(queue, piece.messages, Sharing.SINGLE_INSTANCE if single else Sharing.PARTITION)], [])
    piece.save()


def failed_calls(tx: Tx, fanout_id: str) -> list[Any]:
    return list(tx.all("SELECT * FROM slices WHERE fails = :id AND state = 'failed'", id=fanout_id))


def resume_route(tx: Tx, fanout_id: str | None, due: float) -> None:
    """A caller's retry goes on from the call that failed."""
    for row in failed_calls(tx, fanout_id) if fanout_id else ():
        free(tx, row, due)
