"""Looks for damage in a SQLite state: in all of it at once, or in its keys at the start and the rest in the background.

Every blob has a checksum, which is verified whenever the blob is read. A start therefore need only verify the columns
by which blobs are found, and no damaged value is used in the meantime.
"""

import logging
import threading
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sql

from monitor.store import formats, schema, sqlite
from monitor.store.columns import CorruptState

log = logging.getLogger(__name__)

VERIFY_AT_ONCE_BYTES = 64 << 20
"""A start reads all of a database up to this size, so that it can refuse a damaged one before writing to it."""
DAMAGE_FILE = "damage-found"
"""The background check leaves this empty file in a damaged state's folder, so that the next start reads all of it."""
STOP_SECONDS = 1
"""How long a stop waits for the background check. Older versions of SQLite cannot interrupt the check of pages."""


def verify(connection: sql.Connection, folder: Path) -> None:
    """Reads a whole SQLite state. Raises one of `STORE_ERRORS` for damage, or UserError for a newer format."""
    try:
        sqlite.check_pages(connection)
        for table in _stored_tables(connection, folder):
            _verify_blobs(connection, table)
    except UnicodeDecodeError:
        raise CorruptState("its list of tables cannot be read") from None


def verify_for_start(connection: sql.Connection, folder: Path) -> bool:
    """Verifies what must be right before the state is used, and raises as `verify` does.

    Returns whether that was the whole state. It is for a state that is small, is about to be migrated, or has been
    found damaged before.
    """
    if sqlite.bytes_used(folder) > VERIFY_AT_ONCE_BYTES and not (folder / DAMAGE_FILE).exists():
        # Whatever is wrong, the whole check finds it too, and describes it best.
        with suppress(CorruptState, UnicodeDecodeError, sql.exc.StatementError):
            if formats.is_current(connection, folder):
                for table in _stored_tables(connection, folder):
                    sqlite.check_indexes(connection, table.name)
                return False
    verify(connection, folder)
    (folder / DAMAGE_FILE).unlink(missing_ok=True)
    return True


class BackgroundCheck:
    """Verifies a state that is in use, on a thread and a connection of its own."""

    def __init__(self, folder: Path) -> None:
        self.damage: str | None = None
        """What is wrong with the state, once that has been found."""
        self._folder = folder
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="verify the state", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(STOP_SECONDS)

    def _run(self) -> None:
        try:
            with sqlite.reading(self._folder) as connection:
                sqlite.interrupt_when(connection, self._stopping.is_set)
                sqlite.check_pages(connection)
                for table in schema.metadata.sorted_tables:
                    # The write-ahead log cannot shrink while a transaction reads, so each table gets a new one.
                    connection.rollback()
                    _verify_blobs(connection, table)
        except (CorruptState, OSError, sql.exc.StatementError, sqlite.Error) as error:
            cause = str(getattr(error, "orig", error))
            if self._stopping.is_set():
                return
            if sqlite.is_damage(error):
                with suppress(OSError):
                    (self._folder / DAMAGE_FILE).touch()
                self.damage = cause
            else:
                log.error("Cannot verify the state in %s: %s", self._folder, cause)
        else:
            log.info("Verified the state in %s", self._folder)


def _stored_tables(connection: sql.Connection, folder: Path) -> list[sql.Table]:
    """Returns the tables of the state's format. Raises `CorruptState` if one of them lacks its columns."""
    inspector, stored = sql.inspect(connection), formats.stored_format(connection)
    if inspector.get_table_names() and stored is None:
        raise CorruptState("its format version is missing")
    formats.is_current(connection, folder)
    tables = [table for table in schema.metadata.sorted_tables if table.info.get("since_format", 1) <= int(stored or 0)]
    for table in tables:
        columns = inspector.get_columns(table.name) if inspector.has_table(table.name) else []
        if [column["name"] for column in columns] != table.columns.keys():
            raise CorruptState(f"the table {table.name} has the wrong columns")
    return tables


def _verify_blobs(connection: sql.Connection, table: sql.Table) -> None:
    try:
        for _ in connection.execute(table.select()):
            pass
    except CorruptState as error:
        raise CorruptState(f"in the table {table.name}, {error}") from None
