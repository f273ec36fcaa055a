"""Simulates experiments that have a covariate, for the last two tables of benchmarks/experiments.py.

With units, one analysis reads thousands of cells, and 1,000 of them take seconds. `looks` therefore first computes a
grid of analyses, each on about 12% more data than the last. It then computes every analysis between two of those if
either comes within reach of a verdict. A z of 2.5 at both ends rises to the 3.3 that a verdict needs in fewer than one
of 10,000 such stretches. A test shows that this gives the same decisions as computing all analyses.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.random import Generator

from benchmarks.analyses import Trial, tests_at
from monitor.core.arrays import Array, Floats, Ints, ratio
from monitor.experiments.contrast import InsufficientData
from monitor.stats.linearization import Cases
from tests import data

ANALYSES, ALPHA, CORRELATION = 1000, 0.05, 0.7
GRID_SIZE, NEAR_Z, NEAR_BALANCE_P = 60, 2.5, 0.2


def _trial(arm: Ints, y: Array, x: Array, unit: Array | None = None) -> Trial:
    step = np.arange(len(arm)) * ANALYSES // len(arm)
    cases = Cases(0 * step, np.zeros((len(step), 1)), 0.0 * step, values={0: 1.0 * y})
    return Trial(ANALYSES, ("first",), step, arm, cases, unit=unit, covariate=1.0 * x)


def _correlated(random: Generator, size: int, correlation: float = CORRELATION) -> tuple[Floats, Floats]:
    x = random.normal(size=size)
    return x, correlation * x + np.sqrt(1 - correlation**2) * random.normal(size=size)


def normal(random: Generator, effect: float = 0, size: int = 20_000, shift: float = 0) -> Trial:
    """`shift` is by how much the treatment moves the covariate, which it must not do."""
    arm, (x, y) = random.integers(2, size=size), _correlated(random, size)
    return _trial(arm, 10 + y + effect * arm, 10 + x + shift * arm)


def _spending(random: Generator, wealth: Floats) -> Floats:
    """A third of the visits buy, for an amount that is log-normal around the user's `wealth`."""
    return (random.random(len(wealth)) < 1 / 3) * wealth * random.lognormal(0, 0.5, len(wealth))


def revenue(random: Generator, share: float = 0.5, size: int = 20_000) -> Trial:
    """Both numbers are mostly 0, with a heavy tail. A fifth of the users are new, and lack the covariate."""
    wealth = random.lognormal(3, 1.5, size)
    earlier = np.where(random.random(size) < 0.2, np.nan, sum(_spending(random, wealth) for _ in range(3)))
    return _trial(1 * (random.random(size) < share), _spending(random, wealth), earlier)


def repeating_units(random: Generator, effect: float = 0, size: int = 10_000, users: int = 3000) -> Trial:
    """Users of unequal activity each have their own skewed level of spending, and a tenth of them are new."""
    activity, (x, level) = random.lognormal(0, 1, users), _correlated(random, users, 0.8)
    user, arm = random.choice(users, size, p=activity / activity.sum()), random.integers(2, size=users)
    earlier = np.where(random.random(users) < 0.1, np.nan, np.exp(3 + x))
    y = _spending(random, np.exp(3 + level[user])) * (1 + effect * arm[user])
    return _trial(arm[user], y, earlier[user], random.integers(1, 2**63, users, np.uint64)[user])


def ramp(random: Generator, size: int = 20_000) -> Trial:
    """The challenger goes from 5% to half of the traffic, while both numbers rise. The rows have log-normal weights."""
    time, (x, y) = np.arange(size) / size, _correlated(random, size)
    arm = 1 * (random.random(size) < np.array([0.05, 0.2, 0.5])[(3 * time).astype(int)])
    return replace(_trial(arm, 10 + y + time, 10 + x + 2 * time), weights=random.lognormal(0, 0.5, size))


def nearly_equal(random: Generator, size: int = 20_000) -> Trial:
    """A subscription that one user in 500 starts or ends. The covariate is whether they had it before."""
    x = random.random(size) < 0.5
    return _trial(1 * (random.random(size) < 0.1), x ^ (random.random(size) < 0.002), x)


