"""One model's events, from objects to Arrow tables.

Features and segments as columns. An odd value in one is no reason to lose the prediction.
"""

from collections import Counter
from contextlib import suppress
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from monitor.aggregates.bins import LARGEST
from monitor.config.model import DEFAULT_VERSION, ModelSettings
from monitor.config.spelling import CROSS, MISSING, OTHER, crossed_value
from monitor.core.arrays import Array, Bools, Floats, Ints
from monitor.core.times import iso
from monitor.ingest import parse, timestamps
from monitor.ingest.batch import NO_TIME, Events, Records, text_hash
from monitor.ingest.fields import Columns
from monitor.ingest.outcomes import OutcomeFields, read_facts
from monitor.ingest.predictions import PredictionFields

UNREADABLE = np.inf
"""Stands for a numeric feature's value that is no number. One that is missing is NaN."""
_UNDER = ("features", "segments")

ID_SEPARATOR = "\x1f"


def read_categories(columns: Columns, name: str) -> pa.Array:
    return pa.array(columns.read(name, parse.category, _UNDER), pa.string()).fill_null(MISSING)


def read_segment(columns: Columns, name: str) -> pa.Array:
    """A name such as country/device crosses those fields, unless the event has a field with that very name."""
    own = read_categories(columns, name)
    if CROSS not in name or columns.mapping.is_moved(name):
        return own
    rows = list(zip(*(read_categories(columns, part).to_pylist() for part in name.split(CROSS)), strict=True))
    joined = {parts: crossed_value(parts) for parts in set(rows)}
    joined = {parts: text if len(text) <= parse.MAX_NAME_LENGTH else OTHER for parts, text in joined.items()}
    crossed = pa.array(map(joined.__getitem__, rows), pa.string())
    return pc.if_else(pa.array(columns.has(name, _UNDER), pa.bool_()), own, crossed)


def read_numbers(columns: Columns, names: list[str]) -> Floats:
    """A row for each name. Where every event has them all as numbers, each event is visited once."""
    with suppress(KeyError, ValueError, TypeError, OverflowError):
        numbers = _limited(np.fromiter(columns.interleaved(names, _UNDER), np.float64, len(columns) * len(names)))
        return numbers.reshape(len(columns), len(names)).T.copy()
    return np.array([_column(columns.raw(name, _UNDER)) for name in names])


def _column(values: list[Any]) -> Floats:
    with suppress(ValueError, TypeError, OverflowError):
        return _limited(np.fromiter(values, np.float64, len(values)))
    return np.array([_number(value) for value in values], np.float64)


def _limited(numbers: Floats) -> Floats:
    numbers[np.isinf(numbers)] = np.nan
    return numbers.clip(-LARGEST, LARGEST, out=numbers)


def _number(value: Any) -> float | None:
    with suppress(ValueError, TypeError, OverflowError):
        number = float(value)
        return None if np.isinf(number) else min(max(number, -LARGEST), LARGEST)
    try:
        return None if value is None else parse.number(value)
    except ValueError:
        return UNREADABLE


class ModelDecoder:
    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self._read_class = parse.class_reader(settings.classes, settings.ml_task.has_positive_class)

    def decode(self, columns: Columns, records: Records, rows: Ints, latest: int) -> Events:
        """Decodes those `rows` of the records. Leaves out the events that it notes in `columns.problems`."""
        places, is_history = records.positions[rows], records.is_history
        arrivals = None if records.arrivals is None else records.arrivals[rows]
        read_at = None if records.read_at is None else records.read_at[rows]
        kind = columns.mapping.kind
        carried = kind == "prediction"
        ids = read_ids(columns)
        ts = _times(columns, "ts", latest)
        outcome_ts = _times(columns, "outcome_ts", latest)
        outcome_ts = np.where(outcome_ts == NO_TIME, ts, outcome_ts)
        facts = read_facts(columns, self.settings, self._read_class, carried)

        # A row of a file that needs no join needs no id.
        nameless = [] if all(ids) else [row for row, found in enumerate(ids) if found is None]
        whole = carried and arrivals is None and nameless
        needless = self._has_its_outcome(columns) if whole else np.zeros(len(columns), bool)
        for row in nameless:
            if not needless[row]:
                columns.reject(row, "missing_id", f"the {kind} has no {columns.describe('id')}")
            ids[row] = f"{ID_SEPARATOR}{places[row]}"
        keys = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, map(str.encode, cast(list[str], ids)))), "<u8")
        shared = {"hi": keys[::2], "lo": keys[1::2], "place": places}

        if not carried:
            shared |= _timed(outcome_ts, arrivals, read_at, is_history) | {"event_id": _hashes(columns, "event_id")}
            return Events(facts=_fact_table(facts, shared, _kept(columns), carried))

        versions = _names(columns, "version").fill_null(DEFAULT_VERSION)
        outputs = self.settings.ml_task.decode(PredictionFields(columns, self.settings, versions, self._read_class))
        table: dict[str, Any] = shared | _timed(ts, arrivals, read_at)
        table["version"], table["arm"] = versions, pc.coalesce(_names(columns, "arm"), versions)
        table["unit"] = _hashes(columns, "unit")
        table["served"] = outputs.served.astype(np.int16)
        table["output"] = pa.FixedSizeListArray.from_arrays(outputs.output.ravel(), outputs.output.shape[1])
        for at, name in enumerate(self.settings.segments):
            table[f"segment_{at}"] = read_segment(columns, name)
        numeric = [name for name, of_kind in self.settings.features.items() if of_kind == "numeric"]
        numbers = read_numbers(columns, numeric).reshape(len(numeric), len(columns))
        for at, name in enumerate(self.settings.features):
            table[f"feature_{at}"] = numbers[numeric.index(name)] if name in numeric else read_categories(columns, name)
        warned = outputs.data_warnings | {"unreadable_features": np.any(numbers == UNREADABLE, axis=0)}
        kept = _kept(columns)
        shared |= _timed(outcome_ts, arrivals, read_at, is_history) | {"event_id": np.zeros(len(columns), np.uint64)}
        predictions = pa.table(table) if kept.all() else pa.table(table).filter(kept) if kept.any() else None
        return Events(
            predictions,
            _fact_table(facts, shared, kept, carried),
            +Counter({kind: int(np.count_nonzero(rows & kept)) for kind, rows in warned.items()}),
        )

    def _has_its_outcome(self, columns: Columns) -> Bools:
        if not self.settings.expects_outcomes:
            return np.ones(len(columns), bool)
        names = ("label", "relevance", *self.settings.values)
        return np.asarray(np.any([columns.has(name, ("values",)) for name in names], axis=0))


