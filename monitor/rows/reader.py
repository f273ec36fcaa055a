"""Reads a model's joined rows for a range of prediction time, as columns.

There are two ways in, and both have `read`, `count` and `summary`:

- `ModelPipeline.rows` is for the writer's thread, as at a check or in a replay. It includes what is not yet committed.
- `Service.rows(model)` is a `CommittedRows`, for any other thread. Each read opens a connection of its own, sees one
  commit of every shard, and does not hold up the writer. It may raise one of `STORE_ERRORS`.

For example, `rows.read(start, end, fields=["country"])` decompresses no id, and no feature or segment but `country`.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monitor.config.model import ModelSettings
from monitor.config.spelling import MISSING, canonical_text
from monitor.core.arrays import Array, Bools, Floats, Ints, expand
from monitor.core.times import DAY, MAX_TIME, MIN_TIME
from monitor.ingest.batch import NO_TIME
from monitor.rows import schema
from monitor.rows.sampling import DaySample, DaySummary, inverse_rates, kept_priorities
from monitor.store.database import Database
from monitor.store.rows import BlockHeader, RowTables, Stream, days_of_all_shards, encode_text, shards_with_rows
from monitor.tasks.base import NO_GRADES, Grades


@dataclass(frozen=True)
class Rows:
    """Joined rows in no particular order. Each array has an entry for each row.

    A row counts `weight * inverse_rate` times as a prediction, `label_weight * inverse_rate` times for its label, and
    `value_weights[name] * inverse_rate` times for a value. Nothing is imputed: under `absent: negative` or `zero`, the
    caller fills in the missing outcomes of the mature rows.

    Text is dictionary-encoded and has no nulls. A dictionary may have values that no row has.
    """

    key: Array  # a hash of the id, the version and the timestamp, for breaking ties and splitting rows at random
    ts: Ints
    version: pa.DictionaryArray  # spelled as in the report, but never pooled as `__other__`
    unit: Array  # the unit's hash, or 0
    served: Ints  # as in `Task.decode`
    output: Array  # as in `Task.decode`, so a ranking's items are hashes
    depth: Ints  # for a ranking, the largest `k` when the list was read. Metrics at a larger `k` are unknown
    label: Floats  # a class's index or a number, or NaN. For a ranking, any number means that the list is judged
    grades: Grades  # a ranking's graded items, in order of row
    labellable: Bools  # False if the prediction fails `labels.possible_where`. Its label is then NaN
    weight: Floats  # the prediction's own weight
    label_weight: Floats  # the weight of the label's outcome, or else the prediction's
    inverse_rate: Floats  # how many predictions the row stands for in the sample
    values: dict[str, Floats]  # every business value, with NaN where none has come
    value_weights: dict[str, Floats]
    features: dict[str, Floats | pa.DictionaryArray]  # a number is NaN if missing, and UNREADABLE if it is no number
    segments: dict[str, pa.DictionaryArray]  # never pooled. Missing text is `__missing__`
    unrecorded: dict[str, Bools]
    """Marks the rows that were stored before a feature, segment or value was configured. It reads as missing there,
    which says nothing about the event. A name with no such row has no entry."""
    id: pa.Array | None  # with `details`. Parts are joined by ID_SEPARATOR. A file's row with no id has null
    arm: pa.DictionaryArray | None  # with `details`
    outcome_ts: Ints | None  # with `details`: that of the label, or else of the newest value, or NO_TIME
    sampled: bool
    """Whether a day of the range kept only a sample of its rows."""

    def __len__(self) -> int:
        return len(self.ts)

    def take(self, chosen: Bools | Ints) -> Self:
        """Returns the rows that a mask marks, or those at some positions. A run of rows shares this one's arrays."""
        at = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        is_run = len(at) and at[0] >= 0 and at[-1] - at[0] == len(at) - 1 and (np.diff(at) == 1).all()
        index = slice(at[0], at[-1] + 1) if is_run else at

        def taken(column: Any) -> Any:
            if isinstance(column, Grades):
                row, own = expand(column.row.searchsorted(at), column.row.searchsorted(at, side="right"))
                return Grades(row, column.item[own], column.grade[own])
            if isinstance(column, dict):
                return {name: taken(each) for name, each in column.items()}
            if isinstance(column, pa.Array):
                return column[index] if is_run else column.take(at)
            return column[index] if isinstance(column, np.ndarray) else column

        return replace(self, **{each.name: taken(getattr(self, each.name)) for each in fields(self)})


