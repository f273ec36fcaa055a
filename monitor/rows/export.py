"""Answers `GET /v1/rows`: picks the first matching rows in some order, and writes them as JSON, CSV or Parquet.

A row is written as a prediction with its outcome inline, under the fields' usual names, so `replay` can read it. In a
file, each feature, segment and business value is a column. It gets the prefix `features.` or `values.` only if its name
is taken.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from monitor.config.fields import EVENT_FIELDS
from monitor.config.model import ModelSettings
from monitor.config.spelling import MISSING
from monitor.core.arrays import Array, Floats, Ints
from monitor.core.errors import UserError
from monitor.core.times import iso
from monitor.ingest.batch import NO_TIME
from monitor.ingest.files.exported import PREDICTION_WEIGHT, ROW_WEIGHT, UNLABELLABLE, escape, value_weight_column
from monitor.rows.fields import class_names, hash_text, losses
from monitor.rows.reader import Rows, read_rows
from monitor.rows.scan import RowQuery, RowSource, Scan
from monitor.tasks.ranking import NO_ITEM

Order = Literal["ts", "loss"]
Format = Literal["json", "csv", "parquet"]

DEFAULT_JSON_ROWS = 1000
MAX_VALUES: dict[Format, int] = {"json": 3_000_000, "csv": 30_000_000, "parquet": 30_000_000}
"""The most rows times columns in one answer."""
BATCH_SIZE = 50_000
_OWN_COLUMNS = 10
_TAKEN = {*EVENT_FIELDS, ROW_WEIGHT, PREDICTION_WEIGHT, UNLABELLABLE, "loss", "features", "segments", "values"}
_TAKEN_PREFIXES = ("proba_", "features.", "segments.", "values.", "weights.")
_TIMESTAMP = pa.timestamp("us", "UTC")
_MAY_NEED_ESCAPE = r"^[^0-9A-Za-z\[{]|[^!-~]$"


@dataclass(frozen=True)
class Export:
    """Some rows in order. Every input's column has the prefix `features.`, and every value's has `values.`."""

    settings: ModelSettings
    table: pa.Table
    scan: Scan

    def as_json(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{} for _ in range(len(self.table))]
        for name in self.table.column_names:
            parent, _, own = name.partition(".")
            for row, value in zip(rows, _for_json(self.table[name]), strict=True):
                if name.startswith("proba_"):
                    row.setdefault("probabilities", []).append(value)
                elif parent in ("features", "values"):
                    row.setdefault(parent, {})[own] = value
                else:
                    row[name] = msgspec.json.decode(value) if value and name in ("items", "relevance") else value
        for row in rows:
            row.setdefault("features", {})
            if row.get("probabilities") and row["probabilities"][0] is None:
                row["probabilities"] = None
        return rows

    def as_parquet(self) -> bytes:
        sink = pa.BufferOutputStream()
        pq.write_table(self.table.rename_columns(self._file_names()), sink, compression="zstd")
        return bytes(sink.getvalue())

    def as_csv(self) -> bytes:
        """Writes UTF-8 with every text quoted. A text that a spreadsheet would run as a formula is escaped."""
        table = pa.table([*map(_for_csv, self.table.columns)], [*map(escape, self._file_names())])
        sink = pa.BufferOutputStream()
        pyarrow.csv.write_csv(table, sink)
        return bytes(sink.getvalue())

    def _file_names(self) -> list[str]:
        names, taken = [], {*_TAKEN, *self.settings.ml_task.output_fields}
        for name in self.table.column_names:
            parent, _, own = name.partition(".")
            is_shared = parent == "features" and own in self.settings.values
            is_free = not (own in taken or own.startswith(_TAKEN_PREFIXES) or is_shared)
            names.append(own if parent in ("features", "values") and is_free else name)
        return names


def export_rows(
    model: str, source: RowSource, query: RowQuery, order: Order = "ts", limit: int | None = None, to: Format = "json"
) -> Export:
    """Returns the oldest or the worst matching rows. Raises UserError for a bad query, or for too large an answer.

    Without a `limit`, JSON has DEFAULT_JSON_ROWS, and a file has all the rows.
    """
    settings = source.settings
    if order == "loss" and not settings.ml_task.has_labels:
        raise UserError(f"order: {model} has no `task`, so its rows have no loss.")
    limit = DEFAULT_JSON_ROWS if limit is None and to == "json" else limit
    no_rows = read_rows([], settings, 0, 0, None, details=True)
    tables = [_table(model, settings, no_rows)]
    width = (
        _OWN_COLUMNS + no_rows.output.shape[1] + len({*settings.features, *settings.segments}) + len(settings.values)
    )
    most, scan = MAX_VALUES[to] // width, Scan(source, query, wanted=None)
    keys: list[Array] = [np.empty(0, np.uint64), np.empty(0, np.int64), np.empty(0)]
    for rows, chosen in scan:
        if min(scan.matched, limit or scan.matched) > most:
            files = "" if to != "json" else ", or ask for CSV or Parquet"
            remedy = f"Shorten the period with `from` and `to`, or set `limit`{files}"
            raise UserError(f"More than {most:,} rows match, which is the maximum per request. {remedy}.")
        if order == "ts" and len(keys[0]) == limit:
            continue  # The later chunks are only counted.
        rank = -np.nan_to_num(losses(settings, rows), nan=-np.inf) if order == "loss" else np.zeros(len(rows))
        at = np.flatnonzero(chosen)
        at = at[_first([rows.key[at], rows.ts[at], rank[at]], limit, order)]
        for start in range(0, len(at), BATCH_SIZE):
            source.deadline.check()
            tables.append(_table(model, settings, rows.take(at[start : start + BATCH_SIZE])))
        keys = [np.append(old, new[at]) for old, new in zip(keys, (rows.key, rows.ts, rank), strict=True)]
        if order == "loss" or (limit and len(keys[0]) > limit):
            first = _first(keys, limit, order)
            tables, keys = [pa.concat_tables(tables).take(first)], [each[first] for each in keys]
    table = pa.concat_tables(tables)
    optional = ["unit", "arm", UNLABELLABLE, PREDICTION_WEIGHT, *map(value_weight_column, settings.values)]
    return Export(settings, table.drop_columns([n for n in optional if table[n].null_count == len(table)]), scan)


def _first(keys: list[Array], limit: int | None, order: Order) -> Ints:
    """Returns the positions of the first rows, in order. `keys` has each row's hash, time and negated loss."""
    leading, at = keys[2 if order == "loss" else 1], np.arange(len(keys[0]))
    if limit and limit < len(at):
        at = np.flatnonzero(leading <= np.partition(leading, limit - 1)[limit - 1])
    first: Ints = at[np.lexsort([each[at] for each in keys])][:limit]
    return first


