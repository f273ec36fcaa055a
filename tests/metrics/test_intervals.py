"""A 95% interval must hold the truth about that often."""

from functools import cache

import numpy as np
import pytest

from benchmarks.coverage import LEAST_POPULATION, ORDINARY, RUNS, estimates
from monitor.metrics.catalogue import CATALOGUE
from monitor.metrics.estimate import difference

LEAST = 0.93


@cache
def simulated(name):
    """The metrics of the whole population, and those of RUNS samples of a thousand cases."""
    random = np.random.default_rng(0)
    return estimates(ORDINARY[name], random, 1, LEAST_POPULATION), estimates(ORDINARY[name], random, RUNS, 1000)


def test_every_task_is_simulated():
    assert {population.task for population in ORDINARY.values()} == {*CATALOGUE, None}


@pytest.mark.parametrize("name", ORDINARY)
def test_each_interval_covers_at_a_thousand_cases(name):
    truths, found = simulated(name)
    assert [metric for metric, each in found.items() if np.isnan(each.low).any()] == []
    held = {
        key: np.mean((each.low <= truths[key].value) & (truths[key].value <= each.high)) for key, each in found.items()
    }
    assert {metric: share for metric, share in held.items() if share < LEAST} == {}


@pytest.mark.parametrize("name", ORDINARY)
def test_the_gap_between_two_samples_of_one_population_covers_zero(name):
    """Each sample is compared with the next."""
    following = np.roll(np.arange(RUNS), -1)
    gaps = {metric: difference(each, each.at(following)) for metric, each in simulated(name)[1].items()}
    held = {metric: np.mean((gap.low <= 0) & (gap.high >= 0)) for metric, gap in gaps.items()}
    assert {metric: share for metric, share in held.items() if share < LEAST} == {}
