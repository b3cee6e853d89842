"""Noticing connections to a SQL server that have fallen silent, and cutting them.

Time alone cannot tell a long statement from a proxy that has stopped forwarding. So one thread in each
process looks for sockets on which a client waits and no byte moves, and asks their server about them over
a second connection. A statement pays only for marking its wait.
"""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from tokenbus.backends.sql.sockets import DriverSocket, Traffic, is_readable

S = TypeVar("S", bound="Session")

PROBE_SECONDS = 5
"""The time between two probes of a server, and how long a probe waits for an answer."""
_QUIET_SECONDS = 3
EARLIEST_CUT = _QUIET_SECONDS + PROBE_SECONDS
"""No connection is cut before it has been silent for this many seconds."""
_SCAN_SECONDS = 0.5
# A proxy takes a large request at once and may pass it on slowly, which neither end can see.
_PROXY_BUFFER, _SLOW_BYTES_PER_SECOND = 8_000_000, 250_000
_UNCOUNTED_SECONDS = 60  # the patience with a socket whose traffic the system does not count


class Prober(ABC, Generic[S]):
    """Reaches a server over a connection of its own. Sessions with equal probers are probed together."""

    @abstractmethod
    def find_unserved(self, sessions: Sequence[S]) -> Collection[S]:
        """Find the sessions that the server is not working for: they wait for their client, or are gone.

        That is all of them if the server is silent too, and none if it will not say.
        """

    @abstractmethod
    def end(self, sessions: Sequence[S]) -> bool:
        """End the sessions on the server, which frees their locks. False if it has to be tried again."""


class Session(ABC):
    """A watched connection. Its client enters it for as long as it waits for the server."""

    def __init__(self, prober: Prober[Any], fileno: int) -> None:
        self.prober, self.socket = prober, DriverSocket(fileno)
        self.waits = 0
        self._is_entered = self._is_cut = False

    def __enter__(self) -> None:
        self.waits += 1
        self._is_entered = True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_entered = False
        if self._is_cut and kind and issubclass(kind, Exception):
            raise self.lost("it does not answer") from None

    @abstractmethod
    def lost(self, cause: str) -> Exception:
        """Make the driver's error for a lost connection."""

    def is_waiting(self) -> bool:
        """Whether the client waits for an answer, rather than the answer for the client."""
        return self._is_entered and not is_readable(self.socket.fileno)

    def cut(self) -> None:
        self._is_cut = True
        self.socket.shut_down()


@dataclass
class _Silence:
    """A time in which a client waits and nothing moves."""

    since: float
    patience: float
    strikes: int = 0
    """How many probes in a row have found its session unserved."""


class _Observation:
    """What the watchdog has seen of one session."""

    def __init__(self, session: Session) -> None:
        self._waits, self._traffic = session.waits, session.socket.traffic()
        self._answered = self._traffic.sent if self._traffic else 0
        """How many of the bytes sent the server must have had."""
        self.silence: _Silence | None = None

    def update(self, session: Session) -> None:
        waits, is_waiting = session.waits, session.is_waiting()
        traffic = session.socket.traffic() if is_waiting or waits != self._waits else self._traffic
        if traffic and self._traffic and traffic.received != self._traffic.received:
            self._answered = self._traffic.sent
        if not is_waiting:
            self.silence = None
        elif not self.silence or (waits, traffic) != (self._waits, self._traffic):
            self.silence = _Silence(time.monotonic(), self._patience(traffic))
        self._waits, self._traffic = waits, traffic

    def _patience(self, traffic: Traffic | None) -> float:
        if traffic is None:
            return _UNCOUNTED_SECONDS
        return _QUIET_SECONDS + min(traffic.sent - self._answered, _PROXY_BUFFER) / _SLOW_BYTES_PER_SECOND


class _Watchdog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._observed = WeakKeyDictionary[Session, _Observation]()
        self._to_end = defaultdict[Prober[Any], list[Session]](list)
        self._probes: dict[Prober[Any], tuple[threading.Thread, float]] = {}
        """Each server's latest probe, with the time when it began."""
        self._thread: threading.Thread | None = None

    def watch(self, session: Session) -> None:
        with self._lock:
            self._observed[session] = _Observation(session)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="tokenbus-watchdog", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while True:
            time.sleep(_SCAN_SECONDS)
            with self._lock:
                self._scan()

    def _scan(self) -> None:
        now = time.monotonic()
        suspects: dict[Prober[Any], dict[Session, _Silence]] = {prober: {} for prober in self._to_end}
        for session, observation in list(self._observed.items()):
            observation.update(session)
            if (silence := observation.silence) and now >= silence.since + silence.patience:
                suspects.setdefault(session.prober, {})[session] = silence
        self._probes = {
            prober: (thread, began)
            for prober, (thread, began) in self._probes.items()
            if thread.is_alive() or now < began + PROBE_SECONDS
        }
        for prober in suspects.keys() - self._probes.keys():  # in threads, so that no server delays another
            thread = threading.Thread(target=self._probe, args=(prober, suspects[prober]), daemon=True)
            self._probes[prober] = thread, now
            thread.start()

    def _probe(self, prober: Prober[Any], suspects: dict[Session, _Silence]) -> None:
        """Cut the sessions that are unserved for the second time, and end them on the server.

        Once is not enough, since the answer may have been on its way.
        """
        unserved = prober.find_unserved(list(suspects)) if suspects else ()
        with self._lock:
            to_end = self._to_end.pop(prober, [])
            for session, silence in suspects.items():
                silence.strikes = silence.strikes + 1 if session in unserved else 0
                observation = self._observed[session]
                observation.update(session)
                if silence.strikes >= 2 and observation.silence is silence:
                    del self._observed[session]
                    session.cut()
                    to_end.append(session)
        if to_end and not prober.end(to_end):
            with self._lock:
                self._to_end[prober] += to_end


_watchdog = _Watchdog()


def watch(session: Session) -> None:
    """Watch a session for as long as something else refers to it."""
    _watchdog.watch(session)


def _forget_the_parents_sessions() -> None:
    global _watchdog
    _watchdog = _Watchdog()


os.register_at_fork(after_in_child=_forget_the_parents_sessions)
