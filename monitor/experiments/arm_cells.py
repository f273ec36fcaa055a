"""Where an experiment's sums go among the cells. The numbers are part of the stored format.

A cell's version is an arm and a role. Segment 0 has every case, and the others are groups of units.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from monitor.aggregates.cells import CellTable
from monitor.aggregates.deltas import CellDeltas, DeltaBuilder
from monitor.aggregates.keys import Statistic
from monitor.config.experiment import MAX_ARMS
from monitor.core.arrays import Array, Bools, Floats, Ints
from monitor.stats.linearization import COARSE_FACTOR, Binning

CONTROL, CONSENSUS = 0, MAX_ARMS
"""Arms. The challengers are between them."""
OWN, OTHER_HALF = 0, 1
"""Roles. The control's own cases are in two halves, for the A/A check."""
PAIRED_CONTROL, JOINT = 2, 3
"""Roles in a shadow deployment: the control's cases on the ids that this arm scored, and the two together."""
ROLE_BITS = 2
PAIRS, UNITS, AGREEMENT = Statistic(29), Statistic(30), Statistic(31, columns=("value", "squared"))
"""Statistics, beside Stat.PREDICTIONS, Stat.LABELLED and Stat.DELAY."""
_FIRST_METRIC_CODE = 32
GROUPS = 128


@cache
def metric_statistic(metric: int) -> Statistic:
    """Returns the histogram of the experiment's metric at that position."""
    return Statistic(_FIRST_METRIC_CODE + metric, {"bin": 24}, ("value", "squared"))


@cache
def joint_statistic(metric: int) -> Statistic:
    """Returns what `metric_statistic` holds under the role JOINT: both versions' values on the same id."""
    return Statistic(_FIRST_METRIC_CODE + metric, {"bin": 23, "differs": 1}, ("control", "arm", "product"))


def holds_metric(cells: CellTable) -> Bools:
    return cells.statistic_codes >= _FIRST_METRIC_CODE


def code(arm: int, role: int = OWN) -> int:
    return arm << ROLE_BITS | role


def own_codes(arm: Ints, hashes: Array) -> Ints:
    """`hashes` is of the unit, or else of the id."""
    codes: Ints = arm << ROLE_BITS | np.where(arm == CONTROL, hashes // GROUPS % 2, 0).astype(np.int64)
    return codes


def group_of(hashes: Array) -> Ints:
    """From 1; 0 for the hash 0, which is no unit."""
    return np.where(hashes == 0, 0, 1 + hashes % GROUPS).astype(np.int64)


@dataclass(frozen=True)
class ArmCells:
    rows: list[CellDeltas]
    sign: int = 1

    def at(self, starts: Ints, codes: Ints | int) -> DeltaBuilder:
        nothing = np.empty((len(starts), 0), np.int64)
        return DeltaBuilder(starts, np.broadcast_to(codes, starts.shape), nothing, nothing, self.rows, self.sign)

    def add_metric(self, metric: int, form: Binning, y: Floats, starts: Ints, codes: Ints | int, groups: Ints) -> None:
        """Leaves out the cases where `y` is NaN."""
        counts = ~np.isnan(y)
        y, starts, codes, groups = (np.broadcast_to(each, counts.shape)[counts] for each in (y, starts, codes, groups))
        cell, sums = form.cell(y), {"value": y, "squared": y**2} if form.is_mean else {}
        builder, grouped = self.at(starts, codes), groups > 0
        builder.add(metric_statistic(metric), by_segment=False, bin=cell, **sums)
        by_unit = replace(builder, segments=groups[:, None]).subset(grouped)
        in_groups = {name: column[grouped] for name, column in sums.items()}
        by_unit.add_to_segments(metric_statistic(metric), bin=cell[grouped] // COARSE_FACTOR, **in_groups)

    def add_joint(self, metric: int, form: Binning, a: Floats, b: Floats, starts: Ints, arm: int) -> None:
        """For the ids that count under both versions. A cell's last bit says that they differ."""
        both = ~np.isnan(a + b)
        a, b, where = a[both], b[both], self.at(starts[both], code(arm, JOINT))
        if form.is_mean:
            size = form.cell(np.maximum(np.abs(a), np.abs(b))) // COARSE_FACTOR
            where.add(joint_statistic(metric), bin=size, differs=a != b, control=a, arm=b, product=a * b)
        else:
            where.add(joint_statistic(metric), differs=a != b)
