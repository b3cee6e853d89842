"""The ledger's side of `publish`."""

from collections.abc import Sequence

from tokenbus.backends.ledger import fanouts, files, runs, subscriptions
from tokenbus.backends.ledger.progress import Progress
from tokenbus.backends.ledger.transaction import Tx
from tokenbus.contracts.fanout import FanOut
from tokenbus.contracts.profile import Step


def publish_lock(fanout_id: str) -> str:
    """Name the lock that lets only one of several publishers with the same id start its fan-out."""
    return f"publish {fanout_id}"


def is_published(tx: Tx, fanout_id: str) -> bool:
    return bool(fanouts.existing(tx, [fanout_id]))


def publish(tx: Tx, fanout: FanOut, holder: str, expected: Sequence[Step]) -> None:
    """Begin a run with this fan-out, unless it is there already. `holder` has kept its files until now.

    The `expected` steps will read it, even if they have never run.
    """
    subscriptions.expect(tx, expected, fanout.target.topic)
    runs.begin(tx, fanout.run)
    tx.pending(Progress).start(fanout)
    tx.flush()
    if fanout.call_files:
        files.release(tx, [holder])
