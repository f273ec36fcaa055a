"""Starts `model-monitor` quickly, by forking a server process that has already imported the package.

A new interpreter spends about three seconds on imports. A forked child skips them and is otherwise an ordinary process,
with its own signals, limits, environment, output and exit status. Each test process starts one server on first use.
"""

import atexit
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from functools import cache
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-m", "monitor"]
STARTUP_VARIABLES = ("PYTHON", "LANG", "LC_", "TZ", "LD_", "MALLOC_", "ARROW_", "OPENBLAS_", "OMP_")
"""Prefixes of the environment variables that take effect only when a process starts or imports a library."""
LAZY_LIBRARIES = ("h11", "openpyxl", "pandas", "sqlalchemy.dialects.sqlite")
"""Libraries that are imported on first use. Arrow imports pandas wherever it is installed."""
POLL_SECONDS = 0.01

_SERVER_ENV = dict(os.environ)


class ForkedChild:
    """The subset of `subprocess.Popen` that the tests use."""

    def __init__(self, command, cwd, env, stdout, stderr):
        self.args = [os.fspath(word) for word in command]
        self.returncode: int | None = None
        request = {"arguments": self.args[len(COMMAND) :], "cwd": str(Path(cwd or ".").absolute()), "env": env}
        self.pid: int = _server().ask(request, [stdout.fileno(), stderr.fileno()])
        self._polling = threading.Lock()

    def poll(self) -> int | None:
        with self._polling:
            if self.returncode is None:
                self.returncode = _server().ask({"poll": self.pid})
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        started = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(POLL_SECONDS)
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def start(command, *, stdout, stderr, cwd=None, env=None) -> ForkedChild | subprocess.Popen:
    """Start `COMMAND` with its arguments. It runs in a new interpreter if a fork would ignore part of `env`."""
    env = {name: os.fspath(value) for name, value in (os.environ if env is None else env).items()}
    if _startup_variables(env) == _startup_variables(_SERVER_ENV):
        return ForkedChild(command, cwd, env, stdout, stderr)
    return subprocess.Popen(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)


def run(command, *, timeout: float, cwd=None, env=None) -> subprocess.CompletedProcess:
    """Run `COMMAND` with its arguments, like `subprocess.run` with `capture_output` and `text`."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        child = start(command, stdout=stdout, stderr=stderr, cwd=cwd, env=env)
        try:
            child.wait(timeout)
        finally:
            child.kill()
            child.wait()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, child.returncode, stdout.read(), stderr.read())


def _startup_variables(env: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name.startswith(STARTUP_VARIABLES)}


class _Server:
    """The test process's connection to its server. Each request and each reply is one line of JSON."""

    def __init__(self):
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", __name__]
            self.process = subprocess.Popen(command, cwd=ROOT, env=_SERVER_ENV, stdin=theirs, stdout=subprocess.DEVNULL)
        self._asking = threading.Lock()
        atexit.register(self.process.wait)
        atexit.register(self._socket.close)

    def ask(self, request: dict, descriptors=()):
        with self._asking:
            socket.send_fds(self._socket, [b" "], descriptors)
            self._socket.sendall(_line(request))
            if reply := _read_line(self._socket):
                return json.loads(reply)
        raise RuntimeError(f"the fork server exited with status {self.process.wait()}")


_starting = threading.Lock()
_start_server = cache(_Server)


def _server() -> _Server:
    with _starting:
        return _start_server()


def _line(message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _read_line(connection: socket.socket) -> bytes:
    """Return the next line, or nothing if the other side has closed. That side sends no more until it has a reply."""
    line = b""
    while not line.endswith(b"\n"):
        if not (part := connection.recv(1 << 16)):
            return b""
        line += part
    return line


def _preload() -> None:
    """Import every command, and the libraries that a command would import while it runs."""
    from monitor.cli.app import create_app

    create_app()
    import_module("apprise").Apprise.instantiate("json://localhost")
    for library in LAZY_LIBRARIES:
        import_module(library)
    gc.freeze()


def _serve(connection: socket.socket) -> bool:
    """Answer requests. Returns True in each forked child, and False in the server when the test process is gone."""
    while True:
        _, descriptors, *_ = socket.recv_fds(connection, 1, 2)
        if not (line := _read_line(connection)):
            return False
        request = json.loads(line)
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            reply = os.waitstatus_to_exitcode(status) if ended else None
        elif not (reply := os.fork()):
            _become_command(request, descriptors)
            return True
        for descriptor in descriptors:
            os.close(descriptor)
        connection.sendall(_line(reply))


def _become_command(request: dict, descriptors: list[int]) -> None:
    for standard, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *descriptors]):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    tempfile.tempdir = None
    sys.argv[1:] = request["arguments"]


if __name__ == "__main__":
    _preload()
    with socket.socket(fileno=os.dup(sys.stdin.fileno())) as requests:
        forked = _serve(requests)
    if forked:
        import_module("monitor.__main__")