@dataclass(frozen=True)
class RowSelection:
    """The rows that meet all of these conditions. The default selects every row."""

    start: int = MIN_TIME
    end: int = MAX_TIME
    version: str | None = None
    ids: Collection[str] | None = None  # as in `Rows.id`

    @property
    def columns(self) -> set[str]:
        return {"ts", "version"} if self.ids is None else {"ts", "version", "id"}

    def matches(self, table: pa.Table) -> Bools:
        times = table["ts"].to_numpy()
        chosen: Bools = (times >= self.start) & (times < self.end)
        if self.version is not None:
            versions, wanted = table["version"].cast(pa.string()), canonical_text(self.version)
            spellings = [name for name in versions.unique().to_pylist() if canonical_text(name) == wanted]
            chosen &= pc.is_in(versions, pa.array(spellings, pa.string())).to_numpy()
        if self.ids is not None:
            chosen &= pc.is_in(table["id"], pa.array(list(self.ids), pa.string())).to_numpy()
        return chosen


class RowSummary(NamedTuple):
    kept: int
    trimmed_until: int | None  # the end of the latest day that lost rows to `rows_disk`


def summarize(days: Collection[tuple[int, DaySummary]]) -> RowSummary:
    trimmed_until = max(((number + 1) * DAY for number, day in days if day.trimmed), default=None)
    return RowSummary(sum(day.kept for _, day in days), trimmed_until)


