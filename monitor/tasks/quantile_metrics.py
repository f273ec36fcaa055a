"""The metrics of a forecast's quantiles: pinball loss, coverage, and the width of the interval.

What a prediction adds to the cells depends only on its own output, which names its levels (quantiles.py). A correction
therefore takes out exactly what was added, even after `quantiles` was changed or removed. The settings only choose
which cells the metrics read.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import partial

import numpy as np

from monitor.aggregates.bins import magnitude_bin
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import Statistic
from monitor.aggregates.units import add_by_unit
from monitor.core.arrays import Array, Floats, Ints, ratio
from monitor.stats.design_effects import Mean, Share
from monitor.stats.intervals import Estimate, mean_of, positive_mean, weighted_proportion
from monitor.stats.linearization import Cases, indicator, mean
from monitor.tasks.metric import Better, GroupedStats, Metric
from monitor.tasks.quantiles import LEVELS, MEDIAN, LevelSets, Quantiles, quantile_name

OF_LEVEL = Statistic(code=26, bits={"level": 10, "bin": 10, "is_covered": 1}, columns=("value", "squared"))
"""The pinball losses of each quantile, by size and by whether the label was at or under the quantile."""
OF_LEVEL_SET = Statistic(code=27, bits={"kind": 2, "set": 12, "bin": 10}, columns=("value", "squared"))
"""A number that several quantiles give each prediction, by size. `set` is their index in the `LevelSets`."""


class Kind(IntEnum):
    """The numbers in OF_LEVEL_SET."""

    PINBALL = 0  # the mean loss of all the quantiles
    INSIDE = 1  # 1 if the label is in the interval of the outermost quantiles, and otherwise 0
    WIDTH = 2  # of that interval


_FIRST_SET_PROBE, _FIRST_LEVEL_PROBE = 48, 56
_LEVELS_PER_PROBE = 5
"""There are fewer probes than levels, so close levels such as 0.995 and 0.999 share a design effect."""
_BINS_MERGED = 32
"""The bins are this many times as wide as an error's. Only the tail fit for a confidence interval reads them."""


def add_widths(builder: DeltaBuilder, output: Array, sets: LevelSets) -> None:
    """Counts the widths of the intervals, which need no label."""
    interval = Quantiles.from_output(output).outermost
    _add_of_set(builder, Kind.WIDTH, interval, _width(interval), sets)


def add_quantile_labels(builder: DeltaBuilder, cases: Cases, sets: LevelSets) -> None:
    """Counts labelled predictions. A quantile that is missing adds nothing."""
    quantiles, label = Quantiles.from_output(cases.output), cases.label
    _add_of_set(builder, Kind.PINBALL, quantiles, _mean_pinball(quantiles, label), sets)
    _add_of_set(builder, Kind.INSIDE, quantiles.outermost, _inside(quantiles.outermost, label), sets)
    row, place = np.nonzero(~np.isnan(quantiles.values))
    level, value = quantiles.levels[row, place], quantiles.values[row, place]
    loss, is_covered = _pinball(level, value, label[row]), (label[row] <= value).astype(np.int64)
    builder = builder.subset(row)
    builder.add(OF_LEVEL, level=level, bin=_size_bin(loss), is_covered=is_covered, value=loss, squared=loss**2)
    if builder.units is not None:
        probe = _level_probe(level)
        # A row that added to one probe twice would pass for a unit that repeats.
        is_first = np.diff(row * LEVELS + probe, prepend=-1) > 0
        for each in np.unique(probe).tolist():
            chosen = is_first & (probe == each)
            add_by_unit(builder.subset(chosen), each, loss[chosen], is_covered[chosen], is_bounded=False)


def _add_of_set(builder: DeltaBuilder, kind: Kind, quantiles: Quantiles, y: Floats, sets: LevelSets) -> None:
    known, codes = ~np.isnan(y), np.argmax([*map(quantiles.have_levels, sets)], axis=0)
    builder, code, y = builder.subset(known), codes[known], y[known]
    builder.add(OF_LEVEL_SET, kind=int(kind), set=code, bin=_size_bin(y), value=y, squared=y**2)
    add_by_unit(builder, _FIRST_SET_PROBE + kind, y, is_bounded=kind == Kind.INSIDE)


