"""The MongoDB import.

`sources` and `dumps` give raw BSON. For tables, `decode` reads it, `schema` finds columns for it, and
`targets` write the rows; start at `steps`. `copies` and `topics` have the steps for the other targets.
"""

from tokenbus.backends import host


def default_processes(target: str) -> int:
    """For an import with no project file. SQLite takes one writer, and a server only so many connections."""
    return 1 if target.startswith("sqlite") else min(host.cores(), 8)
