"""Tests the report's thresholds, curves, calibration and histograms."""

import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from monitor.stats.curves import CURVE_POINTS
from tests.scenario.report.samples import TASKS, binary, regression, total_of

BINARY = TASKS["binary"]
SWEEP = {
    "label": [1, 1, 0, 1, 1, 1, 0, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0],
    "score": [k / 20 for k in range(19, -1, -1)],
}
COLUMNS = ("tp", "tn", "fp", "fn", "accuracy", "precision", "recall", "specificity", "f1")
TEXTBOOK = {
    1.00: (0, 10, 0, 10, 0.50, None, 0, 1, 0),
    0.85: (2, 9, 1, 8, 0.55, 0.667, 0.2, 0.9, 0.308),
    0.70: (5, 9, 1, 5, 0.70, 0.833, 0.5, 0.9, 0.625),
    0.50: (8, 8, 2, 2, 0.80, 0.800, 0.8, 0.8, 0.800),
    0.45: (9, 8, 2, 1, 0.85, 0.818, 0.9, 0.8, 0.857),
    0.25: (9, 4, 6, 1, 0.65, 0.600, 0.9, 0.4, 0.720),
    0.00: (10, 0, 10, 0, 0.50, 0.500, 1, 0, 0.667),
}


def column(table, name):
    return [row[name] for row in table]


def assert_counts_are_exact(table, label, score):
    for row in table:
        matrix = sk.confusion_matrix(label, score >= row["threshold"], labels=[0, 1])
        assert [[row["tn"], row["fp"]], [row["fn"], row["tp"]]] == matrix.tolist()


def test_the_textbook_table():
    total = total_of(BINARY, **SWEEP)
    found = {row["threshold"]: tuple(row[c] and round(row[c], 3) for c in COLUMNS) for row in total["thresholds"]}
    assert {threshold: found[threshold] for threshold in TEXTBOOK} == TEXTBOOK
    best = total["best_thresholds"]["f1"]
    assert (best["threshold"], round(best["value"], 3), best["tp"], best["fp"]) == (0.45, 0.857, 9, 2)


def test_a_score_just_under_a_round_threshold_is_negative():
    steps = np.arange(21) / 20
    score = np.concatenate([steps, np.nextafter(steps, 0), np.nextafter(steps, 1)])
    label = np.arange(len(score)) % 2
    table = total_of(BINARY, label=label, score=score)["thresholds"]
    assert column(table, "threshold") == steps.tolist()
    assert_counts_are_exact(table, label, score)


@pytest.mark.parametrize(("beta", "of_alarm", "of_miss"), [(2, 1, 5), (0.3, 20, 1), (1, 1e6, 1), (30, 1, 1e6)])
@pytest.mark.parametrize("skill", [0, 1])
def test_the_best_thresholds_equal_brute_force(skill, beta, of_alarm, of_miss):
    label, score = binary(80, skill=skill).values()
    costs = {"false_positive": of_alarm, "false_negative": of_miss}
    best = total_of(BINARY | {"beta": beta, "costs": costs}, label=label, score=score)["best_thresholds"]
    goals = {
        "f1": (max, lambda served: sk.f1_score(label, served)),
        "f_beta": (max, lambda served: sk.fbeta_score(label, served, beta=beta)),
        "cost": (min, lambda served: np.mean(of_alarm * (served > label) + of_miss * (served < label))),
    }
    for goal, (choose, value) in goals.items():
        assert best[goal]["value"] == pytest.approx(choose(value(score >= cut) for cut in {*score, 1}))
        assert best[goal]["value"] == pytest.approx(value(score >= best[goal]["threshold"]))


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_has_a_table_and_no_best_threshold(label):
    score = np.linspace(0, 1, 101)
    total = total_of(BINARY, label=[label] * 101, score=score)
    assert total["best_thresholds"] == {}
    assert set(column(total["curve"], "false_positive_rate" if label else "recall")) == {None}
    assert_counts_are_exact(total["thresholds"] + total["curve"], [label] * 101, score)


def test_a_short_curve_has_every_point():
    label, score = binary(30, skill=1).values()
    curve = total_of(BINARY, label=label, score=score)["curve"]
    alarms, found, _ = sk.roc_curve(label, score, drop_intermediate=False)
    precision, _, thresholds = sk.precision_recall_curve(label, score)
    assert column(curve, "false_positive_rate") == pytest.approx(alarms)
    assert column(curve, "recall") == pytest.approx(found)
    assert column(curve, "precision") == pytest.approx([None, *precision[-2::-1]])
    assert column(curve, "threshold")[1:] == thresholds[::-1].tolist()


