"""Corrects a classifier's cells for who gets a label. `SelectionAdjustment` is one of a task's adjustments.

Each window is corrected from its own counts, version by version, so a change in the sampling changes no metric. A
segment takes the weights of its version's whole traffic. Where some scores have no usable labels, nothing is made up
for them: they get a caveat, and the metrics that need them are undefined.

The user's own weights are corrected too, unless they already make up for the sampling or for the hold-out.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.bins import NO_SCORE
from monitor.aggregates.cells import Cells, merge
from monitor.aggregates.statistics import Stat
from monitor.aggregates.tally import Tally
from monitor.aggregates.units import UNIT_SUMS
from monitor.core.arrays import Bools, Floats, Ints, divide, expand, group_sum, run_starts
from monitor.stats.design_effects import Coverage
from monitor.stats.poststratification import (
    find_gaps,
    stratum_weights,
    weights_include_hold_out,
    weights_include_sampling,
)
from monitor.stats.selection import MIN_POSITIVES
from monitor.tasks.caveats import Caveat, caveat_cells, gap_score_cells
from monitor.tasks.classifier import Classifier
from monitor.tasks.custom import weighted_by_score
from monitor.tasks.strata import BinTable

NEARLY_ALL = 0.98
"""A version whose every class has labels for this share of its predictions is not weighted for the missing ones."""
MIN_LABELS_ALONE = 100
"""In a multiclass model, classes share their strata if both their actual and expected labels are fewer than this."""
UNUSUAL_Z = 4
"""A class whose number of labels is this many standard errors from its share of them has its own strata even so."""
STILL_BLOCKED_Z = 2.5
MIN_LABELS_MISSED = 30
"""A class counts as never labelled if it has no labels, although an even sample would have given it this many."""


@dataclass(frozen=True)
class SelectionAdjustment:
    """Weights the labelled predictions up to all predictions, those that fail `labels.possible_where` included."""

    task: Classifier
    by_score: bool = False  # whether the labelled share differs by score among the predictions that can get a label
    blocked_from: int | None = None  # the `POSITION` from which the labels show a binary model's cases to be blocked

    def __call__(self, cells: Cells) -> Cells:
        overall = cells.overall()
        if not overall.holds(Stat.PREDICTIONS).any() or not len(table := self.task.bin_table(overall)):
            return cells
        weights, gaps = np.ones(len(table)), np.zeros(len(table), np.int64)
        given = self.task.weight_table(overall, table) if has_weights(overall) else None
        summed = given if given and has_weights(overall.select(Stat.PREDICTIONS)) else table
        clump = self._rows_sampled_together(overall)
        for version in np.unique(table.versions).tolist():
            own = table.versions == version
            rows = table.where(own)
            by_score = self.by_score and not (given and make_up_for_sampling(rows, given.where(own)))
            weights[own], gaps[own] = self._correct(rows, by_score, clump)
            if by_score and _lacks_labels(rows):
                continue  # These factors scale the labels up to all predictions, whatever the user's weights.
            if summed is not table:
                weights[own] = _beside_given_weights(weights[own], rows, summed.where(own), gaps[own])
            elif given:
                weights[own] = 1  # Only outcomes have weights, so the blocked rows have none to compare them with.
        if (weights == 1).all() and not gaps.any():
            return cells
        corrected = self.task.weighted_cells(cells, table, weights, is_blocked=gaps == Caveat.BLOCKED)
        if self.task.has_positive_class and self.task.custom:
            corrected = weighted_by_score(corrected, table, weights)
        caveats = [*self._caveats(corrected, table, summed, weights, gaps)]
        # The user's weights may be on the outcomes, and then nothing says what the predictions in a gap weigh.
        if self.task.top_shares and not given:
            caveats += _gap_scores(table, weights, gaps)
        return merge([corrected, *caveats])

    def _rows_sampled_together(self, overall: Cells) -> float:
        """Returns the design effect of getting a label. If whole customers are sampled, many bins stay empty."""
        if not overall.holds(UNIT_SUMS).any():
            return 1
        stats = self.task.stats_by_group(overall.pooled())
        return float(stats.design_effects(Coverage(), stats.predictions)[0])

    def _correct(self, table: BinTable, by_score: bool, clump: float) -> tuple[Floats, Ints]:
        """Returns the weight of each bin of one version, and the kind of its gap, if it is in one."""
        weights, gaps = np.ones(len(table)), np.where(self._blocked(table), Caveat.BLOCKED, Caveat.NONE)
        sampled = table.labelled if by_score and _lacks_labels(table) else table.labellable
        if (sampled == table.predictions).all():
            return weights, gaps
        bins, band = table.bins, table.band
        for own in self._sets_of_classes(table, sampled):
            own = own & (gaps == Caveat.NONE)
            if (sampled[own] == table.predictions[own]).all():
                continue
            _, first, at = np.unique(bins[own], return_index=True, return_inverse=True)
            predictions, rows = (group_sum(at, each[own], 0) for each in (table.predictions, sampled))
            is_gap = find_gaps(predictions, rows / clump, table.probability[own][first])
            weights[own] = stratum_weights(band[own][first], predictions * ~is_gap, rows)[at]
            in_gap = np.flatnonzero(own)[is_gap[at]]
            could_be_labelled = table.labellable[in_gap].sum() > table.unlabellable[in_gap].sum()
            gaps[in_gap] = Caveat.UNSAMPLED if could_be_labelled else Caveat.UNLABELLABLE
        return weights, gaps

    def _blocked(self, table: BinTable) -> Bools:
        """Marks the bins from `blocked_from` on, unless this window shows that it has their labels after all.

        That is so for a reference file, once blocking has ended, and once `labels.possible_where` marks the cases.
        """
        nothing = np.zeros(len(table), bool)
        if self.blocked_from is None:
            return nothing
        above = table.positions >= self.blocked_from
        if above.all() or not above.any():
            return above
        fall = table.fall_at(self.blocked_from)
        if table.unlabellable[above].any():
            return above if fall.z > STILL_BLOCKED_Z and fall.ratio < 1 / 2 else nothing
        return nothing if table.hits[above].sum() >= MIN_POSITIVES and 1 <= fall.ratio < np.inf else above

    def _sets_of_classes(self, table: BinTable, sampled: Floats) -> Iterator[Bools]:
        """Marks the bins of each set of classes that is weighted by itself."""
        served = table.served
        predictions, rows = np.bincount(served, table.predictions), np.bincount(served, sampled)
        expected = predictions * rows.sum() / predictions.sum()
        is_unusual = np.abs(np.sqrt(rows) - np.sqrt(expected)) > UNUSUAL_Z / 2
        is_alone = (np.maximum(rows, expected) >= MIN_LABELS_ALONE) | is_unusual | self.task.has_positive_class
        for index in np.flatnonzero(is_alone & (predictions > 0)).tolist():
            yield served == index
        yield ~is_alone[served]

    def _caveats(self, cells: Cells, table: BinTable, summed: BinTable, weights: Floats, gaps: Ints) -> Iterator[Cells]:
        """Yields each version's caveats, for all its traffic and for each of its segments."""
        groups = keys.group_of(cells.keys)
        groups = groups[run_starts(groups)]
        first = run_starts(table.versions, table.served)
        of_class, versions, served = np.cumsum(first) - 1, table.versions[first], table.served[first]
        wanted = keys.group_version(groups)
        group, at = expand(versions.searchsorted(wanted), versions.searchsorted(wanted, side="right"))

        def by_class(values: Floats | Bools) -> Floats:
            return group_sum(of_class, values, len(served))[at]

        for kind in np.unique(gaps[gaps != Caveat.NONE]).tolist():
            has_gap = by_class(gaps == kind) > 0
            yield caveat_cells(groups[group][has_gap], Caveat(kind), served[at][has_gap])
        usable = table.predictions * (gaps == Caveat.NONE)
        typical = divide(by_class(usable * weights), by_class(usable))
        row_weight = divide(by_class(summed.predictions), by_class(table.predictions))
        unseen_squares = typical * (typical - 1) * row_weight**2
        is_adjusted = by_class(usable * (weights != 1)) > 0
        adjusted = groups[group][is_adjusted], served[at][is_adjusted]
        yield caveat_cells(adjusted[0], Caveat.ADJUSTED, adjusted[1], unseen_squares[is_adjusted])
        unseen = self.task.lacks_labels_of(cells, *adjusted)
        yield caveat_cells(adjusted[0][unseen], Caveat.UNSAMPLED, adjusted[1][unseen])


