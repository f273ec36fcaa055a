"""Opens the state and holds the one transaction in which everything is written.

Opening takes the writer's lock, checks a SQLite file for damage, and migrates an older format. A migration is one
transaction, so a process that is killed midway leaves the old format whole.
"""

import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from pathlib import Path
from typing import NamedTuple, Self

import sqlalchemy as sql
from filelock import FileLock, Timeout
from pydantic import SecretStr

from monitor.core.errors import UserError
from monitor.store import formats, postgres, schema, sqlite
from monitor.store.columns import CorruptState
from monitor.store.index_folder import FOLDER_NAME, IndexFolder, temporary_folder
from monitor.store.verification import BackgroundCheck, verify_for_start

State = Path | SecretStr
"""The setting `state`: a folder for SQLite, or the URL of a PostgreSQL database."""
STORE_ERRORS = (CorruptState, OSError, sql.exc.StatementError, sqlite.Error, postgres.InUse)
"""The errors of the disk or the database. After one of these, the transaction may have been rolled back."""
_DAMAGE_REMEDY = "Stop the daemon, move that folder aside, and put a backup in its place or start with none"


class DiskUsage(NamedTuple):
    """The bytes of the volume that holds the state. With PostgreSQL, this is the volume of the index files."""

    free: int
    total: int


class StateLocked(UserError):
    """Another daemon is writing to the state."""


class _OwnConnection(threading.local):
    """The connection of a thread that does not use the database's transaction."""

    connection: sql.Connection | None = None


