import time

from sqlalchemy.exc import OperationalError

import tokenbus


def persist(work, *arguments, **options):
    """Call a function until no server is in its way."""
    while True:
        try:
            return work(*arguments, **options)
        except (tokenbus.OutageError, OperationalError):
            time.sleep(0.25)
