"""Kills a child process with SIGKILL while it migrates a state, and checks that every row is as it was."""

import itertools
import signal
import subprocess
import sys
from pathlib import Path

import sqlalchemy as sql
from pydantic import SecretStr

from monitor.store.database import Database
from monitor.store.sqlite import FILE_NAME

KILL_POINTS = ("1", "12", "alembic_version")
"""After the first write, after the twelfth, and after the last one before the commit, which sets the format."""


def kill_migrations(state: Path | str) -> None:
    """Kill a migration at each kill point. `state` is a folder or a PostgreSQL URL, and keeps its old format."""
    before = _all_rows(state)
    for point in KILL_POINTS:
        command = [sys.executable, "-m", __name__, str(state), point]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
            reached = child.stdout.readline()
            child.kill()
        assert (reached, child.returncode) == ("paused\n", -signal.SIGKILL)
        if isinstance(state, Path) and point == KILL_POINTS[-1]:
            assert (state / f"{FILE_NAME}-wal").stat().st_size, "the uncommitted pages must have reached the disk"
        assert _all_rows(state) == before


def _all_rows(state):
    if isinstance(state, Path):
        # A connection that may write would tidy up the write-ahead log, which is the next start's job.
        url = f"sqlite:///file:{state / FILE_NAME}?mode=ro&uri=true"
    else:
        url = state.replace("postgresql", "postgresql+psycopg", 1)
    with sql.create_engine(url, poolclass=sql.NullPool).connect() as connection:
        tables = sql.inspect(connection).get_table_names()
        return {table: sorted(map(tuple, connection.exec_driver_sql(f"SELECT * FROM {table}"))) for table in tables}


def _migrate_until(state: str, point: str) -> None:
    """Run in the child: open the state, and wait at the kill point to be killed."""
    writes, is_postgres = itertools.count(1), state.startswith("postgresql://")

    @sql.event.listens_for(sql.Engine, "connect")
    def write_through(connection, _):
        if not is_postgres:
            # SQLite would keep so small a transaction in memory.
            connection.execute("PRAGMA cache_size = 1")

    @sql.event.listens_for(sql.Engine, "after_cursor_execute")
    def pause(_connection, _cursor, statement, *_):
        verb, *words = statement.split()
        if verb in ("INSERT", "UPDATE", "DELETE", "ALTER", "CREATE") and point in (str(next(writes)), words[0]):
            print("paused", flush=True)
            sys.stdin.read()

    Database(SecretStr(state) if is_postgres else Path(state)).close()


if __name__ == "__main__":
    _migrate_until(*sys.argv[1:])
