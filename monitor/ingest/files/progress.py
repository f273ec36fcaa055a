"""Keeps the record of what `send --follow` has sent of one location, in an SQLite file.

The record has a `Mark` for each file that exists. A bucket's objects never grow, so after a day each of their marks is
replaced by a hash of 8 bytes, in one list for each folder and day.
A save writes only what has changed, in one transaction.
"""

import os
import sqlite3
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import xxhash
from msgspec.structs import replace

from monitor.core.errors import UserError
from monitor.core.times import DAY
from monitor.ingest.files.location import DataFile, Location
from monitor.ingest.files.tail import Mark

KEEP_MISSING = DAY
"""A mark outlives its file by this long, since the file may come back under another name."""
_decode = msgspec.msgpack.Decoder(Mark | bytes).decode


class Progress:
    """The record of one location. Changes stay in memory until `save`. Only one process can have it open."""

    def __init__(self, path: Path, location: Location) -> None:
        self.path = path
        self._location = location
        self._marks: dict[str, Mark] = {}
        self._old: dict[str, bytes] = {}  # the sorted hashes of the old objects that were sent, by `_day_key`
        self._by_head: defaultdict[tuple[str, int], set[str]] = defaultdict(set)
        self._changed: set[str] = set()
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._database = sqlite3.connect(path, timeout=0)
            try:
                self._load()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._database.close()

    def is_sent(self, file: DataFile) -> bool:
        if mark := self._marks.get(self._key(file)):
            return mark.finished == (file.size, file.modified)
        if not (old := self._old.get(self._day_key(file))):
            return False
        hashes = memoryview(old).cast("Q")
        at = bisect_left(hashes, own := self._hash(file))
        return at < len(hashes) and hashes[at] == own

    def marks_with(self, file: DataFile, heads: Sequence[int]) -> list[Mark]:
        """Return a file's own mark and, on a disk, the marks in its folder that have one of the heads."""
        key = self._key(file)
        others = [] if file.bucket else [self._by_head.get((_folder(key), head), ()) for head in heads]
        return [self._marks[each] for each in {key}.union(*others) if each in self._marks]

    def advance(self, file: DataFile, mark: Mark) -> None:
        key = self._key(file)
        old = self._marks.get(key)
        if old and not file.bucket and (old.head != mark.head or old.checked > mark.checked):
            # The name has passed to a new log. The old one may turn up under another name.
            self._set(f"{key}\0{old.digest}", old)
        self._set(key, mark)

    def tidy(self, files: Sequence[DataFile], time: int) -> None:
        """Shrink the record, given all files of the location and the wall-clock time."""
        days = self._by_day(files)
        for key in self._old.keys() - days.keys():
            self._set_old(key, b"")
        for key, own in days.items():
            is_past = own[0].modified // DAY < time // DAY - 1
            if is_past and any(self._key(file) in self._marks for file in own):
                sent = list(filter(self.is_sent, own))
                self._set_old(key, array("Q", sorted(map(self._hash, sent))).tobytes())
                for file in sent:
                    self._set(self._key(file), None)
        present = set(map(self._key, files))
        for key, mark in list(self._marks.items()):
            if (key in present) == bool(mark.missing_since):
                self._set(key, replace(mark, missing_since=0 if key in present else time))
            elif mark.missing_since and time - mark.missing_since > KEEP_MISSING:
                self._set(key, None)

    def save(self) -> None:
        with self._explained(), self._database as database:
            for key in self._changed:
                if value := self._marks.get(key) or self._old.get(key):
                    row = os.fsencode(key), msgspec.msgpack.encode(value)
                    database.execute("INSERT OR REPLACE INTO sent VALUES (?, ?)", row)
                else:
                    database.execute("DELETE FROM sent WHERE name = ?", [os.fsencode(key)])
        self._changed.clear()

    def _load(self) -> None:
        # In this locking mode, the first write takes a lock that is held until the process ends.
        self._database.executescript(
            """PRAGMA auto_vacuum = FULL; PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_size_limit = 0;
            BEGIN EXCLUSIVE;
            CREATE TABLE IF NOT EXISTS sent (name BLOB PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
            COMMIT;"""
        )
        for name, stored in self._database.execute("SELECT name, value FROM sent"):
            if isinstance(value := _decode(stored), Mark):
                self._set(os.fsdecode(name), value)
            else:
                self._set_old(os.fsdecode(name), value)
        self._changed.clear()

    def _set(self, key: str, mark: Mark | None) -> None:
        if old := self._marks.pop(key, None):
            self._by_head[place := (_folder(key), old.head)].discard(key)
            if not self._by_head[place]:
                del self._by_head[place]
        if mark:
            self._marks[key] = mark
            self._by_head[_folder(key), mark.head].add(key)
        self._changed.add(key)

    def _set_old(self, key: str, hashes: bytes) -> None:
        if hashes != self._old.pop(key, b""):
            self._changed.add(key)
        if hashes:
            self._old[key] = hashes

    def _hash(self, file: DataFile) -> int:
        return xxhash.xxh3_64_intdigest(os.fsencode(f"{self._key(file)}\0{file.size}\0{file.modified}"))

    def _key(self, file: DataFile) -> str:
        """Return a file's path below the location, which is the same from any working directory."""
        return file.path.removeprefix(self._location.root.rstrip("/") + "/")

    def _day_key(self, file: DataFile) -> str:
        return f"{_folder(self._key(file))}/\0{file.modified // DAY}"

    def _by_day(self, files: Sequence[DataFile]) -> dict[str, list[DataFile]]:
        days = defaultdict(list)
        for file in files:
            if file.bucket:
                days[self._day_key(file)].append(file)
        return days

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            if "locked" in str(error):
                raise UserError(
                    f"Another `send --follow` is sending {self._location}: {self.path} is in use."
                ) from None
            cause = getattr(error, "strerror", None) or error
            raise UserError(f"Cannot write {self.path}: {cause}. Name another folder with --progress.") from None
        except (sqlite3.DatabaseError, msgspec.DecodeError):
            raise UserError(f"{self.path} is damaged. Delete it to send all of {self._location} again.") from None


def _folder(key: str) -> str:
    return key.rpartition("/")[0]
