"""Batches that wait in a temporary file, so that memory stays flat."""

import tempfile
from collections.abc import Iterator

_IN_MEMORY_BYTES = 1 << 20


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._sizes: list[int] = []

    def add(self, batch: bytes) -> None:
        if batch:
            self._sizes.append(self._file.write(batch))

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        return map(self._file.read, self._sizes)

    def close(self) -> None:
        self._file.close()
