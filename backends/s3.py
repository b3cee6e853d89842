"""The payload store in S3, through obstore. The endpoint and the keys come from the AWS_* environment."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from tokenbus.backends.payloads import PayloadStore, checked, gone
from tokenbus.contracts.errors import OutageError, require

if TYPE_CHECKING:
    import obstore
    import obstore.exceptions
    import obstore.store
else:
    obstore = require("obstore", "s3")

_PART = 8 * 1024 * 1024


class Bucket(PayloadStore):
    def __init__(self, url: str) -> None:
        self.url = url
        backoff = {"base": 2, "init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=1)}
        retry: Any = {"backoff": backoff, "max_retries": 3, "retry_timeout": timedelta(seconds=8)}
        with self.watched():
            self.store = obstore.store.S3Store.from_url(url, retry_config=retry)

    @contextmanager
    def watched(self) -> Iterator[None]:
        try:
            yield
        except (obstore.exceptions.BaseError, OSError) as error:
            raise OutageError(f"the payload store ({self.url})", str(error).partition("\n")[0]) from None

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        with self.watched():
            try:
                yield
            except FileNotFoundError:
                self.store.list_with_delimiter(name)  # a missing bucket looks the same, and is an outage
                raise gone(name, self.url) from None

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        upload = _Upload(self, checked(name))
        yield cast(BinaryIO, upload)
        with self.watched():  # the object exists only from here on
            upload.writer.close()

    def open(self, name: str) -> BinaryIO:
        with self.reading(name):
            size = self.store.head(checked(name))["size"]
        return io.BufferedReader(_Download(self, name, size), 1024 * 1024)

    def delete(self, name: str) -> None:
        with self.watched():
            self.store.delete(checked(name))


class _Upload(io.RawIOBase):
    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket = bucket
        self.writer = obstore.open_writer(bucket.store, name, buffer_size=_PART, max_concurrency=2)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        with self._bucket.watched():
            self.writer.write(bytes(data))
        return len(data)


class _Download(io.RawIOBase):
    """Reads by ranges, so that a job with a chunk fetches only its own bytes."""

    def __init__(self, bucket: Bucket, name: str, size: int) -> None:
        self._bucket, self._name, self._size, self._position = bucket, name, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, "a position before the start of the file")
        self._position = position
        return position

    def _next(self, most: int) -> bytes:
        end = min(self._position + min(most, _PART), self._size)
        if end <= self._position:
            return b""
        with self._bucket.reading(self._name):
            data = bytes(self._bucket.store.get_range(self._name, start=self._position, end=end))
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(_PART), b""))
