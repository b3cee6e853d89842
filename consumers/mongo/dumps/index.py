"""Goes through a dump once, to find its collections and to cut them into ranges.

A plain file is later read where it lies. The documents of a packed one are written to one unpacked file.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tokenbus.consumers.mongo.dumps import files
from tokenbus.consumers.mongo.dumps.archive import Archive
from tokenbus.consumers.mongo.dumps.blocks import Block, Form
from tokenbus.consumers.mongo.dumps.bson_stream import BsonStream
from tokenbus.consumers.mongo.dumps.files import Entry
from tokenbus.consumers.mongo.dumps.json_stream import json_blocks
from tokenbus.consumers.mongo.dumps.reader import Range, Span, open_file, version_of
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.text import suggestion
from tokenbus.producers.files.formats import COMPRESSED, UNREADABLE_ARCHIVES, refusal
from tokenbus.producers.files.streams import chained
from tokenbus.producers.files.unpack import Scratch, Unpacker

_MONGODBS_OWN = ("admin", "config", "local")
_NAMELESS = "the payload"
_SPANS_IN_A_RANGE = 256  # which keeps its token small
_METADATA_BYTES = 16 << 20


class Wanted(NamedTuple):
    """What an import takes from a dump."""

    database: str | None
    matches: Callable[[str], bool]
    name: str | None
    """For the documents of a file that stands alone, in place of the file's own name."""
    chunk_rows: int
    limit: int


class _Origin(NamedTuple):
    """A file that is being cut. If it `is_in_place`, its blocks can be read again where they lie."""

    name: str
    is_in_place: bool
    path: str | None = None
    version: str | None = None

    def unpacked(self, name: str | None = None) -> "_Origin":
        return _Origin(name or self.name, is_in_place=False)


@dataclass
class Collection:
    file: str
    ranges: list[Range] = field(default_factory=list)
    documents: int = 0
    in_last_range: int = 0


