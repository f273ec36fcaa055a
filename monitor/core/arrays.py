"""Provides the numpy types and the array operations that the whole pipeline shares.

A *run* is a stretch of equal neighbours in a sorted array. *Records* are a numpy array with named fields.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Array = NDArray[Any]

_MIN_PACKED_SIZE, _MIN_PACKED_STRETCHES = 1000, 12
_MIN_RADIX_STRETCHES = 200


def run_starts(*columns: Array) -> Bools:
    """Marks the first row of each run. A row starts a run if any column differs from the row before.

    `[4, 4, 7]` gives `[True, False, True]`.
    """
    is_start = np.empty(len(columns[0]), dtype=bool)
    is_start[:1] = True
    np.not_equal(columns[0][1:], columns[0][:-1], out=is_start[1:])
    for column in columns[1:]:
        is_start[1:] |= column[1:] != column[:-1]
    return is_start


def run_ends(*columns: Array) -> Bools:
    """Marks the last row of each run: `[4, 4, 7]` gives `[False, True, True]`."""
    return np.append(run_starts(*columns)[1:], True)[: len(columns[0])]


def stable_order(numbers: Ints) -> Ints:
    """Returns the indexes that sort numbers of 0 or more. Equal numbers keep their order.

    numpy's stable sort is quick on a few long stretches that are sorted already. On many short ones, it is several
    times quicker to sort the numbers themselves, each with its index in its low bits. Numbers that leave no room for
    the index are sorted by their low bits first, and then by the highest 16, which numpy sorts by radix.
    """
    size = len(numbers)
    if size < _MIN_PACKED_SIZE or (stretches := np.count_nonzero(numbers[1:] < numbers[:-1])) < _MIN_PACKED_STRETCHES:
        return numbers.argsort(kind="stable")
    index_bits, bits = size.bit_length(), int(numbers.max()).bit_length()
    if bits + index_bits < 64:
        packed = numbers << index_bits
        packed |= np.arange(size)
        packed.sort()
        packed &= (1 << index_bits) - 1
        return packed
    if stretches < _MIN_RADIX_STRETCHES or (low_bits := bits - 16) + index_bits >= 64:
        return numbers.argsort(kind="stable")
    order = stable_order(numbers & (1 << low_bits) - 1)
    return order.take((numbers >> low_bits).astype(np.uint16).take(order).argsort(kind="stable"))


def expand(starts: Array, ends: Array) -> tuple[Ints, Ints]:
    """Lists every integer in the half-open ranges [start, end), with the index of its range.

    The starts `[2, 7]` and ends `[4, 8]` give the indexes `[0, 0, 1]` and the integers `[2, 3, 7]`.
    """
    sizes = ends - starts
    range_index = np.repeat(np.arange(len(sizes)), sizes)
    return range_index, np.arange(len(range_index)) + (ends - np.cumsum(sizes))[range_index]


def group_sum(group: Array, values: Array, size: int) -> Floats:
    """Sums the `values` that have the same number in `group`. Those numbers run from 0 to `size - 1`."""
    return np.bincount(group, values, size).astype(np.float64, copy=False)


def ratio(numerator: Array | float, denominator: Array) -> Floats:
    """Divides, and gives NaN (undefined) where the denominator is zero."""
    quotient: Floats = numerator / np.where(denominator, denominator, np.nan)
    return quotient


def divide(numerator: Array, denominator: Array) -> Floats:
    """Divides, and gives 0 where the denominator is zero. Use it for a term of a sum that then has no weight."""
    quotient: Floats = numerator / np.where(denominator, denominator, np.inf)
    return quotient


def group_max(group: Array, values: Array, size: int, otherwise: int) -> Ints:
    """Returns the maximum of `values` for each number in `group`, up to `size - 1`.

    No result is below `otherwise`, which is also the result for a number that has no values.
    """
    maxima = np.full(size, otherwise)
    np.maximum.at(maxima, group, values)
    return maxima


def conform(records: Array, dtype: np.dtype) -> Array:
    """Converts records to a `dtype` that has more or wider fields. The new parts are filled with zeros."""
    if records.dtype == dtype:
        return records
    padded = np.zeros(len(records), dtype)
    for name in records.dtype.names or ():
        padded[name][tuple(map(slice, records[name].shape))] = records[name]
    return padded


def stack(parts: Sequence[Array]) -> Array:
    """Concatenates records as plain bytes. numpy would copy them field by field, which is many times slower."""
    dtype = parts[0].dtype
    raw = np.dtype((np.void, dtype.itemsize))
    return np.concatenate([part.view(raw) for part in parts]).view(dtype)
