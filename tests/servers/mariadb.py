import getpass
import signal
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from tests.servers.base import PASSWORD, USER, DatabaseServer
from tests.servers.hosts import Container, Process
from tests.servers.programs import find, run


class MariaDB(DatabaseServer):
    """Keyword arguments are server settings."""

    variable = "TOKENBUS_TEST_MARIADB"

    def __init__(self, **settings):
        super().__init__()
        self.url = f"mysql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/mysql"
        init = self.folder / "init.sql"
        init.write_text(
            "FLUSH PRIVILEGES;\n"  # the image's first start has no grant tables loaded
            f"CREATE USER IF NOT EXISTS {USER} IDENTIFIED BY '{PASSWORD}';\n"
            f"GRANT ALL ON *.* TO {USER} WITH GRANT OPTION;\n"
        )
        settings = {"port": self.port, "init_file": init, "character_set_server": "utf8mb4", **settings}
        self.flags = ["--skip-name-resolve", *(f"--{name}={value}" for name, value in settings.items())]

    def process(self):
        server = find("mariadbd", "mariadb-server", "/usr/sbin")
        common = ["--no-defaults", f"--user={getpass.getuser()}", f"--datadir={self.folder / 'data'}"]
        common.append(f"--tmpdir={self.folder}")  # a starting server clears the temporary tables it finds
        run(find("mariadb-install-db", "mariadb-server"), *common, "--skip-test-db", "--skip-name-resolve")
        listen = ["--bind-address=127.0.0.1", f"--socket={self.folder / 'socket'}"]
        return Process([server, *common, *listen, *self.flags], self.folder, signal.SIGTERM)

    def container(self):
        env = {"MARIADB_ROOT_PASSWORD": PASSWORD}
        return Container("mariadb:10.11", self.flags, self.folder, [self.port], env=env)

    def execute(self, statement):
        import pymysql

        url = urlsplit(self.url)
        login = {"user": url.username, "password": unquote(url.password or "")}
        with pymysql.connect(host=url.hostname, port=url.port, **login) as connection:
            cursor = connection.cursor()
            cursor.execute(statement)
            return cursor.fetchall()

    def ping(self):
        self.execute("SELECT 1")

    def create(self, name):
        self.execute(f"CREATE DATABASE {name}")

    def drop(self, name):
        import pymysql

        # An open transaction would block the drop for good.
        for (session,) in self.execute(f"SELECT id FROM information_schema.processlist WHERE db = '{name}'"):
            with suppress(pymysql.MySQLError):  # it ended meanwhile
                self.execute(f"KILL {session}")
        self.execute(f"DROP DATABASE IF EXISTS {name}")
