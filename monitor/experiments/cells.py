"""Lays out an experiment's cells, and keeps them by time.

The roles, the statistics' codes and UNIT_GROUPS are part of the stored format, so changing one needs a migration.

An experiment uses the same cells and buckets as a model, and gives two parts of a cell's key another meaning:

- The *version* code holds an arm and a `Role`.
- The *segment* code holds a *unit group*, from 1 to 128. Segment 0 has every case, as it does for a model.

Each metric turns a row into one number y (see stats/linearization.py), and keeps a histogram of y. For accuracy, y is 1
if the prediction was right and 0 if not.

The cases of one unit are correlated, so their own spread would understate the standard error. Each unit is therefore
hashed into one unit group. The unit groups are independent, and their spread gives the standard error.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import cache

import numpy as np

from monitor.aggregates import keys as key
from monitor.aggregates.cells import Cells, CellTable
from monitor.aggregates.deltas import CellDeltas, DeltaBuilder, combine
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import Stat
from monitor.config.experiment import MAX_ARMS
from monitor.core.arrays import Array, Bools, Floats, Ints
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.experiments.allocation import Allocation
from monitor.stats.linearization import COARSE_FACTOR, Binning
from monitor.windows.buckets import Buckets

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
AGREEMENT = Statistic(code=31, columns=("value", "squared"))
"""How far a challenger's output agrees with the control's on each id, from 0 to 1."""
_FIRST_METRIC_CODE = 32


@cache
def metric_statistic(metric: int) -> Statistic:
    """Returns the histogram of y for the metric at this position in the experiment's setting `metrics`.

    Only a metric that is a mean stores the sums of y and y².
    """
    return Statistic(code=_FIRST_METRIC_CODE + metric, bits={"bin": 24}, columns=("value", "squared"))


@cache
def joint_statistic(metric: int) -> Statistic:
    """Returns the layout that the same statistic has under Role.JOINT. The columns give the covariance of a pair."""
    return Statistic(
        code=_FIRST_METRIC_CODE + metric, bits={"bin": 23, "differs": 1}, columns=("control", "challenger", "product")
    )


def holds_metric(cells: CellTable) -> Bools:
    return cells.statistic_codes >= _FIRST_METRIC_CODE


def arm_builder(starts: Ints, codes: Ints | int, groups: Ints | None = None) -> DeltaBuilder:
    """Returns a builder for rows with these bucket starts, version codes and, if given, groups of units."""
    no_columns = np.empty((len(starts), 0), np.int64)
    segments = no_columns if groups is None else groups[:, None]
    return DeltaBuilder(starts, np.broadcast_to(codes, starts.shape), segments, no_columns)


def count_metric(
    metric: int, binning: Binning, y: Floats, starts: Ints, codes: Ints | int, groups: Ints
) -> list[CellDeltas]:
    """Counts rows into a metric's histogram, and into a coarser histogram for each group. A y of NaN is no case."""
    is_case = ~np.isnan(y)
    y, groups = y[is_case], groups[is_case]
    builder = arm_builder(starts[is_case], np.broadcast_to(codes, is_case.shape)[is_case], groups)
    statistic, bins = metric_statistic(metric), binning.cell(y)
    columns = {"value": y, "squared": y**2} if binning.is_mean else {}
    builder.add(statistic, by_segment=False, bin=bins, **columns)
    has_unit = groups > 0
    columns = {name: column[has_unit] for name, column in columns.items()}
    builder.subset(has_unit).add_to_segments(statistic, bin=bins[has_unit] // COARSE_FACTOR, **columns)
    return builder.parts


def count_joint(
    metric: int, binning: Binning, control: Floats, challenger: Floats, starts: Ints, arm: int
) -> list[CellDeltas]:
    """Counts the ids that are a case for both the control and the challenger `arm`, given each one's y by id."""
    in_both = ~np.isnan(control + challenger)
    a, b = control[in_both], challenger[in_both]
    builder, statistic = arm_builder(starts[in_both], version_code(arm, Role.JOINT)), joint_statistic(metric)
    if binning.is_mean:
        # A correction subtracts old values. Huge values get cells of their own, so that their rounding error cannot
        # swamp the small sums.
        size = binning.cell(np.maximum(np.abs(a), np.abs(b))) // COARSE_FACTOR
        builder.add(statistic, bin=size, differs=a != b, control=a, challenger=b, product=a * b)
    else:
        builder.add(statistic, differs=a != b)
    return builder.parts


class ExperimentBuckets:
    """An experiment's cells by time. They never expire, but old buckets are rolled up into hours and then days.

    All times are the predictions' timestamps. A range includes its start and excludes its end.
    """

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        # Every analysis needs the traffic of every bucket, so those few cells are also kept in memory.
        self._traffic = [buckets.by_bucket(_is_traffic)]

    def add(self, deltas: CellDeltas) -> None:
        self._buckets.add(deltas)
        self._traffic.append(deltas.where(_is_traffic(deltas.keys)))

    def allocation(self, arm_count: int) -> Allocation:
        """Returns each arm's traffic by bucket, at the finest resolution at which the cells can still be read."""
        rounded = [CellDeltas(self._buckets.rounded(part.starts), part.keys, part.sums) for part in self._traffic]
        traffic = combine(rounded)
        self._traffic = [traffic]
        starts, row = np.unique(traffic.starts, return_inverse=True)
        counts = np.zeros((2, len(starts), arm_count))
        np.add.at(counts, (traffic.holds(UNITS).astype(np.int64), row, arm_of(traffic)), traffic.count)
        predictions, units = counts
        return Allocation(starts, predictions, units)

    def edge(self, time: int, up: bool = False) -> int:
        """Rounds a time down, or up, to the edge of a bucket that is still kept."""
        return int(self._buckets.rounded(np.array([time]), up)[0])

    def pin_edges(self, edges: Sequence[int]) -> None:
        """Keeps the fine buckets around these times, so a range can end exactly there. Earlier pins are dropped."""
        self._buckets.pin_edges(edges)

    def total(self, end: int | None = None) -> Cells:
        """Adds up all time, or the time before `end`, rounded up to a bucket. Pin `end` first, to keep that exact."""
        cells = self._buckets.read(MIN_TIME, MAX_TIME)
        if end is not None:
            cells -= self._buckets.read(self.edge(end, up=True), MAX_TIME, pinned=True)
        return cells

    def read_arm(self, arm: int, start: int, end: int) -> Cells:
        cells = self._buckets.read(start, end)
        return cells.where(arm_of(cells) == arm)

    def read_between(self, cache_key: str, edges: Sequence[int], with_groups: bool) -> list[Cells]:
        """Returns the cells between each two neighbouring edges.

        A range that has not changed since the last call with this `cache_key` is returned as the same object.
        """
        return self._buckets.sliding_sums(cache_key, edges, with_groups)

    def roll_up(self, now: int, keep_exact: int) -> None:
        """Merges the buckets that are older than `now - keep_exact` into coarser ones."""
        # A retention of MAX_TIME keeps the coarsest buckets for ever.
        self._buckets.expire(now, keep_exact, MAX_TIME)

    def save(self) -> None:
        self._buckets.save()


def _is_traffic(keys: Ints) -> Bools:
    return np.isin(key.statistic_of(keys), (Stat.PREDICTIONS.code, UNITS.code))
