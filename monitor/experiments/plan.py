"""How many cases an experiment needs, before it has any."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, owens_t

from monitor.core.errors import UserError
from monitor.experiments import contrast
from monitor.stats.sequential import ConfidenceSequence


@dataclass(frozen=True)
class Outcome:
    """The variance of one case, under the control and under the effect, and the fewest cases that the guards allow."""

    control: float
    treated: float
    fewest: float = contrast.MIN_CASES
    is_proportion: bool = False


def of_rate(rate: float, effect: float) -> Outcome:
    after, middle = rate + effect, rate + effect / 2
    fewest = max(contrast.MIN_CASES, contrast.MIN_EVENTS / min(middle, 1 - middle))
    return Outcome(rate * (1 - rate), after * (1 - after), fewest, is_proportion=True)


def of_auc(auc: float, effect: float, positives: float) -> Outcome:
    """For a large sample with that share of positives, whose scores are normal in each class, with one spread."""

    def variance(a: float) -> float:
        return float(a * (1 - a) - 2 * owens_t(ndtri(a), 3**-0.5)) / (positives * (1 - positives))

    return Outcome(variance(auc), variance(auc + effect), contrast.MIN_OF_A_CLASS / min(positives, 1 - positives))


@dataclass(frozen=True)
class Sizes:
    """Cases in all arms together."""

    fixed: int  # for one look, at the end
    typical: int  # by when half of all sequential tests have decided, at the latest
    sequential: int  # by when a sequential test has the power asked for


def sizes(outcome: Outcome, effect: float, shares: list[float], alpha: float, power: float, tuned: bool) -> Sizes:
    """`alpha` is that of one comparison, and the first share is the control's. With `tuned`, `min_effect` is set."""
    a, b = shares[0], min(shares[1:])
    unpooled = outcome.control / a + outcome.treated / b
    between = effect**2 * a * b / (a + b) ** 2 * outcome.is_proportion
    pooled = ((a * outcome.control + b * outcome.treated) / (a + b) + between) * (1 / a + 1 / b)
    null = pooled if outcome.is_proportion else unpooled
    fixed = ((ndtri(1 - alpha / 2) * math.sqrt(null) + ndtri(power) * math.sqrt(unpooled)) / effect) ** 2

    least = outcome.fewest / min(a, b)
    variance, n = max(pooled, unpooled) / least, least * 4 * a * b / (a + b)
    start = ConfidenceSequence(np.array([variance]), np.array([n]), abs(effect) if tuned else None)
    typical, enough = (start.growth(abs(effect), alpha, each) for each in (0.5, power))
    if typical is None or enough is None:
        raise UserError(f"An effect of {effect:g} is too small for any experiment to detect.")
    return Sizes(*map(math.ceil, (fixed, least * typical, least * enough)))