class DumpIndex(ExitStack):
    """Add a path or a payload, and close it. `new_file` makes the file for what has to be unpacked."""

    def __init__(
        self,
        wanted: Wanted,
        new_file: Callable[[], AbstractContextManager[BinaryIO]],
        scratch: Scratch,
        unpack_limit: int | None,
    ) -> None:
        super().__init__()
        self._wanted, self._new_file, self._scratch, self._limit = wanted, new_file, scratch, unpack_limit
        self.collections: dict[str, Collection] = {}
        self.metadata: dict[str, str] = {}
        """The options and indexes of some collections, as mongodump's JSON."""
        self.warnings: list[str] = []
        self._databases: dict[str, None] = {}
        self._other_names: list[str] = []
        self._sink: BinaryIO | None = None
        self._written = 0

    def add_path(self, path: Path) -> None:
        if not path.is_dir():
            with open_file(str(path)) as stream:
                if not stream.seekable():
                    raise DataError(f"{path} is a pipe, and a dump is read twice; save it to a file")
                self._add_alone(stream, self._origin_at(path, path.name), self._metadata_beside(path))
        else:
            entries = [entry for entry in files.entries_in(path) if self._takes(entry)]  # may refuse it early
            for entry in entries:
                with open_file(str(path / entry.name)) as stream:
                    origin = self._origin_at(path / entry.name, entry.name)
                    self._add_file(stream, origin, entry, self._unpacker(stream), 0)
        self._require_collections(str(path))

    def add_payload(self, stream: BinaryIO, filename: str | None, is_stored: bool) -> None:
        """Add a job's payload. If it `is_stored`, the loads can get it as it is."""
        self._add_alone(stream, _Origin(filename or _NAMELESS, is_stored), None)
        self._require_collections(filename or _NAMELESS)

    @staticmethod
    def _origin_at(path: Path, name: str) -> _Origin:
        return _Origin(name, True, str(path), version_of(os.stat(path)))

    def _unpacker(self, stream: BinaryIO) -> Unpacker:
        return Unpacker(stream, self._limit, self._scratch)

    def _metadata_beside(self, path: Path) -> str | None:
        stem, is_bson, packing = path.name.rpartition(".bson")
        if not is_bson or not (beside := path.with_name(f"{stem}.metadata.json{packing}")).is_file():
            return None
        with open_file(str(beside)) as stream:
            return _metadata(self._unpacker(stream).content(stream, as_text=False))

    def _add_alone(self, stream: BinaryIO, origin: _Origin, metadata: str | None) -> None:
        """Add a file that may be anything: an archive, a packed folder, or one collection."""
        named = files.entry_of(origin.name)
        name = self._wanted.name or (named.collection if named else Path(origin.name).stem)
        if not self._wanted.name and origin.name == _NAMELESS:
            name = "documents"
        if metadata is not None:
            self.metadata[name] = metadata
        entry = Entry(origin.name, "", name, "export" if metadata is None else "documents")
        self._add_file(stream, origin, entry, self._unpacker(stream), 0)

    def _add_file(
        self, stream: BinaryIO, origin: _Origin, entry: Entry, unpacker: Unpacker, depth: int
    ) -> None:
        while (content := files.content_of(stream)) in COMPRESSED:
            stream, depth = unpacker.content(stream, as_text=False, depth=depth), depth + 1
            origin = origin.unpacked()
        if entry.may_be_oplog and not (files.begins_with_id(stream) and self._takes(entry._replace(name=""))):
            return
        if entry.kind == "metadata":
            self.metadata[entry.collection] = _metadata(stream)
        elif content in ("zip", "tar"):
            self._add_members(stream, origin, unpacker, depth)
        elif content == "archive":
            self._add_archive(Archive(stream, origin.name), origin)
        elif content == "empty" and entry.kind != "documents":  # mongodump writes one for an empty collection
            raise DataError(f"{origin.name} is empty, so there is nothing to import")
        elif content in UNREADABLE_ARCHIVES:
            raise refusal(content)
        elif content == "utf-16":
            blocks = json_blocks(files.as_utf8(stream, origin.name), origin.name)
            self._add_collection(entry.collection, blocks, origin.unpacked(), "json")
        elif content == "json":
            self._add_collection(entry.collection, json_blocks(stream, origin.name), origin, "json")
        else:
            self._add_collection(entry.collection, _bson_blocks(stream, origin.name), origin, "bson")

    def _add_members(self, stream: BinaryIO, origin: _Origin, unpacker: Unpacker, depth: int) -> None:
        for member, inner in unpacker.members(stream, depth):
            if (entry := files.entry_of(member.name)) and self._takes(entry):
                with chained(member.blocks) as content:
                    self._add_file(content, origin.unpacked(member.name), entry, unpacker, inner)

    def _add_archive(self, archive: Archive, origin: _Origin) -> None:
        named = (each for each in archive.collections if each.database)  # the oplog has no database
        taken = {each for each in named if self._takes(Entry("", *each, "documents"))}
        for namespace in taken:
            self._begin(namespace.collection, origin)
            self.metadata[namespace.collection] = archive.collections[namespace]
        for namespace in archive.without_documents:
            if self._takes(Entry("", *namespace, "metadata")):
                self.metadata[namespace.collection] = ""
        for namespace, block in archive.blocks():
            if namespace in taken:
                self._add_block(self.collections[namespace.collection], block, origin, "bson")

    def _takes(self, entry: Entry) -> bool:
        """Tell whether a file is wanted. Refuses a second database."""
        wanted, database = self._wanted, entry.database
        if entry.kind == "archive" or entry.may_be_oplog:  # their content decides
            return True
        if not wanted.database and database in _MONGODBS_OWN:
            return False
        if entry.kind != "metadata":
            self._databases[database] = None
        if wanted.database and database not in (wanted.database, ""):
            return False
        if not wanted.database and len(self._databases) > 1:
            first, second = (f'"{name}"' if name else "its top folder" for name in self._databases)
            raise DataError(f"the dump has several databases, such as {first} and {second}; set database")
        if not wanted.matches(entry.collection):
            self._other_names.append(entry.collection)
        return wanted.matches(entry.collection)

    def _begin(self, name: str, origin: _Origin) -> Collection:
        if other := self.collections.get(name):
            raise DataError(f'{other.file} and {origin.name} both hold a collection "{name}"')
        self.collections[name] = Collection(origin.name)
        return self.collections[name]

    def _add_collection(self, name: str, blocks: Iterator[Block], origin: _Origin, form: Form) -> None:
        if self._wanted.matches(name):
            collection = self._begin(name, origin)
            for block in blocks:
                self._add_block(collection, block, origin, form)

    def _add_block(self, collection: Collection, block: Block, origin: _Origin, form: Form) -> None:
        wanted, ranges, count = self._wanted, collection.ranges, block.documents
        if wanted.limit and (count := min(count, wanted.limit - collection.documents)) == 0:
            return
        start = block.offset
        if not origin.is_in_place:
            self._sink = self._sink or self.enter_context(self._new_file())
            start, self._written = self._written, self._written + len(block.data)
            self._sink.write(block.data)
        is_full = ranges and len(ranges[-1].spans) == _SPANS_IN_A_RANGE
        if not ranges or is_full or collection.in_last_range >= wanted.chunk_rows:
            ranges.append(Range(origin.name, form, [], origin.path, origin.version))
            collection.in_last_range = 0
        ranges[-1].spans.append(Span(start, len(block.data), block.offset, count))
        collection.in_last_range += count
        collection.documents += count

    def _require_collections(self, dump: str) -> None:
        wanted = self._wanted
        if views := sorted(self.metadata.keys() - self.collections.keys()):
            names = _some(views)
            self.warnings.append(
                f"a dump has no documents for a view or a time series, which leaves out {names}"
            )
        if self.collections:
            return
        if wanted.database and self._databases and wanted.database not in self._databases:
            hint = suggestion(wanted.database, self._databases)
            raise DataError(f'{dump} has no database "{wanted.database}"{hint}')
        if self.warnings:
            raise DataError(self.warnings[0])
        if self._other_names:
            known = _some(list(dict.fromkeys(self._other_names)))
            raise DataError(f"no collection of {dump} has the name that is asked for; it holds {known}")
        raise DataError(f"{dump} holds no collection that mongodump or mongoexport has written")


def _some(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names[:10]) + (", …" if names[10:] else "")


def _metadata(stream: BinaryIO) -> str:
    return stream.read(_METADATA_BYTES).decode(errors="replace")


def _bson_blocks(stream: BinaryIO, file: str) -> Iterator[Block]:
    documents = BsonStream(stream, file)
    try:
        yield from documents.blocks()
    except DataError as error:
        if documents.offset or "length" not in str(error):
            raise
        raise DataError(f"{error}; is it what mongodump or mongoexport writes?") from None
