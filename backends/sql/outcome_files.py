"""Where a SQLite ledger records outcomes: in a file for each claim, beside the ledger's own.

A row would cost a job more than all else does, and runners would queue for the one write lock. A file begins
with a flag, by which others ask its runner to come to the ledger. The runner writes and then reads the flag;
they set the flag and then read. So they see each outcome after which it has gone on.
"""

import os
import struct
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenbus.contracts.errors import OutageError

_FLAGGED, _CLEAR = b"!", b"\0"
_HEAD = struct.Struct("<II")
"""The length of a record, and a checksum that begins at its claim's number of settlements."""


class Writer:
    """Writes a claim's outcomes from one settlement to the next, over those from before."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.applied, self._end = descriptor, 0, len(_CLEAR)

    def append(self, body: bytes) -> bool:
        """Gives whether the runner is asked to come to the ledger."""
        record = _HEAD.pack(len(body), zlib.crc32(body, self.applied)) + body
        written = os.pwrite(self.descriptor, record, self._end)
        self._end += written
        return written < len(record) or os.pread(self.descriptor, 1, 0) == _FLAGGED


class OutcomeFiles:
    def __init__(self, ledger: Path) -> None:
        self._folder = Path(f"{ledger.resolve()}-outcomes")
        self.writers: dict[int, Writer] = {}

    @contextmanager
    def watched(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutageError(
                "the ledger", f"{self._folder}: {error.strerror}", is_storage_fault=True
            ) from None

    def _open(self, epoch: int) -> int:
        self._folder.mkdir(exist_ok=True)
        return os.open(f"{self._folder}/{epoch}", os.O_RDWR | os.O_CREAT, 0o644)

    def begin_writing(self, epoch: int) -> Writer:
        self.writers[epoch] = writer = Writer(self._open(epoch))
        return writer

    def stop_writing(self, epoch: int) -> None:
        if writer := self.writers.pop(epoch, None):
            os.close(writer.descriptor)

    def clear_flag(self, epoch: int) -> None:
        """For a runner that has come to the ledger, and has its write lock."""
        self.stop_writing(epoch)
        with self.watched(), suppress(FileNotFoundError), open(f"{self._folder}/{epoch}", "r+b", 0) as file:
            file.write(_CLEAR)

    def set_flags(self, epochs: Iterable[int]) -> None:
        for epoch in epochs:
            with self.watched(), open(self._open(epoch), "r+b", 0) as file:
                file.write(_FLAGGED)

    def read(self, epoch: int, applied: int) -> list[bytes]:
        """Read what was recorded since this many settlements, up to the first record that is not whole."""
        data, start, bodies = b"", len(_CLEAR), []
        with self.watched(), suppress(FileNotFoundError):
            data = (self._folder / str(epoch)).read_bytes()
        while start + _HEAD.size < len(data):
            length, checksum = _HEAD.unpack_from(data, start)
            body = data[start + _HEAD.size : start + _HEAD.size + length]
            if not body or zlib.crc32(body, applied) != checksum:
                break
            bodies.append(body)
            start += _HEAD.size + length
        return bodies

    def delete(self, epoch: int) -> None:
        with suppress(OSError):
            os.unlink(f"{self._folder}/{epoch}")

    def delete_all_but(self, epochs: Collection[int]) -> None:
        """Delete what crashes have left."""
        for file in self._folder.glob("*"):
            if file.name.isdecimal() and int(file.name) not in epochs:
                self.delete(int(file.name))

    def close(self) -> None:
        for epoch in list(self.writers):
            self.stop_writing(epoch)
