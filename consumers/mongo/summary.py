"""What an import reports at its end. The next profile gets the same as variables."""

import json
import time
from collections import Counter
from typing import Any

from tokenbus.consumers.mongo.decode.rows import LATE, UNHOLDABLE, Tally
from tokenbus.consumers.mongo.decode.values import NATURAL
from tokenbus.consumers.mongo.schema.columns import EXTRA, KEY_TYPE, Column, Schema
from tokenbus.consumers.mongo.targets.catalog import Part, Run
from tokenbus.consumers.mongo.targets.gather import Incoming

Counts = dict[str, tuple[int, str]]
_SHOWN = 20


def _base(run: Run, published: bool, rows: int) -> dict[str, Any]:
    seconds = round(max(time.time() - run.began, 0), 2)
    lists: dict[str, Any] = {"widened": [], "renamed": [], "set_aside": [], "moved": [], "warnings": []}
    return {"table": run.table.name, "published": published, "rows": rows, "seconds": seconds, **lists}


def quoted(text: str) -> str:
    return json.dumps(text if len(text) <= 80 else text[:80] + "…", ensure_ascii=False)


def unpublished(run: Run, why: str) -> dict[str, Any]:
    text = f"{quoted(run.table.name)} was left as it was: {why}"
    return _base(run, False, 0) | {"text": text, "warnings": [text]}


def _values(counts: list[tuple[int, str]]) -> dict[str, Any]:
    return {"count": sum(count for count, _ in counts), "example_id": counts[0][1] if counts else None}


def _widened(column: Column, old: Column | None, counts: Counts) -> dict[str, Any] | None:
    by_type: Counter[str] = Counter()
    for kind, (count, _) in sorted(counts.items()):
        by_type[_plain(kind)] += count
    if old and old.kinds and old.type != column.type:
        usual: str = old.type
    elif len(by_type) > 1 or "wide decimal" in counts:
        usual = by_type.most_common(1)[0][0]
    else:
        return None
    odd = {kind: found for kind, found in sorted(counts.items()) if _plain(kind) != usual}
    odd = odd or {kind: found for kind, found in counts.items() if kind.startswith("wide")}
    found = sorted({_plain(kind) for kind in odd})
    return {
        "column": column.name,
        "from": usual,
        "to": column.type,
        "found": found,
        **_values(list(odd.values())),
    }


def _plain(kind: str) -> str:
    return "decimal" if kind == "wide decimal" else NATURAL[kind]


def summarize(
    run: Run,
    schema: Schema,
    incoming: Incoming,
    parts: list[Part],
    warnings: list[str],
    in_extra: Tally,
    moved: dict[str, int],
) -> dict[str, Any]:
    """The summary of a published run. `in_extra` and `moved` tell of the values that `_extra` held before."""
    summary = _base(run, True, incoming.rows)
    summary["warnings"] = warnings
    declared = {label for part in parts for label, rule in part.layout.declared.items() if rule.type}
    met = Tally()
    met.merge(incoming.tally)
    met.merge(in_extra)
    for label, counts in met.counts.items():
        if (column := schema.columns.get(label)) and not column.limits and label not in declared:
            held = {kind: found for kind, found in counts.items() if kind in column.kinds}
            if entry := _widened(column, schema.before.get(label), held):
                summary["widened"].append(entry)
    for label, count in moved.items():
        summary["moved"].append({"field": label[:200], "column": schema.columns[label].name, "count": count})
    for label, counts in incoming.tally.counts.items():
        for what, reason in ((LATE, "it has no column"), (UNHOLDABLE, "the database cannot hold the value")):
            if what in counts:
                summary["set_aside"].append(
                    {"field": label[:200], "reason": reason, **_values([counts[what]])}
                )
    for column in incoming.columns:
        if column.name != column.label and not column.limits:
            counts = incoming.tally.counts.get(column.label, {})
            values = _values([found for kind, found in counts.items() if kind not in (LATE, UNHOLDABLE)])
            summary["renamed"].append({"field": column.label[:200], "column": column.name, **values})
    if incoming.tally.unnamed:
        more = {
            "field": None,
            "reason": "they have no column",
            "count": incoming.tally.unnamed,
            "example_id": None,
        }
        summary["set_aside"].append(more)
    summary["text"] = _text(summary, run, incoming.has(KEY_TYPE))
    return summary


def _text(summary: dict[str, Any], run: Run, mixed_keys: bool) -> str:
    def values(entry: dict[str, Any]) -> str:
        example = f", such as at _id {entry['example_id']}" if entry.get("example_id") else ""
        return f"{entry['count']:,} value{'s' * (entry['count'] != 1)}{example}"

    def field(entry: dict[str, Any]) -> str:
        return "more fields" if entry["field"] is None else quoted(entry["field"])

    notes = [
        f"widened {quoted(e['column'])} to {e['to']}: "
        f"{' and '.join(e['found']) or 'more'} beside {e['from']}, {values(e)}"
        for e in summary["widened"]
    ]
    notes += [f"renamed {field(e)} to {quoted(e['column'])}: {values(e)}" for e in summary["renamed"]]
    notes += [f"set {field(e)} aside in {EXTRA}, as {e['reason']}: {values(e)}" for e in summary["set_aside"]]
    notes += [f"moved {field(e)} from {EXTRA} to its column: {values(e)}" for e in summary["moved"]]
    if len(notes) > _SHOWN:
        notes[_SHOWN:] = [f"and {len(notes) - _SHOWN:,} more, which `status --json` lists"]
    if mixed_keys:
        notes.append(f'_id has several types, which the column "{KEY_TYPE}" tells apart')
    rows = f"{summary['rows']:,} row{'s' * (summary['rows'] != 1)}"
    head = f"{rows} into {quoted(summary['table'])} ({run.mode}) in {summary['seconds']:.1f} s"
    return "\n  ".join([head, *notes])
