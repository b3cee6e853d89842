import os
import pwd
import shutil
import signal
from urllib.parse import unquote, urlsplit

from tests.servers.base import Server
from tests.servers.hosts import Process
from tests.servers.programs import find


class PgBouncer(Server):
    """A pooler before the database that `url` names. Keyword arguments are its settings."""

    def __init__(self, url, **settings):
        super().__init__()
        server = urlsplit(url)
        self.url = server._replace(
            netloc=f"{server.username}:{server.password}@127.0.0.1:{self.port}"
        ).geturl()
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": "users.txt",
            "pool_mode": "transaction",
            **settings,
        }
        lines = ["[databases]", f"* = host={server.hostname} port={server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        (self.folder / "users.txt").write_text(f'"{server.username}" "{unquote(server.password)}"\n')

    def process(self):
        program = find("pgbouncer", "pgbouncer", "/usr/sbin")
        owner = {}
        if os.geteuid() == 0:  # it refuses to run as root
            nobody = pwd.getpwnam("nobody")
            owner = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            shutil.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        return Process([program, "pgbouncer.ini"], self.folder, signal.SIGQUIT, **owner)

    container = process  # in a container it could not reach a server on the host's loopback

    def ping(self):
        import psycopg

        with psycopg.connect(self.url, autocommit=True, connect_timeout=10) as connection:
            connection.execute("SELECT 1")
