"""Checks the arms' shares against the planned `split`.

If they differ, one arm is probably losing events or the assignment is not random, and no comparison can be trusted.

The split is of all traffic, and a sample of it need not have the same shares. A unit therefore counts with the weight
of its first prediction: 1,000 units of weight 10 and 10,000 units of weight 1 fit a split of 50/50.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from monitor.aggregates.tally import Tally
from monitor.config.experiment import ExperimentSettings
from monitor.core.arrays import Floats, divide
from monitor.experiments.allocation import Allocation

PRIOR_UNITS = 1000
"""The strength of the sample-ratio test's prior. It expects a faulty share to be off by about 1.6 points at 50/50."""
MISMATCH_EVIDENCE, RECOVERY_EVIDENCE = 1000, 10
"""A mismatch is flagged once the likelihood ratio reaches 1,000 (p = 0.001), and cleared when it falls under 10."""


@dataclass(frozen=True)
class SampleRatioTest:
    """Tests whether the units were shared among the arms as planned.

    Under a plan of 50/50, 4,100 units against 3,900 are chance, and 4,400 against 3,600 are a mismatch.
    """

    planned: Floats  # each arm's share; they add up to 1
    units: Floats  # each arm's units in the test
    shares: Floats  # the shares of all traffic that those units stand for; 0 while there are none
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
    units = allocation.unit_cases[first_row:].map(lambda each: each.sum(axis=0))
    counts = units.count
    if units.is_weighted:
        counts = _effective_counts(units, planned, units_repeat=allocation.predictions.sum() > allocation.units.sum())
    shares, earlier_units = divide(counts, counts.sum()), allocation.units.sum() - units.count.sum()
    return SampleRatioTest(planned, units.count, shares, mismatch_evidence(counts, planned), earlier_units)


def _effective_counts(units: Tally, planned: Floats, units_repeat: bool) -> Floats:
    """Returns counts by arm that have the shares of the units' weights, and are as certain as those shares are."""
    is_seen = units.weight > 0
    if not is_seen.any():
        return units.weight
    mean_weight = np.where(is_seen, divide(units.weight, units.count), units.weight.sum() / units.count.sum())
    weight = units.weight
    if units_repeat:
        # If one prediction in ten is logged, a user who makes one stands for ten users, and a user who makes hundreds
        # stands for one. An arm that is sampled more thinly than another thus has a range of possible sizes. It is
        # given the size in that range which is nearest to the plan.
        densest = np.where(is_seen, mean_weight, np.inf).argmin()
        weight = np.clip(planned * weight[densest] / planned[densest], units.count * mean_weight[densest], weight)
    # A small arm may not have met its heavy rows yet, so each arm's weights are taken to vary as much as any arm's.
    typical_weight = mean_weight * divide(units.count, units.effective).max()
    # The counts are divided by the largest factor by which the weights inflate the variance of any contrast of shares.
    projection = np.eye(len(planned)) - np.sqrt(np.outer(planned, planned))
    counts: Floats = weight / np.linalg.eigvalsh(projection * typical_weight @ projection).max()
    return counts


def mismatch_evidence(counts: Floats, planned: Floats) -> float:
    """Returns the log-likelihood ratio of a Dirichlet mixture of shares against the planned shares.

    The ratio is valid however often it is read (Lindon and Malek, 2022).
    """
    prior = PRIOR_UNITS * planned
    return float(_log_beta(prior + counts) - _log_beta(prior) - counts @ np.log(planned))


def _log_beta(weights: Floats) -> float:
    return float(gammaln(weights).sum() - gammaln(weights.sum()))
