"""Every entry of the catalogue against a batch computation. An entry that has no oracle fails."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor.tasks import catalogue
from tests.unit.metrics.cases import TASKS
from tests.unit.metrics.oracles import close_to

each_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name or "values")
BINARY, MULTICLASS, REGRESSION, *_ = TASKS


def test_every_task_is_covered():
    assert {task.name for task in TASKS} >= catalogue.TASKS.keys()


def test_what_an_experiment_can_test_has_a_good_direction():
    metrics = [metric for task in catalogue.TASKS.values() for metric in task.catalogue]
    assert [metric.name for metric in metrics if metric.linearization and metric.better is None] == []


@each_task
@settings(max_examples=60)
@given(data=st.data())
def test_each_group_equals_its_oracle(task, data):
    groups = data.draw(st.lists(st.lists(task.case, min_size=1, max_size=25), min_size=1, max_size=2))
    versions = [version for version, group in enumerate(groups, 1) for _ in group]
    cells = task.cells([case for group in groups for case in group], versions)
    for at, group in enumerate(groups):
        assert task.values(cells, at) == close_to(task.expected(group))


@each_task
@settings(max_examples=60)
@given(data=st.data())
def test_an_interval_holds_its_value(task, data):
    cells = task.cells(data.draw(st.lists(task.case, min_size=1, max_size=25)))
    shares = {metric.name for metric in task.metrics if metric.unit == "share"}
    for name, estimate in task.estimates(cells).items():
        low, value, high = estimate.low[0], estimate.value[0], estimate.high[0]
        assert np.isnan(low) == np.isnan(high), name
        if not np.isnan(low):
            assert low <= value <= high, name
            assert name not in shares or 0 <= low <= high <= 1, name


def test_scores_between_bin_edges_move_auc_and_average_precision_little():
    rng = np.random.default_rng(0)
    score = rng.beta(0.3, 20, 20_000)
    cases = list(zip((rng.random(len(score)) < score).astype(int), score, strict=True))
    assert BINARY.values(BINARY.cells(cases)) == close_to(BINARY.expected(cases), binning=1e-3)


@pytest.mark.parametrize("offset", [0, 1e6, 1e9, -1e10])
def test_r2_survives_labels_that_vary_little_around_a_large_offset(offset):
    rng = np.random.default_rng(0)
    label = offset + rng.normal(0, 10, 500)
    cases = list(zip(label, label + rng.normal(0, 3, 500), strict=True))
    assert REGRESSION.values(REGRESSION.cells(cases))["r2"] == pytest.approx(REGRESSION.expected(cases)["r2"], rel=1e-6)


def test_r2_is_undefined_where_the_spread_is_lost_in_rounding():
    label = 1e12 + np.random.default_rng(0).normal(0, 10, 500)
    assert REGRESSION.values(REGRESSION.cells(list(zip(label, label + 1, strict=True))))["r2"] is None
