"""The two places where a server can run, behind the same methods: a process and a container."""

import functools
import os
import subprocess
import time
from pathlib import Path

import psutil

from tests.servers import janitor

DOCKER_SOCKETS = [Path("/var/run/docker.sock"), Path.home() / ".docker/run/docker.sock"]


@functools.cache
def docker_answers():
    if os.environ.get("TOKENBUS_TEST_DOCKER") == "0":
        return False
    if not os.environ.get("DOCKER_HOST") and not any(map(os.path.exists, DOCKER_SOCKETS)):
        return False
    import docker

    try:
        return docker.from_env(timeout=5).ping()
    except (docker.errors.DockerException, OSError):
        return False


class Process:
    def __init__(self, command, folder, stop_signal, **options):
        self.command = list(map(str, command))
        self.folder = folder
        self.stop_signal = stop_signal
        self.options = options
        self.child = None

    def start(self):
        with open(self.folder / "server.log", "ab") as log:
            self.child = subprocess.Popen(
                self.command,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self.options,
            )
        janitor.watch(self.child.pid)

    def running(self):
        return self.child is not None and self.child.poll() is None

    def stop(self):
        if self.running():
            self.child.send_signal(self.stop_signal)
            self.child.wait(120)
            janitor.forget(self.child.pid)

    def kill(self):
        if self.running():
            tree = janitor.kill_tree(psutil.Process(self.child.pid))
            self.child.wait()
            while any(map(janitor.alive, tree)):  # PostgreSQL will not start beside an old backend
                time.sleep(0.01)
            janitor.forget(self.child.pid)

    remove = kill

    def freeze(self):
        for member in self._tree():
            member.suspend()

    def thaw(self):
        for member in self._tree():
            member.resume()

    def log(self):
        return (self.folder / "server.log").read_text(errors="replace")

    def _tree(self):
        top = psutil.Process(self.child.pid)
        yield top
        yield from filter(janitor.alive, top.children(recursive=True))


class Container:
    """Sees the server's folder under the same path. Testcontainers' reaper removes it if we die."""

    def __init__(self, image, command, folder, ports, **options):
        from testcontainers.core.container import DockerContainer

        self.definition = DockerContainer(image, command=list(map(str, command)), **options)
        self.definition.with_volume_mapping(str(folder), str(folder), "ro")
        for port in ports:
            self.definition.with_bind_ports(port, ("127.0.0.1", port))
        self.container = None

    def start(self):
        if self.container is None:
            self.container = self.definition.start().get_wrapped_container()
        else:
            self.container.start()

    def running(self):
        if self.container is None:
            return False
        self.container.reload()
        return self.container.status in ("created", "running", "paused")

    def stop(self):
        self.container.stop(timeout=120)

    def kill(self):
        if self.running():
            self.container.kill()
            self.container.wait()

    def remove(self):
        if self.container is not None:
            self.definition.stop()

    def freeze(self):
        self.container.pause()

    def thaw(self):
        self.container.unpause()

    def log(self):
        return self.container.logs().decode(errors="replace")
