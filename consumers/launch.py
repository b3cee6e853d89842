"""Starting a runner's process. It needs only the standard library, so it can precede the engine's import."""

import mmap
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

BOOT = "import gc; gc.disable(); from tokenbus.consumers.runner_process import main; main()"


class Launch:
    """A process that imports the engine and the given modules, and then waits for its orders."""

    def __init__(self, *modules: str) -> None:
        self.name = os.urandom(8).hex()
        self.channel, theirs = socket.socketpair()
        lifeline, self.lifeline = os.pipe()
        self._shared = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            descriptors = (self._shared.fileno(), theirs.fileno(), lifeline)
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", BOOT, self.name, *map(str, descriptors), *modules],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the supervisor, which lets the job finish
            )
        os.close(lifeline)

    def order(self, orders: bytes) -> mmap.mmap:
        """Gives the page of memory that both processes share. The orders follow it."""
        with self._shared as shared:
            shared.write(bytes(mmap.PAGESIZE) + orders)
            shared.flush()
            with suppress(OSError):  # it has died, which its supervisor will find
                self.channel.send(b".")
            return mmap.mmap(shared.fileno(), mmap.PAGESIZE)

    def dismiss(self) -> None:
        self.process.kill()
        self.process.wait()
        self.channel.close()
        self._shared.close()
        os.close(self.lifeline)


_spares: list[Launch] = []


def take() -> Launch:
    return _spares.pop() if _spares else Launch()


@contextmanager
def head_start(count: int, *modules: str) -> Iterator[None]:
    """For a command that is about to import the engine: its runners do the same meanwhile."""
    _spares.extend(Launch(*modules) for _ in range(count))
    try:
        yield
    finally:
        while _spares:
            _spares.pop().dismiss()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
