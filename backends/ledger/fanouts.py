"""The life of a fan-out: its start, the count of its calls, and what follows their end."""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any

from msgspec import json, msgpack
from msgspec.structs import replace

from tokenbus.backends.ledger import files
from tokenbus.backends.ledger.connection import Tx
from tokenbus.contracts.fanout import Answer, FanOut, derive_id
from tokenbus.contracts.import_summaries import add_summary
from tokenbus.contracts.messages import shared_key
from tokenbus.contracts.variables import called

decode = msgpack.Decoder(FanOut).decode
_ROW = """SELECT id, parent, grp, profile, state, halt, unsent, total, done, skipped, children, muted, gaps,
          results, spec FROM fanouts WHERE id = :id"""


class Halt(IntEnum):
    NONE = 0
    PASSING = 1
    """Its caller was skipped, so its remaining calls are too."""
    CANCELLED = 2
    RUN_CANCELLED = 3


class Stop(IntEnum):
    """What a running slice's runner is told with its next record of progress."""

    SOON = 1
    CANCELLED = 2
    """Some of its jobs are cancelled, and may be in flight."""


def get(tx: Tx, fanout_id: str | None) -> FanOut | None:
    spec = tx.value("SELECT spec FROM fanouts WHERE id = :id", id=fanout_id) if fanout_id else None
    return decode(spec) if spec else None


def start(tx: Tx, fanout: FanOut, *, cancelled: bool = False, root: bool = False) -> bool:
    """Put a fan-out in the outbox. False if it is there already."""
    if tx.value("SELECT 1 FROM fanouts WHERE id = :id", id=fanout.id):
        return False
    fanout = replace(fanout, began=fanout.began or tx.now)
    target, stored = fanout.target, fanout.call_files + fanout.list_files
    hangs_on_it = stored or fanout.parent or fanout.on_complete or fanout.scope or fanout.waited_for
    row = {
        "id": fanout.id,
        "run": fanout.run,
        "parent": fanout.parent,
        "role": fanout.role,
        "root": int(root),
        "awaited": int(fanout.awaited),
        "plain": int(not hangs_on_it and fanout.role != "replay"),
        "topic": target.topic,
        "grp": target.group,
        "profile": target.profile,
        "key": shared_key(fanout),
        "lanes": fanout.lanes,
        "payload": fanout.payload,
        "created": tx.now,
        "state": "open",
        "halt": int(Halt.CANCELLED if cancelled else Halt.NONE),
        "unsent": int(fanout.total > 0 and not cancelled),
        "sender": "",
        "sender_until": 0.0,
        "total": fanout.total,
        "spec": msgpack.encode(replace(fanout, outbox=None, closer=None)),
        "outbox": fanout.outbox,
    }
    tx.insert("fanouts", row)
    tx.has_filled_outbox |= bool(row["unsent"])
    if fanout.parent:
        tx.run("UPDATE fanouts SET children = children + 1 WHERE id = :id", id=fanout.parent)
    files.hold(tx, fanout.call_files, fanout.id)
    files.hold(tx, fanout.list_files, f"{fanout.id}/lists")
    if (
        fanout.total
        and fanout.role != "replay"
        and (stored or fanout.variables != b"{}" or fanout.form != "event")
    ):
        _count_subscribers(tx, fanout, stored)
    if closer := fanout.closer:
        entry = {"scope": closer.closes, "id": closer.id, "created": tx.now, "spec": msgpack.encode(closer)}
        tx.insert("closers", entry, conflict="ON CONFLICT DO NOTHING")
    if fanout.total == 0 and fanout.role != "replay":
        progress(tx, fanout.id)
    return True


def _count_subscribers(tx: Tx, fanout: FanOut, stored: list[str]) -> None:
    """Each subscriber holds the files, and the row with its variables, until it has run every event."""
    others = "SELECT grp, days FROM subscriptions WHERE topic = :topic AND grp <> :own"
    subscribers = tx.all(others, topic=fanout.target.topic, own=fanout.target.group or "")
    for group, days in subscribers:
        tx.insert("readers", {"fanout": fanout.id, "grp": group, "remaining": fanout.total, "days": days})
        files.hold(tx, stored, f"{fanout.id}@{group}")
    if (
        not subscribers and not fanout.target.group
    ):  # then the target's backup_days, which are history_days, apply
        files.hold(tx, stored, f"{fanout.id}@")
        files.release(tx, f"{fanout.id}@", fanout.target.backup_days)


