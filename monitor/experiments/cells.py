"""Lays out an experiment's cells, and counts rows into them.

The roles, the statistics' codes and UNIT_GROUPS are part of the stored format, so changing one needs a migration.

An experiment uses the same cells and buckets as a model, and gives two parts of a cell's key another meaning:

- The *version* code holds an arm and a `Role`.
- The *segment* code holds a *unit group*, from 1 to 128. Segment 0 has every case, as it does for a model.

Each metric turns a row into one number y (see stats/linearization.py), and keeps a histogram of y. For accuracy, y is 1
if the prediction was right and 0 if not.

The cases of one unit are correlated, so their own spread would understate the standard error. Each unit is therefore
hashed into one unit group. The unit groups are independent, and their spread gives the standard error.

With weights, a cell's columns are sums under w, and the variance of a mean also needs those sums under w². The rows
whose weight is not 1 therefore count again in an *excess cell*, under w² - w. A cell and its excess cell add up to the
sums under w², and rows without weights need no excess cell.
"""

from collections.abc import Mapping
from dataclasses import replace
from enum import IntEnum
from functools import cache

import numpy as np

from monitor.aggregates.cells import CellTable
from monitor.aggregates.deltas import CellDeltas, DeltaBuilder
from monitor.aggregates.keys import Statistic
from monitor.config.experiment import MAX_ARMS
from monitor.core.arrays import Array, Bools, Floats, Ints, group_sum
from monitor.stats.linearization import COARSE_FACTOR, Binning

CONTROL = 0
"""The control's arm number. The challengers follow, from 1."""
CONSENSUS = MAX_ARMS
"""The arm number under which a paired experiment counts the versions' combined prediction: their vote or mean."""
UNIT_GROUPS = 128
"""Units are hashed into this many groups. With 128 groups, the standard error is itself uncertain by about 6%."""


class Role(IntEnum):
    """Tells apart the sets of cells that one arm has."""

    OWN = 0  # the arm's own cases; for the control, a random half of them
    SECOND_HALF = 1  # the rest of the control's cases. If the halves differ, the A/A test warns of a broken set-up
    PAIRED_CONTROL = 2  # in a paired experiment, the control's cases on the ids that this challenger scored
    JOINT = 3  # in a paired experiment, the control's and this challenger's values on the same id


_ROLES_PER_ARM = 4
"""A version code is arm * 4 + role."""


def version_code(arm: int, role: Role = Role.OWN) -> int:
    """Returns the version code of an arm's cells in one role."""
    return arm * _ROLES_PER_ARM + role


def arm_of(cells: CellTable) -> Ints:
    """Returns the arm's number for each cell, whatever its role."""
    return cells.versions // _ROLES_PER_ARM


def version_codes_of_arm(arm: int) -> tuple[int, ...]:
    """Returns the version codes of all of an arm's own cases: two for the control, and one for a challenger."""
    return (version_code(arm), version_code(arm, Role.SECOND_HALF)) if arm == CONTROL else (version_code(arm),)


