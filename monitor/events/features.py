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


def read_numbers(columns: Columns, name: str) -> Floats:
    values = columns.raw(name, _UNDER)
    with suppress(ValueError, TypeError, OverflowError):
        numbers = np.fromiter(values, np.float64, len(values))
        return np.where(np.isinf(numbers), np.nan, np.clip(numbers, -LARGEST, LARGEST))
    return np.array([_number(value) for value in values], np.float64)


def _number(value: Any) -> float | None:
    with suppress(ValueError, TypeError, OverflowError):
        number = float(value)
        return None if np.isinf(number) else min(max(number, -LARGEST), LARGEST)
    try:
        return None if value is None else parse.number(value)
    except ValueError:
        return UNREADABLE
