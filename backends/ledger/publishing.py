"""The ledger's side of `publish`."""

from collections.abc import Sequence

from tokenbus.backends.ledger import delayed, fanouts, files, runs, subscriptions
from tokenbus.backends.ledger.progress import Progress
from tokenbus.backends.ledger.transaction import Tx
from tokenbus.contracts.fanout import FanOut
from tokenbus.contracts.profile import Step


def publish_lock(fanout_id: str) -> str:
    """Name the lock that lets only one of several publishers with the same id start its fan-out."""
    return f"publish {fanout_id}"


def is_published(tx: Tx, fanout_id: str) -> bool:
    return delayed.is_stored(tx, fanout_id) or bool(fanouts.existing(tx, [fanout_id]))


def publish(tx: Tx, parts: Sequence[FanOut], holder: str, expected: Sequence[Step]) -> None:
    """Begin a run with these fan-outs, unless the first is there already. `holder` has kept their files.

    The `expected` steps will read them, even if they have never run.
    """
    subscriptions.expect(tx, expected, parts[0].target.topic)
    if len(parts) == 1 or not is_published(tx, parts[0].id):
        for fanout in parts:
            _start(tx, fanout)
    tx.flush()
    if any(fanout.call_files for fanout in parts):
        files.release(tx, [holder])


def start_all(tx: Tx, events: Sequence[FanOut]) -> None:
    """Begin a run with each of these fan-outs, which have no files."""
    tx.lock(publish_lock(each.id) for each in events if not each.is_lone)
    firsts: dict[str, FanOut] = {}
    for each in events:
        firsts.setdefault(each.id, each)
    for each in firsts.values():
        _start(tx, each)


def _start(tx: Tx, fanout: FanOut) -> None:
    if not fanout.is_lone:
        runs.reopen(tx, fanout.run)
    if fanout.due:
        if fanout.is_lone or not is_published(tx, fanout.id):
            delayed.store(tx, [fanout])
    elif fanout.is_lone:
        tx.pending(Progress).start(fanout, is_new=True)
    else:
        runs.begin(tx, fanout.run)
        tx.pending(Progress).start(fanout)