def _size_bin(sizes: Floats) -> Ints:
    """Returns a bin that rises with the size. Bin 0 holds only zero."""
    return -(-magnitude_bin(sizes) // _BINS_MERGED)


def _level_probe(level: Ints | int) -> Ints:
    return np.asarray(_FIRST_LEVEL_PROBE + level // _LEVELS_PER_PROBE)


# Each prediction's own number. It is NaN if the label or a quantile that it needs is missing.


def _pinball(level: Ints | int, value: Floats, label: Floats) -> Floats:
    """Returns the pinball loss. At p90, a label 10 above the quantile costs 9, and one 10 below it costs 1."""
    loss: Floats = np.abs(label - value) * np.where(label > value, level, LEVELS - level) / LEVELS
    return loss


def _mean_pinball(quantiles: Quantiles, label: Floats) -> Floats:
    is_level = quantiles.levels > 0
    losses = np.where(is_level, _pinball(quantiles.levels, quantiles.values, label[:, None]), 0)
    return ratio(losses.sum(axis=1), is_level.sum(axis=1))


def _inside(interval: Quantiles, label: Floats) -> Floats:
    """Both ends belong to the interval. If they are crossed, it is empty."""
    low, high = interval.values.T
    return indicator((low <= label) & (label <= high), ~np.isnan(low + high + label))


def _width(interval: Quantiles) -> Floats:
    low, high = interval.values.T
    width: Floats = np.maximum(high - low, 0)
    return width


def _row_of_set(kind: Kind, levels: Sequence[int], cases: Cases) -> Floats:
    """Gives an experiment's rows their numbers. An experiment counts a row once it has its label, even for a width."""
    if cases.output.shape[1] == 1:
        return np.full(len(cases.label), np.nan)
    quantiles = Quantiles.from_output(cases.output)
    if kind == Kind.PINBALL:
        y = _mean_pinball(quantiles, cases.label)
    else:
        quantiles = quantiles.outermost
        y = _inside(quantiles, cases.label) if kind == Kind.INSIDE else _width(quantiles)
    return np.where(quantiles.have_levels(levels) & ~np.isnan(cases.label), y, np.nan)


def _row_pinball(level: int, cases: Cases) -> Floats:
    return _pinball(level, Quantiles.from_output(cases.output).at(level), cases.label)


def _row_covered(level: int, cases: Cases) -> Floats:
    value = Quantiles.from_output(cases.output).at(level)
    return indicator(cases.label <= value, ~np.isnan(value + cases.label))


# The estimates.


def _cells_of_set(stats: GroupedStats, kind: Kind, code: int) -> GroupedHistogram:
    every = stats.histogram(OF_LEVEL_SET)
    return every.where((every["kind"] == kind) & (every["set"] == code))


def _cells_of_level(stats: GroupedStats, level: int) -> GroupedHistogram:
    every = stats.histogram(OF_LEVEL)
    return every.where(every["level"] == level)


def _mean_size(cells: GroupedHistogram) -> Estimate:
    return positive_mean(mean_of(cells, cells["value"], cells["squared"]), cells, cells["value"])


def _mean_of_set(kind: Kind, code: int, stats: GroupedStats) -> Estimate:
    return _mean_size(_cells_of_set(stats, kind, code))


def _interval_coverage(code: int, stats: GroupedStats) -> Estimate:
    cells = _cells_of_set(stats, Kind.INSIDE, code)
    return weighted_proportion(cells.cases_where(cells["bin"] > 0), cells.group_cases)


def _level_pinball(level: int, stats: GroupedStats) -> Estimate:
    cells = _cells_of_level(stats, level)
    return _mean_size(cells.rebinned(cells["bin"]))


def _level_coverage(level: int, stats: GroupedStats) -> Estimate:
    cells = _cells_of_level(stats, level)
    return weighted_proportion(cells.cases_where(cells["is_covered"] == 1), cells.group_cases)


def overall_metrics(levels: Sequence[int], sets: LevelSets) -> Iterator[Metric]:
    """Yields the mean pinball loss and, if there are at least two levels, the metrics of the interval."""
    levels, ends = tuple(sorted(levels)), (min(levels), max(levels))

    def of_set(kind: Kind, own: Sequence[int]) -> Callable[..., Metric]:
        proxy = Mean(_FIRST_SET_PROBE + kind, is_relative=kind != Kind.INSIDE)
        linearization, meaning = mean(partial(_row_of_set, kind, own)), " ".join(map(quantile_name, own))
        return partial(Metric, linearization=linearization, proxy=proxy, meaning=meaning, reserved=False)

    # fmt: off
    yield of_set(Kind.PINBALL, levels)(
        "pinball", "lower", "label", "Mean pinball loss over all the quantiles",
        partial(_mean_of_set, Kind.PINBALL, sets.index(levels)), unbounded_mean=True, label_power=1)
    if len(levels) > 1:
        yield of_set(Kind.INSIDE, ends)(
            "interval_coverage", "higher", "share", "Share of labels between the lowest and the highest quantile",
            partial(_interval_coverage, sets.index(ends)), binomial=True, nominal=(ends[1] - ends[0]) / LEVELS)
        yield of_set(Kind.WIDTH, ends)(
            "interval_width", "lower", "label", "Mean gap between the outermost quantiles, labelled or not",
            partial(_mean_of_set, Kind.WIDTH, sets.index(ends)), unbounded_mean=True, label_power=1,
            needs_labels=False, traded_for="interval_coverage")
    # fmt: on


def level_metrics(levels: Sequence[int]) -> Iterator[Metric]:
    """Yields each quantile's pinball loss, and then each one's coverage.

    A coverage gets worse as more labels fall into the quantile's own tail. The median has no such side.
    """
    # fmt: off
    for level in sorted(levels):
        yield Metric(
            f"pinball_{quantile_name(level)}", "lower", "label", f"Mean pinball loss of the {level / LEVELS} quantile",
            partial(_level_pinball, level), linearization=mean(partial(_row_pinball, level)), unbounded_mean=True,
            label_power=1, proxy=Mean(int(_level_probe(level)), is_relative=True), reserved=False)
    for level in sorted(levels):
        better: Better | None = None if level == MEDIAN else "higher" if level > MEDIAN else "lower"
        yield Metric(
            f"coverage_{quantile_name(level)}", better, "share",
            f"Share of labels at or under the {level / LEVELS} quantile", partial(_level_coverage, level),
            linearization=mean(partial(_row_covered, level)) if better else None, binomial=True, nominal=level / LEVELS,
            proxy=Share((1,), probe=int(_level_probe(level))), reserved=False)
    # fmt: on
