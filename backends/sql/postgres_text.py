"""Keeping any text in a ledger whose database has a narrow encoding, such as LATIN1.

A character that the encoding lacks is stored as SUB, its number in hex, and a semicolon.
"""

import codecs
import re
from typing import Any

from tokenbus.backends.sql.postgres_errors import psycopg
from tokenbus.contracts.errors import UsageError

_SUB = "\x1a"
_ESCAPED = re.compile(_SUB + "([0-9a-f]{1,6});")
_ESCAPE_ERRORS = "tokenbus-escape"


def _escape(characters: str) -> str:
    return "".join(f"{_SUB}{ord(character):x};" for character in characters)


def _escape_unencodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return _escape(error.object[error.start : error.end]), error.end


codecs.register_error(_ESCAPE_ERRORS, _escape_unencodable)


def allow_any_text(driver: "psycopg.Connection[Any]") -> None:
    """Make a connection escape what its database cannot store. Most need nothing."""
    server_encoding = driver.info.parameter_status("server_encoding")
    if server_encoding in ("UTF8", "SQL_ASCII"):  # SQL_ASCII stores the client's bytes as they are
        return
    try:
        driver.execute("SELECT set_config('client_encoding', %s, false)", [server_encoding])
        encoding = driver.info.encoding
    except psycopg.NotSupportedError:
        raise UsageError(
            f"the ledger's database has the encoding {server_encoding}, which Python lacks; use one in UTF8"
        ) from None

    class Dumper(psycopg.adapt.Dumper):
        def dump(self, text: str) -> bytes:
            return text.replace(_SUB, _escape(_SUB)).encode(encoding, _ESCAPE_ERRORS)

    class Loader(psycopg.adapt.Loader):
        def load(self, data: "psycopg.abc.Buffer") -> str:
            return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), str(data, encoding))

    class BinaryLoader(Loader):
        format = psycopg.pq.Format.BINARY

    driver.adapters.register_dumper(str, Dumper)
    for kind in ("text", "varchar"):
        driver.adapters.register_loader(kind, Loader)
        driver.adapters.register_loader(kind, BinaryLoader)
