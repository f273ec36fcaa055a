"""Sums a few numbers of each row by *unit group*, to show how alike the rows of one unit are.

A unit, such as a customer, is hashed into one of 64 groups. All its rows fall into that group, on every day and in
every worker, so the groups are independent samples however often a unit repeats. The number of cells does not grow with
the number of units. Only predictions that have a unit are counted, and only in all traffic.

A *probe* is one number y per row, such as its absolute error. A probe's rows may be split into four *strata*, such as
the corners of a confusion matrix. stats/design_effects.py reads the sums.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import Statistic
from monitor.core.arrays import Array, Bools, Floats, Ints, group_sum, run_starts

UNIT_GROUPS = 64
"""A variance from this many groups is off by about 18%, and an interval's width by 9%."""
UNIT_SUMS = Statistic(
    code=25,
    bits={"probe": 10, "stratum": 2, "is_reported": 1, "magnitude": 5, "unit_group": 6},
    columns=("value", "weighted_value", "weighted_square"),
)
"""The columns are Σwy, Σw²y and Σw²y². `is_reported` is 0 where a missing outcome was taken as negative or zero."""


class Probe(IntEnum):
    """The probes that every task has. A task numbers any others from FIRST_OF_TASK. All are stored."""

    PREDICTION = 0  # every prediction
    LABEL = 1  # every labelled prediction
    FIRST_OF_TASK = 2
    FIRST_VALUE = 256  # plus a business value's code
    FIRST_CUSTOM = 512  # plus the code of a custom metric's definition


def add_by_unit(
    builder: DeltaBuilder, probe: int, y: Array | float = 0.0, stratum: Array | int = 0, is_bounded: bool = True
) -> None:
    """Sums one probe by unit group. A row is left out if it has no unit, or if its y is NaN.

    Unless y `is_bounded`, only numbers within a factor of 65,536 share a cell, so that a corrected outlier leaves no
    rounding error behind.
    """
    if builder.units is None:
        return
    units, y = builder.units, np.broadcast_to(y, builder.units.shape).astype(np.float64)
    if not (chosen := (units != 0) & ~np.isnan(y)).all():
        builder, stratum = builder.subset(chosen), np.broadcast_to(stratum, units.shape)[chosen]
        units, y = units[chosen], y[chosen]
    # frexp gives the binary exponent. 16 exponents make one magnitude, and 16 is the middle of the field's 5 bits.
    magnitude = 0 if is_bounded else np.clip((np.frexp(y)[1].astype(np.int64) + 7) // 16 + 16, 0, 31)
    weighted = y if builder.weights is None else y * builder.weights
    builder.add(
        UNIT_SUMS,
        by_segment=False,
        probe=int(probe),
        stratum=stratum,
        is_reported=int(not builder.imputed),
        magnitude=magnitude,
        unit_group=(units % UNIT_GROUPS).astype(np.int64),
        value=y,
        weighted_value=weighted,
        weighted_square=weighted * y,
    )


@dataclass(frozen=True)
class UnitSums:
    """The sums of some rows. Each array has a row per group of a `UnitTable`, and a column per unit group."""

    count: Floats
    weight: Floats  # Σw
    squares: Floats  # Σw²
    value: Floats  # Σwy
    weighted_value: Floats  # Σw²y
    weighted_square: Floats  # Σw²y²

    def as_share(self, hits: "UnitSums") -> "UnitSums":
        """Replaces y by 1 for the rows among `hits`, and by 0 for the others."""
        return UnitSums(self.count, self.weight, self.squares, hits.weight, hits.squares, hits.squares)

    def unweighted(self) -> "UnitSums":
        """Gives each row the weight 1, and the y 0."""
        zeros = np.zeros(self.count.shape)
        return UnitSums(self.count, self.count, self.count, zeros, zeros, zeros)


class UnitTable:
    """Reads a histogram of UNIT_SUMS. `groups` lists those of the histogram's groups that have any cell."""

    def __init__(self, histogram: GroupedHistogram) -> None:
        first = run_starts(histogram.group)
        self.groups: Ints = histogram.group[first]
        self._histogram = histogram
        self._probe, self._stratum = histogram["probe"], histogram["stratum"]
        self._place = (first.cumsum() - 1) * UNIT_GROUPS + histogram["unit_group"]
        self._sums: dict[tuple[int, tuple[int, ...], bool], UnitSums] = {}

    def sums(self, probe: int, strata: tuple[int, ...] = (), only_reported: bool = False) -> UnitSums:
        """Adds up the rows of a probe, in the given strata or else in all of them."""
        if (key := (probe, strata, only_reported)) not in self._sums:
            self._sums[key] = self._add_up(*key)
        return self._sums[key]

    def _add_up(self, probe: int, strata: tuple[int, ...], only_reported: bool) -> UnitSums:
        chosen: Bools = self._probe == probe
        if strata:
            chosen &= sum(1 << stratum for stratum in strata) >> self._stratum & 1 == 1
        if only_reported:
            chosen &= self._histogram["is_reported"] == 1
        place, size = self._place[chosen], len(self.groups) * UNIT_GROUPS
        columns = self._columns.compress(chosen, axis=1)
        return UnitSums(*(group_sum(place, column, size).reshape(-1, UNIT_GROUPS) for column in columns))

    @cached_property
    def _columns(self) -> Floats:
        histogram, cases = self._histogram, self._histogram.cases
        return np.array([cases.count, cases.weight, cases.squares, *(histogram[name] for name in UNIT_SUMS.columns)])
