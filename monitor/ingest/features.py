"""Reads the features and segments of a batch of predictions, for `tables.ModelDecoder`. vectors.py reads embeddings.

A bad value never rejects its prediction. A bad number becomes UNREADABLE, and a bad category becomes `__other__`.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monitor.aggregates.bins import MAX_MAGNITUDE
from monitor.config.spelling import CROSS, MISSING, OTHER, crossed_value
from monitor.core.arrays import Floats
from monitor.ingest import parse
from monitor.ingest.columns import Columns
from monitor.ingest.fields import INPUT_PARENTS
from monitor.ingest.usual import NUMBER_TYPES, set_aside

UNREADABLE = np.inf
"""Marks a numeric feature's value that is not a number. A missing value is NaN."""


def read_categories(columns: Columns, name: str) -> pa.Array:
    texts = pa.array(columns.read(name, parse.category, INPUT_PARENTS), pa.string())
    return texts.fill_null(MISSING) if texts.null_count else texts


def read_segment(columns: Columns, name: str) -> pa.Array:
    """Read a segment.

    A name such as country/device crosses the fields country and device. If an event has a field with the whole name,
    that field is read instead.
    """
    own = read_categories(columns, name)
    if CROSS not in name or columns.mapping.is_remapped(name):
        return own
    rows = list(zip(*(read_categories(columns, part).to_pylist() for part in name.split(CROSS)), strict=True))
    joined = {parts: crossed_value(parts) for parts in set(rows)}
    joined = {parts: text if len(text) <= parse.MAX_NAME_LENGTH else OTHER for parts, text in joined.items()}
    crossed = pa.array(map(joined.__getitem__, rows), pa.string())
    return pc.if_else(pa.array(columns.has(name, INPUT_PARENTS), pa.bool_()), own, crossed)


def read_numeric_features(columns: Columns, names: list[str]) -> Floats:
    """Return a matrix with a row for each feature. The fast path needs every feature as a number in every event."""
    with suppress(KeyError, ValueError, TypeError, OverflowError):
        numbers = _clip_features(
            np.fromiter(columns.interleaved(names, INPUT_PARENTS), np.float64, len(columns) * len(names))
        )
        return numbers.reshape(len(columns), len(names)).T.copy()
    return np.array([_feature_column(columns.raw(name, INPUT_PARENTS)) for name in names])


def _feature_column(values: list[Any]) -> Floats:
    with suppress(ValueError, TypeError, OverflowError):
        return _clip_features(np.fromiter(values, np.float64, len(values)))
    usual, odd_rows = set_aside(values, NUMBER_TYPES)
    try:
        numbers = _clip_features(np.fromiter(usual, np.float64, len(usual)))
    except OverflowError:
        numbers, odd_rows = np.empty(len(values)), list(range(len(values)))
    numbers[odd_rows] = np.array([_feature_value(values[row]) for row in odd_rows], np.float64)
    return numbers


def _clip_features(numbers: Floats) -> Floats:
    """Treat infinities as missing, and clip other values to the range that can be aggregated, in place."""
    numbers[np.isinf(numbers)] = np.nan
    return numbers.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE, out=numbers)


def _feature_value(value: Any) -> float | None:
    with suppress(ValueError, TypeError, OverflowError):
        number = float(value)
        return None if math.isinf(number) else min(max(number, -MAX_MAGNITUDE), MAX_MAGNITUDE)
    try:
        return None if value is None else parse.number(value)
    except ValueError:
        return UNREADABLE
