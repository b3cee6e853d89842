"""Read gzip, zip, bz2 and xz payloads as streams, in flat memory."""

import bz2
import copy
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Generator, Iterator
from typing import IO, TYPE_CHECKING, Any, BinaryIO

from zlib_ng import zlib_ng

from tokenbus.contracts.errors import DataError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAGIC_LENGTH = 10
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)"
    rb"|(?P<zip>(?:PK\x07\x08|PK00)?PK\x03\x04|PK\x05\x06)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<xz>\xfd7zXZ\x00)"
)
_BLOCK = 256 * 1024
_DAMAGED: Any = (zlib.error, zlib_ng.error, lzma.LZMAError, zipfile.BadZipFile, UnicodeDecodeError)
_ALWAYS_ALLOWED = 10**9
_RATIO = 200
_XZ_MEMORY = 512 * 1024 * 1024  # "xz -9" needs 65 MiB


def packing(head: bytes) -> str | None:
    """Name the archive format of a file that starts with `head`, its first MAGIC_LENGTH bytes or more."""
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def is_packed(stream: BinaryIO) -> bool:
    """Tell by its first bytes whether a seekable stream is an archive. Leaves the position at 0."""
    return _packing_of(stream) is not None


def unpacked(stream: BinaryIO, limit: int | None) -> BinaryIO:
    """Give a forward-only reader of an archive's content, or the stream itself if it is no archive.

    `stream` stays open. Damage, and content past `limit` bytes, raise DataError when read.
    """
    kind = _packing_of(stream)
    if kind is None:
        return stream
    if limit is None:
        limit = max(_ALWAYS_ALLOWED, _RATIO * stream.seek(0, io.SEEK_END))
        stream.seek(0)
    blocks = _unzip(stream, limit) if kind == "zip" else _decompress(stream, kind)
    return io.BufferedReader(_Reader(_checked(blocks, kind, limit)), _BLOCK)


def _packing_of(stream: BinaryIO) -> str | None:
    stream.seek(0)
    head = stream.read(MAGIC_LENGTH)
    stream.seek(0)
    return packing(head)


def _checked(blocks: Iterator[bytes], kind: str, limit: int) -> Generator[bytes, None, None]:
    total = 0
    try:
        for block in blocks:
            total += len(block)
            if total > limit:
                raise _too_large(kind, limit)
            if block:
                yield block
    except EOFError:
        raise DataError(f"the {kind} archive is cut short; was it copied or downloaded in full?") from None
    except _DAMAGED as error:
        raise DataError(f"the {kind} archive is damaged: {error}") from None


def _too_large(kind: str, limit: int) -> DataError:
    return DataError(
        f"the {kind} archive unpacks to more than {limit:,} bytes; if that is right, raise unpack_limit"
    )


class _Gzip:
    """zlib's decompressor, with the interface that those of bz2 and lzma share."""

    def __init__(self) -> None:
        self._zlib = zlib_ng.decompressobj(zlib.MAX_WBITS | 16)  # twice as fast as zlib
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        block = self._zlib.decompress(data or self._zlib.unconsumed_tail, max_length)
        self.needs_input = len(block) < max_length
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return block


def _decompressor(kind: str) -> _Gzip | bz2.BZ2Decompressor | lzma.LZMADecompressor:
    if kind == "xz":
        return lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY)
    return _Gzip() if kind == "gzip" else bz2.BZ2Decompressor()


def _decompress(stream: IO[bytes], kind: str) -> Iterator[bytes]:
    # Not bz2.open or lzma.open: they take a damaged later member for the end of the data.
    while data := stream.read(io.DEFAULT_BUFFER_SIZE):
        while data := data.lstrip(b"\0"):  # members may be padded
            member = _decompressor(kind)
            while not member.eof:
                if member.needs_input and not (data := data or stream.read(_BLOCK // 8)):
                    raise EOFError
                try:
                    block = member.decompress(data, _BLOCK)
                except OSError as error:  # bz2's word for damage; around read() it would mean the disk
                    raise DataError(f"the {kind} archive is damaged: {error}") from None
                data = b""
                yield block
            data = member.unused_data


def _unzip(stream: BinaryIO, limit: int) -> Iterator[bytes]:
    try:
        with zipfile.ZipFile(stream) as archive:
            entry = _only_file(archive)
            if entry.file_size > limit:
                raise _too_large("zip", limit)
            yield from _read_entry(archive, entry)
    except NotImplementedError as error:
        raise DataError(f"the zip archive cannot be read ({error}); pack it with deflate, or gzip") from None


def _only_file(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    files = [
        entry
        for entry in archive.infolist()
        if not entry.filename.endswith(("/", "\\", ".DS_Store"))
        and "__MACOSX" not in entry.filename.split("/")
    ]
    if not files:
        raise DataError("the zip archive holds no file")
    if len(files) > 1:
        names = ", ".join(repr(entry.filename) for entry in files[:10]) + (", …" if files[10:] else "")
        raise DataError(f"the zip archive holds {len(files):,} files ({names}); pack each one by itself")
    if files[0].flag_bits & 1:
        raise DataError(f"{files[0].filename!r} in the zip archive is encrypted; pack it with no password")
    if not 0 <= files[0].header_offset < archive.start_dir:
        raise zipfile.BadZipFile("its directory points outside the file")
    return files[0]


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    # zipfile bounds the output of deflate only. So LZMA is fed in small steps, and bzip2, which
    # can grow a millionfold and has checksums of its own, is read as stored and unpacked here.
    if entry.compress_type == zipfile.ZIP_BZIP2:
        stored = copy.copy(entry)
        stored.compress_type, stored.file_size = zipfile.ZIP_STORED, entry.compress_size
        del stored.CRC
        with archive.open(stored) as packed:
            yield from _decompress(packed, "bz2")
        return
    step = 4096 if entry.compress_type == zipfile.ZIP_LZMA else _BLOCK
    with archive.open(entry) as content:
        assert isinstance(content, zipfile.ZipExtFile)
        while block := content.read1(step):
            yield block


class _Reader(io.RawIOBase):
    def __init__(self, blocks: Generator[bytes, None, None]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")
        self._failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._failure:  # a generator that has raised would read as a clean end
            raise self._failure
        if not self._rest:
            try:
                self._rest = memoryview(next(self._blocks, b""))
            except Exception as error:
                self._failure = error
                raise
        target = memoryview(buffer)
        count = min(len(target), len(self._rest))
        target[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count

    def close(self) -> None:
        self._blocks.close()
        super().close()
