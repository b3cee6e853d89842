"""`retry`, `skip` and `cancel`."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tokenbus.backends.ledger import claims, fanouts, outcomes, refusals, slices
from tokenbus.backends.ledger.connection import Tx
from tokenbus.backends.ledger.fanouts import Halt, Stop
from tokenbus.backends.ledger.slices import Slice
from tokenbus.contracts.fanout import FanOut, Target, derive_id

_STANDING = "(state IN ('failed', 'dead') OR state = 'ready' AND spent > 0 AND due > :now)"
_IN_LANES = """SELECT job FROM fanouts f JOIN failures x ON x.fanout = f.id
               WHERE f.state = 'open' AND f.key IS NOT NULL AND f.lanes > 1 AND f.key = :key"""


@dataclass(frozen=True)
class Selection:
    """A run, or a profile's groups with or without a key, or one job."""

    run: str | None = None
    groups: tuple[str, ...] = ()
    key: bytes | None = None
    job: str | None = None

    def rows(self, tx: Tx, condition: str) -> Iterator[Any]:
        """Each is read afresh, since acting on one may change the next."""
        given = {"job_run = :run": self.run, "grp IN :groups": self.groups, "job = :job": self.job}
        where = [condition, *(test for test, value in given.items() if value)]
        where += [f"(job_key = :key OR job IN ({_IN_LANES}))"] if self.key is not None else []
        sql = f"FROM slices WHERE {' AND '.join(where)}"
        values = {"run": self.run, "groups": list(self.groups), "key": self.key, "job": self.job}
        # Callers first: they take their failed calls with them.
        for slice_id in tx.column(
            f"SELECT id {sql} ORDER BY waits_for IS NULL, fails IS NOT NULL, id", **values
        ):
            if row := tx.one(f"SELECT * {sql} AND id = :id", id=slice_id, **values):
                yield row

    def refused(self, tx: Tx) -> list[refusals.RefusedSend]:
        """The selected fan-outs that the bus has refused."""
        return refusals.sends(tx, run=self.run, owners=self.groups, key=self.key, id=self.job)


def retry(tx: Tx, selection: Selection, single: Collection[str]) -> int:
    count = 0
    for row in selection.rows(tx, _STANDING):
        outcomes.free(tx, row, tx.now, single=row.grp in single)
        count += row.span
    if count:
        claims.ask_for_fresh_code(tx)
    return count + sum(refusals.retry(tx, each) for each in selection.refused(tx))


def skip(tx: Tx, selection: Selection) -> int:
    count = sum(_skip(tx, row) for row in selection.rows(tx, _STANDING))
    return count + sum(refusals.skip(tx, each) for each in selection.refused(tx))


def _skip(tx: Tx, row: Any) -> int:
    if row.waits_for:  # its route has ended, so the calls after the failed one never run
        passing = f"UPDATE fanouts SET halt = {Halt.PASSING} WHERE id = :id AND halt = 0 AND state = 'open'"
        tx.run(passing, id=row.waits_for)
    if row.fails:
        tx.update("fanouts", row.fails, answered=0)
    tx.run("UPDATE failures SET skipped = 1 WHERE job = :job", job=row.job)
    piece = Slice(tx, row)
    last = piece.messages[: row.span][-1].offset
    count = piece.pass_over(lambda message: message.offset <= last)
    piece.release()
    for call in outcomes.failed_calls(tx, row.waits_for) if row.waits_for else ():
        _skip(tx, call)
    return count


def cancel_run(tx: Tx, run: str) -> int:
    """Gives the number of calls that had not ended."""
    if not tx.value("SELECT 1 FROM fanouts WHERE run = :run LIMIT 1", run=run):  # a lone event
        fanouts.start(tx, FanOut(id=derive_id("cancel", run), run=run, target=Target("-"), total=0))
    elif not tx.value(
        "SELECT 1 FROM fanouts WHERE run = :run AND (state <> 'done' OR grp IS NULL) LIMIT 1", run=run
    ):
        return 0
    count = _cancel_refused_events(tx, Selection(run))
    count += _halt(tx, "run = :run", Halt.RUN_CANCELLED, run=run)
    _sweep(tx, "(run = :run OR job_run = :run)", run=run)
    grace = int(fanouts.any_cancelled_job_runs(tx))  # a day, for a subscriber that is still reading
    fanouts.release_readers(tx, "fanout IN (SELECT id FROM fanouts WHERE run = :run)", grace, run=run)
    return count