def release_readers(tx: Tx, where: str, least_days: float = 0, **values: Any) -> None:
    for fanout_id, group, days in tx.all(
        f"DELETE FROM readers WHERE {where} RETURNING fanout, grp, days", **values
    ):
        files.release(tx, f"{fanout_id}@{group}", max(days, least_days))


def tally(tx: Tx, group: str, counts: Mapping[str, int], outcome: str) -> None:
    """Count a group's finished calls as `done` or `skipped`, and end the fan-outs that they complete."""
    if not counts:
        return
    rows = [{"id": fanout_id, "grp": group, "count": count} for fanout_id, count in counts.items()]
    ids = list(counts)
    tx.many(f"UPDATE fanouts SET {outcome} = {outcome} + :count WHERE id = :id AND grp = :grp", rows)
    if tx.value("SELECT 1 FROM readers WHERE fanout IN :ids LIMIT 1", ids=ids):
        tx.many("UPDATE readers SET remaining = remaining - :count WHERE fanout = :id AND grp = :grp", rows)
        release_readers(tx, "fanout IN :ids AND remaining <= 0", ids=ids)
    _end(tx, ids, "grp IS NOT NULL AND done + skipped >= total")


def mark_sent(tx: Tx, ids: list[str]) -> None:
    """Nobody answers an event, so a fan-out to a topic ends when it is sent."""
    tx.run("UPDATE fanouts SET unsent = 0, outbox = NULL WHERE id IN :ids", ids=ids)
    _end(tx, ids, "grp IS NULL")


def _end(tx: Tx, ids: list[str], finished: str) -> None:
    where = f"id IN :ids AND ended IS NULL AND {finished}"
    rows = tx.all(f"SELECT id, plain = 1 AND children = 0 AND halt = 0 FROM fanouts WHERE {where}", ids=ids)
    if plain := [fanout_id for fanout_id, is_plain in rows if is_plain]:
        ending = "state = 'done', ended = :now, unsent = 0, outbox = NULL"
        tx.run(f"UPDATE fanouts SET {ending} WHERE id IN :ids", ids=plain)
    for fanout_id, is_plain in rows:
        if not is_plain:
            progress(tx, fanout_id)


def progress(tx: Tx, fanout_id: str | None, *, abandoned: bool = False) -> None:
    """Take a fan-out as far as its counts allow, and then those above it."""
    while fanout_id and (row := tx.one(_ROW, id=fanout_id)) and row.state != "done":
        fanout = decode(row.spec)
        if row.state == "open":
            called_all = row.done + row.skipped >= row.total if row.grp else not row.unsent
            if not abandoned and (row.halt >= Halt.CANCELLED or not called_all):
                return
            _calls_ended(tx, row, fanout)
        if row.children or _next_closer(tx, fanout.id):
            return
        _close(tx, row, fanout)
        fanout_id, abandoned = row.parent, False


def _kept_days(fanout: FanOut) -> float:
    return fanout.target.backup_days if fanout.target.group else 0


def _calls_ended(tx: Tx, row: Any, fanout: FanOut) -> None:
    tx.update("fanouts", fanout.id, state="called", unsent=0, outbox=None)
    if fanout.call_files or fanout.role == "replay":
        files.release(tx, fanout.id, _kept_days(fanout))
    if row.halt >= Halt.CANCELLED:
        if fanout.waited_for:
            reply(tx, fanout.id, Answer("its calls were cancelled, so only skip or cancel can free this job"))
    elif fanout.closes:
        if not _next_closer(tx, fanout.closes):
            reply(tx, fanout.closes, Answer())
    elif fanout.waited_for and not tx.value("SELECT 1 FROM closers WHERE scope = :id", id=fanout.id):
        reply(tx, fanout.id, Answer())


def _next_closer(tx: Tx, scope: str) -> bool:
    first = tx.one(
        "SELECT id, spec FROM closers WHERE scope = :scope ORDER BY created, id LIMIT 1", scope=scope
    )
    if not first:
        return False
    tx.run("DELETE FROM closers WHERE scope = :scope AND id = :id", scope=scope, id=first.id)
    return start(tx, decode(first.spec)) or _next_closer(tx, scope)


def gaps_of(row: Any) -> set[str]:
    own = {row.profile} if row.profile and (row.skipped or row.halt) else set()
    return own | set((row.gaps or "").split())


