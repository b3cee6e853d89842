"""The ledger: the SQL record of runs, queued messages, outcomes and leases.

Each module is a set of functions of a transaction. All that changes the ledger's structure runs under
one lock, so those functions need not think of races. Only a job's progress goes past the lock.
"""

from tokenbus.backends.ledger.connection import Ledger, Tx

__all__ = ["Ledger", "Tx"]
