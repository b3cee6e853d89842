"""What a fan-out's `on_complete` hears of the tables that its imports have filled."""

from collections.abc import Mapping
from typing import Any

from msgspec import json

from tokenbus.contracts import limits
from tokenbus.contracts.variables import PREFIX, called

LISTS = ("widened", "renamed", "set_aside", "moved")
COUNTS = ("added", "changed", "removed")
_DETAILS = ("children", "full_read")  # like COUNTS, these are not in the summaries of release 0.1.0
_DETAIL_BYTES = limits.VARIABLES_BYTES // 4  # so that `on_complete` can still hand its variables on


def _plain(variables: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(PREFIX): value for name, value in variables.items()}


def _entry(summary: Mapping[str, Any], detailed: bool) -> dict[str, Any]:
    entry = {name: summary[name] for name in ("table", "rows", "seconds", "published")}
    entry |= {name: summary[name] for name in COUNTS if name in summary}
    if detailed:
        entry |= {name: summary[name] for name in _DETAILS if name in summary}
        entry |= {name: summary.get(name, []) for name in LISTS} | {"text": summary["summary"]}
    return entry


def add_summary(variables: Mapping[str, Any], new_variables: Mapping[str, Any]) -> dict[str, Any]:
    """Add one more table's summary to those before it. Both are variables as a route hands them on.

    `summaries` lists every table. The other names tell of all tables together, and `table` is the last.
    """
    before, new = _plain(variables), _plain(new_variables)
    detailed = not before or len(json.encode([before, new])) <= _DETAIL_BYTES
    entry = _entry(new, detailed)
    if not before:
        return {**new_variables, called("summaries"): [entry]}
    total = {
        "table": new["table"],
        "rows": before["rows"] + new["rows"],
        "seconds": max(before["seconds"], new["seconds"]),
        "published": before["published"] and new["published"],
        "summary": before["summary"] + (f"\n{new['summary']}" if detailed else ""),
        "summaries": [*before.get("summaries", [_entry(before, detailed=True)]), entry],
    }
    total |= {name: before.get(name, 0) + new[name] for name in COUNTS if name in new}
    for name in LISTS:
        total[name] = before.get(name, []) + entry.get(name, [])
    return {called(name): value for name, value in total.items()}
