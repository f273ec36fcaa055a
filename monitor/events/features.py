"""Features and segments as columns. An odd value in one is no reason to lose the prediction."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monitor.arrays import Floats
from monitor.config.spelling import CROSS, MISSING, OTHER, crossed_value
from monitor.events import parse
from monitor.events.fields import Columns
from monitor.metrics.bins import LARGEST

UNREADABLE = np.inf
"""Stands for a numeric feature's value that is no number. One that is missing is NaN."""
_UNDER = ("features", "segments")


def read_categories(columns: Columns, name: str) -> pa.Array:
    return pa.array(columns.read(name, parse.category, _UNDER), pa.string()).fill_null(MISSING)


def read_segment(columns: Columns, name: str) -> pa.Array:
    """A name such as country/device crosses those fields, unless the event has a field with that very name."""
    own = read_categories(columns, name)
    if CROSS not in name or columns.layout.is_moved(name):
        return own
    rows = list(zip(*(read_categories(columns, part).to_pylist() for part in name.split(CROSS)), strict=True))
    joined = {parts: crossed_value(parts) for parts in set(rows)}
    joined = {parts: text if len(text) <= parse.LONGEST_NAME else OTHER for parts, text in joined.items()}
    crossed = pa.array(map(joined.__getitem__, rows), pa.string())
    return pc.if_else(pa.array(columns.has(name, _UNDER), pa.bool_()), own, crossed)


def read_numbers(columns: Columns, names: list[str]) -> Floats:
    """A row for each name. Where every event has them all as numbers, each event is visited once."""
    with suppress(KeyError, ValueError, TypeError, OverflowError):
        numbers = _limited(np.fromiter(columns.together(names, _UNDER), np.float64, len(columns) * len(names)))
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
