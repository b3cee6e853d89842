"""What the harness does to a site. A fault returns False if it finds nothing to act on just now."""

import threading
import time
from contextlib import ExitStack, suppress
from functools import cached_property

import psutil

from tests.servers import Kafka, PostgreSQL


class Servers(ExitStack):
    """The harness's own servers, which all sites share and which restart in the background."""

    def __init__(self):
        super().__init__()
        self.crashes, self.restart = [], None

    @cached_property
    def kafka(self):
        return self.enter_context(Kafka(settings={"num.partitions": 3}))

    @cached_property
    def postgres(self):
        return self.enter_context(PostgreSQL())

    @property
    def busy(self):
        return bool(self.restart and self.restart.is_alive())

    def bounce(self, server, kill, seconds):
        if self.busy:
            return False

        def away_and_back():
            server.kill() if kill else server.stop()
            if kill and isinstance(server, PostgreSQL):
                self.crashes.append(time.monotonic())
            time.sleep(seconds)
            server.start()

        self.restart = threading.Thread(target=away_and_back)
        self.restart.start()
        return True


class Faults:
    """`later(seconds, action)` schedules the end of a fault."""

    def __init__(self, site, dice, later):
        self.site, self.dice, self.later = site, dice, later
        self.frozen = set()

    def kill_runner(self):
        return self._kill(self._busy()[1:])

    def kill_after_commit(self):
        request = self.site.folder / "die-after-commit"
        if request.exists():
            return False
        request.touch()
        return True

    def kill_supervisor(self):
        if not (pair := self._busy()):
            return False
        self.site.workers.remove(worker := pair[0])
        runners = worker.tree()[1:]
        worker.kill()
        self.site.history.orphans += [(runner.pid, time.monotonic()) for runner in runners]
        return True

    def kill_worker(self):
        if not (pair := self._busy()):
            return False
        self.site.workers.remove(pair[0])
        return self._kill(pair[0].tree())

    def freeze_runner(self):
        return self._freeze(self._busy()[1:])

    def freeze_supervisor(self):
        return self._freeze(self._busy()[:1])

    def freeze_over_long_job(self):
        """The supervisor of a job that has just begun, until well after the lease has run out."""
        now, current = time.monotonic(), self.site.history.current.values()
        begun = {each.pid for each in current if each.profile == "slow" and each.start > now - 0.3}
        return self._freeze(self._busy(begun)[:1], leases=3) if begun else False

    def freeze_worker(self):
        return self._freeze([member for worker in self._busy()[:1] for member in worker.tree()])

    def kill_producer(self):
        return self._while_publishing(self._kill)

    def freeze_producer(self):
        return self._while_publishing(self._freeze)

    def add_or_remove_worker(self):
        site = self.site
        site.wanted_workers += {1: 1, 2: self.dice.choice([-1, 1]), 3: -1}[site.wanted_workers]
        if len(site.workers) > site.wanted_workers:
            site.dismiss(self.dice.choice(site.workers))
        return True

    def roll_out(self):
        """Change the number of lanes, and replace one worker, so that both files are in use."""
        if not (pair := self._busy()):
            return False
        self.site.lanes = 5 - self.site.lanes
        self.site.write_project_file()
        self.site.dismiss(pair[0])
        return True

    def pause_a_profile(self):
        self.site.pause(self.dice.choice(["write", "tasks", "threads", "collect"]), self.dice.uniform(0, 2))
        return True

    def restart_kafka(self):
        return self._bounce(self.site.servers.kafka, kill=False)

    def kill_kafka(self):
        return self._bounce(self.site.servers.kafka, kill=True)

    def restart_postgres(self):
        return self._bounce(self.site.servers.postgres, kill=False)

    def kill_postgres(self):
        return self._bounce(self.site.servers.postgres, kill=True)

    def _bounce(self, server, kill):
        return self.site.servers.bounce(server, kill, self.dice.uniform(0, 1.5 * self.site.plan.lease))

    def _busy(self, among=None):
        """A worker and a runner of it that is in a job or has just been, or nothing."""
        history = self.site.history
        working = among or {attempt.pid for attempt in (*history.attempts[-100:], *history.current.values())}
        pairs = [
            (worker, runner)
            for worker in self.site.workers
            for runner in worker.tree()[1:]
            if runner.pid in working and not {worker.pid, runner.pid} & self.frozen
        ]
        return self.dice.choice(pairs) if pairs else ()

    def _while_publishing(self, fault):
        producer = self.site.producer
        if self.site.asked is not None or producer.pid in self.frozen:
            return False
        self.site.publish()
        time.sleep(self.dice.uniform(0, self.site.publish_seconds))
        return fault([producer])

    def _kill(self, processes):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return bool(processes)

    def _freeze(self, processes, leases=None):
        """For a moment, or for long enough that another worker takes over."""
        seconds = self.site.plan.lease * (leases or self.dice.choice(self.site.plan.freezes))
        processes = [process for process in processes if process.pid not in self.frozen]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                now = time.monotonic()
                process.suspend()
                self.frozen.add(process.pid)
                self.site.history.freezes.append((process.pid, now, time.monotonic() + seconds))

        def thaw():
            for process in processes:
                self.frozen.discard(process.pid)
                with suppress(psutil.NoSuchProcess):
                    process.resume()

        self.later(seconds, thaw)
        return bool(processes)


WEIGHTS = {
    "kill_runner": 18,
    "kill_after_commit": 6,
    "kill_supervisor": 9,
    "kill_worker": 7,
    "freeze_runner": 14,
    "freeze_supervisor": 6,
    "freeze_over_long_job": 3,
    "freeze_worker": 9,
    "kill_producer": 7,
    "freeze_producer": 4,
    "add_or_remove_worker": 8,
    "roll_out": 5,
    "pause_a_profile": 3,
    "restart_kafka": 4,
    "kill_kafka": 4,
    "restart_postgres": 6,
    "kill_postgres": 7,
}


def draw(stores, count, dice):
    """`count` faults that can touch a site with these stores."""
    absent = [server for server in ("kafka", "postgres") if server not in stores]
    names = [name for name in WEIGHTS if name.split("_")[-1] not in absent]
    return dice.choices(names, [WEIGHTS[name] for name in names], k=count)
