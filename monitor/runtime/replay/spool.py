"""Sorts one model's decoded events by time on disk, so that a replay's memory does not grow with its files.

The events go into two DuckDB tables, `predictions` and `outcome_fields`. In a file, an event arrives at its own
timestamp, so the order of arrival is the order of time.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.ingest.batch import NO_TIME, Events
from monitor.ingest.vectors import NUMBER

ROW_BATCH_SIZE = 50_000
NUMBER_BATCH_SIZE = 2_000_000
"""The most numbers of outputs and embeddings in one batch. A model with 500 classes gets batches of 4,000 rows."""
MEMORY_LIMIT = "512MB"
MEGABYTES_PER_NUMBER = 1
"""DuckDB sorts thousands of whole rows at once, so embeddings of over 512 numbers raise MEMORY_LIMIT."""
THREADS = 1
"""With more threads, DuckDB can run out of memory while it sorts a table that is larger than MEMORY_LIMIT."""
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4")
_PREDICTIONS, _OUTCOMES = "predictions", "outcome_fields"
_IS_CARRIED = """inline AND outcome_fields.position = predictions.position
    AND outcome_fields.id_hi = predictions.id_hi AND outcome_fields.id_lo = predictions.id_lo"""
"""Pairs an inline outcome with its prediction. The position alone would not do, since a call's rows share it."""


@dataclass(frozen=True)
class Extent:
    """How many predictions there are, and over what time."""

    count: int
    last: int  # the latest timestamp
    core_span: int  # from the 1st percentile of the timestamps to the 99th, which leaves out stray times


