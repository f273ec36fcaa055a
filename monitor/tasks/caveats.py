"""Says which metrics of a group cannot be known, and which were corrected for who gets a label.

An adjustment writes its *caveats* as cells, so that they stay with their group wherever the cells go. Every metric of a
task is then undefined in a group that has a gap among the predictions that the metric needs.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.cells import Cells, collect, sums_of
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import Statistic
from monitor.aggregates.tally import Tally
from monitor.core.arrays import Bools, Floats, Ints, group_max, group_sum

CAVEAT = Statistic(code=24, bits={"kind": 3, "served": 10}, columns=("unseen_squares",))
"""A caveat about the predictions of one class served. These cells are never stored.

For an adjusted class, the column has the squared weight of one typical labelled row. A sample often lacks the rare
mistakes among its heavy rows by chance, so the variances that depend on those allow for one more such row.
"""
GAP_SCORES = Statistic(code=28, bits={"bin": 12}, columns=("cases",))
"""A binary model's predictions that are in a gap, by score bin. Only all traffic has these, and they are never stored.

The column counts them on the scale of the adjusted labels: if half of the other predictions are labelled, it has half.
"""


class Caveat(IntEnum):
    """The kinds of caveat. Every kind after ADJUSTED is a *gap*: some predictions have no usable labels."""

    NONE = 0  # a cell of this kind only has unseen squares, as for sampled rows
    ADJUSTED = 1  # the labels were weighted to stand for all predictions
    UNSAMPLED = 2  # they could have got a label, and none did
    UNLABELLABLE = 3  # they fail `labels.possible_where`
    BLOCKED = 4  # the labels show that they are blocked


REASONS = {
    Caveat.ADJUSTED: "labels depend on the score, and this metric cannot be corrected for that",
    Caveat.UNSAMPLED: "no prediction in some range of scores has a label",
    Caveat.UNLABELLABLE: "no prediction in some range of scores can get a label",
    Caveat.BLOCKED: "flagged cases seem to be blocked, so their labels never come",
}
"""Why a caveat leaves a metric undefined."""


class Needs(NamedTuple):
    """The labels that a metric needs."""

    served: int | None = None  # it reads only the predictions of this class; None is all of them
    blocked: bool = True  # False if it is about the cases that were let through
    unweighted: bool = False  # True if its cells cannot be weighted by score
    top: float | None = None  # it reads only this share of the predictions, those with the highest scores
    negatives: bool = True  # False if the positive labels alone give its value


@dataclass(frozen=True)
class Caveats:
    """The caveats of some groups."""

    histogram: GroupedHistogram
    labelled_top: Floats  # for each group, the share of its predictions that is known to score above every gap

    @property
    def is_adjusted(self) -> Bools:
        return self.histogram.total(self.histogram["kind"] == Caveat.ADJUSTED) > 0

    def unseen_squares(self, classes: int) -> Floats:
        """Returns what one more labelled row would add to Σw², by group and by class served, if that is adjusted."""
        place = self.histogram.group * classes + self.histogram["served"]
        return group_sum(place, self.histogram["unseen_squares"], self.histogram.size * classes).reshape(-1, classes)

    def against(self, needs: Needs) -> Ints:
        """Returns, for each group, the caveat that leaves a metric undefined, or Caveat.NONE."""
        kind = self.histogram["kind"]
        applies = (kind > Caveat.ADJUSTED) | needs.unweighted
        if needs.served is not None:
            applies &= self.histogram["served"] == needs.served
        if not needs.blocked:
            applies &= kind < Caveat.UNLABELLABLE
        if needs.top is not None and not needs.unweighted:
            applies &= (needs.top > self.labelled_top)[self.histogram.group]
        return group_max(self.histogram.group[applies], kind[applies], self.histogram.size, Caveat.NONE)


def gap_score_cells(versions: Ints, bins: Ints, cases: Floats) -> Cells:
    """Returns a cell of all traffic for each entry."""
    sums = sums_of(GAP_SCORES, Tally.unweighted(np.ones(len(bins))), {"cases": cases})
    return collect(keys.pack(versions, GAP_SCORES, GAP_SCORES.pack(bin=bins)), sums)


def caveat_cells(groups: Ints, kind: Ints | Caveat, served: Ints, unseen_squares: Floats | None = None) -> Cells:
    """Returns a cell for each entry. `groups` has the numbers that `keys.group_of` gives."""
    cell = CAVEAT.pack(kind=np.broadcast_to(kind, groups.shape), served=served)
    columns = {} if unseen_squares is None else {"unseen_squares": unseen_squares}
    sums = sums_of(CAVEAT, Tally.unweighted(np.ones(len(groups))), columns)
    return collect(keys.with_group(keys.pack(0, CAVEAT, cell), groups), sums)
