"""Holds what is particular to SQLite: creating and opening its file, detecting damage, and copying it while in use."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import sqlalchemy as sql

from monitor.store.columns import CorruptState

FILE_NAME = "monitor.sqlite"
LAST_COMMIT_FILE = "last-commit"
"""The daemon notes its latest commit in this file, so a start can tell if the write-ahead log has lost commits."""
Error = sqlite3.Error
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_PRIMARY_CODE = 0xFF
"""The mask that turns one of SQLite's extended result codes into its primary code."""
_HEADER_BYTES = 100
_STEPS_PER_INTERRUPT_CHECK = 10_000


def create(folder: Path) -> None:
    """Creates an empty database. The file gets its final name only once it has a header, so an empty file is damage."""
    unfinished = folder / f"{FILE_NAME}-new"
    # Remove leftovers, since SQLite would apply a deleted database's write-ahead log to the new database.
    for leftover in ("new", "new-journal", "journal", "wal", "shm"):
        (folder / f"{FILE_NAME}-{leftover}").unlink(missing_ok=True)
    (folder / LAST_COMMIT_FILE).unlink(missing_ok=True)
    with closing(sqlite3.connect(unfinished)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    unfinished.rename(folder / FILE_NAME)


@contextmanager
def writing(folder: Path, durable: bool) -> Iterator[sql.Connection]:
    """Yields a connection for writing. If it is `durable`, each commit waits for the disk."""
    with _engine(partial(_open_to_write, folder, durable)).connect() as connection:
        yield connection


@contextmanager
def reading(folder: Path) -> Iterator[sql.Connection]:
    """Yields a read-only connection. A writable one would, on closing, move the write-ahead log into the file."""
    with _engine(partial(_open_to_read, folder)).connect() as connection:
        yield connection


def has_state(folder: Path) -> bool:
    return (folder / FILE_NAME).exists()


def bytes_used(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob(f"{FILE_NAME}*"))


def check_pages(connection: sql.Connection) -> None:
    """Raises `CorruptState` for a damaged file. Unlike `quick_check`, it compares indexes with tables."""
    try:
        verdict = connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar_one()
    except sql.exc.OperationalError as error:
        # A damaged header gives a generic error, such as "unsupported file format".
        if _code(error) == sqlite3.SQLITE_ERROR:
            raise CorruptState(str(error.orig)) from None
        raise
    if verdict != "ok":
        raise CorruptState(verdict.splitlines()[-1])


def check_indexes(connection: sql.Connection, table: str) -> None:
    """Raises `CorruptState` unless a table's indexes match its rows. Unlike `check_pages`, it reads no blob."""
    run = connection.exec_driver_sql
    rows = run(f'SELECT count(*) FROM "{table}" NOT INDEXED WHERE +rowid IS NOT NULL').scalar_one()
    for index in run("SELECT name FROM pragma_index_list(?)", (table,)).scalars().all():
        columns = [*run("SELECT name FROM pragma_index_info(?)", (index,)).scalars(), "rowid"]
        # The plus signs keep SQLite from reading the row's own values out of an index.
        same = " AND ".join(f'entry."{column}" = +own."{column}"' for column in columns)
        entries = f'"{table}" AS entry INDEXED BY "{index}"'
        matched = (
            f'SELECT count(*) FROM "{table}" AS own NOT INDEXED WHERE EXISTS (SELECT 1 FROM {entries} WHERE {same})'
        )
        listed = f'SELECT count(entry."{columns[0]}") FROM {entries}'
        if not rows == run(matched).scalar_one() == run(listed).scalar_one():
            raise CorruptState(f"the index {index} does not match its table")


def interrupt_when(connection: sql.Connection, condition: Callable[[], bool]) -> None:
    """Makes the connection's statements fail soon after `condition` becomes true."""
    connection.connection.set_progress_handler(condition, _STEPS_PER_INTERRUPT_CHECK)


def is_damage(error: BaseException) -> bool:
    return isinstance(error, CorruptState) or _code(error) in _DAMAGE


def copy(folder: Path, to: Path) -> None:
    """Copies the database as of one commit. The copy is one step in one read transaction, and blocks no writer."""
    with closing(_open_to_read(folder)) as source, closing(sqlite3.connect(to / FILE_NAME)) as target:
        source.backup(target)


def _code(error: BaseException) -> int:
    return getattr(getattr(error, "orig", error), "sqlite_errorcode", 0) & _PRIMARY_CODE


def _engine(connect: partial[sqlite3.Connection]) -> sql.Engine:
    engine = sql.create_engine("sqlite://", creator=connect, poolclass=sql.NullPool)
    # SQLAlchemy's "begin" event is not a safe way to send BEGIN. Once its handler has raised, SQLAlchemy begins no
    # further transaction, and each statement commits by itself.
    engine.dialect.do_begin = _begin  # type: ignore[method-assign]
    return engine


def _begin(dbapi_connection: sql.PoolProxiedConnection) -> None:
    dbapi_connection.execute("BEGIN")


def _open_to_read(folder: Path) -> sqlite3.Connection:
    # SQLite would take an emptied file for a new database, and delete its write-ahead log.
    if (folder / FILE_NAME).stat().st_size < _HEADER_BYTES:
        raise CorruptState(f"{FILE_NAME} is empty or cut short")
    return sqlite3.connect(f"{(folder / FILE_NAME).absolute().as_uri()}?mode=ro", isolation_level=None, uri=True)


def _open_to_write(folder: Path, durable: bool) -> sqlite3.Connection:
    # The driver would leave schema changes outside the transaction, so it is told to begin none of its own.
    connection = sqlite3.connect(folder / FILE_NAME, isolation_level=None, check_same_thread=False)
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA journal_size_limit = 67108864")  # 64 MiB
    connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
    return connection