class Database:
    """An open state with its transaction, for one thread at a time. Raises UserError if the state cannot be opened.

    `durable=False` is for a run that nobody will resume, such as a replay. `exclusive=False` is for a cluster's worker,
    which shares a PostgreSQL database. With `idle_timeout`, PostgreSQL disconnects a process that is silent for that
    long. A `throwaway` state is new and is never opened again, so its tables are created without the migrations.
    """

    shard = 0
    """The shard whose rows are read and written. 0 is a single daemon, or the evaluator of a cluster."""

    def __init__(
        self,
        state: State,
        durable: bool = True,
        exclusive: bool = True,
        idle_timeout: int | None = None,
        throwaway: bool = False,
    ) -> None:
        self.name = display_name(state)
        self._state = state
        self._own = _OwnConnection()
        self._changes_at_commit = 0
        self._may_time_out = bool(idle_timeout)
        self.durable = durable
        self.is_local = isinstance(state, Path)
        self.folder = state if isinstance(state, Path) else Path(tempfile.gettempdir())
        """The folder that holds the folder of the join's index."""
        self._check: BackgroundCheck | None = None
        with ExitStack() as opened:
            try:
                if isinstance(state, Path):
                    self.connection, is_verified = _open_folder(state, durable, opened)
                    index_path = state / FOLDER_NAME
                else:
                    connection = postgres.connect(state.get_secret_value(), exclusive, idle_timeout)
                    self.connection = opened.enter_context(connection)
                    postgres.lock_schema(connection)
                    index_path, is_verified = temporary_folder(postgres.identity(connection)), True
                self.index_folder = IndexFolder(index_path, is_private=not self.is_local)
                opened.callback(self.index_folder.close)
                if throwaway:
                    schema.metadata.create_all(self.connection)
                else:
                    formats.upgrade(self.connection, self.name)
                self.index_folder.needs_sweep = True
                self.commit()
                if not is_verified:
                    self._check = BackgroundCheck(self.folder)
                    opened.callback(self._check.stop)
            except (Timeout, postgres.InUse):
                raise StateLocked(
                    f"Another daemon is using {self.name}. Stop it, or give this one its own `state`."
                ) from None
            except (*STORE_ERRORS, sql.exc.ArgumentError) as error:
                raise UserError(f"Cannot open the state in {self.name}: {explain_store_error(error)}.") from None
            self._opened = opened.pop_all()

    @property
    def connection(self) -> sql.Connection:
        """The connection for the calling thread. Do not keep it, since a model moves between threads."""
        return self._own.connection or self._connection

    @connection.setter
    def connection(self, connection: sql.Connection) -> None:
        self._connection = connection

    def for_shard(self, shard: int) -> Self:
        """Returns a view of another shard's rows, in the same transaction."""
        view = copy(self)
        view.shard = shard
        return view

    @contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        """Yields a new read-only connection, whose queries all see the same commit. Any thread may call this."""
        if isinstance(self._state, Path):
            with sqlite.reading(self._state) as connection:
                yield connection
        else:
            with postgres.connect(self._state.get_secret_value(), exclusive=False, idle_timeout=None) as connection:
                yield connection.execution_options(isolation_level="REPEATABLE READ", postgresql_readonly=True)

    @contextmanager
    def committed(self) -> Iterator[Self]:
        """Yields a read-only view of the last commit. Any thread may call this."""
        view = copy(self)
        with self.reading() as view.connection:
            yield view

    @contextmanager
    def reading_on_this_thread(self) -> Iterator[None]:
        """Makes `connection` a read-only one of its own for the calling thread. Its `rollback` shows later commits."""
        with self.reading() as self._own.connection:
            try:
                yield
            finally:
                self._own.connection = None

    def require_writable(self) -> None:
        """Raises one of STORE_ERRORS on a thread that only reads. Call it before a change outside the database."""
        if self._own.connection:
            raise PermissionError("this thread may only read the state")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection and releases the lock. Whatever was not committed is dropped."""
        self._opened.close()

    def commit(self) -> None:
        """Commits, and deletes the index files that are no longer listed. A state that has proved damaged refuses."""
        self._require_sound()
        leftovers = self.index_folder.find_leftovers(self.connection)
        self.connection.commit()
        self.index_folder.on_commit(leftovers)
        if self.is_local:
            self._changes_at_commit = self.connection.connection.total_changes

    def rollback(self) -> None:
        self.index_folder.on_rollback()
        self.connection.rollback()
        if self.is_local:
            # SQLAlchemy assumes that a failed COMMIT has ended the transaction, but SQLite may have kept it open.
            self.connection.connection.rollback()

    def end_read_transaction(self) -> bool:
        """Ends a transaction that has only read, since PostgreSQL may disconnect a session that idles in one.

        Returns False, and does nothing, if the transaction has written.
        """
        self._require_sound()
        if not self.connection.in_transaction():
            return True
        if self.is_local:
            return bool(self.connection.connection.total_changes == self._changes_at_commit)
        if postgres.has_written(self.connection):
            return False
        # A rollback would make the driver prepare its statements again, so the empty transaction is committed.
        self.commit()
        return True

    def keep_alive(self) -> None:
        """Restarts the `idle_timeout`, if there is one. Call it between the parts of long work that reads nothing."""
        if self._may_time_out:
            self.connection.execute(sql.select(1)).close()

    def bytes_used(self) -> int:
        if self.is_local:
            return sqlite.bytes_used(self.folder)
        return postgres.bytes_used(self.connection, [*schema.metadata.tables])

    def disk_usage(self) -> DiskUsage:
        usage = shutil.disk_usage(self.folder)
        return DiskUsage(usage.free, usage.total)

    def _require_sound(self) -> None:
        if self._check and self._check.damage:
            raise CorruptState(self._check.damage)


def display_name(state: State) -> str:
    """Returns the folder, or the URL without any secret, for messages."""
    return str(state) if isinstance(state, Path) else postgres.url_without_secrets(state.get_secret_value())


def _open_folder(folder: Path, durable: bool, opened: ExitStack) -> tuple[sql.Connection, bool]:
    """Returns the connection, and whether the whole state has been verified."""
    folder.mkdir(parents=True, exist_ok=True)
    opened.enter_context(FileLock(folder / "lock", timeout=0, thread_local=False))
    is_verified = True
    if sqlite.has_state(folder):
        with sqlite.reading(folder) as connection:
            is_verified = verify_for_start(connection, folder)
    else:
        sqlite.create(folder)
    return opened.enter_context(sqlite.writing(folder, durable)), is_verified


def explain_store_error(error: BaseException) -> str:
    """Describes one of `STORE_ERRORS` for a message, without the SQL or its values. For damage, it adds a remedy."""
    cause = " ".join(str(getattr(error, "orig", error)).partition("\nLINE ")[0].split())
    return f"it is damaged ({cause}). {_DAMAGE_REMEDY}" if sqlite.is_damage(error) else cause