def _gap_scores(table: BinTable, weights: Floats, gaps: Ints) -> Iterator[Cells]:
    """Yields each version's cells of GAP_SCORES, which say whether a top share of the scores reaches into a gap."""
    in_gap, has_score = gaps != Caveat.NONE, table.bins != NO_SCORE
    for version in np.unique(table.versions[in_gap & has_score]).tolist():
        own = (table.versions == version) & has_score
        usable, chosen = own & ~in_gap, own & in_gap
        scale = (weights * table.labelled)[usable].sum() / max(table.predictions[usable].sum(), 1)
        yield gap_score_cells(table.versions[chosen], table.bins[chosen], scale * table.predictions[chosen])


def has_weights(cells: Cells) -> bool:
    """Says whether any row has a weight other than 1."""
    return cells.is_weighted and not np.allclose(cells.cases.weight, cells.count)


def make_up_for_sampling(rows: BinTable, summed: BinTable) -> bool:
    """Says whether one version's weights, whose sums by bin are `summed`, allow for the chance of a label."""
    by_class, labelled = np.bincount(rows.served, rows.labellable), np.bincount(rows.served, rows.labelled)
    if (by_class[labelled == 0] * labelled.sum() >= MIN_LABELS_MISSED * by_class.sum()).any():
        return False  # No weight makes up for a class that gets no labels.
    bands = rows.bands()
    return weights_include_sampling(bands.labelled, summed.bands().labelled, divide(bands.predictions, bands.labelled))


def _beside_given_weights(factors: Floats, rows: BinTable, summed: BinTable, gaps: Ints) -> Floats:
    """Turns one version's factors for rows into factors for the user's weights, whose sums by bin are `summed`.

    Unless those weights include the hold-out's, the cases held out in each class take on the blocked cases' weight.
    """
    factors = np.where(gaps == Caveat.NONE, np.maximum(factors, 1), 1)
    # Weighted rows without a score are counted only roughly, so their labels are counted in their place.
    passed = Tally(
        np.where(rows.bins == NO_SCORE, rows.labelled, rows.labellable), summed.labellable, summed.labellable
    )
    blocked = Tally(rows.unlabellable, summed.unlabellable, summed.unlabellable)
    if weights_include_hold_out(passed, blocked, 1 - 1 / factors):
        return np.ones(len(factors))
    missing = np.bincount(rows.served, blocked.weight * (factors > 1))
    added = np.bincount(rows.served, passed.weight * (factors - 1))
    scaled: Floats = 1 + (factors - 1) * np.where(added > 0, divide(missing, added), 1)[rows.served]
    return scaled


def _lacks_labels(table: BinTable) -> bool:
    """Says whether the version has labels, but some class has them for under NEARLY_ALL of its predictions."""
    labelled, labellable = (np.bincount(table.served, each) for each in (table.labelled, table.labellable))
    return bool(labelled.any() and (labelled < NEARLY_ALL * labellable).any())
