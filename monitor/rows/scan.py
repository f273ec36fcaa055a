"""Reads the rows of one query a few days at a time, so that its memory does not grow with the period.

A scan fills in the outcomes that are absent from mature rows, and applies the query's conditions. A query that would
take too much memory is refused before any row is read, and one that takes too long is stopped.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from time import monotonic

import numpy as np

from monitor.config.limits import Basis
from monitor.config.model import ModelSettings
from monitor.core.arrays import Bools
from monitor.core.errors import UserError
from monitor.core.times import DAY, MAX_TIME, MIN_TIME, iso
from monitor.ingest.parse import short_repr
from monitor.rows.custom_metrics import input_names
from monitor.rows.fields import Field, fields_of
from monitor.rows.filters import Condition, parse_condition, version_condition
from monitor.rows.reader import Rows, ShardRows, read_rows

MAX_ROWS = 20_000_000
MAX_SECONDS = 30
MAX_BYTES_A_DAY = 512 << 20
"""A day is read in one piece, which takes about twice this much memory at its peak."""
CHUNK_BYTES = 32 << 20
"""Smaller days are read together, up to this size."""
MAX_CACHED_BYTES = 384 << 20
"""A scan up to this size is read only once, however often it is gone through."""
_FIXED_COLUMNS, _DETAIL_COLUMNS = 11, 6
"""The size of a row without its output, fields and values, and the size of its details, in numbers of 8 bytes."""


@dataclass(frozen=True)
class RowQuery:
    """Chooses rows by their prediction's timestamp, their version, and conditions that must all hold."""

    start: int | None = None
    end: int | None = None
    version: str | None = None
    where: Sequence[str] = ()


class Deadline:
    """The time that one request may take, from now."""

    def __init__(self) -> None:
        self._end = monotonic() + MAX_SECONDS

    def check(self) -> None:
        if monotonic() > self._end:
            raise UserError(f"The query was stopped after {MAX_SECONDS} s. Shorten the period with `from` and `to`.")


@dataclass(frozen=True)
class RowSource:
    """One model's rows at one commit."""

    shards: Sequence[ShardRows]
    settings: ModelSettings
    mature_until: int | None
    deadline: Deadline


