"""Features and segments as columns. An odd value in one is no reason to lose the prediction."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from monitor.arrays import Floats
from monitor.events import parse
from monitor.events.batch import MISSING
from monitor.events.fields import Columns
from monitor.metrics.bins import LARGEST

UNREADABLE = np.inf
"""Stands for a numeric feature's value that is no number. One that is missing is NaN."""
_UNDER = ("features", "segments")


def read_categories(columns: Columns, name: str) -> pa.Array:
    return pa.array(columns.read(name, parse.category, _UNDER), pa.string()).fill_null(MISSING)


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
