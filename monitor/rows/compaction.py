"""Arranges one model's stored rows into blocks, so that a commit writes little and a reader opens few blocks.

A commit appends one block of each stream to the *log*, whatever days it touches. A full log is *flushed*: its entries
move to blocks that hold one day each. Small neighbours are merged, in the log and in each day. Whenever a block is
written again, it loses the rows that the sample no longer keeps.

A day's revisions are in order of their blocks' numbers, and those in the log are the latest.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from monitor.core.arrays import Bools
from monitor.core.times import DAY
from monitor.rows import schema
from monitor.rows.sampling import Sampler, by_day
from monitor.store.rows import STREAMS, BlockHeader, RowTables, Stream, decode_text

MAX_LOG_BYTES, MAX_LOG_BYTES_PER_DAY = 4 << 20, 1 << 20
"""The log is full at either size. A large commit of one day's rows thus goes straight to that day."""
MAX_BLOCK_BYTES = 4 << 20
"""No merge makes a block larger than this. All sizes are before compression."""
MIN_MERGED_IN_LOG, MIN_MERGED_IN_DAY = 16, 4
"""The fewest blocks that are worth merging."""
MAX_SURPLUS_TODAY, MAX_SURPLUS = 3, 1.1
"""A day is written again once a stream has this many times the entries that the day keeps."""


class Blocks:
    """The blocks of one model in one shard. Only `columns` are kept. A `durable` log is written at each commit."""

    def __init__(self, tables: RowTables, sampler: Sampler, columns: set[str], durable: bool) -> None:
        self._tables = tables
        self._sampler = sampler
        self._columns = columns
        self._durable = durable
        self.headers = tables.headers()
        self.unsaved: dict[Stream, list[pa.Table]] = {stream: [] for stream in STREAMS}
        self._next_number = self.headers[-1].number + 1 if self.headers else 0
        for header in [header for header in self.headers if not header.columns <= columns]:
            self.rewrite(header)

    def of(self, stream: Stream, day: int | None) -> list[BlockHeader]:
        """Returns the blocks of one day, or with None those of the log, oldest first."""
        return [header for header in self.headers if header.day == day and header.stream == stream]

    def save(self, today: int) -> None:
        """Writes the unsaved entries."""
        unsaved = [table for tables in self.unsaved.values() for table in tables]
        if not unsaved:
            return
        log = [header for header in self.headers if header.day is None]
        size = sum(table.get_total_buffer_size() for table in unsaved) + sum(header.raw_bytes for header in log)
        times = [time for header in log for time in (header.first, header.last)]
        for own in (table["ts"].to_numpy() for table in unsaved):
            times += [int(own.min()), int(own.max())]
        if size >= min(MAX_LOG_BYTES, MAX_LOG_BYTES_PER_DAY * (max(times) // DAY - min(times) // DAY + 1)):
            self.flush(today)
        elif self._durable:
            for stream, tables in self.unsaved.items():
                if tables:
                    self._append(stream, None, schema.concatenate(tables), MIN_MERGED_IN_LOG)
                    tables.clear()

    def flush(self, today: int) -> None:
        """Moves the log and the unsaved entries to their days, and shrinks the days that have too many entries."""
        for stream, unsaved in self.unsaved.items():
            if tables := [*self._take(self.of(stream, None)), *unsaved]:
                table = self._kept(schema.concatenate(tables))
                for day, positions in by_day(table["ts"].to_numpy()):
                    own = table if isinstance(positions, slice) else table.take(positions)
                    self._append(stream, day, own, MIN_MERGED_IN_DAY)
            unsaved.clear()
        entries = Counter[tuple[Stream, int | None]]()
        for header in self.headers:
            entries[header.stream, header.day] += header.rows
        for number, sample in self._sampler.days.items():
            limit = sample.kept * (MAX_SURPLUS if number < today else MAX_SURPLUS_TODAY)
            if entries["predictions", number] > limit:
                self.prune_predictions(number)
            if entries["outcomes", number] > limit:
                self.prune_revisions(number)

    def prune_predictions(self, day: int) -> None:
        for header in self.of("predictions", day):
            if not self._sampler.keeps_rows(self._tables.read(header, ("ts", "priority"))).all():
                self.rewrite(header)

    def prune_revisions(self, day: int) -> None:
        """Leaves only the last revision of each of the day's predictions. The log must have been flushed."""
        if revisions := self._take(self.of("outcomes", day)):
            table = self._kept(schema.concatenate(revisions))
            keys = [self._tables.read(header, ("key",))["key"].to_numpy() for header in self.of("predictions", day)]
            last = schema.last_positions(np.concatenate([np.empty(0, np.uint64), *keys]), table["key"].to_numpy())
            self._write("outcomes", day, table.take(last[last >= 0]))

    def rewrite(self, header: BlockHeader, removed: Callable[[pa.Table], Bools] | None = None) -> None:
        """Writes a block again in its place, without the entries that `removed` marks among the kept ones."""
        table = self._kept(self._take([header])[0])
        self._write(header.stream, header.day, table.filter(~removed(table)) if removed else table, header.number)

    def delete_before(self, day: int) -> None:
        """Deletes the earlier days, which the sampler must have removed."""
        self.delete([header for header in self.headers if header.last < day * DAY])
        for header in [header for header in self.headers if header.first < day * DAY]:
            self.rewrite(header)

    def delete(self, headers: Sequence[BlockHeader]) -> None:
        self._tables.delete(headers)
        numbers = {header.number for header in headers}
        self.headers = [header for header in self.headers if header.number not in numbers]

    def _append(self, stream: Stream, day: int | None, table: pa.Table, min_merged: int) -> None:
        """Writes a table as the newest block, together with the blocks before it if those are small enough.

        A block is merged once those after it are twice as large. An entry is thus written again only a few times.
        """
        blocks, later, start = self.of(stream, day), table.get_total_buffer_size(), None
        for at in reversed(range(len(blocks))):
            if later + blocks[at].raw_bytes > MAX_BLOCK_BYTES:
                break
            if 2 * blocks[at].raw_bytes <= later and len(blocks) - at + 1 >= min_merged:
                start = at
            later += blocks[at].raw_bytes
        if start is not None:
            table = self._kept(schema.concatenate([*self._take(blocks[start:]), table]))
        self._write(stream, day, table)

    def _take(self, headers: Sequence[BlockHeader]) -> list[pa.Table]:
        """Deletes blocks, and returns their contents."""
        tables = [decode_text(self._tables.read_as_stored(header, self._columns)) for header in headers]
        self.delete(headers)
        return tables

    def _kept(self, table: pa.Table) -> pa.Table:
        return schema.where(table, self._sampler.keeps_rows(table))

    def _write(self, stream: Stream, day: int | None, table: pa.Table, number: int | None = None) -> None:
        if not len(table):
            return
        if number is None:
            number, self._next_number = self._next_number, self._next_number + 1
        self.headers.append(self._tables.write(number, stream, day, table))
        self.headers.sort(key=lambda header: header.number)
