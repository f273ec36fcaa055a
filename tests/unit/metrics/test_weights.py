"""Weighted metrics against scikit-learn, and their intervals against the truth."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import median_absolute_error

from benchmarks.coverage import WEIGHTED, coverage
from monitor.aggregates.cells import merge
from monitor.aggregates.tally import Tally
from monitor.store.blocks import pack_cells, unpack_cells
from tests.unit.metrics.cases import TASKS
from tests.unit.metrics.oracles import close_to

each_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name or "values")
BINARY, _, REGRESSION, *_ = TASKS
_weight = st.sampled_from([0.001, 0.3, 1, 2, 50]) | st.integers(1, 10_000).map(lambda k: k / 70)


def draw_rows(data, task, weight=_weight):
    rows = data.draw(st.lists(st.tuples(task.case, weight), min_size=1, max_size=20))
    return [case for case, _ in rows], [weight for _, weight in rows]


@each_task
@settings(max_examples=30)
@given(data=st.data())
def test_weighted_and_plain_rows_together_equal_the_oracle(task, data):
    (cases, weights), (plain, ones) = draw_rows(data, task), draw_rows(data, task, st.just(1))
    cells = unpack_cells(pack_cells(merge([task.cells(cases, weights=weights), task.cells(plain)])))
    assert task.values(cells) == close_to(task.expected(cases + plain, weights + ones))
    for name, estimate in task.estimates(cells).items():
        assert not estimate.low[0] > estimate.value[0] > -np.inf, name
        assert not estimate.high[0] < estimate.value[0], name


@each_task
@settings(max_examples=20)
@given(data=st.data(), weight=st.sampled_from([1, 0.25, 64]))
def test_equal_weights_change_no_figure(task, data, weight):
    cases, weights = draw_rows(data, task, st.just(weight))
    weighted = task.estimates(task.cells(cases, weights=weights))
    for name, plain in task.estimates(task.cells(cases)).items():
        for part in ("value", "low", "high", "n", "effective_n"):
            expected = pytest.approx(getattr(plain, part)[0], rel=1e-6, abs=1e-9, nan_ok=True)
            assert getattr(weighted[name], part)[0] == expected, (name, part)


@each_task
@settings(max_examples=20)
@given(data=st.data())
def test_rows_of_weight_zero_change_no_value(task, data):
    (cases, weights), (ignored, zeros) = draw_rows(data, task), draw_rows(data, task, st.just(0))
    assert set(task.values(task.cells(ignored, weights=zeros)).values()) == {None}
    found, expected = task.values(task.cells(cases + ignored, weights=weights + zeros)), task.expected(cases, weights)
    if len(set(weights)) == 1:
        # Quantiles interpolate only among rows that all have the same weight.
        found, expected = (
            {k: v for k, v in each.items() if "_p" not in k and "median" not in k} for each in (found, expected)
        )
    assert found == close_to(expected)


def test_the_median_error_is_scikit_learns():
    rng = np.random.default_rng(0)
    label, predicted, weights = rng.normal(size=40), rng.normal(size=40), rng.lognormal(0, 1.5, 40)
    cells = REGRESSION.cells(list(zip(label, predicted, strict=True)), weights=weights)
    expected = median_absolute_error(label, predicted, sample_weight=weights)
    assert REGRESSION.values(cells)["abs_error_p50"] == pytest.approx(expected, rel=0.01)


def test_a_few_heavy_rows_count_as_few():
    cells = BINARY.cells([(1, 0.9)] * 1000, weights=[1] * 990 + [100] * 10)
    recall = BINARY.estimates(cells)["recall"]
    assert (recall.n[0], round(recall.effective_n[0])) == (1000, 39)
    assert recall.low[0] == pytest.approx(0.911, abs=0.001)  # Wilson's interval for 39.2 of 39.2


@pytest.mark.parametrize("title", WEIGHTED)
def test_weighted_intervals_hold_the_truth(title):
    """With 200 runs, a coverage of 95% reads under 88% about once in 50,000 tries."""
    found = coverage(WEIGHTED[title], size=500, runs=200)
    assert {name: covered for name, (covered, _) in found.items() if covered < 0.88} == {}


def test_rows_without_weights_can_be_worth_fewer():
    assert Tally.unweighted(np.array([100.0, 0])).worth(np.array([25.0, 0])).effective.tolist() == [25, 0]
