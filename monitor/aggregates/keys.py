"""Packs and unpacks the 64-bit key of a cell. Only the migrations also know the key's bits.

The layout is part of the stored format. From the most significant bits down, a key holds:

    segment   16 bits   the code of a segment value, or 0 for all traffic
    version   16 bits   the code of a model version
    imputed    1 bit    set if the cell assumes that a missing outcome is negative or zero
    statistic  6 bits   what is counted, such as a confusion matrix
    cell      24 bits   the statistic's own fields, such as the label and the class served

Sorting by key therefore puts all traffic first, and keeps the cells of one version in one segment together.
"""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from monitor.core.arrays import Array, Bools, Ints

_STATISTIC_SHIFT = 24
_IMPUTED_BIT = 1 << 30
_VERSION_SHIFT = 31
_SEGMENT_SHIFT = 47
_CODE_BITS = _SEGMENT_SHIFT - _VERSION_SHIFT

MAX_CODE = (1 << _CODE_BITS) - 1
"""The highest code of a version or a segment value."""
ALL_VERSIONS = 0
"""The version code under which all versions are added up."""
CELLS_PER_STATISTIC = 1 << _STATISTIC_SHIFT
FIRST_SEGMENT_KEY = 1 << _SEGMENT_SHIFT
"""Every key below this one belongs to all traffic."""
MAX_COLUMNS = 3
"""How many sums a cell holds besides its count of rows."""

Code = TypeVar("Code", int, Ints)


class CellLayout:
    """Names the fields that identify a cell, and the columns that are summed in it.

    `bits` gives the width of each field in bits, the most significant first.

    >>> matrix = CellLayout({"label": 10, "served": 10})
    >>> int(matrix.pack(label=2, served=1)), matrix.unpack(2049, "label")
    (2049, 2)
    """

    def __init__(self, bits: Mapping[str, int] | None = None, columns: tuple[str, ...] = ()) -> None:
        self.fields = dict(bits or {})
        self.columns = columns
        self._shifts: dict[str, int] = {}
        shift = 0
        for name in reversed(self.fields):
            self._shifts[name] = shift
            shift += self.fields[name]
        if shift > _STATISTIC_SHIFT:
            raise ValueError(
                f"the fields {', '.join(self.fields)} need {shift} bits, and a cell has {_STATISTIC_SHIFT}"
            )

    def pack(self, **fields: Array | int) -> Array:
        """Returns the cell number for each row of the fields. A field that is left out is 0."""
        parts = [value << shift if (shift := self._shifts[name]) else value for name, value in fields.items()]
        cell = parts[0] if parts else 0
        for part in parts[1:]:
            cell = cell | part
        return cell  # type: ignore[return-value]

    def unpack(self, cell: Code, field: str) -> Code:
        """Returns one field of some cell numbers, or of whole keys."""
        return cell >> self._shifts[field] & (1 << self.fields[field]) - 1

    def read(self, name: str, cell: Ints, sums: Array) -> Array:
        """Returns the field or the column with that name. Row 0 of `sums` is the count, and the columns follow."""
        if name in self.fields:
            return self.unpack(cell, name)
        return sums[1 + self.columns.index(name), :]


class Statistic(CellLayout):
    """One kind of cell, such as a histogram of errors. Its code, fields and columns are part of the stored format.

    A code must be unique among a model's statistics, which tests/unit/metrics/test_statistics.py lists. An experiment's
    cells are stored and read apart from its model's. The codes from 29 up have another meaning there, which
    experiments/cells.py gives.
    """

    def __init__(self, code: int, bits: Mapping[str, int] | None = None, columns: tuple[str, ...] = ()) -> None:
        super().__init__(bits, columns)
        self.code = code
        if code << _STATISTIC_SHIFT >= _IMPUTED_BIT or len(columns) > MAX_COLUMNS:
            raise ValueError(f"statistic {code} needs a code under 64 and at most {MAX_COLUMNS} columns")


def pack(version: Array | int, statistic: Statistic, cell: Array | int, imputed: bool = False) -> Array:
    """Returns the keys of some cells of all traffic."""
    high = statistic.code << _STATISTIC_SHIFT | (_IMPUTED_BIT if imputed else 0)
    return version << _VERSION_SHIFT | high | cell  # type: ignore[return-value]


def in_segment(keys: Ints, segment: Array | int) -> Ints:
    """Moves keys of all traffic into a segment."""
    moved: Ints = keys | segment << _SEGMENT_SHIFT
    return moved


def with_segment(keys: Ints, segment: Array | int) -> Ints:
    """Replaces the segment of each key."""
    return in_segment(keys & FIRST_SEGMENT_KEY - 1, segment)


def with_version(keys: Ints, version: Array | int) -> Ints:
    """Replaces the version of each key."""
    moved: Ints = keys & ~(MAX_CODE << _VERSION_SHIFT) | version << _VERSION_SHIFT
    return moved


def as_observed(keys: Ints) -> Ints:
    """Clears the imputed bit."""
    return keys & ~_IMPUTED_BIT


def is_imputed(keys: Ints) -> Bools:
    imputed: Bools = keys & _IMPUTED_BIT != 0
    return imputed


def segment_of(keys: Ints) -> Ints:
    return keys >> _SEGMENT_SHIFT


def version_of(keys: Ints) -> Ints:
    return keys >> _VERSION_SHIFT & MAX_CODE


def narrowed(keys: Ints) -> Ints:
    """Returns numbers in the same order as the keys, without the bits under the segment's in which all keys agree.

    Those are the version's unused bits, and often the whole version. Small numbers sort faster.
    """
    used = int(np.bitwise_or.reduce(keys))
    if used < FIRST_SEGMENT_KEY:
        return keys
    low_bits = ((used ^ int(np.bitwise_and.reduce(keys))) & FIRST_SEGMENT_KEY - 1).bit_length()
    numbers = keys >> _SEGMENT_SHIFT
    numbers <<= low_bits
    numbers |= keys & (1 << low_bits) - 1
    return numbers


def statistic_of(keys: Ints) -> Ints:
    """Returns each key's statistic code. An imputed cell gets its code plus 64, so that it matches no statistic."""
    return keys >> _STATISTIC_SHIFT & (1 << _VERSION_SHIFT - _STATISTIC_SHIFT) - 1


def cell_of(keys: Ints) -> Ints:
    return keys & CELLS_PER_STATISTIC - 1


def group_of(keys: Ints) -> Ints:
    """Returns one number for each key's segment and version together. The numbers sort as the keys do."""
    return keys >> _VERSION_SHIFT


def with_group(keys: Ints, groups: Ints) -> Ints:
    """Replaces the segment and the version of each key, given as the one number that `group_of` returns."""
    moved: Ints = keys & (1 << _VERSION_SHIFT) - 1 | groups << _VERSION_SHIFT
    return moved


def group_segment(groups: Ints) -> Ints:
    return groups >> _CODE_BITS


def group_version(groups: Ints) -> Ints:
    return groups & MAX_CODE


def pooled_group(groups: Ints) -> Ints:
    """Returns the group of the same segment under ALL_VERSIONS."""
    return groups & ~MAX_CODE
