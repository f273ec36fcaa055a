"""The metrics of `operating_points`, against scikit-learn's ROC curve and a plain formula."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from scipy.special import expit
from sklearn.metrics import roc_curve

from benchmarks.coverage import OPERATING_POINTS, POINTS, Population, add_labelled, coverage, estimates
from monitor.aggregates.cells import merge
from monitor.aggregates.deltas import DeltaBuilder, combine
from monitor.config.model import ModelSettings
from monitor.tasks.binary import Binary
from tests.unit.metrics.cases import TASKS

BINARY = TASKS[0]
SHARES = {"10pct": 0.1, "25pct": 0.25, "50pct": 0.5}
TASK = Binary(("0", "1"), false_positive_rates=(*SHARES.values(),), top_shares=(*SHARES.values(),))
METRICS = {metric.name: metric for metric in TASK.metrics if metric.labels}


def measured(cells, group=0):
    stats = TASK.stats_by_group(cells)
    return {name: metric.estimate(stats).value[group] for name, metric in METRICS.items()}


def expected(label, score, weight):
    """The values by definition. A point is undefined if its budget is less than one row."""
    label, score, weight, found = np.array(label), np.array(score), np.array(weight, float), {}
    if label.all():
        return dict.fromkeys(METRICS, np.nan)

    def flagged(cost, share):
        """The part of each row that is flagged. Tied rows share what is left of the budget."""
        left = share * cost.sum() - np.array([cost[score > each].sum() for each in score])
        return np.clip(left / np.maximum([cost[score == each].sum() for each in score], 1e-300), 0, 1)

    for name, share in SHARES.items():
        found[f"recall_at_fpr_{name}"] = np.nan
        if label.any() and flagged(weight * (1 - label), share)[label == 0].sum() > 1 - 1e-9:
            fpr, tpr, _ = roc_curve(label, score, sample_weight=weight, drop_intermediate=False)
            found[f"recall_at_fpr_{name}"] = np.interp(share + 1e-13, fpr, tpr)
        top = flagged(weight, share)
        hits = top * weight @ label if top.sum() > 1 - 1e-9 else np.nan
        found[f"precision_at_top_{name}"] = hits / (share * weight.sum())
        found[f"recall_at_top_{name}"] = hits / (weight @ label) if label.any() else np.nan
    return found


@settings(max_examples=50)
@given(data=st.data(), is_weighted=st.booleans())
def test_each_group_equals_its_oracle_after_corrections(data, is_weighted):
    weights = st.sampled_from([0.1, 1, 2.5, 50]) if is_weighted else st.just(1)
    row = st.tuples(BINARY.case, weights, st.sampled_from(["kept", "kept", "corrected", "retracted"]))
    groups = data.draw(st.lists(st.lists(row, min_size=8, max_size=40), min_size=2, max_size=2))
    rows = [(version, *each) for version, group in enumerate(groups, 1) for each in group]

    def cells(fates, sign=1, flip=False):
        chosen = [each for each in rows if each[3] in fates]
        cases = [(label ^ flip, score) for _, (label, score), _, _ in chosen]
        return BINARY.cells(
            cases, [each[0] for each in chosen], sign, [each[2] for each in chosen] if is_weighted else None
        )

    changed = {"corrected", "retracted"}
    total = merge([cells({"kept", *changed}), cells(changed, sign=-1), cells({"corrected"}, flip=True)]).without_empty()
    final = [
        [(label ^ (fate == "corrected"), score, w) for (label, score), w, fate in group if fate != "retracted"]
        for group in groups
    ]
    for at, group in enumerate(filter(None, final)):
        assert measured(total, at) == pytest.approx(expected(*zip(*group, strict=True)), abs=1e-7, nan_ok=True)


def test_ties_share_the_budget_and_too_few_negatives_are_undefined():
    # Of 8 negatives, 2 may be flagged. One is above the tie, which has 2 positives and 4 negatives.
    cases = [(1, 0.9), (0, 0.8), *[(1, 0.5)] * 2, *[(0, 0.5)] * 4, (1, 0.2), *[(0, 0.1)] * 3]
    found = measured(BINARY.cells(cases))
    assert found["recall_at_fpr_25pct"] == pytest.approx((1 + 2 / 4) / 4)
    assert found["precision_at_top_25pct"] == pytest.approx((1 + 2 / 6) / 3)
    assert np.isnan(found["recall_at_fpr_10pct"])


@pytest.mark.parametrize("spread", [0.001, 0.02, 1])
def test_binning_moves_a_value_by_at_most_its_error_bound(spread):
    random, errors = np.random.default_rng(0), []
    for _ in range(10):
        label = (random.random(300) < 0.3).astype(int)
        score, weight = expit(spread * random.normal(label)), random.choice([1, 3], 300)
        cells = BINARY.cells([*zip(label, score, strict=True)], weights=weight)
        stats, found, exact = TASK.stats_by_group(cells), measured(cells), expected(label, score, weight)
        errors += [(abs(found[name] - exact[name]), metric.error_bound(stats)[0]) for name, metric in METRICS.items()]
    error, bound = np.array(errors).T
    assert (error <= bound + 1e-9).all()
    assert (error > bound / 2).any()
    assert spread < 1 or bound.mean() < 0.005


def test_the_intervals_cover_at_a_thousand_cases():
    name = "operating points, weighted"
    found = {metric: shares for metric, shares in coverage(OPERATING_POINTS[name], 1000).items() if "pct" in metric}
    assert len(found) == 6
    assert {metric: shares for metric, shares in found.items() if shares[0] < 0.93 or shares[1] < 0.98} == {}


def test_the_variance_includes_that_of_the_threshold():
    def draw(builder, random, size):
        label = (random.random(size) < 0.5).astype(np.int64)
        add_labelled(builder, POINTS, label, expit(random.normal(2.3 * label)))

    found = estimates(Population(POINTS, draw), np.random.default_rng(0), 200, 4000)["recall_at_fpr_1pct"]
    assert found.value.var() > 5 * 0.25 / 2000
    assert found.variance.mean() == pytest.approx(found.value.var(), rel=0.35)


@pytest.mark.parametrize("repeated", ["all", "negatives"])
def test_the_intervals_allow_for_repeated_units(repeated):
    random, runs, units = np.random.default_rng(0), 150, 1000

    def stats(runs, units):
        label = (random.random(runs * units) < 0.3).astype(np.int64)
        score, unit = expit(random.normal(1.8 * label - 1.2)), random.integers(1, 2**63, len(label), np.uint64)
        rows = np.arange(len(label)).repeat(np.where(label & (repeated == "negatives"), 1, 4))
        builder = DeltaBuilder(0 * rows, rows // units, *np.zeros((2, len(rows), 0), np.int64))
        add_labelled(replace(builder, units=unit[rows]), POINTS, label[rows], score[rows])
        return POINTS.stats_by_group(combine(builder.parts).cells())

    population, samples = stats(1, 150_000), stats(runs, units)
    for metric in (each for each in POINTS.metrics if each.labels):
        truth, found = metric.estimate(population).value[0], samples.estimate(metric)
        assert np.mean((found.low <= truth) & (truth <= found.high)) > 0.9, metric.name


def test_names_and_what_is_watched():
    points = {"fpr": [0.01, 0.001, 0.00001, 0.01], "top": 0.07}
    model = ModelSettings.model_validate({"task": "binary", "operating_points": points})
    assert model.watched[4:] == [
        *("recall_at_fpr_0_001pct", "recall_at_fpr_0_1pct", "recall_at_fpr_1pct"),
        *("precision_at_top_7pct", "recall_at_top_7pct"),
    ]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"operating_points": {"top": [2]}}, "for 2%, write 0.02"),
        ({"operating_points": {"fpr": [0]}}, "above 0"),
        ({"operating_points": {"fpr": [1 / 3]}}, "6 decimal places"),
        ({"operating_points": {"fpr": [0.01]}, "task": "regression"}, "only a binary model"),
        ({"operating_points": {"fpr": [0.01]}, "main_metric": "recall_at_fpr_2pct"}, "choose from.*recall_at_fpr_1pct"),
    ],
)
def test_a_wrong_setting_is_refused(model, message):
    with pytest.raises(ValidationError, match=message):
        ModelSettings.model_validate({"task": "binary"} | model)
