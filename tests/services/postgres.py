"""Runs PostgreSQL on loopback."""

import itertools
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.services import programs
from tests.services.process import Process
from tests.services.waiting import free_port

USER = "nobody" if os.geteuid() == 0 else None
"""The user to run the server as, because PostgreSQL refuses to run as root. None is the current user."""


class Postgres:
    """A PostgreSQL server. Its data is in a temporary folder of its own, which `USER` can reach."""

    def __init__(self, folder: Path):
        self.port, self.password = free_port(), secrets.token_hex(12)
        self._numbers = itertools.count(1)
        server = programs.postgres()
        self._home = Path(tempfile.mkdtemp(prefix="postgres-"))
        (self._home / "password").write_text(self.password)
        if USER:
            shutil.chown(self._home, USER)
        data = self._home / "data"
        options = ["--username=monitor", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale"]
        initdb = [server.with_name("initdb"), *options, "--no-sync", data]
        subprocess.run(initdb, cwd=self._home, user=USER, check=True, stdout=subprocess.DEVNULL)
        command = [server, "-D", data, "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.process = Process("postgres", command, folder, self._serves, self._home, USER)

    def __enter__(self):
        self.process.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._home)

    def stop(self) -> None:
        """Stop the server as a crash would. It waits for no connection, and the next start recovers from the log."""
        self.process.stop(signal.SIGQUIT)

    def database(self, options: str = "") -> str:
        """Create an empty database that no other test uses, and return its URL."""
        name = f"monitor{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self._url(name)

    def _url(self, name: str) -> str:
        return f"postgresql://monitor:{self.password}@127.0.0.1:{self.port}/{name}"

    def _serves(self) -> bool:
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True
