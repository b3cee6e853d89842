"""The inside of a runner process. It dies with its supervisor, and before its lease runs out."""

import atexit
import faulthandler
import fcntl
import importlib
import io
import mmap
import multiprocessing.util
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

from msgspec import json

from tokenbus.backends.ledger import claims
from tokenbus.backends.stores import Stores
from tokenbus.consumers import tuning
from tokenbus.consumers.runner import Runner
from tokenbus.consumers.slot import IMPORTING, Slot, clock
from tokenbus.contracts.errors import TokenbusError

_EXIT_SECONDS = 30


def _die() -> NoReturn:
    """With whatever the handler has started."""
    os.killpg(0, signal.SIGKILL)
    raise AssertionError


def _end_child_processes() -> None:
    """End the handlers' pools and processes, for which `multiprocessing` would wait for ever."""
    for child in multiprocessing.active_children():
        if not child.daemon:  # it ends those by itself
            child.kill()


def _leave() -> NoReturn:
    """Run the exit functions, for a limited time, and end without waiting for the handlers' threads."""
    faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=sys.__stderr__ or 2)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)


class ProcessRunner(Runner):
    channel: socket.socket

    def tell(self, news: dict[str, Any]) -> None:
        self.channel.sendall(json.encode(news) + b"\n")

    def mind_lease(self) -> float:
        now = clock()
        if self.slot.has_lapsed(now):
            self.slot.lapsed = 1
            _die()
        return now

    def may_start(self) -> bool:
        return not self.slot.stop and clock() < self.slot.renewed + self.shortest_lease / 2

    def restart(self, claim: claims.Claim) -> None:
        with suppress(TokenbusError), self.stores.ledger.write() as tx:
            if piece := claims.held(tx, claim.epoch):
                claims.release(piece)
        _leave()

    def guard(self, lifeline: int) -> None:
        """The supervisor minds the lease too, but it may be frozen."""
        while not select.select([lifeline], [], [], 0.05 if self.slot.lease else 0.15)[0]:
            self.mind_lease()
        _die()

    def serve(self) -> None:
        slot = self.slot
        while not slot.stop or self.holds_claim:
            with suppress(BlockingIOError):
                self.channel.recv(65536, socket.MSG_DONTWAIT)
            if not self.may_start() and not self.holds_claim:
                time.sleep(0.02)
            elif not self.turn() and not slot.stop:
                slot.idle = 1
                self.tell({"poke": True})
                select.select([self.channel], [], [])
                slot.idle = 0


def _note_signal(*_: object) -> None:
    """Service managers signal every process, and the supervisor decides."""
    ProcessRunner.signalled = clock()


def _await_orders() -> tuple[socket.socket, mmap.mmap, int]:
    """The channel to the supervisor, the memory that both share, and the pipe that closes when it dies."""
    channel = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if not (descriptors := socket.recv_fds(channel, 1, 4)[1]):  # it has ended before it gave any
        _leave()
    shared, lifeline, *outputs = descriptors
    memory = mmap.mmap(shared, 0)
    for number, output in enumerate(outputs, 1):  # a progress bar may have replaced them since the fork
        os.dup2(output, number)
    for descriptor in (shared, *outputs):
        os.close(descriptor)
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":  # the kernel then kills the group, even if a handler holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    return channel, memory, lifeline


def main(*modules: str) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _note_signal)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    atexit.register(_end_child_processes)  # it runs after the handlers' own, and before multiprocessing's
    faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):  # under LANG=C, printing "é" must not fail a job
        sys.stdout.reconfigure(errors="backslashreplace")

    for module in modules:
        importlib.import_module(module)
    channel, memory, lifeline = _await_orders()
    config, names, worker, own_name, path = pickle.loads(memory[mmap.PAGESIZE :])
    os.chdir(config.root)
    runner = ProcessRunner(
        Stores(config), [config.steps[name] for name in names], worker, own_name, Slot.from_buffer(memory)
    )
    runner.channel = channel
    threading.Thread(target=runner.guard, args=(lifeline,), daemon=True).start()
    # Imports need no code of the user's, so whatever lies in their folder cannot stand in for a library.
    own = [str(config.root)] * any(not step.mongo_import for step in runner.steps.values())
    sys.path[:] = dict.fromkeys([*own, *path, *sys.path])
    usual, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # a cached module could hide an edit
    errors = []
    os.environ[IMPORTING] = "1"
    for step in runner.steps.values():
        try:
            runner.handlers.get(step)
        except TokenbusError as error:
            errors.append(str(error))
    del os.environ[IMPORTING]
    sys.dont_write_bytecode = usual
    tuning.loaded()
    runner.tell({"ready": errors})
    select.select([runner.channel], [], [])  # until the supervisor lets it begin
    runner.serve()
    if not own:  # nothing of the user's is left to clean up, and PyMongo would wait for its threads
        os._exit(0)
    _leave()
