"""Names the stored columns of the rows. The names are part of the stored format.

Rows are stored as two streams, which a reader joins by `key`:

- `predictions` has one entry for each kept prediction, which never changes.
- `outcomes` has *revisions*. A revision is all that is in effect for one prediction after a change, and the last
  revision of a key counts. Its `ts` is the start of its prediction's day.

A block lacks the columns that the model did not have when the block was written. Those read as null.
"""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Bools, Ints
from monitor.join.records import id_hashes, mix

SHARED = ("key", "ts", "priority")
"""The columns of both streams. `sampling` explains `priority`."""
OF_PREDICTIONS = ("version", "unit", "served", "output", "depth", "weight", "unlabellable")
OF_OUTCOMES = ("label", "label_weight", "items", "grades")
DETAIL_COLUMNS = ("id", "arm", "outcome_ts")
"""The columns that no metric needs."""
_BASE_ROW_BYTES = 56
"""The id, the key in both streams, the times and the label, after compression."""


def feature_column(name: str, kind: str) -> str:
    return f"{kind} feature:{name}"


def segment_column(name: str) -> str:
    return f"segment:{name}"


def value_columns(name: str) -> tuple[str, str, str]:
    """Returns the columns of a business value: a mark on the predictions that expect it, the number and its weight."""
    return f"expects:{name}", f"value:{name}", f"value weight:{name}"


def columns_of(settings: ModelSettings, fields: Collection[str] | None = None, details: bool = True) -> set[str]:
    """Returns the columns of both streams that these settings allow. `fields` limits the features and segments."""
    inputs = [(name, feature_column(name, kind)) for name, kind in settings.scalar_features.items()]
    inputs += [(name, segment_column(name)) for name in settings.segments]
    return {
        *(*SHARED, *OF_PREDICTIONS, *OF_OUTCOMES, *(DETAIL_COLUMNS if details else ())),
        *(column for name, column in inputs if fields is None or name in fields),
        *(column for name in settings.values for column in value_columns(name)),
    }


def row_size(settings: ModelSettings) -> int:
    """Estimates the stored bytes of a row with its outcome, if ids are UUIDs and numbers do not compress."""
    numbers = settings.ml_task.output_dtype(max(settings.k, default=0))[1][0] + len(settings.values)
    numbers += sum(kind == "numeric" for kind in settings.features.values())
    return _BASE_ROW_BYTES + 8 * numbers + len(settings.scalar_features) + len(settings.segments)


def row_keys(predictions: Array) -> Array:
    """Returns a hash of each record's id, version and timestamp. An id that the join has forgotten can come again."""
    return mix(mix(mix(id_hashes(predictions)) ^ predictions["version_hash"]) ^ predictions["ts"].view(np.uint64))


def concatenate(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenates tables of one stream. A ranking's shorter outputs are padded with zeros."""
    if len(tables) == 1:
        return tables[0]
    widths = {table["output"].type.list_size for table in tables if "output" in table.column_names}
    if len(widths) > 1:
        outputs = [to_lists(to_matrix(table["output"], max(widths))) for table in tables]
        tables = [
            table.drop_columns("output").append_column("output", output)
            for table, output in zip(tables, outputs, strict=True)
        ]
    return pa.concat_tables(tables, promote_options="default")


def to_lists(matrix: Array) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(np.ascontiguousarray(matrix).ravel(), matrix.shape[1])


def to_matrix(lists: pa.ChunkedArray, min_width: int) -> Array:
    matrix: Array = pc.list_flatten(lists).to_numpy().reshape(len(lists), lists.type.list_size)
    return matrix if matrix.shape[1] >= min_width else np.pad(matrix, ((0, 0), (0, min_width - matrix.shape[1])))


def where(table: pa.Table, chosen: Bools) -> pa.Table:
    return table if chosen.all() else table.filter(chosen)


def last_positions(wanted: Array, among: Array) -> Ints:
    """Returns where each wanted hash last occurs in `among`, or -1.

    Each round puts `among` into a table by the hashes' first bits, where the last entry for a slot stays. The few
    hashes that lost their slot to another go into the next round, scrambled. That is several times faster than sorting.
    """
    found = np.full(len(wanted), -1)
    open_rows, positions = np.arange(len(wanted)), np.arange(len(among))
    while len(wanted) and len(among):
        bits = len(among).bit_length() + 1
        table, shift = np.zeros(1 << bits, np.int32), np.uint64(64 - bits)
        slots = (among >> shift).view(np.int64)
        table[slots] = np.arange(len(among), dtype=np.int32)
        candidate = table.take((wanted >> shift).view(np.int64))
        found[open_rows] = positions.take(candidate)
        missed = np.flatnonzero(among.take(candidate) != wanted)
        lost = np.flatnonzero(among.take(table.take(slots)) != among)
        wanted, open_rows, among, positions = mix(wanted[missed]), open_rows[missed], mix(among[lost]), positions[lost]
    found[open_rows] = -1
    return found


def first_positions(wanted: Array, among: Array) -> Ints:
    """Returns where each wanted hash first occurs in `among`, or -1."""
    from_end = last_positions(wanted, among[::-1].copy())
    return np.where(from_end < 0, -1, len(among) - 1 - from_end)
