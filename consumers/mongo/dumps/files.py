"""Tells what the files of a dump are: by their names in a folder, and by their first bytes."""

import io
import re
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal, NamedTuple
from urllib.parse import unquote_plus

import msgspec

from tokenbus.consumers.mongo.dumps import archive
from tokenbus.contracts.errors import DataError
from tokenbus.producers.files.formats import format_of, head_of
from tokenbus.producers.files.streams import BLOCK, Blocks, chained

_NAME = re.compile(
    r"(?is)(?P<stem>.+?)\.(?P<kind>metadata\.json|bson|json|jsonl|ndjson|archive)(?:\.(?:gz|zst|bz2|xz|lz4))?"
)
_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*[{\[]")
# As PowerShell saves a program's output.
_UTF16_JSON = re.compile(rb"\xff\xfe(?:\s\0)*[{\[]\0[\"{\s\]]\0|\xfe\xff(?:\0\s)*\0[{\[]\0[\"{\s\]]")
_HASH_AT_END = re.compile(r"\$[\w-]{27}\Z", re.ASCII)


class Entry(NamedTuple):
    """A file in a dump's folder."""

    name: str  # empty for what stands alone, or lies in a mongodump archive
    database: str  # empty if the file lies in no folder
    collection: str
    kind: Literal["documents", "export", "metadata", "archive"]

    @property
    def is_of_a_dumped_folder(self) -> bool:
        return self.kind in ("documents", "metadata")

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
    """List a dump's folder, or that of one database."""
    paths = sorted([*folder.glob("*"), *folder.glob("[!.]*/*")])
    return [entry for path in paths if path.is_file() and (entry := entry_of(str(path.relative_to(folder))))]


def metadata_beside(file: Path) -> Path | None:
    stem, is_bson, packing = file.name.rpartition(".bson")
    beside = file.with_name(f"{stem}.metadata.json{packing}")
    return beside if is_bson and beside.is_file() else None


def paths_in(dump: Path) -> list[Path]:
    """List the files that a dump consists of."""
    if dump.is_dir():
        return [dump / entry.name for entry in entries_in(dump)]
    return list(filter(None, [dump, metadata_beside(dump)]))


def is_shortened(collection: str) -> bool:
    """Tell whether mongodump has cut a name that is too long for a file. Its metadata has it whole."""
    return _HASH_AT_END.search(collection) is not None


class Metadata(msgspec.Struct):
    """What the import reads of a collection's metadata before it needs the indexes."""

    name: str | None = msgspec.field(default=None, name="collectionName")
    type: str | None = None
    options: dict[str, msgspec.Raw] = {}

    @property
    def has_no_documents(self) -> bool:
        return self.type in ("view", "timeseries") or "viewOn" in self.options


def describe(metadata: str) -> Metadata:
    try:
        return msgspec.json.decode(metadata, type=Metadata)
    except (msgspec.DecodeError, RecursionError):
        return Metadata()


def begins_with_id(stream: BinaryIO) -> bool:
    return head_of(stream)[5:9] == b"_id\0"


def content_of(stream: BinaryIO) -> str:
    """Name what a stream holds: "bson", "archive", "json", "utf-16", "empty", a format, or "other"."""
    if begins_with_id(stream):  # the length before that could spell anything
        return "bson"
    head = head_of(stream)
    if head.startswith(archive.MAGIC):
        return "archive"
    if _UTF16_JSON.match(head):
        return "utf-16"
    may_be_a_length = head[3:4] in (b"\0", b"\1")
    if _JSON.match(head) and not may_be_a_length:
        return "json"
    return format_of(head) or ("bson" if may_be_a_length else "other" if head.strip() else "empty")


def as_utf8(stream: BinaryIO, file: str) -> BinaryIO:
    def blocks() -> Blocks:
        text = io.TextIOWrapper(stream, "utf-16", newline="")
        try:
            while block := text.read(BLOCK):
                yield block.encode()
        except UnicodeError:
            raise DataError(f"{file} begins as UTF-16, but does not go on so") from None

    return chained(blocks())
