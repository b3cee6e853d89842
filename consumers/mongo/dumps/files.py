"""Tells what the files of a dump are: by their names in a folder, and by their first bytes."""

import io
import re
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal, NamedTuple
from urllib.parse import unquote_plus

from tokenbus.consumers.mongo.dumps import archive
from tokenbus.contracts.errors import DataError
from tokenbus.producers.files.formats import format_of, head_of
from tokenbus.producers.files.streams import BLOCK, Blocks, chained

_NAME = re.compile(
    r"(?is)(?P<stem>.+?)\.(?P<kind>metadata\.json|bson|json|jsonl|ndjson|archive)(?:\.(?:gz|zst|bz2|xz|lz4))?"
)
_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*[{\[]")
_UTF16_JSON = re.compile(rb"\xff\xfe[{\[]\0[\"{\r\n \]]\0")  # as PowerShell saves a program's output


class Entry(NamedTuple):
    """A file in a dump's folder."""

    name: str
    database: str  # empty if the file lies in no folder
    collection: str
    kind: Literal["documents", "export", "metadata", "archive"]

    @property
    def may_be_oplog(self) -> bool:
        """Whether it is named like the oplog. A collection of that name has documents with an `_id`."""
        return bool(self.name) and (self.collection, self.kind) == ("oplog", "documents")


def entry_of(name: str) -> Entry | None:
    """Describe a file by its path within the dump. None if it is no part of a dump."""
    path = PurePosixPath(name.replace("\\", "/"))
    if not (match := _NAME.fullmatch(path.name)) or path.name.startswith(("._", "prelude.json")):
        return None
    database, kind = path.parent.name, match["kind"].lower()
    collection = unquote_plus(match["stem"])  # mongodump escapes a name as a URL's query does
    if kind == "bson":
        return Entry(name, database, collection, "documents")
    if kind == "metadata.json":
        return Entry(name, database, collection, "metadata")
    return Entry(name, database, match["stem"], "archive" if kind == "archive" else "export")


def entries_in(folder: Path) -> list[Entry]:
    """List a dump's folder, or that of one database. Beside BSON files, exports are left out."""
    paths = sorted([*folder.glob("*"), *folder.glob("[!.]*/*")])
    found = [entry for path in paths if path.is_file() and (entry := entry_of(str(path.relative_to(folder))))]
    has_bson = any(entry.kind == "documents" for entry in found)
    return [entry for entry in found if entry.kind in ("documents", "metadata") or not has_bson]


def begins_with_id(stream: BinaryIO) -> bool:
    return head_of(stream)[5:9] == b"_id\0"


def content_of(stream: BinaryIO) -> str:
    """Name what a stream holds: "bson", "archive", "json", "utf-16", "empty", or another file format."""
    if begins_with_id(stream):  # the length before that could spell anything
        return "bson"
    head = head_of(stream)
    if head.startswith(archive.MAGIC):
        return "archive"
    if _UTF16_JSON.match(head):
        return "utf-16"
    if _JSON.match(head) and head[3:4] not in (b"\0", b"\1"):  # as it is in the length of a BSON document
        return "json"
    return format_of(head) or ("bson" if head.strip() else "empty")


def as_utf8(stream: BinaryIO, file: str) -> BinaryIO:
    def blocks() -> Blocks:
        text = io.TextIOWrapper(stream, "utf-16", newline="")
        try:
            while block := text.read(BLOCK):
                yield block.encode()
        except UnicodeError:
            raise DataError(f"{file} begins as UTF-16, but does not go on so") from None

    return chained(blocks())
