"""The stated limits. Input past one is refused with a message that names it."""

from collections.abc import Iterable

EVENT_BYTES = 512 * 1024
"""An event up to this size is the record's value; a larger one goes to the payload store."""
TOKEN_BYTES = 64 * 1024
VARIABLES_BYTES = 1024 * 1024
KEY_BYTES = 1024
HEADERS_BYTES = 64 * 1024
ID_CHARACTERS = 200
ROUTE_DEPTH = 1000
PROJECT_FILE_BYTES = 4 * 1024 * 1024
ERROR_CHARACTERS = 2000
TRACEBACK_CHARACTERS = 16_000
LOGGED_ATTEMPTS = 10
"""The latest attempts of a job, whose logs are kept."""
PAGE_ITEMS = 1000
RECORD_BYTES = 32 * 1024 * 1024
"""A line of a file that is cut into chunks or rows, and a field in it."""
MEMBERS = 100_000
"""The entries of a zip or tar, folders included."""
MEMBER_LIST_BYTES = 32 * 1024 * 1024
"""A zip's directory, or all the names in a tar."""
ARCHIVE_DEPTH = 4
"""Archives inside one another. A tar.gz counts as two."""
RESULT_BYTES = 64 * 1024
TYPE_CHARACTERS = 255
DELAY_SECONDS = 3660 * 86_400
"""About ten years, for a delay and for the wait of a `Retry`."""
BUNDLE_BYTES = 1024 * 1024
"""A bundle of events up to this size stays in the ledger; a larger one goes to the payload store."""


def first_within(sizes: Iterable[tuple[int, int]], room: int) -> list[int]:
    """Choose from (id, size) pairs the first ids that fill so many bytes. The last may overflow."""
    chosen = []
    for row_id, size in sizes:
        if room <= 0:
            break
        chosen.append(row_id)
        room -= size
    return chosen
