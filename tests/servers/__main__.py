"""Start one of each server, print their URLs and wait for Ctrl-C."""

import argparse
import signal
import sys
from contextlib import ExitStack, suppress

from tests.servers import S3, Kafka, MariaDB, MongoDB, PostgreSQL, Unavailable, kafka, mongodb
from tests.servers.hosts import docker_answers


def download():
    if not docker_answers():
        kafka.class_path()
        mongodb.mongod()
    mongodb.tool("mongodump")


def serve():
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


parser = argparse.ArgumentParser(prog="python -m tests.servers", description=__doc__)
parser.add_argument("--download", action="store_true", help="only fetch the programs that the system lacks")
if parser.parse_args().download:
    download()
else:
    serve()
