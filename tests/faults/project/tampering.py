"""Changes to Tokenbus itself, which supervisors and runners make as they start."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection

from tokenbus.backends.ledger import workers
from tokenbus.consumers import chores
from tokenbus.consumers.slot import Slot
from tokenbus.consumers.transaction import Transaction

HERE = Path(__file__).parent
PLAN = json.loads((HERE / "plan.json").read_text())


def apply():
    if PLAN["own_hosts"]:
        on_a_host_of_its_own()
    if PLAN["sabotage"]:
        globals()[PLAN["sabotage"]]()
    die_after_commit_when_asked()


def on_a_host_of_its_own():
    """A worker can neither see nor end another's processes, so only leases keep them apart."""
    workers.others = lambda tx, worker: []
    chores.kill_stray = lambda runner: None


def die_after_commit_when_asked():
    """The moment between job.db's commit and the ledger's record is too short to hit from outside."""
    commit, request = Transaction.commit, str(HERE / "die-after-commit")

    def commit_and_perhaps_die(self, receipts):
        commit(self, receipts)
        with suppress(FileNotFoundError):
            os.unlink(request)
            os.kill(os.getpid(), signal.SIGKILL)

    Transaction.commit = commit_and_perhaps_die


def no_lease_check():
    Slot.has_lapsed = lambda self, now: False


def no_receipt():
    Transaction.commit = lambda self, receipts: Connection.commit(self.begin())
