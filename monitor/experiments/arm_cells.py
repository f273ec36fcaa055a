"""Where an experiment's sums go among the cells. The numbers are part of the stored format.

A cell's version is an arm and a role. Segment 0 has every case, and the others are groups of units.
"""

from dataclasses import dataclass

import numpy as np

from monitor.aggregates.cells import SEGMENT_SHIFT, VERSION_SHIFT
from monitor.aggregates.deltas import CellDeltas, DeltaBuilder
from monitor.config.experiment import MAX_ARMS
from monitor.core.arrays import Array, Floats, Ints
from monitor.stats.linearization import COARSE_BITS, Binning

CONTROL, CONSENSUS = 0, MAX_ARMS
"""Arms. The challengers are between them."""
OWN, OTHER_HALF = 0, 1
"""Roles. The control's own cases are in two halves, for the A/A check."""
PAIRED_CONTROL, JOINT = 2, 3
"""Roles in a shadow deployment: the control's cases on the ids that this arm scored, and the two together."""
ROLE_BITS = 2
PAIRS, UNITS, AGREEMENT, FIRST_METRIC = 29, 30, 31, 32
"""Statistics, beside Stat.PREDICTIONS, Stat.LABELLED and Stat.DELAY."""
GROUPS = 128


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
        cell, sums = form.cell(y), (y, y**2) if form.is_mean else ()
        self.at(starts, codes).add(FIRST_METRIC + metric, cell, *sums)
        grouped = groups > 0
        by_unit = self.at(starts, codes | groups << SEGMENT_SHIFT - VERSION_SHIFT).of(grouped)
        by_unit.add(FIRST_METRIC + metric, cell[grouped] >> COARSE_BITS, *(each[grouped] for each in sums))

    def add_joint(self, metric: int, form: Binning, a: Floats, b: Floats, starts: Ints, arm: int) -> None:
        """For the ids that count under both versions. A cell's last bit says that they differ."""
        both = ~np.isnan(a + b)
        a, b, where = a[both], b[both], self.at(starts[both], code(arm, JOINT))
        if form.is_mean:
            size = form.cell(np.maximum(np.abs(a), np.abs(b))) >> COARSE_BITS
            where.add(FIRST_METRIC + metric, size << 1 | (a != b), a, b, a * b)
        else:
            where.add(FIRST_METRIC + metric, (a != b).astype(np.int64))
