"""Starting a runner's process: as a new interpreter, or as a fork of a command that has just loaded."""

import gc
import io
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

_BOOT = "import gc; gc.disable(); from tokenbus.consumers.runner_process import main; main()"
_MOST_SPARES = 8


class _Forked:
    """What a supervisor needs of a Popen."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self, options: int = os.WNOHANG) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, options))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self) -> None:
        self.poll(0)

    def kill(self) -> None:
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)


class Launched(NamedTuple):
    """A process that waits for its orders on its standard input, which is the channel's other end.

    It has a session of its own: Ctrl-C is for the supervisor, which lets the job finish.
    """

    process: "subprocess.Popen[bytes] | _Forked"
    channel: socket.socket


_spares: list[Launched] = []


def spares() -> int:
    return len(_spares)


def take() -> Launched:
    if _spares:
        return _spares.pop(0)
    channel, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-u", "-P", "-c", _BOOT]
        return Launched(subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True), channel)


@contextmanager
def head_start(count: int, *modules: str) -> Iterator[None]:
    """Fork runners, which then need not load the engine again, and let them import these modules.

    Only for a process that has run none of the user's code, and has no thread or connection yet.
    """
    from tokenbus.consumers import runner_process  # noqa: F401

    can_fork = sys.platform == "linux" and sys.stdin  # macOS's libraries do not survive it
    for _ in range(min(count, _MOST_SPARES) if can_fork else 0):
        channel, theirs = socket.socketpair()
        if not (pid := os.fork()):
            _become_runner(theirs, channel, modules)
        theirs.close()
        _spares.append(Launched(_Forked(pid), channel))
    try:
        yield
    finally:
        while _spares:
            process, channel = _spares.pop()
            process.kill()
            process.wait()
            channel.close()


def _become_runner(own: socket.socket, supervisors: socket.socket, modules: tuple[str, ...]) -> NoReturn:
    """Leave the process as `take` would have started it."""
    try:
        from tokenbus.consumers import runner_process

        gc.disable()
        os.setsid()
        os.dup2(own.fileno(), 0)
        for each in (own, supervisors, *(spare.channel for spare in _spares)):
            each.close()
        _spares.clear()
        del sys.argv[1:]
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(
                io.FileIO(number, "w", False),
                sys.stderr.encoding,
                "backslashreplace",
                None,
                write_through=True,
            )
            for number in (1, 2)
        )
        runner_process.main(*modules)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
