"""The header in which a published file's name travels with its payload."""

import io
import os
from collections.abc import Mapping
from pathlib import PurePath

FILENAME = "ce_filename"
_NAMED = (PurePath, os.DirEntry, io.BufferedReader, io.BufferedRandom, io.FileIO)


def filename_header(data: object, given: Mapping[str, object] | None) -> list[tuple[str, bytes]]:
    """Give the header with the base name of a path or an open file, unless the user has given it."""
    if not isinstance(data, _NAMED) or (given and FILENAME in given):
        return []
    name = getattr(data, "name", None)
    if not isinstance(name, str | bytes) or name == "<stdin>":
        return []
    return [(FILENAME, os.path.basename(os.fsencode(name)).decode(errors="replace").encode())]
