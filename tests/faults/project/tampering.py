"""Changes to Tokenbus itself, which supervisors and runners make as they start."""

import json
import os
import signal
import uuid
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from tokenbus.backends.ledger import Ledger
from tokenbus.consumers.runner.shared_state import Header
from tokenbus.consumers.runner.transaction import Transaction
from tokenbus.consumers.worker import recovery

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

    async def nobody(worker):
        return []

    Ledger.other_workers = SimpleNamespace(aio=nobody)
    recovery.kill_stray = lambda runner: None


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
    Header.has_lapsed = lambda self, now: False


def no_receipt():
    """Each commit has a receipt, but one of no job."""
    commit = Transaction.commit
    Transaction.commit = lambda self, receipts: commit(self, [(uuid.uuid4().hex, None)])
