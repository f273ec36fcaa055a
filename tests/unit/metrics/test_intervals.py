"""A 95% interval must hold the truth about that often."""

from functools import cache

import numpy as np
import pytest
from sklearn.metrics import matthews_corrcoef

from benchmarks.coverage import BINARY, MIN_POPULATION, ORDINARY, RUNS, Population, add_labelled, estimates
from monitor.stats.intervals import difference
from monitor.tasks.base import Task
from monitor.tasks.catalogue import TASKS

LEAST = 0.93


@cache
def simulated(name):
    """The metrics of the whole population, and those of RUNS samples of a thousand cases."""
    random = np.random.default_rng(0)
    return estimates(ORDINARY[name], random, 1, MIN_POPULATION), estimates(ORDINARY[name], random, RUNS, 1000)


def test_every_task_is_simulated():
    assert {type(population.task) for population in ORDINARY.values()} == {*TASKS.values(), Task}


@pytest.mark.parametrize("name", ORDINARY)
def test_each_interval_covers_at_a_thousand_cases(name):
    truths, found = simulated(name)
    assert [metric for metric, each in found.items() if np.isnan(each.low).any()] == []
    held = {
        key: np.mean((each.low <= truths[key].value) & (truths[key].value <= each.high)) for key, each in found.items()
    }
    assert {metric: share for metric, share in held.items() if share < LEAST} == {}


def test_mcc_and_balanced_accuracy_cover_with_three_positives_in_a_hundred():
    def draw(builder, random, size):
        label = (random.random(size) < 0.03).astype(np.int64)
        served = (random.random(size) < np.where(label, 0.7, 0.15)).astype(np.int64)
        add_labelled(builder, BINARY, label, served.astype(float))

    expected = {"y_true": [1, 1, 0, 0], "y_pred": [1, 0, 1, 0], "sample_weight": [21, 9, 145.5, 824.5]}
    found = estimates(Population(BINARY, draw), np.random.default_rng(0), 4 * RUNS, 100)
    for name, truth in {"mcc": matthews_corrcoef(**expected), "balanced_accuracy": (0.7 + 0.85) / 2}.items():
        given = found[name].at(~np.isnan(found[name].low))
        assert np.mean((given.low <= truth) & (truth <= given.high)) >= LEAST, name


@pytest.mark.parametrize("name", ORDINARY)
def test_the_gap_between_two_samples_of_one_population_covers_zero(name):
    """Each sample is compared with the next."""
    following = np.roll(np.arange(RUNS), -1)
    gaps = {metric: difference(each, each.at(following)) for metric, each in simulated(name)[1].items()}
    held = {metric: np.mean((gap.low <= 0) & (gap.high >= 0)) for metric, gap in gaps.items()}
    assert {metric: share for metric, share in held.items() if share < LEAST} == {}