def version_codes_of_rows(arm: Ints, unit_or_id_hashes: Array) -> Ints:
    """Returns the version code under which each prediction counts.

    The hash is the unit's, or the id's if there is no unit. It splits the control into halves, so a unit stays in one
    half. The half and the unit group come from different bits of the hash, so each half has every unit group.
    """
    is_second_half = (arm == CONTROL) & (unit_or_id_hashes // UNIT_GROUPS % 2 == 1)
    codes: Ints = arm * _ROLES_PER_ARM + np.where(is_second_half, Role.SECOND_HALF, Role.OWN)
    return codes


def unit_groups(unit_hashes: Array) -> Ints:
    """Returns the group of each unit, from 1. The hash 0 means that there is no unit, and gives 0."""
    return np.where(unit_hashes == 0, 0, 1 + unit_hashes % UNIT_GROUPS).astype(np.int64)


# An experiment keeps the following statistics, besides Stat.PREDICTIONS, Stat.LABELLED and Stat.DELAY.
PAIRS = Statistic(code=29)
"""The ids on which a challenger is compared with the control, in a paired experiment."""
UNITS = Statistic(code=30)
"""The units, each counted at its first prediction. A prediction without a unit is a unit of its own."""
AGREEMENT = Statistic(code=31, bits={"excess": 1, "unused": 23}, columns=("value", "squared"))
"""How far a challenger's output agrees with the control's on each id, from 0 to 1."""
_FIRST_METRIC_CODE = 32
FIRST_COVARIATE_CODE = 52
"""The codes from here on are those of covariate_sums.py."""
_EXCESS_BIT = AGREEMENT.pack(excess=1)
"""The field `excess` marks an excess cell. It is the same bit in every statistic that has it."""


@cache
def metric_statistic(metric: int) -> Statistic:
    """Returns the histogram of y for the metric at this position in the experiment's setting `metrics`.

    Only a metric that is a mean stores the sums of y and y².
    """
    return Statistic(code=_FIRST_METRIC_CODE + metric, bits={"excess": 1, "bin": 23}, columns=("value", "squared"))


@cache
def joint_statistic(metric: int) -> Statistic:
    """Returns the layout that the same statistic has under Role.JOINT. The columns give the covariance of a pair."""
    bits = {"excess": 1, "bin": 22, "differs": 1}
    return Statistic(code=_FIRST_METRIC_CODE + metric, bits=bits, columns=("control", "challenger", "product"))


def holds_metric(cells: CellTable) -> Bools:
    """Marks the cells that count a metric's cases, which excess cells do not."""
    codes = cells.statistic_codes
    return (codes >= _FIRST_METRIC_CODE) & (codes < FIRST_COVARIATE_CODE) & ~is_excess(cells)


def is_excess(cells: CellTable) -> Bools:
    marked: Bools = cells.keys & _EXCESS_BIT != 0
    return marked


def fold_excess(cells: CellDeltas, statistic: Statistic) -> tuple[CellDeltas, Mapping[str, Floats]]:
    """Returns a statistic's cells without the excess cells, and for each of them its columns as sums under w²."""
    if not cells.is_weighted:
        return cells, {name: cells.read(statistic, name) for name in statistic.columns}
    keys, key_index = np.unique(cells.keys & ~_EXCESS_BIT, return_inverse=True)
    places, place = np.unique(cells.starts * len(keys) + key_index, return_inverse=True)
    kept = ~is_excess(cells)
    sums = {name: group_sum(place, cells.read(statistic, name), len(places))[place[kept]] for name in statistic.columns}
    return cells.where(kept), sums


def arm_builder(
    starts: Ints, codes: Ints | int, groups: Ints | None = None, weights: Floats | None = None
) -> DeltaBuilder:
    """Returns a builder for rows with these bucket starts, version codes and, if given, groups of units and weights."""
    no_columns = np.empty((len(starts), 0), np.int64)
    segments = no_columns if groups is None else groups[:, None]
    return DeltaBuilder(starts, np.broadcast_to(codes, starts.shape), segments, no_columns, weights=weights)


def add_with_excess(builder: DeltaBuilder, statistic: Statistic, *, in_groups: bool = False, **values: Array) -> None:
    """Counts rows in all traffic, or else in their unit groups. Rows with weights get excess cells for the columns."""

    def add(rows: DeltaBuilder, values: Mapping[str, Array | int]) -> None:
        if in_groups:
            rows.add_to_segments(statistic, **values)
        else:
            rows.add(statistic, by_segment=False, **values)

    add(builder, values)
    if builder.weights is not None and values.keys() & statistic.columns:
        # Only the row's own weight decides, so that a correction subtracts just the cells that the row once added.
        chosen = builder.weights != 1
        excess = replace(builder, weights=builder.weights**2 - builder.weights).subset(chosen)
        add(excess, {"excess": 1, **{name: column[chosen] for name, column in values.items()}})


def count_metric(metric: int, binning: Binning, y: Floats, rows: DeltaBuilder) -> None:
    """Counts rows into a metric's histogram, and into a coarser histogram for each group. A y of NaN is no case."""
    is_case = ~np.isnan(y)
    y, builder = y[is_case], rows.subset(is_case)
    statistic, bins = metric_statistic(metric), binning.cell(y)
    columns = {"value": y, "squared": y**2} if binning.is_mean else {}
    add_with_excess(builder, statistic, in_groups=False, bin=bins, **columns)
    has_unit = np.count_nonzero(builder.segments, axis=1) > 0
    columns = {name: column[has_unit] for name, column in columns.items()}
    add_with_excess(builder.subset(has_unit), statistic, in_groups=True, bin=bins[has_unit] // COARSE_FACTOR, **columns)


def count_joint(metric: int, binning: Binning, control: Floats, challenger: Floats, pairs: DeltaBuilder) -> None:
    """Counts the ids that are a case for both the control and a challenger, given each one's y by id."""
    in_both = ~np.isnan(control + challenger)
    a, b = control[in_both], challenger[in_both]
    builder, statistic = pairs.subset(in_both), joint_statistic(metric)
    if binning.is_mean:
        # A correction subtracts old values. Huge values get cells of their own, so that their rounding error cannot
        # swamp the small sums.
        size = binning.cell(np.maximum(np.abs(a), np.abs(b))) // COARSE_FACTOR
        add_with_excess(builder, statistic, bin=size, differs=a != b, control=a, challenger=b, product=a * b)
    else:
        builder.add(statistic, differs=a != b)