def real(random: Generator, file: str, y: str, x: str, size: int = 20_000) -> Trial:
    """Splits some rows of a real data set at random, in random order."""
    table = data.table(file)
    rows = random.permutation(len(table))[:size]
    columns = (pc.cast(table[name], "float64").to_numpy()[rows] for name in (y, x))
    return _trial(random.integers(2, size=len(rows)), *columns)


NO_EFFECT: dict[str, Callable[[Generator], Trial]] = {
    "Covariate: normal, correlated at 0.7": normal,
    "Covariate: skewed revenue of units that repeat": repeating_units,
    "Covariate: heavy-tailed revenue, split 90/10": partial(revenue, share=0.1),
    "Covariate: a ramp during a trend, with weights": ramp,
    "Covariate: equal to the metric in 99.8% of cases, split 90/10": nearly_equal,
    "Covariate: LaLonde's earnings of 1978 and 1975": partial(real, file="lalonde.csv.gz", y="re78", x="re75"),
    "Covariate: Cookie Cats' retention and rounds": partial(
        real, file="cookie_cats.csv.gz", y="retention_7", x="sum_gamerounds"
    ),
    "Covariate: wrongly moved by the treatment, by 0.1 SD": partial(normal, shift=0.1),
}
WITH_EFFECT: dict[str, Callable[[Generator], Trial]] = {
    "Covariate: correlated at 0.7, and an effect of 0.1 SD": partial(normal, effect=0.1, size=10_000),
    "Covariate: correlated at 0.7, and an effect of 0.05 SD": partial(normal, effect=0.05, size=30_000),
}


class Looks(NamedTuple):
    """The first comparison at each analysis. An analysis that was far from any verdict, and so left out, has NaN."""

    p: Floats
    z: Floats
    balance_p: Floats
    variance_saved: Floats

    def compute(self, trial: Trial, chosen: Sequence[int]) -> None:
        for analyses, (test, *_) in tests_at(trial, chosen):
            contrast, adjustment = test.contrast, test.contrast.adjustment
            z = np.abs(ratio(contrast.difference, np.sqrt(contrast.variance)))
            self.p[analyses], self.z[analyses] = test.p, np.where(contrast.insufficient == InsufficientData.NONE, z, 0)
            if adjustment:
                self.balance_p[analyses] = adjustment.balance_p
                self.variance_saved[analyses] = 1 - ratio(contrast.variance, adjustment.unadjusted.variance)


def looks(trial: Trial, every: bool = False) -> Looks:
    """Computes the analyses that could be the first with a verdict or a flag, or else `every` analysis."""
    found, indexes = Looks(*np.full((4, trial.analyses), np.nan)), np.arange(trial.analyses)
    grid = indexes if every else np.unique(np.geomspace(1, trial.analyses, GRID_SIZE).round().astype(int)) - 1
    found.compute(trial, grid.tolist())
    is_near = (found.z[grid] > NEAR_Z) | (found.balance_p[grid] < NEAR_BALANCE_P)
    is_wanted = (is_near | np.append(False, is_near[:-1]))[grid.searchsorted(indexes)]
    is_wanted &= indexes < min(first(found.p <= ALPHA), first(found.balance_p <= trial.design.imbalance_p(2)))
    found.compute(trial, np.setdiff1d(indexes[is_wanted], grid).tolist())
    return found


def first(marks: Array) -> float:
    """Returns the index of the first mark, or infinity."""
    return float(marks.argmax()) if marks.any() else np.inf


def false_winners(name: str, seed: int) -> tuple[bool, bool]:
    """Says whether the adjusted test found a difference before any flag, and whether the covariate was flagged."""
    trial = NO_EFFECT[name](np.random.default_rng(seed))
    found = looks(trial)
    flagged_at = first(found.balance_p <= trial.design.imbalance_p(2))
    return first(found.p <= ALPHA) < flagged_at, flagged_at < np.inf


def sample_sizes(name: str, seed: int) -> tuple[float, float, float]:
    """Returns the cases at the verdict with the covariate and without it, and the variance saved in the end."""
    trial = WITH_EFFECT[name](np.random.default_rng(seed))
    adjusted, unadjusted, per_step = looks(trial), looks(replace(trial, covariate=None)), len(trial.step) / ANALYSES
    with_it, without = ((first(each.p <= ALPHA) + 1) * per_step for each in (adjusted, unadjusted))
    return with_it, without, float(adjusted.variance_saved[-1])
