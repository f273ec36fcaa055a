"""Runs the soak's daemon, and chooses the moments at which to kill it."""

import multiprocessing
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from monitor.cli import app
from monitor.store.sqlite import FILE_NAME
from tests.running import Daemon, Webhook
from tests.services.process import answers

MOMENTS = ("starting", "reading", "committing")
LONGEST_START, LONGEST_READ, LONGEST_COMMIT = 0.5, 2.0, 0.002
"""Seconds after the daemon opens its database, has read something new, and touches its write-ahead log."""
PATIENCE = 180


def run_daemon(config: Path, log: Path) -> None:
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.argv[1:] = "run", str(config)
    app.main()


class Victim:
    """Starts the daemon, and kills it at a moment of the kind asked for, or as a new notification arrives."""

    def __init__(self, daemon: Daemon, webhook: Webhook, chance: random.Random) -> None:
        self._daemon, self._webhook, self._chance = daemon, webhook, chance
        self._state = daemon.config.parent / "state"
        # Forked with its imports done, since they are most of a start and a kill among them shows nothing.
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload([__name__])

    def live_once(self, moment: str, meanwhile: Callable[[], object] | None) -> str:
        """Returns the kind of moment at which the daemon died."""
        opened = self._changes(f"{FILE_NAME}-shm")
        self._child = self._forks.Process(target=run_daemon, args=(self._daemon.config, self._daemon.process.log))
        self._child.start()
        try:
            if moment == "starting":
                self._until(opened, "the database to be opened")
                time.sleep(self._chance.uniform(0, LONGEST_START))
            else:
                moment = self._serve(moment, meanwhile)
        finally:
            self._child.kill()
            self._child.join()
        if self._child.exitcode != -signal.SIGKILL:
            raise RuntimeError(f"The daemon exited by itself:\n{self._daemon.process.last_output()}")
        return moment

    def _serve(self, moment: str, meanwhile: Callable[[], object] | None) -> str:
        self._until(lambda: answers(f"{self._daemon.url}/-/healthy"), "the daemon to answer", 0.05)
        if meanwhile:
            meanwhile()
        read = self._daemon.report()["events"]["read"]
        self._until(lambda: self._daemon.report()["events"]["read"] > read, "more events", 0.1)
        news, end = self._news(), time.monotonic() + self._chance.uniform(0, LONGEST_READ)
        self._until(lambda: self._news() > news or time.monotonic() >= end, "the moment")
        if self._news() > news:
            return "notifying"
        if moment == "committing":
            self._until(self._changes(f"{FILE_NAME}-wal"), "a commit", 0.0001)
            time.sleep(self._chance.uniform(0, LONGEST_COMMIT))
        return moment

    def _news(self) -> int:
        return len({(body["groupKey"], body["status"]) for body in self._webhook.bodies})

    def _changes(self, name: str) -> Callable[[], bool]:
        def stamp() -> int:
            return path.stat().st_mtime_ns if (path := self._state / name).exists() else 0

        before = stamp()
        return lambda: stamp() != before

    def _until(self, condition: Callable[[], bool], what: str, every: float = 0.001) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if not self._child.is_alive() or time.monotonic() > deadline:
                raise RuntimeError(f"Waited in vain for {what}:\n{self._daemon.process.last_output()}")
            time.sleep(every)
