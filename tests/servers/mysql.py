import getpass
import signal

from tests.servers.base import PASSWORD
from tests.servers.hosts import Container, Process
from tests.servers.mariadb import MariaDB
from tests.servers.programs import conda, run


class MySQL(MariaDB):
    """MySQL 8.4 itself. It takes the same settings and statements as MariaDB."""

    variable = "TOKENBUS_TEST_MYSQL"

    def __init__(self, **settings):
        super().__init__(mysqlx="OFF", **settings)

    def process(self):
        server = conda("mysql-8.4", "mysql-server=8.4") / "bin/mysqld"
        common = ["--no-defaults", f"--user={getpass.getuser()}", f"--datadir={self.folder / 'data'}"]
        common.append(f"--tmpdir={self.folder}")
        run(server, *common, "--initialize-insecure")
        listen = ["--bind-address=127.0.0.1", f"--socket={self.folder / 'socket'}"]
        return Process([server, *common, *listen, *self.flags], self.folder, signal.SIGTERM)

    def container(self):
        env = {"MYSQL_ROOT_PASSWORD": PASSWORD}
        return Container("mysql:8.4", self.flags, self.folder, [self.port], env=env)
