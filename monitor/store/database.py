"""Opening the state folder, and the one transaction that everything is written in."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

import sqlalchemy as sql
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock, Timeout

from monitor.errors import UserError
from monitor.store import schema, sqlite
from monitor.store.seals import Damaged

SHARD = 0
"""A single daemon is the case of one shard."""
STORE_ERRORS = (Damaged, OSError, sql.exc.DBAPIError, sqlite.Error)
"""Of the disk or the database. After one of these, the transaction may be gone."""
_IF_DAMAGED = "Stop the daemon, move that folder aside, and put a backup in its place or start with none"


class Room(NamedTuple):
    """Of the volume that holds the state, in bytes."""

    free: int
    total: int


class Database:
    """Used by one thread at a time. A database that is not `durable` is for a run that nobody will resume."""

    def __init__(self, folder: Path, durable: bool = True) -> None:
        self.folder = folder
        self.durable = durable
        with ExitStack() as opened:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                opened.enter_context(FileLock(folder / "lock", timeout=0, thread_local=False))
                if sqlite.has_state(folder):
                    with sqlite.reading(folder) as connection:
                        verify(connection, folder)
                self.connection = opened.enter_context(sqlite.writing(folder, durable))
                command.upgrade(_migrations(self.connection), "head")
                self.commit()
            except Timeout:
                raise UserError(
                    f"Another daemon is using {folder}. Stop it, or give this one its own `state`."
                ) from None
            except STORE_ERRORS as error:
                raise UserError(f"Cannot open the state in {folder}: {explain(error)}.") from None
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """What was not committed is dropped."""
        self._opened.close()

    def commit(self) -> None:
        self.connection.commit()

    def rollback(self) -> None:
        self.connection.rollback()
        # SQLAlchemy takes a COMMIT that failed to have ended the transaction, which it may not have.
        self.connection.connection.rollback()

    def bytes_used(self) -> int:
        return sqlite.bytes_used(self.folder)

    def room(self) -> Room:
        usage = shutil.disk_usage(self.folder)
        return Room(usage.free, usage.total)


def explain(error: BaseException) -> str:
    """One of STORE_ERRORS, without the statement or its values."""
    cause = str(getattr(error, "orig", error))
    return f"it is damaged ({cause}). {_IF_DAMAGED}" if sqlite.is_damage(error) else cause


def verify(connection: sql.Connection, folder: Path) -> None:
    """Reads everything. Raises one of STORE_ERRORS, or UserError for a newer format."""
    try:
        sqlite.check_pages(connection)
        tables = sql.inspect(connection).get_table_names()
        found = MigrationContext.configure(connection).get_current_revision()
        known = [script.revision for script in ScriptDirectory.from_config(_migrations(connection)).walk_revisions()]
        if found is None and tables:
            raise Damaged("it names no format")
        if found is not None and found not in known:
            raise UserError(
                f"The state in {folder} has format {found}, and this version reads up to format {known[0]}. "
                "Run the newer version that wrote it."
            )
        for table in schema.metadata.sorted_tables if found == known[0] else ():
            _read_whole(connection, table)
    except UnicodeDecodeError:
        raise Damaged("its list of tables cannot be read") from None


def _read_whole(connection: sql.Connection, table: sql.Table) -> None:
    inspector = sql.inspect(connection)
    columns = inspector.get_columns(table.name) if inspector.has_table(table.name) else []
    if [column["name"] for column in columns] != table.columns.keys():
        raise Damaged(f"the table {table.name} lacks its columns")
    try:
        for _ in connection.execute(table.select()):
            pass
    except Damaged as error:
        raise Damaged(f"in the table {table.name}, {error}") from None


def _migrations(connection: sql.Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "monitor.store:migrations")
    return config