class Scan:
    """Yields chunks of a period's rows in order of time, each with a mark on the rows that match the query.

    Every pass yields the same rows in the same order. `wanted` has the fields that the caller reads, and None means all
    fields with the details. The attributes that describe the rows are known after the first pass.
    """

    def __init__(
        self, source: RowSource, query: RowQuery, wanted: Sequence[Field] | None = (), cache: bool = False
    ) -> None:
        self._source, self._query, settings = source, query, source.settings
        fields = fields_of(settings)
        self._conditions: list[Condition] = [parse_condition(text, fields) for text in query.where]
        if query.version is not None:
            self._conditions.append(version_condition(query.version))
        used = [*(fields.values() if wanted is None else wanted), *(each.field for each in self._conditions)]
        self._names = {field.stored for field in used if field.stored}
        self._names |= input_names(settings.ml_task)
        if wanted is None:
            self._names |= {*settings.scalar_features, *settings.segments}
        self._details = wanted is None or any(field.needs_details for field in used)
        _, (outputs,) = settings.ml_task.output_dtype(max(settings.k, default=0))
        columns = _FIXED_COLUMNS + _DETAIL_COLUMNS * self._details + outputs + 2 * len(settings.values)
        self._periods, size = self._plan(8 * (columns + len(self._names)))
        self._cache: list[tuple[Rows, Bools]] | None = [] if cache and size <= MAX_CACHED_BYTES else None
        self._is_read = False
        self._met = Counter[str]()
        self._unrecorded = Counter[str]()
        self._last = MIN_TIME
        self.matched = 0
        self.sampled = False
        self.since = min((time for shard in source.shards for time in shard.first_times()), default=None)

    def __iter__(self) -> Iterator[tuple[Rows, Bools]]:
        if self._is_read and self._cache is not None:
            yield from self._cache
            return
        source = self._source
        for start, end in self._periods:
            source.deadline.check()
            rows = read_rows(source.shards, source.settings, start, end, self._names, self._details)
            if not len(rows):
                continue
            rows = with_absent_outcomes(rows, source.settings, source.mature_until)
            chosen = self._choose(rows)
            if self._cache is not None:
                self._cache.append((rows, chosen))
            yield rows, chosen
        self._is_read = True

    @property
    def basis(self) -> Basis:
        """Whether every matching row is mature."""
        mature_until = self._source.mature_until
        return "mature" if mature_until is not None and self._last < mature_until else "provisional"

    @property
    def notes(self) -> list[str]:
        """Explains why some rows that the user may expect are missing."""
        if not self._source.settings.rows.per_day:
            return ["The model keeps no rows: `rows` is off, or the daemon is open to the network with no `token`."]
        notes = []
        if self.since is not None and self._query.start is not None and self._query.start < self.since // DAY * DAY:
            notes.append(f"The oldest row that is kept is from {iso(self.since)}. `rows.keep` limits the age of rows.")
        notes += [f"No row of the period has {short_repr(text)}." for text, rows in self._met.items() if not rows]
        for name, rows in self._unrecorded.items():
            notes.append(f"{rows:,} rows are left out, since they are from before {short_repr(name)} was configured.")
        return notes

    def _choose(self, rows: Rows) -> Bools:
        chosen = np.ones(len(rows), bool)
        for condition in self._conditions:
            matches = condition.matches(rows)
            chosen &= matches
            if not self._is_read:
                self._met[condition.text] += int(np.count_nonzero(matches))
        if not self._is_read:
            for field in {each.field for each in self._conditions if not each.wants_unrecorded}:
                if (marks := field.unrecorded(rows)) is not None:
                    self._unrecorded[field.name] += int(np.count_nonzero(marks))
            self.matched += int(np.count_nonzero(chosen))
            self.sampled |= rows.sampled
            self._last = int(rows.ts.max(where=chosen, initial=self._last))
        return chosen

    def _plan(self, row_bytes: int) -> tuple[list[tuple[int, int]], int]:
        """Divides the period into runs of days, and estimates the bytes of all. Raises UserError past a limit."""
        start = MIN_TIME if self._query.start is None else self._query.start
        end = MAX_TIME if self._query.end is None else self._query.end
        by_day = _rows_by_day(self._source.shards, start, end)
        remedy = "Shorten the period with `from` and `to`."
        if by_day.total() > MAX_ROWS:
            raise UserError(
                f"The period has about {by_day.total():,} rows, and a query reads at most {MAX_ROWS:,}. {remedy}"
            )
        periods: list[tuple[int, int]] = []
        filled = CHUNK_BYTES
        for day, rows in sorted(by_day.items()):
            if (size := rows * row_bytes) > MAX_BYTES_A_DAY:
                limit = f"at most {MAX_BYTES_A_DAY >> 20} MiB of a day"
                raise UserError(
                    f"{iso(day * DAY)[:10]} has {size >> 20:,} MiB of rows; a query reads {limit}. {remedy}"
                )
            first = max(day * DAY, start)
            if filled + size < CHUNK_BYTES:
                first, filled = periods.pop()[0], filled + size
            else:
                filled = size
            periods.append((first, min((day + 1) * DAY, end)))
        return periods, by_day.total() * row_bytes


def _rows_by_day(shards: Sequence[ShardRows], start: int, end: int) -> Counter[int]:
    """Returns at most how many rows of each day a read of the period would load."""
    by_day = Counter[int]()
    for shard in shards:
        blocks = Counter[int | None]({None: sum(map(len, shard.unsaved.get("predictions", ())))})
        for header in shard.headers:
            if header.stream == "predictions" and header.last >= start and header.first < end:
                blocks[header.day] += header.rows
        for number, day in shard.days_in(start, end).items():
            by_day[number] += min(day.kept, blocks[number] + blocks[None])
    return +by_day


def with_absent_outcomes(rows: Rows, settings: ModelSettings, mature_until: int | None) -> Rows:
    """Takes a mature row's missing label as negative, and its missing value as 0, where the settings say so."""
    if mature_until is None:
        return rows
    is_mature, label, values = rows.ts < mature_until, rows.label, dict(rows.values)
    if settings.labels.absent == "negative":
        label = np.where(is_mature & rows.labellable & np.isnan(label), 0, label)
    for name, value in settings.values.items():
        if value.zero_if_absent:
            is_expected = ~rows.unrecorded[name] if name in rows.unrecorded else True
            values[name] = np.where(is_mature & is_expected & np.isnan(values[name]), 0, values[name])
    return replace(rows, label=label, values=values)
