"""Works out how many cases an experiment will need, for the command `plan`.

The sizes use the same variances, guards and confidence sequence as a running experiment.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri, owens_t

from monitor.core.errors import UserError
from monitor.experiments.contrast import MIN_CASES, MIN_EVENTS, MIN_PER_CLASS
from monitor.stats.sequential import ConfidenceSequence


@dataclass(frozen=True)
class PlannedMetric:
    """What is assumed about the deciding metric."""

    control_variance: float  # the variance of one case in the control
    challenger_variance: float  # the variance of one case in a challenger that has the effect
    min_cases: float = MIN_CASES  # the fewest cases in an arm that pass the guards
    is_proportion: bool = False

    def adjusted(self, correlation: float) -> "PlannedMetric":
        """Describes the same metric with a covariate. A correlation of 0.7 leaves 51% of the variance."""
        left = 1 - correlation**2
        return replace(
            self, control_variance=self.control_variance * left, challenger_variance=self.challenger_variance * left
        )


def planned_proportion(rate: float, effect: float) -> PlannedMetric:
    """Describes a proportion that is `rate` in the control, and `rate` + `effect` in the challenger."""
    challenger, middle = rate + effect, rate + effect / 2
    min_cases = max(MIN_CASES, MIN_EVENTS / min(middle, 1 - middle))
    return PlannedMetric(rate * (1 - rate), challenger * (1 - challenger), min_cases, is_proportion=True)


def planned_auc(auc: float, effect: float, positives: float) -> PlannedMetric:
    """Describes an AUC on labels of which the share `positives` is positive.

    The variance is that of a large sample whose scores are normal in each class, with the same spread in both.
    """

    def variance(value: float) -> float:
        return float(value * (1 - value) - 2 * owens_t(ndtri(value), 3**-0.5)) / (positives * (1 - positives))

    return PlannedMetric(variance(auc), variance(auc + effect), MIN_PER_CLASS / min(positives, 1 - positives))


@dataclass(frozen=True)
class SampleSizes:
    """Numbers of cases in all arms together. The field names are keys of `plan --json`.

    The two sequential sizes ignore the chance of deciding earlier, so they are on the high side.
    """

    fixed: int  # the size at which a classical test that is read once, at its end, has the wanted power
    typical: int  # the size by which half of all sequential tests have decided
    sequential: int  # the size at which a sequential test has the wanted power


def sample_sizes(
    metric: PlannedMetric, effect: float, shares: list[float], alpha: float, power: float, as_min_effect: bool
) -> SampleSizes:
    """Returns the cases that the smallest challenger needs to detect an effect. Raises UserError if none suffice.

    `shares` has each arm's share of the traffic, the control's first. `alpha` is that of one comparison.
    `as_min_effect` says that the experiment will have this effect as its `min_effect`. For example, finding a rise from
    0.19 to 0.1995 at 50/50, with alpha 0.05 and 80% power, takes 54,552 cases in a fixed test and 120,512 sequentially.
    """
    # These are variances of the difference for a total of one case. With N cases in all arms together, divide by N.
    a, b = shares[0], min(shares[1:])
    unpooled = metric.control_variance / a + metric.challenger_variance / b
    between_arms = effect**2 * a * b / (a + b) ** 2 if metric.is_proportion else 0
    within_arms = (a * metric.control_variance + b * metric.challenger_variance) / (a + b)
    pooled = (within_arms + between_arms) * (1 / a + 1 / b)
    under_null = pooled if metric.is_proportion else unpooled
    fixed = ((ndtri(1 - alpha / 2) * math.sqrt(under_null) + ndtri(power) * math.sqrt(unpooled)) / effect) ** 2

    # Start from the smallest experiment that passes the guards, and ask how many times it must grow.
    smallest = metric.min_cases / min(a, b)
    variance, n = max(pooled, unpooled) / smallest, smallest * 4 * a * b / (a + b)
    sequence = ConfidenceSequence(np.array([variance]), np.array([n]), abs(effect) if as_min_effect else None)
    typical, with_power = sequence.growth(abs(effect), alpha, 0.5), sequence.growth(abs(effect), alpha, power)
    if typical is None or with_power is None:
        raise UserError(f"An effect of {effect:g} is too small for any experiment to detect.")
    return SampleSizes(math.ceil(fixed), math.ceil(smallest * typical), math.ceil(smallest * with_power))