def _table(model: str, settings: ModelSettings, rows: Rows) -> pa.Table:
    assert rows.arm is not None
    assert rows.outcome_ts is not None
    version, arm = rows.version.cast(pa.string()), rows.arm.cast(pa.string())
    weight = np.where(np.isnan(rows.label), rows.weight, rows.label_weight)

    def if_different(own: Floats) -> pa.Array:
        return pa.array(own * rows.inverse_rate, mask=own == weight)

    # The time comes first, since a CSV reader drops a last row whose first cell is a word such as "total".
    columns = {
        "ts": pa.array(rows.ts, _TIMESTAMP),
        "id": rows.id,
        "model": pa.repeat(model, len(rows)),
        "version": version,
        "arm": pc.if_else(pc.equal(arm, version), None, arm),
        "unit": _hashes(rows.unit),
        **dict(_outputs_and_labels(settings, rows)),
        "outcome_ts": pa.array(rows.outcome_ts, _TIMESTAMP, mask=rows.outcome_ts == NO_TIME),
        UNLABELLABLE: pa.array(~rows.labellable, mask=rows.labellable),
        ROW_WEIGHT: weight * rows.inverse_rate,
        PREDICTION_WEIGHT: if_different(rows.weight),
    }
    for name, column in (rows.features | rows.segments).items():
        columns[f"features.{name}"] = _numbers(column) if isinstance(column, np.ndarray) else _texts(column)
    for name, values in rows.values.items():
        columns[f"values.{name}"] = _numbers(values)
        columns[value_weight_column(name)] = if_different(np.where(np.isnan(values), weight, rows.value_weights[name]))
    return pa.table(columns)


