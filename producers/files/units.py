"""A text file seen as one byte per code unit, so that one scanner serves every encoding."""

import io
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from tokenbus.contracts import limits
from tokenbus.contracts.errors import DataError
from tokenbus.producers.files.recode import HEAD, count_line_breaks, text_start

_BLOCK = 256 * 1024
_SAMPLE = 64 * 1024
_NOT_ZERO = bytes([0] + [0x80] * 255)
# In these, the second byte of a character can be that of a backslash or a bar.
_DOUBLE_BYTE = {
    ("shift_jis", "cp932"): re.compile(rb"[\x81-\x9f\xe0-\xfc][\x40-\xfc]"),
    ("gbk", "gb18030", "big5", "cp950"): re.compile(rb"[\x81-\xfe][\x30-\xfe]"),
}


class CodeUnits:
    """Reads a seekable file. ASCII stays itself, and any other unit becomes a byte above 127.

    Offsets are in bytes of the file. `width` is that of a unit, `bom` the offset of the text,
    and `codec` what decodes it from there.
    """

    def __init__(self, stream: BinaryIO, encoding: str) -> None:
        self._stream = stream
        self.size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        codec, self.bom = text_start(stream.read(HEAD), encoding)
        self.codec = codec
        self._newline = "\n".encode(codec)
        self.width = len(self._newline)
        self._pairs = next((pairs for names, pairs in _DOUBLE_BYTE.items() if codec.startswith(names)), None)
        self.watcher: Callable[[bytes], None] | None = None
        """Is shown each block that is read."""
        # In these, a line break or a quote is another byte, or its byte also occurs inside characters.
        if b"\n" not in self._newline or codec.startswith(("iso2022", "utf-7", "hz", "johab")):
            raise DataError(
                f'text in {encoding} cannot be cut into chunks or rows; set encoding = "utf-8" on the '
                'target, and content = "unpacked" on the route'
            )

    def blocks(self, span: range) -> Iterator[tuple[int, bytes]]:
        """Give the blocks of whole lines in a range of the file, each with its offset."""
        offset, count = span.start, _BLOCK
        while block := self._read(offset, min(count, (span.stop - offset) // self.width)):
            end = len(block)
            if end == count:
                end = block.rfind(b"\n") + 1
                end = block.rfind(b"\r", end, -1) + 1 or end  # a last CR may be half of a CRLF
            if end:
                block = block[:end]
                if self.watcher:
                    self.watcher(block)
                yield offset, block
                offset, count = offset + end * self.width, _BLOCK
            elif count < limits.RECORD_BYTES:
                count *= 2
            else:
                raise line_too_long(self.line_at(offset))

    def sample(self, offset: int) -> str:
        """Give the text from an offset on, as far as is needed to see what the file is like."""
        return self._read(offset, _SAMPLE).decode("latin-1")

    def line_at(self, offset: int) -> int:
        """Count the lines up to an offset. Only errors need that, so the scan does not."""
        line, last = 1, ""
        for start in range(0, offset, _BLOCK * self.width):
            text = last + self._read(start, min(_BLOCK, (offset - start) // self.width)).decode("latin-1")
            line += count_line_breaks(text) - count_line_breaks(last)
            last = text[-1:]
        return line

    def _read(self, offset: int, count: int) -> bytes:
        self._stream.seek(offset)
        wanted = count * self.width
        data = self._stream.read(wanted)
        while len(data) < wanted and (more := self._stream.read(wanted - len(data))):
            data += more
        if self._pairs and (b"\\" in data or b"|" in data):
            return self._pairs.sub(b"\x80\x80", data)
        if self.width == 1:
            return data
        count, merged = len(data) // self.width, 0
        for index, is_low in enumerate(self._newline):
            column = data[index : count * self.width : self.width]
            merged |= int.from_bytes(column if is_low else column.translate(_NOT_ZERO))
        return merged.to_bytes(count)


def line_too_long(line: int) -> DataError:
    return DataError(
        f"line {line:,} is longer than {limits.RECORD_BYTES >> 20} MB, "
        "so the file cannot be cut into chunks or rows"
    )
