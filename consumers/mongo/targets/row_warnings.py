"""Warnings about rows that were imported, but may not be what the user expects."""

import time

from tokenbus.consumers.mongo.targets.gather import Gathering, Incoming
from tokenbus.consumers.mongo.targets.summaries import quoted
from tokenbus.contracts.mongo import STALE_SECONDS


def no_values(field: str, column: str, documents: str) -> str:
    """The warning about a declared field that gives only NULLs."""
    return (
        f"none of {documents} has a value for the declared field {quoted(field)}, "
        f"so the column {quoted(column)} gets only NULLs; is that the field's name?"
    )


def _paused_since(readings: list[tuple[float, float]]) -> float | None:
    """When the first range was read, if the import has since stood still for too long."""
    now = time.time()
    first = busy_until = min((began for began, _ in readings), default=now)
    for began, ended in sorted([*readings, (now, now)]):
        if began - busy_until > STALE_SECONDS:
            return first
        busy_until = max(busy_until, ended)
    return None


def warnings_about(gathering: Gathering, incoming: Incoming) -> list[str]:
    """Warn of each declared field that has no value, and of ranges that were read long ago."""
    warnings, table = [], quoted(gathering.run.table.name)
    # The few documents of an incremental import may well lack a field that others have.
    if incoming.rows and not any(part.partial for part in gathering.parts):
        declared = {label: rule for part in gathering.parts for label, rule in part.layout.declared.items()}
        for label, rule in declared.items():
            if rule.type and not incoming.tally.counts.get(label):
                column = gathering.schema.columns[label]
                warnings.append(no_values(".".join(rule.path), column.name, f"the documents for {table}"))
    if first := _paused_since(gathering.readings):
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(first))
        warnings.append(
            f"the import into {table} stood still for over an hour, and has rows that were read at "
            f"{when} UTC; run it again for fresh ones"
        )
    return warnings