def _outputs_and_labels(settings: ModelSettings, rows: Rows) -> Iterator[tuple[str, pa.Array]]:
    task, classes = settings.ml_task, settings.classes
    if task.has_graded_items:
        yield from _lists_and_grades(rows)
    elif task.has_numeric_labels:
        yield "prediction", _numbers(rows.output[:, 0])
        yield from ((name, _numbers(read(rows.output))) for name, read in task.named_outputs.items())
        yield "label", _numbers(rows.label)
    elif task.output_kind == "categorical":
        yield from ((f"proba_{name}", _numbers(rows.output[:, at])) for at, name in enumerate(classes))
    else:
        yield "score", _numbers(rows.output[:, 0])
    if classes:
        are_indexes = classes == tuple(map(str, range(len(classes))))
        for name, indexes in {"prediction": rows.served.astype(np.float64), "label": rows.label}.items():
            yield name, _numbers(indexes).cast(pa.int64()) if are_indexes else _texts(class_names(classes, indexes))
    if task.has_labels:
        yield "loss", _numbers(losses(settings, rows))


def _lists_and_grades(rows: Rows) -> Iterator[tuple[str, pa.Array]]:
    """Writes a ranking's items and grades as JSON. A place that held a repeated item gets the first item again."""
    lists = []
    for items in rows.output.tolist():
        while items and items[-1] == NO_ITEM:
            items.pop()
        lists.append(msgspec.json.encode([hash_text(items[0] if item == NO_ITEM else item) for item in items]))
    yield "items", pa.array(lists, pa.string())
    grades: list[dict[str, float]] = [{} for _ in lists]
    for row, item, grade in zip(*(each.tolist() for each in rows.grades), strict=True):
        grades[row][hash_text(item)] = grade
    yield "relevance", pa.array([*map(msgspec.json.encode, grades)], pa.string(), mask=np.isnan(rows.label))


def _numbers(numbers: Floats) -> pa.Array:
    return pa.array(np.ascontiguousarray(numbers), mask=~np.isfinite(numbers))


def _texts(column: pa.DictionaryArray) -> pa.Array:
    return pc.if_else(pc.equal(column.dictionary, MISSING), None, column.dictionary).take(column.indices)


def _hashes(hashes: Array) -> pa.Array:
    distinct, at = np.unique(hashes, return_inverse=True)
    return pa.array([hash_text(each) if each else None for each in distinct.tolist()], pa.string()).take(at)


def _for_json(column: pa.ChunkedArray) -> list[Any]:
    if column.type == _TIMESTAMP:
        return [None if time is None else iso(time) for time in column.cast(pa.int64()).to_pylist()]
    return list(column.to_pylist())


def _for_csv(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type == _TIMESTAMP:
        return pc.replace_substring(column.cast(pa.string()), " ", "T")
    if column.type not in (pa.string(), pa.large_string()):
        return column
    column = column.combine_chunks()
    is_doubtful = pc.match_substring_regex(column, _MAY_NEED_ESCAPE).fill_null(False)
    escaped = pa.array([*map(escape, column.filter(is_doubtful).to_pylist())], column.type)
    return pc.replace_with_mask(column, is_doubtful, escaped)
