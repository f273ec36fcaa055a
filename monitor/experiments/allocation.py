"""Examines how traffic was shared among the arms. Nothing here reads an outcome, so nothing here can favour an arm.

`Allocation.strata` splits time into *strata*, periods in which the shares were steady, and the analysis compares the
arms within each stratum. This removes the bias that arises if an arm's share is ramped up while the metric has a trend.
Say that a challenger has 5% of the traffic in a week when 10% of all users buy, and 50% in a week when 30% buy. In
plain totals it leads by 28% to 17%, though it is no better.

`SampleRatioTest` checks the shares against the planned `split`. If they differ, one arm is probably losing events or
the assignment is not random, and no comparison can be trusted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from scipy.special import chdtri, gammaln

from monitor.config.experiment import ExperimentSettings
from monitor.core.arrays import Floats, Ints, run_starts

MAX_STRATA = 50
FALSE_CUT_PROBABILITY = 1e-5
"""The chance that one candidate *cut*, a change point between two strata, is significant though the shares are steady.

A needless cut costs almost no precision, but it makes the reported figures differ a little from the plain totals.
"""
MAX_BLOCKS, MIN_BLOCK_SIZE = 200, 50
"""To measure how bursty the traffic is, it is split into up to about 200 blocks of about 50 predictions or more."""
MIN_RUNNING_PREDICTIONS = 10
"""An arm with fewer predictions than this in a stratum was only smoke-tested there, and does not count as running."""
PRIOR_UNITS = 1000
"""The strength of the sample-ratio test's prior. It expects a faulty share to be off by about 1.6 points at 50/50."""
MISMATCH_EVIDENCE, RECOVERY_EVIDENCE = 1000, 10
"""A mismatch is flagged once the likelihood ratio reaches 1,000 (p = 0.001), and cleared when it falls under 10."""


