"""Intervals of means hold the truth under heavy tails. Each truth is the distribution's own, from SciPy."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.coverage import NO_TASK, REGRESSION, Population, add_labelled, estimates
from monitor.tasks.values import add_values

LEAST = 0.9
RUNS = {100: 1000, 1000: 300}
LABELS = stats.uniform(100, 50)


def with_errors(errors, labels=LABELS):
    def draw(builder, random, size):
        label = labels.rvs(size, random_state=random)
        add_labelled(builder, REGRESSION, label, label + errors.rvs(size, random_state=random))

    mse = errors.moment(2)
    truths = {"mse": mse, "rmse": np.sqrt(mse), "r2": 1 - mse / labels.var(), "bias": errors.mean()}
    return Population(REGRESSION, draw), truths | {"mae": errors.expect(abs)}


def of_amounts(amounts, share=1.0, sign=1, fee=0):
    def draw(builder, random, size):
        add_values(builder, 0, fee + sign * (random.random(size) < share) * amounts.rvs(size, random_state=random))

    return Population(NO_TASK, draw), {"mean": fee + sign * share * amounts.mean()}


HEAVY = {
    "Student's t(3) errors": lambda: with_errors(stats.t(3)),
    "lognormal errors": lambda: with_errors(stats.lognorm(1)),
    "lognormal labels": lambda: with_errors(stats.norm(), stats.lognorm(1)),
    "revenue": lambda: of_amounts(stats.lognorm(1.5, scale=20), share=0.05),
    "Pareto amounts": lambda: of_amounts(stats.pareto(1.5)),
    "a fee less a Pareto loss": lambda: of_amounts(stats.pareto(1.8), sign=-1, fee=3),
}


@pytest.mark.parametrize("size", RUNS)
@pytest.mark.parametrize("name", HEAVY)
def test_nine_in_ten_intervals_hold_the_truth(name, size):
    population, truths = HEAVY[name]()
    found = estimates(population, np.random.default_rng(size), RUNS[size], size)
    held = {key: np.mean((found[key].low <= truth) & (truth <= found[key].high)) for key, truth in truths.items()}
    assert {metric: share for metric, share in held.items() if share < LEAST} == {}


def test_normal_errors_keep_an_interval_near_the_exact_one_and_their_variance():
    size = 1000
    found = estimates(with_errors(stats.norm())[0], np.random.default_rng(0), 100, size)
    exact = np.ptp(np.sqrt(size / stats.chi2(size).ppf([0.025, 0.975])))
    assert 1 < np.median(found["rmse"].high - found["rmse"].low) / exact < 1.2
    assert np.mean(found["mse"].variance) == pytest.approx(stats.chi2(1).var() / size, rel=0.05)
