"""A runner's lease on a slice: taking it, and giving it back."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenbus.backends.ledger import fanouts, slices
from tokenbus.backends.ledger.connection import Tx
from tokenbus.backends.ledger.slices import Place, Sharing, Slice
from tokenbus.contracts.messages import Message
from tokenbus.contracts.profile import Step

# While a replay stands at a group's gate, only its slices run, and never beside a slice of other work.
PAST_GATE = """coalesce((SELECT CASE WHEN g.staging_until IS NULL THEN g.fanout ELSE 'staging' END
                         FROM gates g WHERE g.grp = s.grp ORDER BY g.seq LIMIT 1), s.replay) = s.replay"""
CLAIMABLE = f"""FROM slices s WHERE state = 'ready' AND due <= :now AND grp || '' IN :groups AND {PAST_GATE}
    AND NOT EXISTS (SELECT 1 FROM slices r
                    WHERE r.state = 'running' AND r.grp || '' = s.grp AND r.replay <> s.replay)"""
_LOOKS = 20


@dataclass
class Claim:
    epoch: int
    _piece: Slice
    retried: str
    """It changes with each `retry` and `replay`, which is when a runner looks for changed code."""

    @property
    def place(self) -> Place:
        return self._piece.place

    @property
    def messages(self) -> list[Message]:
        return self._piece.messages

    @property
    def attempt(self) -> int:
        """How often the first job has started before."""
        return int(self._piece.job["attempt"])

    @property
    def plan(self) -> bytes | None:
        """Set when the first job's handler has run, and its routes go on."""
        plan: bytes | None = self._piece.job["plan"]
        return plan


def ask_for_fresh_code(tx: Tx) -> None:
    """Have each runner look for edited handlers before its next job."""
    tx.run("UPDATE meta SET value = :value WHERE name = 'retried'", value=secrets.token_hex(8))


def any_ready(tx: Tx, groups: list[str]) -> bool:
    return bool(tx.value(f"SELECT 1 {CLAIMABLE} LIMIT 1", groups=groups))


def any_in(tx: Tx, group: str, *states: str) -> bool:
    sql = "SELECT 1 FROM slices WHERE state IN :states AND grp || '' = :grp LIMIT 1"
    return bool(tx.value(sql, states=list(states), grp=group))


def claim(tx: Tx, worker: str, runner: str, steps: Mapping[str, Step]) -> Claim | bool:
    """The slice that has waited longest; or else whether it is worth asking again at once."""
    retried = "(SELECT value FROM meta WHERE name = 'retried') AS retried"
    for _ in range(_LOOKS):
        if not (row := tx.one(f"SELECT s.*, {retried} {CLAIMABLE} ORDER BY due LIMIT 1", groups=list(steps))):
            return False
        step, piece = steps[row.grp], Slice(tx, row)
        drop_cancelled(piece)
        if row.sharing == Sharing.PARTITION:
            apart = slices.keys_apart(tx, piece.place, lambda: piece.messages, busy=not step.batch)  # noqa: B023
            if apart:
                piece.hand_over(lambda message: message.key in apart)  # noqa: B023
        epoch = secrets.randbits(52) + 1
        piece.save(
            state="running", epoch=epoch, worker=worker, runner=runner, lease=step.lease, since=tx.now, stop=0
        )
        if not piece.is_empty:
            return Claim(epoch, piece, row.retried)
    return True


def doomed(piece: Slice) -> set[int]:
    """The offsets of the messages that a cancel or a skip has overtaken."""
    tx, place = piece.tx, piece.place
    any_halt = "EXISTS (SELECT 1 FROM fanouts WHERE halt > 0)"
    if not tx.value(f"SELECT {any_halt} OR EXISTS (SELECT 1 FROM drops WHERE grp = :grp)", grp=place.grp):
        return set()
    messages = piece.messages
    if place.replay:
        return {message.offset for message in messages} if fanouts.halted(tx, [place.replay]) else set()
    halted = fanouts.halted(tx, {m.fanout for m in messages if m.fanout})
    # Another client's record has a run only once it has started.
    lone = {m.offset: place.run_id(m) for m in messages if not m.fanout and (m.run or m is messages[0])}
    runs = fanouts.cancelled(tx, lone.values())
    offsets = {m.offset for m in messages if m.fanout in halted or lone.get(m.offset) in runs}
    here = {"grp": place.grp, "topic": place.topic, "part": place.part}
    for upto, key in tx.all(
        "SELECT upto, key FROM drops WHERE grp = :grp AND topic = :topic AND part = :part", **here
    ):
        offsets.update(m.offset for m in messages if m.offset < upto and key in (None, m.key))
    return offsets


def drop_cancelled(piece: Slice) -> int:
    offsets = doomed(piece)
    return piece.pass_over(lambda message: message.offset in offsets) if offsets else 0


def held(tx: Tx, epoch: int, known: list[Message] | None = None) -> Slice | None:
    """The slice of a claim, with its finished jobs counted. None if the claim is lost.

    The update waits for a record of progress that is under way, and keeps out the next one.
    """
    row = tx.one("UPDATE slices SET stop = stop WHERE epoch = :epoch RETURNING *", epoch=epoch)
    if not row:
        return None
    piece = Slice(tx, row, None if row.stop else known)
    piece.settle()
    return piece


def release(piece: Slice, *, slow: bool = False, pause: float = 0, started: bool = False) -> None:
    """End a turn. Slow jobs of many keys are spread out if other runners would have nothing to do."""
    tx = piece.tx
    if slow and piece.row.sharing == Sharing.PARTITION and not any_ready(tx, [piece.place.grp]):
        piece.hand_over(_can_leave)
    piece.job["attempt"] += started
    piece.release(due=tx.now + pause)
    if piece.row.stop:
        fanouts.end_cancelled(tx)


def _can_leave(message: Message) -> bool:
    return message.problem is None


def make_way(tx: Tx, epoch: int, position: int, *, batch: bool) -> None:
    """A job takes long: count the jobs before it, and let the other keys of its slice go to other runners."""
    if not tx.value("SELECT 1 FROM slices WHERE epoch = :epoch AND pos <= :pos", epoch=epoch, pos=position):
        return
    piece = held(tx, epoch)
    assert piece
    piece.settle(position)
    if batch or piece.row.sharing != Sharing.PARTITION or piece.row.pos > position:
        piece.save()
        return
    first = piece.messages[0]
    piece.hand_over(
        lambda message: message is not first and (message.key is None or message.key != first.key)
    )
    piece.save(
        queue=piece.place.own_queue(first),
        sharing=int(Sharing.ONE_KEY),
        stop=piece.row.stop or int(fanouts.Stop.SOON),
    )
    slices.promote(tx, piece.place.grp, piece.row.queue)


def take_back(tx: Tx, where: str, **values: Any) -> int:
    """Free the slices of runners that are gone. Their jobs run again, and spend no retry."""
    epochs = tx.column(f"SELECT epoch FROM slices s WHERE state = 'running' AND {where}", **values)
    for epoch in epochs:
        if piece := held(tx, epoch):
            release(piece, started=piece.job["plan"] is None)
    return len(epochs)
