"""`python -m tests.servers` starts one of each server, prints their URLs and waits for Ctrl-C."""

import signal
import sys
from contextlib import ExitStack, suppress

from tests.servers import S3, Kafka, MariaDB, MongoDB, PostgreSQL, Unavailable


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        for kind in (PostgreSQL, MariaDB, MongoDB, Kafka, S3):
            try:
                server = stack.enter_context(kind())
            except Unavailable as reason:
                print(reason, file=sys.stderr)
            else:
                print(f"export {kind.variable}={server.url}", flush=True)
        print("Tests use these servers while the variables are set. Ctrl-C removes them.", file=sys.stderr)
        signal.pause()


main()
