"""One model's decoded events, put in time order on disk, so that memory does not grow with the files."""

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

ROW_BATCH_SIZE = 50_000
NUMBER_BATCH_SIZE = 2_000_000
MEMORY_LIMIT = "512MB"
THREADS = 1
"""With more, DuckDB's sort of a table larger than that memory can fail for the lack of it."""
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4")


@dataclass(frozen=True)
class Extent:
    """The predictions' times. The core leaves out the earliest and latest hundredth, where stray times are."""

    count: int
    last: int
    core_span: int


class Spool:
    def __init__(self, path: Path) -> None:
        self._database = duckdb.connect(path, config={"memory_limit": MEMORY_LIMIT, "threads": THREADS})
        self._folder = path.parent
        self._database.execute("SET enable_progress_bar = false")
        self._sizes: Counter[str] = Counter()
        self._width = 1
        self.data_warnings: Counter[str] = Counter()
        self.timeless = False

    def __len__(self) -> int:
        return self._sizes.total()

    def close(self) -> None:
        self._database.close()

    def add(self, events: Events) -> None:
        self.data_warnings += events.data_warnings
        if events.predictions:
            self._width = events.predictions.schema.field("output").type.list_size
        for name, table in {"predictions": events.predictions, "outcome_fields": events.outcome_fields}.items():
            if table:
                rows = self._database.from_arrow(
                    table.append_column("seq", [self._sizes[name] + np.arange(len(table))])
                )
                (rows.insert_into if self._sizes[name] else rows.create)(name)
                self._sizes[name] += len(table)

    def settle_times(self) -> list[int]:
        """Give a time to each event that has none. Return the positions of predictions left out for lack of one."""
        untimed = self._one("predictions", f"SELECT count(*) FROM predictions WHERE ts = {NO_TIME}")
        self.timeless = untimed == self._sizes["predictions"]
        newest = self._one("outcome_fields", f"SELECT max(ts) FROM outcome_fields WHERE ts != {NO_TIME}")
        if self.timeless:
            # Everything arrives at once, and no outcome is late. The outcomes' times still say which is the newest.
            self._run("predictions", f"UPDATE predictions SET ts = {newest}, arrival = {newest}")
            self._run(
                "outcome_fields", f"UPDATE outcome_fields SET ts = if(ts = {NO_TIME}, {newest}, ts), arrival = {newest}"
            )
            return []
        lost = f"SELECT position FROM predictions WHERE ts = {NO_TIME}"
        positions = [position for (position,) in self._database.execute(f"{lost} ORDER BY position").fetchall()]
        self._run("outcome_fields", f"DELETE FROM outcome_fields WHERE carried AND position IN ({lost})")
        self._run("predictions", f"DELETE FROM predictions WHERE ts = {NO_TIME}")
        self._run(
            "outcome_fields",
            f"""UPDATE outcome_fields SET ts = scored.ts, arrival = scored.ts
                FROM (SELECT hi, lo, min(ts) AS ts FROM predictions GROUP BY hi, lo) AS scored
                WHERE outcome_fields.ts = {NO_TIME} AND outcome_fields.hi = scored.hi
                    AND outcome_fields.lo = scored.lo""",
        )
        last = self.extent().last
        self._run("outcome_fields", f"UPDATE outcome_fields SET ts = {last}, arrival = {last} WHERE ts = {NO_TIME}")
        return positions

    def bring_forward_late_outcomes(self, wait: int) -> None:
        """Lets an outcome on a prediction's own row arrive by `wait`, while the join can still count it as late."""
        if self._sizes["predictions"]:
            self._run(
                "outcome_fields",
                f"""UPDATE outcome_fields SET arrival = predictions.ts + {wait} FROM predictions
                    WHERE carried AND outcome_fields.position = predictions.position
                        AND outcome_fields.arrival > predictions.ts + {wait}""",
            )

    def newest_time(self) -> int:
        tables = [name for name, size in self._sizes.items() if size]
        return max((self._one(name, f"SELECT max(arrival) FROM {name}") for name in tables), default=MIN_TIME)

    def extent(self) -> Extent:
        measures = "count(*)", "max(ts)", "quantile_disc(ts, 0.99) - quantile_disc(ts, 0.01)"
        return Extent(*(self._one("predictions", f"SELECT {measure} FROM predictions") for measure in measures))

    def in_time_order(self) -> Iterator[tuple[Events, int]]:
        """Each part with a time before which no event is left."""
        size = min(ROW_BATCH_SIZE, NUMBER_BATCH_SIZE // self._width)
        predictions, outcome_fields = (_Sorted(self._batches(name, size)) for name in ("predictions", "outcome_fields"))
        while predictions.held or outcome_fields.held:
            until = min(predictions.last, outcome_fields.last)
            yield Events(predictions.take(until), outcome_fields.take(until)), until

    def _batches(self, name: str, size: int) -> Iterator[pa.Table]:
        """Through a file, since a sort keeps its memory until it is read to the end, and the next would find none."""
        if self._sizes[name]:
            ordered = self._database.cursor().sql(f"SELECT * FROM {name} ORDER BY arrival, seq").to_arrow_reader(size)
            with tempfile.TemporaryFile(dir=self._folder) as file:
                with pa.ipc.new_stream(file, ordered.schema, options=_COMPRESSED) as writer:
                    for batch in ordered:
                        writer.write_batch(batch)
                file.seek(0)
                yield from map(pa.table, pa.ipc.open_stream(file))

    def _run(self, table: str, statement: str) -> None:
        if self._sizes[table]:
            self._database.execute(statement)

    def _one(self, table: str, query: str) -> int:
        row = self._database.execute(query).fetchone() if self._sizes[table] else None
        return int(row[0] or 0) if row else 0


class _Sorted:
    """The front of a sorted table. It never ends in the middle of an event."""

    def __init__(self, batches: Iterator[pa.Table]) -> None:
        self._batches = batches
        self._next = next(batches, None)
        self.held: pa.Table | None = None
        self._refill()

    @property
    def last(self) -> int:
        return int(self.held["arrival"][-1].as_py()) if self.held else MAX_TIME

    def take(self, until: int) -> pa.Table | None:
        if not self.held:
            return None
        count = int(np.searchsorted(self.held["arrival"].to_numpy(), until, side="right"))
        taken, self.held = self.held[:count], self.held[count:]
        if not self.held:
            self._refill()
        return taken

    def _refill(self) -> None:
        self.held, self._next = self._next, next(self._batches, None)
        while self.held and self._next and "first" in self._next.column_names and not self._next["first"][0].as_py():
            rest = int(np.append(self._next["first"].to_numpy(), True).argmax())
            self.held = pa.concat_tables([self.held, self._next[:rest]])
            self._next = self._next[rest:] or next(self._batches, None)