class Spool:
    """Takes events in any order with `add`. After `fill_missing_times`, it gives them back in order of time."""

    def __init__(self, path: Path) -> None:
        """`path` is a folder that DuckDB makes once the events outgrow MEMORY_LIMIT."""
        self._database = duckdb.connect(
            config={"memory_limit": MEMORY_LIMIT, "threads": THREADS, "temp_directory": str(path)}
        )
        self._folder = path.parent
        self._database.execute("SET enable_progress_bar = false")
        self._sizes: Counter[str] = Counter()  # the rows added to each table. A table with none does not exist
        self._megabytes = int(MEMORY_LIMIT.removesuffix("MB"))
        self._width = 1  # how many of those numbers a prediction has
        self.data_warnings: Counter[str] = Counter()
        self.timeless = False
        """Whether no prediction has a timestamp."""

    def __len__(self) -> int:
        return self._sizes.total()

    def close(self) -> None:
        self._database.close()

    def add(self, events: Events) -> None:
        self.data_warnings += events.data_warnings
        if events.predictions:
            vectors = [column for column in events.predictions.columns if column.type == pa.binary()]
            numbers = sum(column.nbytes for column in vectors) // NUMBER.itemsize // len(events.predictions)
            self._width = max(self._width, numbers + events.predictions.schema.field("output").type.list_size)
            if (memory := numbers * MEGABYTES_PER_NUMBER) > self._megabytes:
                self._megabytes = memory
                self._database.execute(f"SET memory_limit = '{memory}MB'")
        for name, table in {_PREDICTIONS: events.predictions, _OUTCOMES: events.outcome_fields}.items():
            if table:
                numbered = table.append_column("seq", [self._sizes[name] + np.arange(len(table))])
                rows = self._database.from_arrow(numbered)
                if self._sizes[name]:
                    rows.insert_into(name)
                else:
                    rows.create(name)
                self._sizes[name] += len(table)

    def fill_missing_times(self) -> list[int]:
        """Gives a time to the events that have none, and returns the positions of the predictions that were dropped.

        If no prediction has a timestamp, all the events arrive at one instant. If only some predictions lack one, those
        are dropped, and an outcome without a timestamp gets the timestamp of its id's first prediction. If its id has
        no prediction, the outcome gets the latest timestamp of any prediction.
        """
        untimed = self._scalar(_PREDICTIONS, "count(*)", f"ts = {NO_TIME}")
        self.timeless = untimed == self._sizes[_PREDICTIONS]
        if self.timeless:
            # Everything arrives at once, and no outcome is late. The outcomes' times still say which is the newest.
            newest = self._scalar(_OUTCOMES, "max(ts)", f"ts != {NO_TIME}")
            self._update(_PREDICTIONS, f"SET ts = {newest}, arrival = {newest}")
            self._update(_OUTCOMES, f"SET ts = if(ts = {NO_TIME}, {newest}, ts), arrival = {newest}")
            return []
        dropped = f"SELECT position FROM predictions WHERE ts = {NO_TIME}"
        positions = [position for (position,) in self._database.execute(f"{dropped} ORDER BY position").fetchall()]
        own = f"SELECT 1 FROM predictions WHERE predictions.ts = {NO_TIME} AND {_IS_CARRIED}"
        self._delete(_OUTCOMES, f"EXISTS ({own})")
        self._delete(_PREDICTIONS, f"ts = {NO_TIME}")
        self._update(
            _OUTCOMES,
            f"""SET ts = scored.ts, arrival = scored.ts
                FROM (SELECT id_hi, id_lo, min(ts) AS ts FROM predictions GROUP BY id_hi, id_lo) AS scored
                WHERE outcome_fields.ts = {NO_TIME}
                    AND outcome_fields.id_hi = scored.id_hi AND outcome_fields.id_lo = scored.id_lo""",
        )
        last = self.extent().last
        self._update(_OUTCOMES, f"SET ts = {last}, arrival = {last} WHERE ts = {NO_TIME}")
        return positions

    def bring_forward_late_outcomes(self, wait: int) -> None:
        """Moves each inline outcome's arrival to at most `wait` after its prediction. Its timestamp stays the same.

        The join then still has the prediction, and so can count the outcome as late.
        """
        if self._sizes[_PREDICTIONS]:
            self._update(
                _OUTCOMES,
                f"""SET arrival = predictions.ts + {wait} FROM predictions
                    WHERE {_IS_CARRIED} AND outcome_fields.arrival > predictions.ts + {wait}""",
            )

    def newest_time(self) -> int:
        """Returns the latest arrival time of any event, or MIN_TIME if there is no event."""
        tables = [name for name, size in self._sizes.items() if size]
        return max((self._scalar(name, "max(arrival)") for name in tables), default=MIN_TIME)

    def extent(self) -> Extent:
        measures = "count(*)", "max(ts)", "quantile_disc(ts, 0.99) - quantile_disc(ts, 0.01)"
        return Extent(*(self._scalar(_PREDICTIONS, measure) for measure in measures))

    def in_time_order(self) -> Iterator[tuple[Events, int]]:
        """Yields batches in order of arrival, each with its watermark: no later batch has an earlier event."""
        size = min(ROW_BATCH_SIZE, NUMBER_BATCH_SIZE // self._width)
        predictions, outcomes = (_SortedReader(self._batches(name, size)) for name in (_PREDICTIONS, _OUTCOMES))
        while predictions.buffer or outcomes.buffer:
            watermark = min(predictions.last_arrival, outcomes.last_arrival)
            yield Events(predictions.take(watermark), outcomes.take(watermark)), watermark

    def _batches(self, table: str, size: int) -> Iterator[pa.Table]:
        """Yields a table's rows in order of arrival.

        The rows go through a file, because a sort keeps its memory until it is read to the end, and would leave none
        for the sort of the other table.
        """
        if self._sizes[table]:
            ordered = self._database.cursor().sql(f"SELECT * FROM {table} ORDER BY arrival, seq").to_arrow_reader(size)
            with tempfile.TemporaryFile(dir=self._folder) as file:
                with pa.ipc.new_stream(file, ordered.schema, options=_COMPRESSED) as writer:
                    for batch in ordered:
                        writer.write_batch(batch)
                file.seek(0)
                yield from map(pa.table, pa.ipc.open_stream(file))

    def _update(self, table: str, clauses: str) -> None:
        if self._sizes[table]:
            self._database.execute(f"UPDATE {table} {clauses}")

    def _delete(self, table: str, condition: str) -> None:
        if self._sizes[table]:
            self._database.execute(f"DELETE FROM {table} WHERE {condition}")

    def _scalar(self, table: str, aggregate: str, condition: str = "true") -> int:
        """Returns an aggregate over a table's rows, or 0 if there are none."""
        if not self._sizes[table]:
            return 0
        [(value,)] = self._database.execute(f"SELECT {aggregate} FROM {table} WHERE {condition}").fetchall()
        return int(value or 0)


class _SortedReader:
    """Reads a table that is sorted by arrival. Its buffer never ends in the middle of an outcome's fields."""

    def __init__(self, batches: Iterator[pa.Table]) -> None:
        self._batches = batches
        self._next = next(batches, None)
        self.buffer: pa.Table | None = None
        self._refill()

    @property
    def last_arrival(self) -> int:
        """The latest arrival time in the buffer, or MAX_TIME once the table is used up."""
        return int(self.buffer["arrival"][-1].as_py()) if self.buffer else MAX_TIME

    def take(self, until: int) -> pa.Table | None:
        """Removes and returns the buffered rows that arrive at or before `until`."""
        if not self.buffer:
            return None
        count = int(np.searchsorted(self.buffer["arrival"].to_numpy(), until, side="right"))
        taken, self.buffer = self.buffer[:count], self.buffer[count:]
        if not self.buffer:
            self._refill()
        return taken

    def _refill(self) -> None:
        self.buffer, self._next = self._next, next(self._batches, None)
        while self.buffer and self._next and "first" in self._next.column_names and not self._next["first"][0].as_py():
            # The next batch begins with the remaining fields of the buffer's last outcome.
            remaining = int(np.append(self._next["first"].to_numpy(), True).argmax())
            self.buffer = pa.concat_tables([self.buffer, self._next[:remaining]])
            self._next = self._next[remaining:] or next(self._batches, None)
