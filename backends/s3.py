"""The payload store in S3, through obstore. The endpoint and the keys come from the AWS_* environment.

An upload has at most 10,000 parts, and larger parts would cost memory. So a file that fills one object goes
on in the next: NAME, NAME.1, NAME.2 and so on. Only an object that is exactly full can have a successor.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from tokenbus.backends.payloads import PayloadStore, checked, gone
from tokenbus.backends.ranges import RangeReader
from tokenbus.contracts.errors import OutageError, require

if TYPE_CHECKING:
    import obstore
    import obstore.exceptions
    import obstore.store
else:
    obstore = require("obstore", "s3")

_PART = 8 * 1024 * 1024
_OBJECT_SIZE = 10_000 * _PART  # part of the stored format


def _object(name: str, number: int) -> str:
    return f"{name}.{number}" if number else name


class Bucket(PayloadStore):
    def __init__(self, url: str) -> None:
        self.url = url
        backoff = {"base": 2, "init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=1)}
        retry: Any = {"backoff": backoff, "max_retries": 3, "retry_timeout": timedelta(seconds=8)}
        with self.watched():  # not every provider has bulk deletes
            self.store = obstore.store.S3Store.from_url(url, retry_config=retry, disable_bulk_delete=True)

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
        try:
            yield cast(BinaryIO, upload)
            with self.watched():  # the last object exists only from here on
                upload.writer.close()
        except BaseException:
            if upload.size > _OBJECT_SIZE:
                with suppress(OutageError):  # then it goes when the ledger lets go of the name
                    self.delete(name)
            raise

    def open(self, name: str) -> BinaryIO:
        with self.reading(name):
            sizes = self._sizes(checked(name))
            if not sizes:
                raise FileNotFoundError(name)
        return io.BufferedReader(RangeReader(sum(sizes), partial(self._read_at, name)), 1024 * 1024)

    def _read_at(self, name: str, position: int, most: int) -> bytes:
        """Fetch one range, so that a job with a chunk fetches only its own bytes."""
        number, start = divmod(position, _OBJECT_SIZE)
        length = min(most, _PART, _OBJECT_SIZE - start)
        with self.reading(name):
            return bytes(self.store.get_range(_object(name, number), start=start, length=length))

    def delete(self, name: str) -> None:
        with self.watched():
            count = max(1, len(self._sizes(checked(name))))  # deleting finds out if the bucket is missing
            for number in reversed(range(count)):  # so that what a crash leaves can still be found
                self._delete_object(_object(name, number))

    def _delete_object(self, key: str) -> None:
        try:
            self.store.delete(key)
        except FileNotFoundError:  # some providers say so of a missing object, and all of a missing bucket
            self.store.list_with_delimiter(key)

    def _sizes(self, name: str) -> list[int]:
        """Give the size of each of a file's objects."""
        sizes: list[int] = []
        with suppress(FileNotFoundError):
            while not sizes or sizes[-1] == _OBJECT_SIZE:
                sizes.append(self.store.head(_object(name, len(sizes)))["size"])
        return sizes


class _Upload(io.RawIOBase):
    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket, self._name = bucket, name
        self.size = 0
        self._begin_object()

    def _begin_object(self) -> None:
        key = _object(self._name, self.size // _OBJECT_SIZE)
        self.writer = obstore.open_writer(self._bucket.store, key, buffer_size=_PART, max_concurrency=2)
        self._room = _OBJECT_SIZE

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        rest = whole = bytes(data)
        with self._bucket.watched():
            while rest:
                if not self._room:
                    self.writer.close()
                    self._begin_object()
                fitting, rest = rest[: self._room], rest[self._room :]
                self.writer.write(fitting)
                self._room -= len(fitting)
                self.size += len(fitting)
        return len(whole)
