"""Real servers for the tests, the fault harness and the benchmarks.

    with PostgreSQL() as server:
        url = server.create_database()
        server.kill()
        server.start()  # the same port and data

Each runs in a container where a Docker engine answers, and as a plain process elsewhere.
"""

from tests.servers.base import Server
from tests.servers.kafka import Kafka, KafkaCluster
from tests.servers.mariadb import MariaDB
from tests.servers.mongodb import MongoDB, ShardedMongoDB
from tests.servers.mysql import MySQL
from tests.servers.pgbouncer import PgBouncer
from tests.servers.postgresql import PostgreSQL
from tests.servers.programs import Unavailable
from tests.servers.proxy import Proxy
from tests.servers.s3 import S3

__all__ = [
    "S3",
    "Kafka",
    "KafkaCluster",
    "MariaDB",
    "MongoDB",
    "MySQL",
    "PgBouncer",
    "PostgreSQL",
    "Proxy",
    "Server",
    "ShardedMongoDB",
    "Unavailable",
]
