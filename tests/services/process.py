"""Runs a server in a child process, with its output in a log file."""

import subprocess
from collections.abc import Callable
from pathlib import Path
from signal import SIGTERM

import requests

from tests.services import forkserver
from tests.services.waiting import wait_for

START_SECONDS = 120
STOP_SECONDS = 30
LOG_LINES = 30


class Process:
    def __init__(
        self,
        name: str,
        command: list,
        folder: Path,
        ready: Callable[[], bool],
        cwd: Path | None = None,
        user: str | None = None,
        fork: bool = False,
    ):
        """With `fork`, the command must be `model-monitor`, and the fork server starts it."""
        self._fork = fork
        self._user = user
        self.name = name
        self.log = folder / f"{name}.log"
        self._command = command
        self._ready = ready
        self._cwd = cwd
        self._child: subprocess.Popen | forkserver.ForkedChild | None = None

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def exit_status(self) -> int | None:
        return self._child.poll()

    def signal(self, number: int) -> None:
        self._child.send_signal(number)

    def start(self, timeout: float = START_SECONDS) -> None:
        """Start the server, and return once it is ready. A server that is already running is left alone."""
        if self.running:
            return
        with self.log.open("ab") as log:
            options = {"cwd": self._cwd, "stdout": log, "stderr": log}
            if self._fork:
                self._child = forkserver.start(self._command, **options)
            else:
                self._child = subprocess.Popen(self._command, user=self._user, stdin=subprocess.DEVNULL, **options)
        try:
            wait_for(self._started, f"{self.name} to start (see {self.log})", timeout)
        except BaseException:
            self.kill()
            raise

    def stop(self, how: int = SIGTERM) -> None:
        """Shut the server down cleanly, so that its data can be used again."""
        if self.running:
            self._child.send_signal(how)
            try:
                self._child.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self) -> None:
        if self.running:
            self._child.kill()
            self._child.wait()

    def last_output(self) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-LOG_LINES:])

    def _started(self) -> bool:
        if not self.running:
            raise RuntimeError(f"{self.name} exited with status {self._child.returncode}:\n{self.last_output()}")
        return self._ready()


def answers(url: str) -> bool:
    try:
        return requests.get(url, timeout=5).ok
    except requests.RequestException:
        return False
