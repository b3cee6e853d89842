"""Some whole documents of a dump's file, and the errors that tell where such a file is damaged."""

from typing import Literal, NamedTuple

from tokenbus.contracts.errors import DataError

Form = Literal["bson", "json"]


class Block(NamedTuple):
    data: bytes
    offset: int
    """In its file, once that is unpacked."""
    documents: int


def damaged(file: str, offset: int, cause: object) -> DataError:
    return DataError(f"{file} has a damaged document at byte {offset:,}: {cause}")


def cut_short(file: str, offset: int, what: str = "inside the document") -> DataError:
    return DataError(f"{file} is cut short {what} at byte {offset:,}; was it copied or downloaded in full?")
