import os
import pwd
import shutil
import signal
from pathlib import Path

from tests.servers.base import PASSWORD, USER, DatabaseServer
from tests.servers.hosts import Container, Process
from tests.servers.programs import find, run


class PostgreSQL(DatabaseServer):
    """Keyword arguments are server settings. Durability is left at PostgreSQL's defaults."""

    variable = "TOKENBUS_TEST_POSTGRES"

    def __init__(self, **settings):
        super().__init__()
        self.url = f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        settings = {"port": self.port, "max_connections": 300, **settings}
        self.flags = [f"--{name}={value}" for name, value in settings.items()]

    def process(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        initdb = Path(find("initdb", "postgresql", *debian))
        owner = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            owner = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            shutil.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        (self.folder / "password").write_text(PASSWORD)
        login = ["--username", USER, "--pwfile=password", "--auth=scram-sha-256"]
        run(initdb, "data", *login, "--encoding=UTF8", "--locale=C", "--no-sync", cwd=self.folder, **owner)
        listen = ["--listen_addresses=127.0.0.1", "--unix_socket_directories="]
        command = [initdb.with_name("postgres"), "-D", "data", *listen, *self.flags]
        return Process(command, self.folder, signal.SIGINT, **owner)

    def container(self):
        env = {"POSTGRES_USER": USER, "POSTGRES_PASSWORD": PASSWORD, "PGPORT": str(self.port)}
        env["POSTGRES_INITDB_ARGS"] = "--encoding=UTF8 --locale=C"
        return Container("postgres:17", ["postgres", *self.flags], self.folder, [self.port], env=env)

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url, autocommit=True, connect_timeout=10) as connection:
            connection.execute(statement)

    def ping(self):
        self.execute("SELECT 1")

    def create(self, name):
        self.execute(f"CREATE DATABASE {name}")

    def drop(self, name):
        self.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
