"""What all servers share: a folder, ports on loopback, and start, stop and kill."""

import fcntl
import os
import random
import shutil
import socket
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

from tests.servers import janitor
from tests.servers.hosts import docker_answers
from tests.servers.programs import CACHE

USER = "tokenbus"
PASSWORD = "test-pw-7c1e9b"


def fresh_name():
    return f"t{uuid.uuid4().hex[:12]}"


class Server:
    """A subclass gives `url`, `process()`, `container()` and `ping()`."""

    variable: str  # the environment variable that names a running server of this kind
    url: str

    def __init__(self):
        self.cleanup = ExitStack()
        self.folder = Path(tempfile.mkdtemp(prefix=f"tokenbus-{type(self).__name__.lower()}-")).resolve()
        janitor.watch(str(self.folder))
        self.cleanup.callback(janitor.forget, str(self.folder))
        self.cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.port = self.reserve_port()
        self.host = None

    @classmethod
    def shared(cls, **options):
        """A context with the running server that the environment names, or else with a new one."""
        if url := os.environ.get(cls.variable):
            server = cls.__new__(cls)  # it has no folder and no host, so it cannot be stopped
            server.url, server.port = url, urlsplit(url).port
            return nullcontext(server)
        return cls(**options)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def start(self):
        self.launch()
        self.wait()
        return self

    def launch(self):
        """Start without waiting for an answer."""
        if self.host is None:
            if docker_answers():
                self.folder.chmod(0o755)  # the images run as users of their own
                self.host = self.container()
            else:
                self.host = self.process()
            self.cleanup.callback(self.host.remove)
        if not self.host.running():
            self.host.start()

    def wait(self, seconds=150):
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self.ping()
            except Exception as error:
                if not self.host.running() or time.monotonic() > deadline:
                    log = self.host.log()[-4000:]
                    raise RuntimeError(f"{type(self).__name__} did not start:\n{log}") from error
            time.sleep(0.1)

    def stop(self):
        """Shut down cleanly."""
        self.host.stop()

    def kill(self):
        """SIGKILL every process of the server."""
        self.host.kill()

    def restart(self):
        self.stop()
        self.start()

    @contextmanager
    def frozen(self):
        """Inside the block the server keeps its connections and answers nothing."""
        self.host.freeze()
        try:
            yield
        finally:
            self.host.thaw()

    def close(self):
        """End the server and delete its data."""
        self.cleanup.close()

    def reserve_port(self):
        """A port that stays ours while the server is down: locked, and below those that clients get."""
        (CACHE / "ports").mkdir(parents=True, exist_ok=True)
        for port in random.SystemRandom().sample(range(21000, 22000), 1000):
            with ExitStack() as attempt, socket.socket() as trial:
                lock = attempt.enter_context(open(CACHE / "ports" / str(port), "w"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    trial.bind(("127.0.0.1", port))
                except OSError:
                    continue
                self.cleanup.push(attempt.pop_all())
                return port
        raise RuntimeError("no port between 21000 and 22000 is free")


class DatabaseServer(Server):
    """A subclass also gives `create(name)` and `drop(name)`."""

    def create_database(self):
        """Make an empty database and return its URL."""
        name = fresh_name()
        self.create(name)
        return urlsplit(self.url)._replace(path=f"/{name}").geturl()

    @contextmanager
    def database(self):
        """The URL of an empty database that is dropped after the block."""
        url = self.create_database()
        try:
            yield url
        finally:
            self.drop(urlsplit(url).path[1:])