def read_ids(columns: Columns) -> list[str | None]:
    parts = [
        columns.parsed(columns.at_path(path), parse.optional_id, "bad_id", path) for path in columns.mapping.paths("id")
    ]
    if len(parts) < 2:
        own: list[str | None] = parts[0] if parts else [None] * len(columns)
        if columns.mapping.source.format == "plain":
            return own
        return columns.parsed(columns.with_defaults("id", own), parse.optional_id, "bad_id", "the envelope's id")
    return [None if None in row else ID_SEPARATOR.join(row) for row in zip(*parts, strict=True)]


def _names(columns: Columns, field: str) -> pa.Array:
    if columns.lacks(field):
        return pa.nulls(len(columns), pa.string())
    return pa.array(columns.read(field, parse.version), pa.string())


def _hashes(columns: Columns, name: str) -> Array:
    """Of a field that holds an id; 0 where it is absent."""
    if columns.lacks(name):
        return np.zeros(len(columns), np.uint64)
    return np.array([text_hash(found) if found else 0 for found in columns.read(name, parse.optional_id)], np.uint64)


def _times(columns: Columns, name: str, latest: int) -> Ints:
    if columns.lacks(name):
        return np.full(len(columns), NO_TIME)
    times = timestamps.parse_column(columns.raw(name), columns.mapping.time)
    if times is None:
        read = columns.read(name, timestamps.reader(columns.mapping.time))
        times = np.array([NO_TIME if found is None else found for found in read], np.int64)
    for row in np.flatnonzero(times > latest).tolist():
        detail = f"{columns.describe(name)}: {iso(int(times[row]))} is more than an hour ahead of the daemon's clock"
        columns.reject(row, "future_ts", detail)
    return times


def _timed(ts: Ints, arrivals: Ints | None, read_at: Ints | None, stays_untimed: bool = False) -> dict[str, Ints]:
    """An outcome that stays untimed is never late, gives way to any with a time, and is the same when sent again.

    A Kafka record's time may be the event's own, so the event was received when it was read. On a backlog, the best
    guess is the later of its `ts` and its record's time.
    """
    no_lag = np.zeros(len(ts), np.int64)
    if arrivals is None:
        return {"ts": ts, "arrival": ts, "lag": no_lag}
    lag = no_lag if read_at is None else np.where(read_at == NO_TIME, np.maximum(ts, arrivals), read_at) - arrivals
    return {"ts": ts if stays_untimed else np.where(ts == NO_TIME, arrivals, ts), "arrival": arrivals, "lag": lag}


def _kept(columns: Columns) -> Bools:
    kept = np.ones(len(columns), bool)
    kept[list(columns.problems)] = False
    return kept


def _fact_table(facts: OutcomeFields, by_event: dict[str, Array], kept: Bools, carried: bool) -> pa.Table | None:
    chosen = kept[facts.row]
    row, slot, value = facts.row[chosen], facts.slot[chosen], facts.value[chosen]
    if not len(row):
        return None
    own = {"slot": slot, "value": value, "first": np.diff(row, prepend=-1) > 0, "carried": np.full(len(row), carried)}
    return pa.table({name: column[row] for name, column in by_event.items()} | own)
