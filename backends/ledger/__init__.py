"""The ledger: the SQL record of runs, queued messages, outcomes and leases.

`interface.py` lists what it can do, and `tables.py` what it holds. The other modules are functions of a
transaction, one module for each table's work. No SQL on the ledger stands outside this package.
"""

from tokenbus.backends.ledger.admission import Read
from tokenbus.backends.ledger.claims import Claimed, ClaimedSlice, Demand, Holder
from tokenbus.backends.ledger.diversions import Diversion
from tokenbus.backends.ledger.interface import Ledger, Recorded
from tokenbus.backends.ledger.outbox import Sending
from tokenbus.backends.ledger.partitions import Partition
from tokenbus.backends.ledger.permits import Permit, Request
from tokenbus.backends.ledger.queries.failures import Extent
from tokenbus.backends.ledger.queries.logs import LogFilter
from tokenbus.backends.ledger.queries.roots import RootProgress
from tokenbus.backends.ledger.queries.runs import RunFilter
from tokenbus.backends.ledger.refusals import Hold
from tokenbus.backends.ledger.retention import Unseen
from tokenbus.backends.ledger.selection import Selection
from tokenbus.backends.ledger.settlements import Applied, Settlement

__all__ = [
    "Applied",
    "Claimed",
    "ClaimedSlice",
    "Demand",
    "Diversion",
    "Extent",
    "Hold",
    "Holder",
    "Ledger",
    "LogFilter",
    "Partition",
    "Permit",
    "Read",
    "Recorded",
    "Request",
    "RootProgress",
    "RunFilter",
    "Selection",
    "Sending",
    "Settlement",
    "Unseen",
]
