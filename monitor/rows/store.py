"""Keeps one model's rows up to date with the join, and deletes those that are too old, too many or to be forgotten.

A single daemon and a replay have one `RowStore` for each model. In a cluster, each shard has its own, with an equal
part of the budgets. A store writes into the database's open transaction, so rows are committed with their events.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from monitor.core.arrays import Array, Bools, stack
from monitor.core.times import DAY, MAX_TIME, MIN_TIME, UndoPeriod
from monitor.join.codebook import Codebook
from monitor.join.delta import JoinDelta
from monitor.join.outcomes import KeyedRecords
from monitor.join.records import EncodedEvents
from monitor.rows import capture, schema
from monitor.rows.compaction import Blocks
from monitor.rows.reader import Rows, RowSelection, RowSummary, ShardRows, count_rows, read_rows, summarize
from monitor.rows.sampling import LEVELS, LEVELS_PER_HALVING, DaySample, Sampler
from monitor.store.database import Database
from monitor.store.rows import RowTables, delete_rows, models_with_rows

MAX_PENDING_BYTES = 32 << 20
"""Deltas are gathered up to this size and then captured together, since a capture has a fixed cost."""


class RowStore:
    """The rows of one model in the database's shard, which is one of `shards`.

    Creating a store deletes what the settings no longer allow: a removed field, or everything under `rows: off`.
    """

    def __init__(self, model: str, codebook: Codebook, database: Database, shards: int = 1) -> None:
        self.settings = settings = codebook.settings
        self._codebook = codebook
        if not settings.rows.per_day:
            delete_rows(database, model)
        self._tables = tables = RowTables(database, database.shard, model)
        budget = -(-settings.rows.per_day // shards)
        self._sampler = Sampler(tables.days(DaySample), budget, settings.ml_task.sampling_stratum_count)
        self._blocks = Blocks(tables, self._sampler, schema.columns_of(settings), database.durable)
        self._today = MIN_TIME // DAY
        self._batch: EncodedEvents | None = None
        self._accepted: list[Array] = []
        self._changes: list[tuple[KeyedRecords, KeyedRecords]] = []
        self._pending_bytes = 0

    # Writing

    def offer(self, batch: EncodedEvents) -> None:
        """Takes a batch that is about to be joined. Its deltas must be applied before the next `offer` or `save`."""
        if batch is not self._batch:
            self._capture()
            self._batch = batch if self.settings.rows.per_day else None

    def apply(self, delta: JoinDelta) -> None:
        if self._batch is None:
            return
        if len(delta.predictions) and self._batch.details is not None:
            self._accepted.append(delta.predictions)
        for predictions, fields in map(capture.revised_rows, delta.row_changes):
            if len(predictions):
                self._changes.append((predictions, fields))
                self._pending_bytes += predictions.records.nbytes + fields.records.nbytes
        if self._pending_bytes >= MAX_PENDING_BYTES:
            self._capture()

    def save(self, clock: int) -> None:
        """Writes the new rows, and deletes the days that ended `rows.keep` before the model's confirmed `clock`."""
        self._capture()
        self._batch, first_day = None, (clock - self.settings.keep_rows_for) // DAY
        if expired := [number for number in self._sampler.days if number < first_day]:
            for number in expired:
                self._sampler.remove(number)
            for tables in self._blocks.unsaved.values():
                kept = (table.filter(self._sampler.keeps_rows(table)) for table in tables)
                tables[:] = [table for table in kept if len(table)]
            self._blocks.delete_before(first_day)
        is_new_day, self._today = clock // DAY > self._today, clock // DAY
        if is_new_day and any(any(day.floors) for day in self._sampler.days.values()):
            self._blocks.flush(self._today)
        self._blocks.save(self._today)
        self._save_days()

    def forget(self, selection: RowSelection) -> int:
        """Deletes the selected rows, and returns how many there were.

        A later outcome brings no row back. A prediction that the join accepts again gets a new row.
        """
        self._capture()
        self._blocks.flush(self._today)
        sampler, count = self._sampler, 0

        def take_back(table: pa.Table) -> Bools:
            nonlocal count
            chosen = selection.matches(table)
            count += int(np.count_nonzero(chosen))
            sampler.count(table["ts"].to_numpy()[chosen], table["priority"].to_numpy()[chosen], sign=-1)
            return chosen

        for number in self._shard().days_in(selection.start, selection.end):
            is_whole = selection.start <= number * DAY and (number + 1) * DAY <= selection.end
            if is_whole and selection.version is None and selection.ids is None:
                count += sampler.days[number].kept
                sampler.remove(number)
                self._delete_day(number)
                continue
            blocks = self._blocks.of("predictions", number)
            hit = [each for each in blocks if selection.matches(self._tables.read(each, selection.columns)).any()]
            for header in hit:
                self._blocks.rewrite(header, take_back)
            if hit:
                self._blocks.prune_revisions(number)
        self._save_days()
        return count

    @property
    def stored_bytes(self) -> int:
        return sum(header.stored_bytes for header in self._blocks.headers)

    @property
    def stored_days(self) -> list[int]:
        """The first and the last day of each block."""
        return [time // DAY for header in self._blocks.headers for time in (header.first, header.last)]

    def trim(self, day: int, keep_half: bool) -> None:
        """Deletes a day's rows, or half of them, to save disk space. The day's later rows get the same treatment."""
        self._sampler.trim(day, LEVELS_PER_HALVING if keep_half else LEVELS)
        if not keep_half:
            self._delete_day(day)
        self._blocks.flush(self._today)
        self._blocks.prune_predictions(day)
        self._blocks.prune_revisions(day)
        self._save_days()

    # Reading, on the writer's thread. `CommittedRows` documents these methods.

    def read(
        self, start: int = MIN_TIME, end: int = MAX_TIME, fields: Collection[str] | None = None, details: bool = False
    ) -> Rows:
        return read_rows([self._shard()], self.settings, start, end, fields, details)

    def count(self, selection: RowSelection) -> int:
        return count_rows([self._shard()], selection)

    def summary(self) -> RowSummary:
        self._capture()
        return summarize(self._sampler.days.items())

    def _shard(self) -> ShardRows:
        self._capture()
        return ShardRows(self._tables, self._blocks.headers, self._sampler.days, self._blocks.unsaved)

    def _capture(self) -> None:
        accepted, changes, unsaved = self._accepted, self._changes, self._blocks.unsaved
        self._accepted, self._changes, self._pending_bytes = [], [], 0
        if accepted:
            assert self._batch is not None
            records = accepted[0] if len(accepted) == 1 else stack(accepted)
            if table := capture.kept_predictions(records, self._batch, self._codebook, self._sampler):
                unsaved["predictions"].append(table)
        if changes and (table := capture.kept_revisions(changes, self._codebook, self._sampler)):
            unsaved["outcomes"].append(table)

    def _delete_day(self, day: int) -> None:
        self._blocks.delete([header for header in self._blocks.headers if header.day == day])

    def _save_days(self) -> None:
        for number in sorted(self._sampler.changed):
            self._tables.save_day(number, self._sampler.days.get(number))
        self._sampler.changed.clear()


def limit_disk(stores: Collection[RowStore], max_bytes: int) -> None:
    """Deletes the oldest days of some saved stores until all fit in `max_bytes`. The newest day is thinned instead."""
    while sum(store.stored_bytes for store in stores) > max_bytes:
        days = {store: store.stored_days for store in stores if store.stored_bytes}
        oldest = min(days, key=lambda store: (min(days[store]), -store.stored_bytes))
        day = min(days[oldest])
        oldest.trim(day, keep_half=day == max(map(max, days.values())))


@dataclass
class RemovedModels:
    """The models that have left the configuration and still have rows. This is a stored document."""

    undo: dict[str, UndoPeriod] = field(default_factory=dict)

    def configure(self, database: Database, models: Collection[str]) -> None:
        removed = (name for name in models_with_rows(database) if name not in models)
        self.undo = {name: self.undo.get(name) or UndoPeriod() for name in removed}

    def expire(self, database: Database, now: int, confirmed: int) -> None:
        """Deletes a removed model's rows once its undo period is over by the `confirmed` time."""
        for name, undo in list(self.undo.items()):
            undo.begin(now)
            if confirmed >= undo.end:
                delete_rows(database, name)
                del self.undo[name]