@pytest.mark.parametrize(
    "squeeze", [lambda s: s, lambda s: s * 1e-9, lambda s: 1 - (1 - s) * 1e-9], ids=["wide", "tiny", "near 1"]
)
def test_a_long_curve_keeps_its_shape_wherever_the_scores_lie(squeeze):
    label, score = binary(3000, skill=1).values()
    score = squeeze(score)
    total = total_of(BINARY, label=label, score=score)
    curve = total["curve"]
    alarms, found = column(curve, "false_positive_rate"), column(curve, "recall")
    assert CURVE_POINTS / 2 < len(curve) <= CURVE_POINTS
    assert (alarms[0], found[0], alarms[-1], found[-1]) == (0, 0, 1, 1)
    assert set(zip(alarms, found, strict=True)) <= set(
        zip(*sk.roc_curve(label, score, drop_intermediate=False)[:2], strict=True)
    )
    assert sk.auc(alarms, found) == pytest.approx(sk.roc_auc_score(label, score), abs=0.003)
    assert_counts_are_exact([*curve, *total["best_thresholds"].values()], label, score)


def test_calibration():
    rng = np.random.default_rng(0)
    score = np.append(rng.uniform(0, 0.4, 300), rng.uniform(0.6, 1, 300))
    label = (rng.random(600) < score**2).astype(int)
    tenths = total_of(BINARY, label=label, score=score)["calibration"]
    rates, means = calibration_curve(label, score, n_bins=10)
    assert column(tenths, "start") == [0, 0.1, 0.2, 0.3, 0.6, 0.7, 0.8, 0.9]
    assert column(tenths, "mean_score") == pytest.approx(means)
    assert column(column(tenths, "positive_rate"), "value") == pytest.approx(rates)


def test_scores_on_an_edge_go_in_the_bin_above_and_1_in_the_last():
    score = np.append(np.arange(21) / 20, binary(200)["score"])
    label = np.arange(len(score)) % 2
    total = total_of(BINARY, label=label, score=score)
    for name, of in {"score_of_negatives": 0, "score_of_positives": 1}.items():
        counts, edges = np.histogram(score[label == of], np.arange(21) / 20)
        bins = [{"start": a, "end": b, "count": n} for a, b, n in zip(edges, edges[1:], counts, strict=False)]
        assert total["histograms"][name] == bins
    tenths = np.histogram(score, np.arange(11) / 10)[0]
    assert column(column(total["calibration"], "positive_rate"), "n") == tenths.tolist()


def test_rows_without_a_score_are_left_out_of_the_curves():
    mixed = {"label": [*SWEEP["label"], 1], "score": [*SWEEP["score"], None], "prediction": [None] * 20 + [0]}
    found, expected = total_of(BINARY, **mixed), total_of(BINARY, **SWEEP)
    for part in ("thresholds", "best_thresholds", "curve", "calibration", "histograms"):
        assert found[part] == expected[part]


def count_in(found, values):
    """A bin holds the edge that is farther from 0, and 0 goes with the positive values."""
    start, end = (
        found[edge] if found[edge] is not None else far for edge, far in [("start", -np.inf), ("end", np.inf)]
    )
    if end <= 0:
        return np.count_nonzero((start <= values) & (values < end))
    return np.count_nonzero(((start < values) | (values == 0) & (start == 0)) & (values <= end))


SKEWED = regression(500)
ERRORS = {
    "skewed": (SKEWED["label"], SKEWED["prediction"]),
    "none": ([3, 4, 5], [3, 4, 5]),
    "one row": ([10], [3]),
    "on the edges": ([20] * 21, range(10, 31)),
    "an outlier": (SKEWED["label"], [1e30, *SKEWED["prediction"][1:]]),
    "huge": ([-9e38, 9e38, 1e37], [9e38, -9e38, 3e38]),
    "tiny": (SKEWED["label"] * 1e-30, SKEWED["prediction"] * 1e-30),
    "under the least bin": ([0, 0, 0], [1e-300, -7e-41, 9e-41]),
    "zero labels": ([0, 0, 8], [1, -2, 6]),
}


@pytest.mark.parametrize("case", ERRORS)
def test_histograms_of_errors_are_exact(case):
    label, predicted = (np.array(numbers, float) for numbers in ERRORS[case])
    histograms = total_of(TASKS["regression"], label=label, prediction=predicted)["histograms"]
    error = predicted - label
    relative = np.abs(error[label != 0] / label[label != 0])
    expected = {"error": error, "absolute_error": np.abs(error), "relative_error": relative}
    assert histograms.keys() == {name for name, values in expected.items() if len(values)}
    for name, bins in histograms.items():
        assert column(bins, "count") == [count_in(each, expected[name]) for each in bins]
        assert column(bins, "start")[1:] == column(bins, "end")[:-1]
        assert sum(column(bins, "count")) == len(expected[name])
        assert bins[-1]["count"] <= 0.01 * len(expected[name])


def test_an_outlier_does_not_squeeze_the_rest_into_one_bin():
    label, predicted = ERRORS["an outlier"]
    counts = column(total_of(TASKS["regression"], label=label, prediction=predicted)["histograms"]["error"], "count")
    assert np.count_nonzero(counts) > 10
