"""Reading the ledger for people, and for a worker that wants to know whether it is done.

Nothing here writes.
"""
