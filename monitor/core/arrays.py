"""Array types, and operations on stretches of equal neighbours in sorted arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Array = NDArray[Any]


def run_starts(*columns: Array) -> Bools:
    """Marks each row that differs from the one before it in any column."""
    first = np.zeros(len(columns[0]), dtype=bool)
    first[:1] = True
    for column in columns:
        first[1:] |= column[1:] != column[:-1]
    return first


def run_ends(*columns: Array) -> Bools:
    """Marks each row that differs from the one after it in any column."""
    return np.append(run_starts(*columns)[1:], True)[: len(columns[0])]


def expand(starts: Array, ends: Array) -> tuple[Ints, Ints]:
    """Every position in the ranges [start, end), as (which range, position)."""
    sizes = ends - starts
    owner = np.repeat(np.arange(len(sizes)), sizes)
    return owner, np.arange(len(owner)) + (ends - np.cumsum(sizes))[owner]


def group_sum(group: Array, values: Array, size: int) -> Floats:
    return np.bincount(group, values, size).astype(np.float64, copy=False)


def ratio(numerator: Array | float, denominator: Array) -> Floats:
    """The quotient, and NaN (undefined) where the denominator is zero."""
    quotient: Floats = numerator / np.where(denominator == 0, np.nan, denominator)
    return quotient


def group_max(group: Array, values: Array, size: int, otherwise: int) -> Ints:
    found = np.full(size, otherwise)
    np.maximum.at(found, group, values)
    return found


def conform(records: Array, dtype: np.dtype) -> Array:
    """The records with more or wider fields, which are padded with zeros."""
    if records.dtype == dtype:
        return records
    padded = np.zeros(len(records), dtype)
    for name in records.dtype.names or ():
        padded[name][tuple(map(slice, records[name].shape))] = records[name]
    return padded


def stack(parts: Sequence[Array]) -> Array:
    """Concatenates records as plain bytes; numpy would copy them field by field, many times slower."""
    dtype = parts[0].dtype
    whole = np.dtype((np.void, dtype.itemsize))
    return np.concatenate([part.view(whole) for part in parts]).view(dtype)
