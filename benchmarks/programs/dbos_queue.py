"""A DBOS queue with concurrency 1, filled before it is worked on, and polled every millisecond."""

import sys
import threading
import time

from dbos import DBOS
from stamps import stamp

database, count = sys.argv[1], int(sys.argv[2])
filled = threading.Event()
DBOS(config={"name": "bench", "system_database_url": database, "log_level": "ERROR", "enable_otlp": False})


@DBOS.workflow()
def noop(number):
    filled.wait()
    stamp(number)


DBOS.launch()
queue = DBOS.register_queue("jobs", worker_concurrency=1, polling_interval_sec=0.001)
for number in range(count):
    queue.enqueue(noop, number)
    time.sleep(0.001)  # the queue is ordered by the millisecond; filling it is not timed
filled.set()
threading.Event().wait()
