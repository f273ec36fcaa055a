"""Keeps the index's large runs in files, and rebuilds from the journal any file that cannot be used.

Each file has a row in `index_runs`, which names the journal blocks that the file holds. The row changes in the same
transaction as those blocks, so it is right after a rollback, a restore or another machine's writes. Only the file can
then be missing.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import sqlalchemy as sql

from monitor.core.arrays import Array, stack
from monitor.join.runs import FileRun, byte_bounds
from monitor.store.checked_file import DamagedFile
from monitor.store.database import Database
from monitor.store.journal import Blocks, Journal
from monitor.store.schema import index_runs

log = logging.getLogger(__name__)

FILE_FORMAT = 1
"""Raise this number when the layout of a run's file changes. Files of another format are rebuilt."""


class Summariser(NamedTuple):
    """Computes what a start needs to know of some records, so that it need not read them.

    The summaries of several parts are concatenated. `name` must change whenever `summarise` does.
    """

    name: str
    summarise: Callable[[Array], Array]


NO_SUMMARY = Summariser("", lambda _: np.empty(0, np.uint8))


class Listing(msgspec.Struct):
    """What the database says of one file."""

    layout: str  # everything but the records that decides the file's content
    blocks: Blocks
    clock: int  # the file and its blocks have the same records, of those that expire after this time


class RunFiles:
    """The files of one journal. `high` names the field that is searched.

    A database that is not durable has no journal, so its files have no names, and cannot be rebuilt.
    """

    def __init__(self, database: Database, journal: Journal, high: str, summariser: Summariser) -> None:
        self._database, self._folder, self._journal = database, database.index_folder, journal
        self._high, self._summarise = high, summariser.summarise
        self._layout = f"{FILE_FORMAT} {high} {summariser.name}"
        self._listings: dict[str, Listing] = {}  # by the file's name

    def open(self, blocks: Blocks, clock: int) -> tuple[list[FileRun], Blocks, int]:
        """Opens the listed files that fit the journal's `blocks` and the `clock`, and drops the others.

        Returns their runs, oldest first, the blocks that are in none of them, and the number of files dropped.
        """
        query = sql.select(index_runs.c.name, index_runs.c.body).filter_by(**self._journal.owner)
        rows = self._database.connection.execute(query)
        listings = {name: msgspec.json.decode(body, type=Listing) for name, body in rows}
        runs, rest = [], dict(blocks)
        for name, listing in sorted(listings.items(), key=lambda entry: min(entry[1].blocks, default=0)):
            if listing.layout != self._layout or clock < listing.clock or not listing.blocks.items() <= rest.items():
                self._give_up(name, "stale", f"{name} does not fit the state")
            elif run := self._open(name):
                runs.append(run)
                self._listings[name] = listing
                for block in listing.blocks:
                    del rest[block]
        self._journal.keep_apart(blocks.keys() - rest.keys())
        self._folder.needs_sweep |= bool(listings)
        return runs, rest, len(listings) - len(runs)

    def write(self, parts: Sequence[Array], blocks: Blocks, clock: int) -> FileRun:
        """Writes a run. The parts are the records of the journal's `blocks`, apart from those expired by `clock`."""
        bounds = byte_bounds(stack([byte_bounds(part) for part in parts]))
        return self._write(parts, bounds, stack([self._summarise(part) for part in parts]), blocks, clock)

    def merge(self, runs: Sequence[FileRun], clock: int) -> FileRun:
        """Replaces runs with one, with only one of them on the heap at a time. They must have the same fields."""
        bounds, summary = byte_bounds(stack([run.bounds for run in runs])), stack([run.summary for run in runs])
        blocks = {block: expires for run in runs for block, expires in self._listings[run.file.name].blocks.items()}
        merged = self._write((run.take(np.arange(run.size)) for run in runs), bounds, summary, blocks, clock)
        self.drop(runs)
        return merged

    def rebuild(self, run: FileRun) -> list[FileRun]:
        """Replaces a damaged run. Returns the new run, or none if all its blocks have expired."""
        if not self._database.durable:
            raise DamagedFile(run.file.damage)
        listing = self._listings[run.file.name]
        self._give_up(run.file.name, "damaged", str(run.file.damage))
        parts = [records for _, records in self._journal.read_blocks(listing.blocks)]
        return [self.write(parts, listing.blocks, listing.clock)] if parts else []

    def report_unlisted(self, count: int) -> None:
        """Logs and counts the files that were built for blocks that had none, as after an upgrade or a `forget`."""
        self._folder.rebuilds["missing"] += count
        log.info("Built the index of %s from the journal, since it had no files", self._name)

    def drop(self, runs: Iterable[FileRun]) -> None:
        """Takes runs off the list. The commit deletes their files."""
        for run in runs:
            self._unlist(run.file.name)

    def drop_all(self) -> None:
        for name in [*self._listings]:
            self._unlist(name)

    def on_deleted(self, blocks: Collection[int], clock: int) -> None:
        """Takes blocks that have expired by `clock` off the listings. SQLite may give their ids to new blocks."""
        for name, listing in self._listings.items():
            if gone := listing.blocks.keys() & blocks:
                listing.blocks = {block: expires for block, expires in listing.blocks.items() if block not in gone}
                listing.clock = clock
                update = index_runs.update().filter_by(**self._journal.owner, name=name)
                self._database.connection.execute(update.values(body=msgspec.json.encode(listing)))

    @property
    def _name(self) -> str:
        shard, model = self._database.shard, self._journal.owner["model"]
        return f"{model} in shard {shard}" if shard else str(model)

    def _open(self, name: str) -> FileRun | None:
        try:
            return FileRun(self._folder.open(name), self._journal.dtype)
        except FileNotFoundError:
            self._give_up(name, "missing", f"{name} is missing")
        except DamagedFile as error:
            self._give_up(name, "damaged", str(error))
        except OSError as error:
            self._give_up(name, "damaged", f"{name} cannot be opened ({error.strerror})")
        return None

    def _write(self, parts: Iterable[Array], bounds: Array, summary: Array, blocks: Blocks, clock: int) -> FileRun:
        self._database.require_writable()
        with self._folder.create(is_kept=self._database.durable) as writer:
            run = FileRun.write(writer, parts, self._high, bounds, summary)
        self._listings[run.file.name] = listing = Listing(self._layout, blocks, clock)
        if self._database.durable:
            row = {"name": run.file.name, "body": msgspec.json.encode(listing)}
            self._database.connection.execute(index_runs.insert(), self._journal.owner | row)
            self._journal.keep_apart(blocks)
        return run

    def _give_up(self, name: str, reason: str, cause: str) -> None:
        """Drops a file that cannot be used. It is deleted at once, to make room for its replacement."""
        self._database.require_writable()
        level = logging.WARNING if reason == "damaged" else logging.INFO
        log.log(level, "Rebuilding a part of the index of %s from the journal: %s", self._name, cause)
        self._folder.rebuilds[reason] += 1
        self._unlist(name)
        self._folder.delete([name])

    def _unlist(self, name: str) -> None:
        self._listings.pop(name, None)
        self._database.connection.execute(index_runs.delete().filter_by(**self._journal.owner, name=name))
        self._folder.needs_sweep = True
