"""The inside of a runner process. It dies with its supervisor, and before its lease runs out."""

import atexit
import faulthandler
import fcntl
import gc
import importlib
import io
import mmap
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
from tokenbus.consumers.runner import Runner
from tokenbus.consumers.slot import IMPORTING, Slot, clock
from tokenbus.contracts.errors import TokenbusError


def _die() -> NoReturn:
    """With whatever the handler has started."""
    os.killpg(0, signal.SIGKILL)
    raise AssertionError


def _leave() -> NoReturn:
    atexit._run_exitfuncs()  # a handler's stray threads must not keep the process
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
        while not slot.stop:
            with suppress(BlockingIOError):
                self.channel.recv(65536, socket.MSG_DONTWAIT)
            if clock() > slot.renewed + self.shortest_lease / 2:  # too late to start anything
                time.sleep(0.02)
            elif not self.turn() and not slot.stop:
                slot.idle = 1
                self.tell({"poke": True})
                select.select([self.channel], [], [])
                slot.idle = 0


def main() -> None:
    shared, channel, lifeline = map(int, sys.argv[2:5])
    for descriptor in (shared, channel, lifeline):
        os.set_inheritable(descriptor, False)
    if (
        sys.platform == "linux"
    ):  # the kernel kills the group when the pipe closes, even if a handler holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    for number in (
        signal.SIGTERM,
        signal.SIGINT,
    ):  # service managers signal every process; the supervisor decides
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):  # under LANG=C, printing "é" must not fail a job
        sys.stdout.reconfigure(errors="backslashreplace")

    for module in sys.argv[5:]:
        importlib.import_module(module)
    if not os.read(channel, 1):  # its supervisor has ended before it gave any orders
        _leave()
    memory = mmap.mmap(shared, 0)
    config, names, worker, path = pickle.loads(memory[mmap.PAGESIZE :])
    os.chdir(config.root)
    runner = ProcessRunner(
        Stores(config), [config.steps[name] for name in names], worker, sys.argv[1], Slot.from_buffer(memory)
    )
    runner.channel = socket.socket(fileno=channel)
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
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    gc.enable()
    runner.tell({"ready": errors})
    select.select([runner.channel], [], [])  # until the supervisor lets it begin
    runner.serve()
    _leave()
