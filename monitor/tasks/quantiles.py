"""The quantiles of a forecast: their names, how they are read, and how a prediction's output holds them.

A *level* is the share of labels that should be at or under a quantile. In the code it is a whole number of thousandths,
so the quantile 0.025 has the level 25.

An output has the point prediction, and then each level with its value, lowest level first: [20, 100, 14, 900, 31] is
the prediction 20 with p10 = 14 and p90 = 31. A prediction therefore keeps the levels that it was read with, whatever
the settings say later. The zeros that pad an older, shorter output are no level. A value that was not sent is NaN.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor.core.arrays import Array, Bools, Floats, Ints
from monitor.tasks.base import NO_CLASS, OutputReader, Outputs

LEVELS = 1000
MEDIAN = LEVELS // 2
MAX_LEVEL_SETS = 1 << 12

LevelSets = tuple[tuple[int, ...], ...]
"""Some sets of levels, each in ascending order. A metric of several levels keeps its sums under its set's index."""


def level_of(quantile: float) -> int | None:
    """Returns a quantile's level, or None if it has none. The rounding error of a 32-bit number is ignored.

    >>> level_of(0.025), level_of(0.10000000149), level_of(0.0255), level_of(90)
    (25, 100, None, None)
    """
    level = round(quantile * LEVELS) if 0 < quantile < 1 else 0
    return level if 0 < level < LEVELS and abs(quantile * LEVELS - level) < 1e-4 else None


def quantile_name(level: int) -> str:
    """Names a quantile's field, and ends the names of its metrics. A dot would make the name a path.

    >>> [quantile_name(level) for level in (100, 50, 25, 999)]
    ['p10', 'p5', 'p2_5', 'p99_9']
    """
    percent, tenths = divmod(level, 10)
    return f"p{percent}_{tenths}" if tenths else f"p{percent}"


def level_sets(history: Iterable[Sequence[int]]) -> LevelSets:
    """Lists the levels of each setting in a model's `history`, and their outermost pair. The order is stored format.

    >>> level_sets([(900, 500, 100), (), (100, 250, 900)])
    ((100, 500, 900), (100, 900), (100, 250, 900))
    """
    sets = (each for levels in history if levels for each in (levels, {min(levels), max(levels)}))
    return tuple(dict.fromkeys(tuple(sorted(each)) for each in sets))


@dataclass(frozen=True)
class Quantiles:
    """The quantiles of some predictions. Both arrays have a row per prediction, and a column per quantile."""

    levels: Ints  # ascending, and then 0
    values: Floats  # NaN where there is no level, or where its value was not sent

    @classmethod
    def from_output(cls, output: Array) -> "Quantiles":
        levels = output[:, 1::2].astype(np.int64)
        return cls(levels, np.where(levels > 0, output[:, 2::2], np.nan))

    def at(self, level: Ints | int) -> Floats:
        """Returns each prediction's value at a level, or NaN if it has none. `level` may differ by prediction."""
        is_wanted = self.levels == np.reshape(level, (-1, 1))
        return np.where(is_wanted.any(axis=1), np.where(is_wanted, self.values, 0).sum(axis=1), np.nan)

    def have_levels(self, levels: Sequence[int]) -> Bools:
        """Marks the predictions that have exactly these levels, which are in ascending order."""
        padding = self.levels.shape[1] - len(levels)
        if padding < 0:
            return np.zeros(len(self.levels), bool)
        return np.asarray((self.levels == [*levels, *[0] * padding]).all(axis=1))

    @cached_property
    def outermost(self) -> "Quantiles":
        """The two ends of each prediction's interval. A prediction with one level has no interval."""
        levels = np.column_stack([self.levels[:, 0], self.levels.max(axis=1)])
        levels *= (levels[:, 0] < levels[:, 1])[:, None]
        return Quantiles(levels, np.column_stack([self.at(ends) for ends in levels.T]))

    @property
    def is_crossed(self) -> Bools:
        """Marks the predictions in which a quantile is below one of a lower level."""
        return np.asarray((self.values < np.fmax.accumulate(self.values, axis=1)).any(axis=1))


def as_output(point: Floats, levels: Iterable[int], values: Floats) -> Floats:
    """Builds the outputs. `values` has a column for each of the `levels`, which may be in any order."""
    given = np.fromiter(levels, np.int64)
    order, output = np.argsort(given), np.empty((len(point), 1 + 2 * len(given)))
    output[:, 0], output[:, 1::2], output[:, 2::2] = point, given[order], values[:, order]
    return output


def decode_forecasts(reader: OutputReader, levels: Sequence[int]) -> Outputs:
    """Reads predictions with their quantiles. Where there is no `prediction`, the median stands in.

    Crossed quantiles stay as they were served, since that is what their users got. Sorting them would hide a fault such
    as two swapped columns. Missing quantiles reject a prediction only if that leaves it without a point.
    """
    point, (values, lengths) = reader.numbers("prediction"), reader.quantiles(levels)
    if MEDIAN in levels:
        point = np.where(np.isnan(point), values[:, levels.index(MEDIAN)], point)
    has_wrong_length, lacks_point = (lengths > 0) & (lengths != len(levels)), np.isnan(point)
    for row in np.flatnonzero(has_wrong_length & lacks_point).tolist():
        detail = f"{reader.place('quantiles')}: {lengths[row]} numbers for {len(levels)} quantiles"
        reader.reject(row, "bad_quantiles", detail)
    lacking = "median" if MEDIAN in levels else "median to use instead, since the setting `quantiles` lacks 0.5"
    for row in np.flatnonzero(lacks_point).tolist():
        reader.reject(row, "missing_output", f"the prediction has no {reader.place('prediction')}, and no {lacking}")
    output = as_output(point, levels, values)
    warnings = {
        "crossed_quantiles": Quantiles.from_output(output).is_crossed,
        "missing_quantiles": np.isnan(values).any(axis=1) & ~has_wrong_length,
        "quantiles_of_wrong_length": has_wrong_length,
    }
    return Outputs(np.full(len(reader), NO_CLASS), output, warnings)
