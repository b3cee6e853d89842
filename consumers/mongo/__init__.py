"""The MongoDB import.

`sources` give raw BSON, `decode` reads it, `schema` finds columns for it, and `targets` write the rows.
The modules here put those together; start at `steps`.
"""

from tokenbus.backends import host

STEPS = f"{__name__}.steps"


def default_processes(target: str) -> int:
    """For an import with no project file. SQLite takes one writer, and a server only so many connections."""
    return 1 if target.startswith("sqlite") else min(host.cores(), 8)