def _close(tx: Tx, row: Any, fanout: FanOut) -> None:
    tx.update("fanouts", fanout.id, state="done", ended=tx.now)
    muted = row.muted or row.halt >= Halt.CANCELLED
    if fanout.on_complete and not muted:
        start(tx, _completion(row, fanout))
    if fanout.list_files:
        files.release(tx, f"{fanout.id}/lists", _kept_days(fanout))
    if row.parent:
        above = tx.value(
            "UPDATE fanouts SET children = children - 1 WHERE id = :id RETURNING gaps", id=row.parent
        )
        if gaps := gaps_of(row):
            tx.update("fanouts", row.parent, gaps=" ".join(gaps.union((above or "").split())))
        if muted:
            tx.update("fanouts", row.parent, muted=1)


def _completion(row: Any, fanout: FanOut) -> FanOut:
    assert fanout.on_complete
    told = {**fanout.overrides, **json.decode(row.results or b"{}")}
    told |= {called("done"): row.done if row.grp else row.total, called("skipped"): row.skipped}
    if fanout.counter_variable and fanout.total:
        told[fanout.counter_variable] = fanout.total
    return FanOut(
        id=derive_id(fanout.id, "on_complete"),
        run=fanout.run,
        target=fanout.on_complete,
        role="alert" if fanout.role == "alert" else "completion",
        caller=fanout.caller,
        route=fanout.route,
        parent=fanout.parent,
        scope=fanout.scope if fanout.scope != fanout.id else None,
        depth=fanout.depth,
        began=fanout.began,
        awaited=fanout.awaited,
        headers=fanout.headers,
        variables=fanout.variables,
        lists=fanout.lists,
        overrides=told,
    )


def add_results(tx: Tx, scope: str, results: bytes) -> None:
    before = tx.value("SELECT results FROM fanouts WHERE id = :id", id=scope)
    tx.update(
        "fanouts", scope, results=json.encode(add_summary(json.decode(before or b"{}"), json.decode(results)))
    )


def reply(tx: Tx, fanout_id: str, answer: Answer) -> None:
    """End a synchronous route, and wake its caller. A caller that failed with it wakes only to good news."""
    tx.update("fanouts", fanout_id, answered=1, error=answer.error, failed_call=answer.counter)
    states = ["waiting"] if answer.error else ["waiting", "failed"]
    tx.run(
        "UPDATE slices SET state = 'ready', due = :now WHERE waits_for = :id AND state IN :states",
        id=fanout_id,
        states=states,
    )


def answer(tx: Tx, fanout: FanOut) -> Answer | None:
    row = tx.one("SELECT answered, error, failed_call FROM fanouts WHERE id = :id", id=fanout.id)
    return Answer(row.error, row.failed_call) if row and row.answered else None


def is_cancelled(tx: Tx, run: str, fanout_id: str | None) -> bool:
    this = f"halt = {Halt.RUN_CANCELLED} OR halt = {Halt.CANCELLED} AND id = :id"
    sql = f"SELECT 1 FROM fanouts WHERE halt > 0 AND run = :run AND ({this}) LIMIT 1"
    return bool(tx.value(sql, run=run, id=fanout_id or ""))


def halted(tx: Tx, ids: Iterable[str]) -> set[str]:
    """Among these fan-outs, those whose calls are not to run."""
    return {row.id for row in tx.among("SELECT id FROM fanouts WHERE id IN :some AND halt + 0 > 0", ids)}


def cancelled(tx: Tx, runs: Iterable[str]) -> set[str]:
    sql = f"SELECT DISTINCT run FROM fanouts WHERE halt > 0 AND halt = {Halt.RUN_CANCELLED} AND run IN :some"
    return {row.run for row in tx.among(sql, runs)}


def any_cancelled_job_runs(tx: Tx) -> bool:
    return bool(tx.value(f"SELECT 1 FROM slices WHERE state = 'running' AND stop = {Stop.CANCELLED}"))


def end_cancelled(tx: Tx) -> None:
    """A cancelled fan-out ends once no job that was running at the time can still need its files."""
    ids = tx.column("SELECT id FROM fanouts WHERE halt > 1 AND state = 'open' ORDER BY seq DESC")
    if ids and not any_cancelled_job_runs(tx):
        for fanout_id in ids:
            progress(tx, fanout_id, abandoned=True)
