"""Manages the folder of the join's index files, which are only a cache of the journal.

A file gets a random name, and never changes. The table `index_runs` lists the files that are in use, and is written in
the same transaction as the journal. A file that the table does not list is never read, and is deleted.

The workers of one machine share a folder. A new file is therefore locked until its transaction ends, so that no other
worker takes it for a leftover.
"""

import fcntl
import os
import stat
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import sqlalchemy as sql
from xxhash import xxh3_64_hexdigest

from monitor.store.checked_file import CheckedFile, DamagedFile, FileWriter
from monitor.store.schema import index_runs

FOLDER_NAME = "index"
SUFFIX = ".run"
REBUILD_REASONS = ("missing", "stale", "damaged")
_READ_ONLY = 0o444


def temporary_folder(identity: str) -> Path:
    """Returns the folder for a state that has none of its own. `identity` tells apart the states of one machine."""
    return Path(tempfile.gettempdir(), f"model-monitor-index-{xxh3_64_hexdigest(f'{os.getuid()} {identity}'.encode())}")


class IndexFolder:
    """The index files of one open database. The folder is made for the first file.

    A folder that `is_private` lies where other users can write, so it is used only if it belongs to this user.
    """

    def __init__(self, path: Path, is_private: bool) -> None:
        self.path = path
        self.rebuilds: Counter[str] = Counter()
        """How many files had to be built from the journal, for each of REBUILD_REASONS."""
        self.needs_sweep = False
        """Whether the next commit must look for files that are not listed."""
        self._is_private = is_private
        self._uncommitted: dict[str, int] = {}  # the descriptor that holds each new file's lock
        self._verifier = ThreadPoolExecutor(1, "verify the index")

    @contextmanager
    def create(self, is_kept: bool) -> Iterator[FileWriter]:
        """Starts a new file. It is deleted when the transaction ends, unless that commits a row which lists it.

        A file that is not `is_kept` has no name in the folder, so it disappears even if the process is killed.
        """
        self.path.mkdir(0o700 if self._is_private else 0o777, exist_ok=True)
        if self._is_foreign():
            raise PermissionError(f"{self.path} is not a folder that this user owns. Remove it, or set another TMPDIR")
        name = uuid4().hex + SUFFIX
        if not is_kept:
            with tempfile.TemporaryFile(dir=self.path) as file:
                yield FileWriter(file.fileno(), name)
            return
        self._uncommitted[name] = descriptor = os.open(self.path / name, os.O_RDWR | os.O_CREAT | os.O_EXCL, _READ_ONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        self.needs_sweep = True
        yield FileWriter(descriptor, name)

    def open(self, name: str) -> CheckedFile:
        """Opens a listed file, and has it verified in the background. Raises OSError if it cannot be used."""
        if self._is_foreign():
            raise FileNotFoundError(name)
        file = CheckedFile(os.open(self.path / name, os.O_RDONLY), name)
        self._verifier.submit(_verify, weakref.ref(file))
        return file

    def delete(self, names: Iterable[str]) -> None:
        """Deletes files. Whoever has one open can go on reading it."""
        for name in names:
            with suppress(OSError):
                (self.path / name).unlink()

    def find_leftovers(self, connection: sql.Connection) -> set[str]:
        """Returns the files that nothing needs once the open transaction is committed."""
        if not self.needs_sweep or self._is_foreign():
            return set()
        # The locks are tried before the table is read, since another worker unlocks a file after committing its row.
        names = {path.name for path in self.path.glob(f"*{SUFFIX}") if not _is_locked(path)} | self._uncommitted.keys()
        return names - set(connection.scalars(sql.select(index_runs.c.name))) if names else names

    def on_commit(self, leftovers: set[str]) -> None:
        self._unlock()
        self.delete(leftovers)
        self.needs_sweep = False

    def on_rollback(self) -> None:
        self.delete(self._uncommitted)
        self._unlock()

    def close(self) -> None:
        self.on_rollback()
        self._verifier.shutdown(cancel_futures=True)

    def _unlock(self) -> None:
        while self._uncommitted:
            descriptor = self._uncommitted.popitem()[1]
            # Closing alone would keep the lock, since the file's reader has a copy of the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def _is_foreign(self) -> bool:
        if not (self._is_private and os.path.lexists(self.path)):
            return False
        status = self.path.lstat()
        return not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid()


def _verify(reference: weakref.ref[CheckedFile]) -> None:
    """Verifies a file that is still in use. The file keeps any damage for its user to see."""
    if file := reference():
        with suppress(DamagedFile):
            file.verify_all()


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