@dataclass(frozen=True)
class Allocation:
    """Traffic, with a row for each bucket that has any, in time order, and a column for each arm, the control first.

    An argument `strata` lists the first row of each stratum.
    """

    starts: Ints  # the start of each row's bucket, in event time
    predictions: Floats
    units: Floats  # a unit counts where it was first seen; a prediction without a unit is a unit of its own

    def before(self, end: int) -> "Allocation":
        """Returns the buckets that start before `end`."""
        count = self.starts.searchsorted(end)
        return Allocation(self.starts[:count], self.predictions[:count], self.units[:count])

    def shared_ranges(self, strata: Sequence[int]) -> list[tuple[int, int]]:
        """Returns the first row and the exclusive last row of each stratum in which two arms ran side by side."""
        edges = [*(row for row in strata if row < len(self.starts)), len(self.starts)]
        return [
            (start, end)
            for start, end in pairwise(edges)
            if np.count_nonzero(self.predictions[start:end].sum(axis=0) >= MIN_RUNNING_PREDICTIONS) >= 2
        ]

    def first_shared_row(self, strata: Sequence[int]) -> int:
        """Returns the first row in which two arms ran side by side.

        If no stratum has two running arms, it returns the row in which a second arm was first seen. If no second arm
        has been seen, it returns the number of rows.
        """
        if shared := self.shared_ranges(strata):
            return shared[0][0]
        arms_seen = (self.predictions.cumsum(axis=0) > 0).sum(axis=1)
        return int(np.count_nonzero(arms_seen < 2))

    def one_stratum(self) -> list[int]:
        return [0] if len(self.starts) else []

    def strata(self) -> list[int]:
        """Returns the first row of each period of steady shares.

        The method is binary segmentation: make the cut with the largest G statistic, and repeat until no cut is
        significant. Shares of 5%, 5%, 50% and 50% in four busy buckets give [0, 2].
        """
        if len(self.starts) < 2 or self.predictions.shape[1] < 2:
            return self.one_stratum()
        # A row for each arm. Column k has the arm's predictions before bucket k.
        cumulative = np.zeros((self.predictions.shape[1], len(self.starts) + 1))
        cumulative[:, 1:] = self.predictions.T.cumsum(axis=1)
        threshold = _g_threshold(FALSE_CUT_PROBABILITY, len(cumulative)) * self._overdispersion(cumulative)
        best_cuts = {(0, len(self.starts)): _best_cut(cumulative, 0, len(self.starts))}
        while len(best_cuts) < MAX_STRATA:
            (start, end), (g, cut) = max(best_cuts.items(), key=lambda item: item[1])
            if g <= threshold:
                break
            del best_cuts[start, end]
            best_cuts |= {rows: _best_cut(cumulative, *rows) for rows in ((start, cut), (cut, end))}
        return sorted(start for start, _ in best_cuts)

    def _overdispersion(self, cumulative: Floats) -> float:
        """Estimates how many times more the shares vary than they would if each prediction were assigned by itself.

        A user who makes 20 predictions in one visit puts all 20 into one arm, and that must not be mistaken for a
        change of the shares. The estimate is the median G between neighbouring blocks, divided by the median that
        chance gives. A few real changes do not move a median. The result lies between 1 and the predictions per unit.
        """
        total = cumulative.sum(axis=0)
        per_unit = total[-1] / max(self.units.sum(), 1)
        if per_unit <= 1:
            return 1.0
        blocks = np.diff(cumulative[:, run_starts(total // max(total[-1] / MAX_BLOCKS, MIN_BLOCK_SIZE))])
        g = _g_statistic(blocks[:, :-1], blocks[:, 1:])
        return float(np.clip(np.median(g) / _g_threshold(0.5, len(cumulative)), 1, per_unit)) if len(g) else 1.0


@cache
def _g_threshold(probability: float, arm_count: int) -> float:
    """Returns the G statistic that steady shares exceed with this probability: 19.5 for 1e-5 and two arms."""
    return float(chdtri(arm_count - 1, probability))


def _log_likelihood(counts: Floats) -> Floats:
    """Returns the multinomial log-likelihood of each column of counts by arm, under that column's own shares."""
    total = counts.sum(axis=0)
    result: Floats = (counts * np.log(np.maximum(counts, 1))).sum(axis=0) - total * np.log(np.maximum(total, 1))
    return result


def _g_statistic(a: Floats, b: Floats) -> Floats:
    """Returns the G statistic for two periods' counts by arm. It is large if their shares differ."""
    return 2 * (_log_likelihood(a) + _log_likelihood(b) - _log_likelihood(a + b))


def _best_cut(cumulative: Floats, start: int, end: int) -> tuple[float, int]:
    """Returns the largest G statistic of any cut between rows `start` and `end`, and the first row after the cut."""
    at_cut = cumulative[:, start:end]
    fits = _log_likelihood(at_cut - at_cut[:, :1]) + _log_likelihood(cumulative[:, end, None] - at_cut)
    # The first candidate leaves nothing before it, so its fit is that of making no cut.
    return 2 * float(fits.max() - fits[0]), start + int(fits.argmax())


@dataclass(frozen=True)
class SampleRatioTest:
    """Tests whether the units were shared among the arms as planned.

    Under a plan of 50/50, 4,100 units against 3,900 are chance, and 4,400 against 3,600 are a mismatch.
    """

    planned: Floats  # each arm's share; they add up to 1
    units: Floats  # each arm's units in the test
    log_evidence: float
    earlier_units: float  # the units that were left out, since they were first seen before a challenger ran

    def is_mismatch(self, was_mismatch: bool) -> bool:
        """Says whether to flag a mismatch. Keeping the flag takes less evidence, so that the alert does not flap."""
        return self.log_evidence >= float(np.log(RECOVERY_EVIDENCE if was_mismatch else MISMATCH_EVIDENCE))


def check_sample_ratio(
    allocation: Allocation, strata: Sequence[int], settings: ExperimentSettings
) -> SampleRatioTest | None:
    """Runs the sample-ratio test, or returns None if the experiment is paired or has no `split`.

    Without a `start`, the time in which the control ran alone is left out, or it would look like a mismatch. The bucket
    in which the challenger began is then left out too, since the challenger may have run for only a part of it.
    """
    if settings.paired or not settings.split:
        return None
    planned = np.array([settings.split[arm] for arm in settings.named_arms]) / sum(settings.split.values())
    first_row = allocation.first_shared_row(strata) if settings.start is None else 0
    if first_row > 0:
        first_row += 1
    units = allocation.units[first_row:].sum(axis=0)
    return SampleRatioTest(planned, units, mismatch_evidence(units, planned), allocation.units.sum() - units.sum())


def mismatch_evidence(counts: Floats, planned: Floats) -> float:
    """Returns the log-likelihood ratio of a Dirichlet mixture of shares against the planned shares.

    The ratio is valid however often it is read (Lindon and Malek, 2022).
    """
    prior = PRIOR_UNITS * planned
    return float(_log_beta(prior + counts) - _log_beta(prior) - counts @ np.log(planned))


def _log_beta(weights: Floats) -> float:
    return float(gammaln(weights).sum() - gammaln(weights.sum()))