@dataclass(frozen=True)
class ShardRows:
    """What one shard has of a model's rows at one moment."""

    tables: RowTables
    headers: Sequence[BlockHeader]
    days: Mapping[int, DaySample]
    unsaved: Mapping[Stream, Sequence[pa.Table]] = field(default_factory=dict)

    def first_times(self) -> Iterator[int]:
        yield from (header.first for header in self.headers if header.stream == "predictions")
        yield from (int(table["ts"].to_numpy().min()) for table in self.unsaved.get("predictions", ()))

    def days_in(self, start: int, end: int) -> dict[int, DaySample]:
        return {number: self.days[number] for number in sorted(self.days) if start // DAY <= number <= (end - 1) // DAY}

    def joined(self, start: int, end: int, columns: Collection[str], revised: bool = True) -> Iterator[pa.Table]:
        """Yields each day's kept predictions, with their `inverse_rate` and, if `revised`, their last revisions."""
        midnight = start // DAY * DAY
        log = self._log("predictions", start, end, columns)
        revision_log = self._log("outcomes", midnight, end, columns) if revised else None
        for number, day in self.days_in(start, end).items():
            wanted = {*columns} if any(day.floors) else {*columns} - {"priority"}
            if (table := self._day("predictions", number, start, end, wanted, log)) is None:
                continue
            if start > number * DAY or end < (number + 1) * DAY:
                times = table["ts"].to_numpy()
                table = schema.where(table, (times >= start) & (times < end))
            if any(day.floors):
                priority = table["priority"].to_numpy()
                table = table.append_column("inverse_rate", [inverse_rates(day)[priority]])
                table = schema.where(table, kept_priorities(day)[priority])
            wanted -= {"ts", "priority"}
            if revised and (revisions := self._day("outcomes", number, midnight, end, wanted, revision_log)):
                last = schema.last_positions(table["key"].to_numpy(), revisions["key"].to_numpy())
                positions = pa.array(last, mask=last < 0)
                for name in {*revisions.column_names} - {*schema.SHARED}:
                    table = table.append_column(name, revisions[name].take(positions))
            if len(table):
                yield table

    def _blocks(self, stream: Stream, day: int | None, start: int, end: int, names: Collection[str]) -> list[pa.Table]:
        own = (header for header in self.headers if header.day == day and header.stream == stream)
        return [self.tables.read(header, names) for header in own if header.last >= start and header.first < end]

    def _log(self, stream: Stream, start: int, end: int, columns: Collection[str]) -> pa.Table | None:
        tables = self._blocks(stream, None, start, end, columns)
        if unsaved := self.unsaved.get(stream):
            table = schema.concatenate(unsaved)
            tables.append(encode_text(table.select([name for name in table.column_names if name in columns])))
        return schema.concatenate(tables).combine_chunks() if tables else None

    def _day(
        self, stream: Stream, day: int, start: int, end: int, columns: Collection[str], log: pa.Table | None
    ) -> pa.Table | None:
        tables = self._blocks(stream, day, start, end, columns)
        if log and (is_own := log["ts"].to_numpy() // DAY == day).any():
            tables.append(schema.where(log, is_own))
        return schema.concatenate(tables) if tables else None


def read_rows(
    shards: Sequence[ShardRows],
    settings: ModelSettings,
    start: int,
    end: int,
    names: Collection[str] | None,
    details: bool,
) -> Rows:
    columns = schema.columns_of(settings, names, details)
    tables = [table for shard in shards for table in shard.joined(start, end, columns)]
    found = _Columns(schema.concatenate(tables) if tables else pa.table({}))
    weight = found.numbers("weight", 1.0)

    unrecorded: dict[str, Bools] = {}
    features: dict[str, Floats | pa.DictionaryArray] = {}
    segments, values, value_weights = {}, {}, {}
    for name in settings.segments:
        if (column := schema.segment_column(name)) in columns:
            segments[name], unrecorded[name] = found.text(column), found.nulls(column)
    for name, kind in settings.scalar_features.items():
        if (column := schema.feature_column(name, kind)) in columns:
            features[name] = found.numbers(column, np.nan) if kind == "numeric" else found.text(column)
            unrecorded[name] = found.nulls(column) | unrecorded.get(name, False)
    for name in settings.values:
        expects, value, value_weight = schema.value_columns(name)
        is_expected = found.numbers(expects, False)
        values[name] = np.where(is_expected, found.numbers(value, np.nan), np.nan)
        value_weights[name] = found.weights(value_weight, weight)
        unrecorded[name] = ~is_expected | unrecorded.get(name, False)
    return Rows(
        key=found.numbers("key", np.uint64(0)),
        ts=found.numbers("ts", 0),
        version=found.text("version"),
        unit=found.numbers("unit", np.uint64(0)),
        served=found.numbers("served", 0),
        output=found.output(*settings.ml_task.output_dtype(max(settings.k, default=0))),
        depth=found.numbers("depth", 0),
        label=found.numbers("label", np.nan),
        grades=found.grades(),
        labellable=~found.numbers("unlabellable", False),
        weight=weight,
        label_weight=found.weights("label_weight", weight),
        inverse_rate=found.numbers("inverse_rate", 1.0),
        values=values,
        value_weights=value_weights,
        features=features,
        segments=segments,
        unrecorded={name: marks for name, marks in unrecorded.items() if marks.any()},
        id=found.ids() if details else None,
        arm=found.text("arm") if details else None,
        outcome_ts=found.numbers("outcome_ts", NO_TIME) if details else None,
        sampled=any(any(day.floors) for shard in shards for day in shard.days_in(start, end).values() if day.kept),
    )


def count_rows(shards: Iterable[ShardRows], selection: RowSelection) -> int:
    columns = {"priority", *selection.columns}
    tables = (table for shard in shards for table in shard.joined(selection.start, selection.end, columns, False))
    return sum(int(np.count_nonzero(selection.matches(table))) for table in tables)


class _Columns:
    """Converts the columns of a table that may lack any of them. The arrays that it returns may be read-only."""

    def __init__(self, table: pa.Table) -> None:
        self._columns = dict(zip(table.column_names, table.columns, strict=True))
        self._size = len(table)

    def nulls(self, name: str) -> Bools:
        column = self._columns.get(name)
        if column is None or not column.null_count:
            return np.full(self._size, column is None)
        return np.asarray(column.is_null().to_numpy())

    def numbers(self, name: str, default: Any) -> Array:
        """Returns a column in the type of `default`, which takes the place of nulls."""
        dtype = np.asarray(default).dtype
        if (column := self._columns.get(name)) is None:
            return np.full(self._size, default) if default else np.zeros(self._size, dtype)
        return np.asarray((column.fill_null(default) if column.null_count else column).to_numpy(), dtype)

    def weights(self, name: str, own: Floats) -> Floats:
        return np.where(self.nulls(name), own, self.numbers(name, 1.0)) if name in self._columns else own

    def text(self, name: str) -> pa.DictionaryArray:
        if name not in self._columns:
            return pa.DictionaryArray.from_arrays(np.zeros(self._size, np.int32), pa.array([MISSING]))
        column = self._columns[name].combine_chunks()
        if not column.null_count:
            return column
        texts = pa.concat_arrays([column.dictionary, pa.array([MISSING])]).unique()
        return pa.DictionaryArray.from_arrays(column.indices.fill_null(texts.index(MISSING).as_py()), texts)

    def ids(self) -> pa.Array:
        if "id" not in self._columns:
            return pa.array([], pa.large_string())
        return self._columns["id"].cast(pa.large_string()).combine_chunks()

    def output(self, dtype: str, shape: tuple[int]) -> Array:
        return schema.to_matrix(self._columns["output"], *shape) if self._size else np.empty((0, *shape), dtype)

    def grades(self) -> Grades:
        if "items" not in self._columns:
            return NO_GRADES
        items, grades = self._columns["items"], self._columns["grades"]
        row = np.repeat(np.arange(self._size), pc.list_value_length(items).fill_null(0).to_numpy())
        return Grades(row, pc.list_flatten(items).to_numpy(), pc.list_flatten(grades).to_numpy())


class CommittedRows:
    """A model's rows in all shards, as of the last commit. Any thread may call `read` and `count`."""

    def __init__(self, database: Database, model: str, settings: ModelSettings) -> None:
        self._database = database
        self._model = model
        self.settings = settings

    def read(
        self, start: int = MIN_TIME, end: int = MAX_TIME, fields: Collection[str] | None = None, details: bool = False
    ) -> Rows:
        """Returns the rows whose prediction's timestamp is from `start` up to, but not including, `end`.

        `fields` names the features and segments to read, by default all. A name that is not configured is left out.
        `details` adds the id, the arm and `outcome_ts`. With `rows: off` there are no rows.
        """
        with self._database.reading() as connection:
            return read_rows(self._shards(connection), self.settings, start, end, fields, details)

    @contextmanager
    def snapshot(self) -> Iterator[list[ShardRows]]:
        """Yields the shards, for several calls of `read_rows` that must all see the same commit."""
        with self._database.reading() as connection:
            yield self._shards(connection)

    def count(self, selection: RowSelection) -> int:
        with self._database.reading() as connection:
            return count_rows(self._shards(connection), selection)

    def summary(self) -> RowSummary:
        """Returns how many rows are kept. This uses the writer's connection, so only its thread may call it."""
        if not self.settings.rows.per_day:
            return RowSummary(0, None)
        return summarize(days_of_all_shards(self._database.connection, self._model, DaySummary))

    def _shards(self, connection: Any) -> list[ShardRows]:
        numbers = shards_with_rows(connection, self._model) if self.settings.rows.per_day else []
        shards = [RowTables(connection, number, self._model) for number in numbers]
        return [ShardRows(tables, tables.headers(), tables.days(DaySample)) for tables in shards]
