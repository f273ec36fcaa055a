"""Runs the soak's daemon, chooses the moments at which to kill it, and damages its index."""

import multiprocessing
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from monitor.store.sqlite import FILE_NAME
from tests import index_damage
from tests.running import Daemon, Webhook
from tests.services.process import answers

MOMENTS = ("starting", "reading", "committing")
MAX_START_SECONDS, MAX_READ_SECONDS, MAX_COMMIT_SECONDS = 0.5, 2.0, 0.002
"""The maximum seconds from a trigger to the kill.

The triggers are that the daemon opens its database, has read new events, and writes to its write-ahead log.
"""
TIMEOUT_SECONDS = 180


def run_daemon(config: Path, log: Path) -> None:
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.argv[1:] = "run", str(config)
    index_damage.main()


class Victim:
    """Starts the daemon, and kills it at a moment of the kind asked for, or as a new notification arrives."""

    def __init__(self, daemon: Daemon, webhook: Webhook, rng: random.Random) -> None:
        self._daemon, self._webhook, self._rng = daemon, webhook, rng
        self._state = daemon.config.parent / "state"
        self._older_file = b""
        # Forked with its imports done, since they are most of a start and a kill among them shows nothing.
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload([__name__])

    def live_once(self, moment: str, meanwhile: Callable[[], object] | None) -> str:
        """Starts the daemon and kills it. Returns `moment`, or "notifying" if a new notification came first.

        `meanwhile` is called once the daemon answers, unless the moment is "starting".
        """
        opened = self._changes(f"{FILE_NAME}-shm")
        self._child = self._forks.Process(target=run_daemon, args=(self._daemon.config, self._daemon.process.log))
        self._child.start()
        try:
            if moment == "starting":
                self._until(opened, "the database to be opened")
                time.sleep(self._rng.uniform(0, MAX_START_SECONDS))
            else:
                moment = self._serve(moment, meanwhile)
        finally:
            self._child.kill()
            self._child.join()
        if self._child.exitcode != -signal.SIGKILL:
            raise RuntimeError(f"The daemon exited by itself:\n{self._daemon.process.last_output()}")
        return moment

    def damage_index(self, fault: str) -> bool:
        """Damages one index file of the stopped daemon. Returns False if there is none yet."""
        if not (files := index_damage.index_files(self._state)):
            return False
        victim, content = self._rng.choice(files[1:] or files), files[0].read_bytes()
        index_damage.damage(victim, fault, self._rng, self._older_file or content)
        self._older_file = content
        return True

    def _serve(self, moment: str, meanwhile: Callable[[], object] | None) -> str:
        self._until(lambda: answers(f"{self._daemon.url}/-/healthy"), "the daemon to answer", 0.05)
        if meanwhile:
            meanwhile()
        read = self._daemon.report()["events"]["read"]
        self._until(lambda: self._daemon.report()["events"]["read"] > read, "more events", 0.1)
        count, end = self._notification_count(), time.monotonic() + self._rng.uniform(0, MAX_READ_SECONDS)
        self._until(lambda: self._notification_count() > count or time.monotonic() >= end, "the moment")
        if self._notification_count() > count:
            return "notifying"
        if moment == "committing":
            self._until(self._changes(f"{FILE_NAME}-wal"), "a commit", 0.0001)
            time.sleep(self._rng.uniform(0, MAX_COMMIT_SECONDS))
        return moment

    def _notification_count(self) -> int:
        return len({(body["groupKey"], body["status"]) for body in self._webhook.bodies})

    def _changes(self, name: str) -> Callable[[], bool]:
        """Returns a function that says whether a file of the state folder has been modified since this call."""

        def modified_at() -> int:
            return path.stat().st_mtime_ns if (path := self._state / name).exists() else 0

        before = modified_at()
        return lambda: modified_at() != before

    def _until(self, condition: Callable[[], bool], what: str, every: float = 0.001) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if not self._child.is_alive() or time.monotonic() > deadline:
                raise RuntimeError(f"Waited in vain for {what}:\n{self._daemon.process.last_output()}")
            time.sleep(every)
