"""Dropping the repeats of resumed fan-outs from a scan of a topic."""

import sqlite3

from tokenbus.contracts.messages import Message


class Repeats:
    """A topic may hold millions of fan-outs, so each lane's last counter goes to a temporary database."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute(
            "CREATE TABLE lanes (fanout, lane, counter, PRIMARY KEY (fanout, lane)) WITHOUT ROWID"
        )

    def _last(self, lane: tuple[str, int]) -> int:
        row = self._db.execute("SELECT counter FROM lanes WHERE fanout = ? AND lane = ?", lane).fetchone()
        return int(row[0]) if row else 0

    def drop(self, messages: list[Message]) -> list[Message]:
        last = {
            lane: self._last(lane) for lane in {(m.list_id or m.fanout, m.lane) for m in messages if m.fanout}
        }
        kept = []
        for message in messages:
            if message.fanout:
                lane = message.list_id or message.fanout, message.lane
                if message.counter <= last[lane]:
                    continue
                last[lane] = message.counter
            kept.append(message)
        self._db.executemany("REPLACE INTO lanes VALUES (?, ?, ?)", [(*lane, n) for lane, n in last.items()])
        return kept

    def close(self) -> None:
        self._db.close()
