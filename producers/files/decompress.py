"""Decompress gzip, bz2, xz, zstd, lz4 and Deflate64, a block at a time."""

import bz2
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from zlib_ng import zlib_ng

from tokenbus.contracts.errors import DataError
from tokenbus.producers.files.streams import BLOCK, blocks_of

PADDING = b"\0\r\n\t \x1a"
"""What tapes, editors and mail programs put after the end of an archive."""
WINDOW_BITS = 29  # 512 MiB; "xz -9" needs 65 MiB, and "zstd --long" 128 MiB
_DEFLATE64_STEP = 256  # its library has no bound on the output, and a byte can grow 30,000-fold


def damaged(kind: str, cause: object) -> DataError:
    return DataError(f"the {kind} archive is damaged: {cause}")


def cut_short(kind: str) -> DataError:
    return DataError(f"the {kind} archive is cut short; was it copied or downloaded in full?")


def decompress(stream: IO[bytes], kind: str) -> Iterator[bytes]:
    """Give the content of all the frames in a stream."""
    if kind == "Deflate64":
        yield from _inflate64(stream)
        return
    # Not bz2.open or lzma.open: they take a damaged later frame for the end of the data.
    while data := stream.read(io.DEFAULT_BUFFER_SIZE):
        while data := data.lstrip(PADDING):
            frame, damage = _decompressor(kind)
            while not frame.eof:
                if frame.needs_input and not (data := data or stream.read(BLOCK // 8)):
                    raise cut_short(kind)
                try:
                    block = frame.decompress(data, BLOCK)
                except damage as error:
                    raise damaged(kind, error) from None
                data = b""
                yield block
            data = frame.unused_data or b""


def _decompressor(kind: str) -> tuple[Any, Any]:
    """Give a decompressor for one frame, with the interface of bz2's, and the error that it raises."""
    if kind == "gzip":
        return _Gzip(), zlib_ng.error
    if kind == "bz2":
        return bz2.BZ2Decompressor(), OSError
    if kind == "xz":
        return lzma.LZMADecompressor(lzma.FORMAT_XZ, 1 << WINDOW_BITS), lzma.LZMAError
    # Not cramjam, which has both of these but cannot bound their output.
    if kind == "lz4":
        from lz4.frame import LZ4FrameDecompressor

        return LZ4FrameDecompressor(), RuntimeError
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: WINDOW_BITS}
    return zstd.ZstdDecompressor(options=options), zstd.ZstdError


class _Gzip:
    """zlib's decompressor, with the interface that the others share."""

    def __init__(self) -> None:
        self._zlib = zlib_ng.decompressobj(zlib.MAX_WBITS | 16)  # twice as fast as zlib
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        block = self._zlib.decompress(data or self._zlib.unconsumed_tail, max_length)
        self.needs_input = len(block) < max_length
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return block


def _inflate64(stream: IO[bytes]) -> Iterator[bytes]:
    from inflate64 import Inflater

    inflater = Inflater()
    # The library keeps a reference to each object that it is given, so it is always given the same one.
    step = bytearray(_DEFLATE64_STEP)
    for data in blocks_of(stream, _DEFLATE64_STEP):
        step[:] = data.ljust(_DEFLATE64_STEP, b"\0")
        try:
            yield inflater.inflate(step)
        except ValueError as error:
            raise damaged("zip", error) from None
        if inflater.eof:
            return