def cancel_groups(tx: Tx, selection: Selection, ends: Mapping[tuple[str, str], Mapping[int, int]]) -> int:
    """Drop what the groups have not run, up to the given ends of their topics."""
    values = {"groups": list(selection.groups), "key": selection.key}
    keyed = "" if selection.key is None else " AND (key = :key OR lanes > 1 AND key = :stem OR id = :own)"
    stem = re.sub(rb"/\d+$", b"", selection.key or b"")  # a lane's key stands for its whole fan-out
    own = stem.decode() if stem.isalnum() else ""  # with no key of the user's, that is its id
    where = f"state = 'open' AND grp IN :groups{keyed}"
    events = _cancel_refused_events(tx, selection)
    count = _halt(tx, where, Halt.CANCELLED, stem=stem, own=own, **values)
    for (group, topic), parts in ends.items():
        drop = {"grp": group, "topic": topic, "key": selection.key}
        tx.insert("drops", *({**drop, "part": part, "upto": end} for part, end in parts.items() if end))
    return events + max(count, _sweep(tx, "grp IN :groups", **values))


def _cancel_refused_events(tx: Tx, selection: Selection) -> int:
    """Drop the selected events that the bus has refused, which no group counts. Gives their number."""
    count = 0
    for refused in selection.refused(tx):
        if not refused.is_calls:
            count += refusals.unsent_records(tx, refused)
            _halt(tx, "id = :id", Halt.CANCELLED, id=refused.id)
    return count


def forget_groups(tx: Tx, groups: list[str]) -> None:
    """For a profile that has left the project: it no longer keeps messages or payloads."""
    slices.remove(
        tx, tx.all("SELECT * FROM slices WHERE grp IN :groups AND state <> 'running'", groups=groups)
    )
    _unsubscribe(tx, "grp IN :groups", groups=groups)


def forget_topic(tx: Tx, groups: list[str], topic: str) -> None:
    """For a subscription that has left the project. What is queued of it still runs."""
    _unsubscribe(tx, "grp IN :groups AND topic = :topic", groups=groups, topic=topic)


def _unsubscribe(tx: Tx, where: str, **values: Any) -> None:
    read = f"SELECT grp, topic FROM subscriptions WHERE {where}"
    theirs = f"(grp, (SELECT topic FROM fanouts f WHERE f.id = readers.fanout)) IN ({read})"
    fanouts.release_readers(tx, theirs, **values)
    for table in ("subscriptions", "cursors", "drops"):
        tx.run(f"DELETE FROM {table} WHERE {where}", **values)


def _halt(tx: Tx, where: str, halt: Halt, **values: Any) -> int:
    """Closing jobs still run, since they clean up."""
    left = "CASE WHEN state = 'open' AND grp IS NOT NULL THEN total - done - skipped ELSE 0 END"
    sql = f"UPDATE fanouts SET halt = :halt, unsent = 0 WHERE {where} AND halt < :halt AND role <> 'closing'"
    return sum(tx.column(f"{sql} RETURNING {left}", halt=int(halt), **values))


def _sweep(tx: Tx, where: str, **values: Any) -> int:
    """Clear cancelled messages from the queues now, rather than when a runner meets them."""
    count = 0
    for slice_id in tx.column("SELECT id FROM slices WHERE state = 'running'"):
        piece = Slice(tx, tx.one("UPDATE slices SET stop = stop WHERE id = :id RETURNING *", id=slice_id))
        if claims.doomed(piece):
            # Any of them may be in flight: in a batch, or past the position that was last recorded.
            tx.update("slices", slice_id, stop=int(Stop.CANCELLED))
    for slice_id in tx.column(
        f"SELECT id FROM slices WHERE {where} AND state <> 'running' ORDER BY id DESC LIMIT 200", **values
    ) + tx.column(
        f"SELECT id FROM slices WHERE {where} AND state IN ('ready', 'waiting', 'failed', 'dead')", **values
    ):
        if not (row := tx.one("SELECT * FROM slices WHERE id = :id", id=slice_id)):
            continue
        piece = Slice(tx, row)
        first = piece.messages[0]
        dropped = claims.drop_cancelled(piece)
        count += dropped
        closing = fanouts.get(tx, first.fanout) if row.state == "failed" else None
        if row.state not in ("behind", "dead") and (
            first not in piece.messages[:1] or (closing and closing.closes)
        ):
            piece.release()
        elif dropped:
            piece.save()
    fanouts.end_cancelled(tx)
    return count
