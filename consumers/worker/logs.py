"""Storing the logs that a worker's runners report: without passwords, and within their limits."""

import asyncio
import logging
from dataclasses import dataclass, field

from tokenbus.backends.processes import clock
from tokenbus.backends.stores import Stores
from tokenbus.consumers.worker.outages import Outages
from tokenbus.contracts.logs import LogGap, LogOutcome, LogPart
from tokenbus.contracts.protocol import LogBegan, LogEnded, LogReport, LogWritten, RunnerEnded
from tokenbus.contracts.text import printable

log = logging.getLogger("tokenbus")
_WRITE_SECONDS = 0.3
"""How often it writes, while there is anything to write."""
_PARTS_A_WRITE = 2000
_WAITING_BYTES, _BYTES_OF_A_PART = 64 * 1024 * 1024, 500
"""What may wait for the ledger, and what a part takes beside its text."""


@dataclass
class _OpenLog:
    began: LogBegan
    unread: list[str] = field(default_factory=list)
    """Text as the runner has sent it."""
    unread_size: int = 0
    parts: list[LogPart] = field(default_factory=list)
    """Text that is fit to store."""
    size: int = 0

    @property
    def gap(self) -> LogGap | None:
        """What is left out, since a log keeps its first and its last half limit."""
        half = self.began.limit // 2
        is_over = self.size > self.began.limit
        return LogGap(self.began.log, self.began.headings, half, self.size - half) if is_over else None

    def append(self, text: str, outcome: LogOutcome | None = None, seconds: float | None = None) -> None:
        """Add text as parts that are small enough to be left out one by one."""
        began, step = self.began, max(1, self.began.limit // 20)
        end, half, start = len(text), began.limit // 2, 0
        while start < end:
            length = min(step, half - self.size) if self.size < half else step
            piece = text[start : start + length]
            self.parts.append(LogPart(began.log, began.headings, began.started, self.size, piece))
            start, self.size = start + len(piece), self.size + len(piece)
        if gap := self.gap:
            self.parts = [part for part in self.parts if not gap.start <= part.position < gap.end]
        if outcome and self.parts:
            self.parts[-1] = self.parts[-1]._replace(outcome=outcome, seconds=seconds)
        elif outcome:
            last = LogPart(began.log, began.headings, began.started, self.size, "", outcome, seconds)
            self.parts.append(last)


class LogWriter:
    def __init__(self, stores: Stores, worker: str) -> None:
        self._ledger, self._worker, self._redact = stores.ledger, worker, stores.config.redactor()
        self._open: dict[int, _OpenLog] = {}
        self._changed: dict[int, _OpenLog] = {}
        self._parts: list[LogPart] = []
        self._gaps: dict[int, LogGap] = {}
        self._bytes = self._dropped = 0
        self._has_news = asyncio.Event()

    def hear(self, report: LogReport) -> None:
        match report:
            case LogBegan():
                self._open[report.log] = _OpenLog(report)
            case LogWritten(log_id, text) if log_id in self._open:
                self._changed[log_id] = written = self._open[log_id]
                written.unread.append(text)
                written.unread_size += len(text)
                if written.unread_size > written.began.limit:
                    self._clean(written)
                self._has_news.set()
            case LogEnded(log_id, outcome, seconds) if log_id in self._open:
                self._end(log_id, outcome, seconds)
            case RunnerEnded(runner):
                for began in [each.began for each in self._open.values() if each.began.runner == runner]:
                    self._end(began.log, "interrupted", clock() - began.started)

    def _clean(self, written: _OpenLog) -> None:
        """Make a log's new text fit to store, but for an end that may turn out to be a password."""
        text, undecided = self._redact.split("".join(written.unread))
        written.unread, written.unread_size = [undecided], len(undecided)
        written.append(printable(text))

    def _end(self, log_id: int, outcome: LogOutcome, seconds: float) -> None:
        ended = self._open.pop(log_id)
        self._changed.pop(log_id, None)
        ended.append(printable(self._redact("".join(ended.unread))), outcome, seconds)
        self._queue(ended)
        self._has_news.set()

    def _queue(self, written: _OpenLog) -> None:
        parts, written.parts = written.parts, []
        if self._bytes > _WAITING_BYTES:
            self._dropped += sum(len(part.text) for part in parts)
            ends = [part._replace(text="") for part in parts if part.outcome or not part.position]
            parts = ends if self._bytes < 2 * _WAITING_BYTES else []
        self._parts += parts
        self._bytes += _bytes_of(parts)
        if gap := written.gap:
            self._gaps[gap.log] = gap

    async def keep_writing(self, outages: Outages) -> None:
        next_write = 0.0
        while True:
            await self._has_news.wait()
            await asyncio.sleep(next_write - clock())
            self._has_news.clear()
            next_write = clock() + _WRITE_SECONDS
            await outages.persist(self.write)

    async def write(self) -> None:
        """Store what has gathered. After an outage it goes on where it was."""
        while self._changed:
            written = self._changed.pop(next(iter(self._changed)))
            self._clean(written)
            self._queue(written)
        left = len(self._parts)
        while left > 0:
            parts = self._parts[: min(left, _PARTS_A_WRITE)]
            gaps = [self._gaps[each] for each in {part.log for part in parts} & self._gaps.keys()]
            await self._ledger.append_logs.aio(self._worker, parts, gaps)
            del self._parts[: len(parts)]
            self._bytes, left = self._bytes - _bytes_of(parts), left - len(parts)
        waiting = {part.log for part in self._parts}
        self._gaps = {log_id: gap for log_id, gap in self._gaps.items() if log_id in waiting}
        if self._dropped:
            log.warning("the ledger was behind, so the jobs' logs lack %s characters", f"{self._dropped:,}")
            self._dropped = 0


def _bytes_of(parts: list[LogPart]) -> int:
    return sum(len(part.text) + _BYTES_OF_A_PART for part in parts)
