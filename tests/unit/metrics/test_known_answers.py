"""Textbook tables, and inputs on which other tools have gone wrong, from JSON to the report."""

import math

import numpy as np
import pytest

from monitor.core.times import HOUR, MINUTE
from tests.driver import START, Driver, alike, values

SWEEP_LABELS = [1, 1, 0, 1, 1, 1, 0, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0]


@pytest.fixture
def total(tmp_path):
    """The summary of labelled predictions that are given as columns."""

    def total(settings, **columns):
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        with Driver(tmp_path, settings) as driver:
            assert driver.feed([{"id": at} | row for at, row in enumerate(rows)]) == {"accepted": len(rows)}
            return driver.total()

    return total


def assert_metrics(summary, within=1e-6, **expected):
    expected = {name: None if value is None else pytest.approx(value, abs=within) for name, value in expected.items()}
    assert {name: values(summary)[name] for name in expected} == expected


def from_matrix(counts, classes):
    pairs = [(classes[a], classes[b]) for (a, b), count in np.ndenumerate(counts) for _ in range(count)]
    return dict(zip(("label", "prediction"), zip(*pairs, strict=True), strict=True))


@pytest.mark.parametrize(
    ("threshold", "counts", "accuracy", "precision", "recall", "specificity", "f1"),
    [
        (1.00, [[10, 0], [10, 0]], 0.50, None, 0, 1, 0),
        (0.85, [[9, 1], [8, 2]], 0.55, 0.667, 0.2, 0.9, 0.308),
        (0.70, [[9, 1], [5, 5]], 0.70, 0.833, 0.5, 0.9, 0.625),
        (0.50, [[8, 2], [2, 8]], 0.80, 0.800, 0.8, 0.8, 0.800),
        (0.45, [[8, 2], [1, 9]], 0.85, 0.818, 0.9, 0.8, 0.857),
        (0.25, [[4, 6], [1, 9]], 0.65, 0.600, 0.9, 0.4, 0.720),
        (0.00, [[0, 10], [0, 10]], 0.50, 0.500, 1, 0, 0.667),
    ],
)
def test_thresholds(total, threshold, counts, accuracy, precision, recall, specificity, f1):
    scores = [k / 20 for k in range(19, -1, -1)]
    summary = total({"task": "binary", "threshold": threshold}, label=SWEEP_LABELS, score=scores)
    assert summary["confusion"]["counts"] == counts
    assert_metrics(summary, 5e-4, accuracy=accuracy, precision=precision, recall=recall, specificity=specificity, f1=f1)
    assert_metrics(summary, auc=0.8)


@pytest.mark.parametrize(
    ("yes_on_positives", "yes_on_negatives", "accuracy", "precision", "recall", "f1"),
    [
        pytest.param(0.05, 0.05, 0.905, 0.05, 0.05, 0.05, id="random .05"),
        pytest.param(0.5, 0.5, 0.5, 0.05, 0.5, 0.091, id="random or balanced .5"),
        pytest.param(0, 0, 0.95, None, 0, 0, id="sharp no"),
        pytest.param(1, 1, 0.05, 0.05, 1, 0.095, id="sharp yes"),
        pytest.param(0.9, 0.1, 0.9, 0.321, 0.9, 0.474, id="balanced .9"),
    ],
)
def test_trivial_classifiers(total, yes_on_positives, yes_on_negatives, accuracy, precision, recall, f1):
    tp, fp = round(100 * yes_on_positives), round(1900 * yes_on_negatives)
    summary = total({"task": "binary"}, **from_matrix([[1900 - fp, fp], [100 - tp, tp]], [0, 1]))
    assert_metrics(summary, 5e-4, accuracy=accuracy, precision=precision, recall=recall, f1=f1)


def test_per_class_accuracy(total):
    summary = total({"task": "binary"}, **from_matrix([[195, 5], [20, 80]], [0, 1]))
    assert_metrics(summary, 5e-5, accuracy=0.9167, balanced_accuracy=0.8875)


def test_one_class_leaves_auc_undefined_and_raises_no_alert(tmp_path):
    limits = [{"metric": name, "below": 0.9, "min_n": 1} for name in ("auc", "accuracy")]
    with Driver(tmp_path, {"task": "binary", "labels": {"mature_after": "0"}, "alerts": limits}) as driver:
        driver.feed([{"id": at, "score": score, "label": 1} for at, score in enumerate([0.9, 0.8, 0.3])])
        driver.advance(START + MINUTE)
        assert_metrics(driver.version()["windows"]["15m"], auc=None, accuracy=2 / 3, f1=0.8, brier=0.18)
        assert_metrics(driver.total(), log_loss=0.510826)
        assert [alert["metric"] for alert in driver.report()["alerts"]] == ["accuracy"]


def test_no_positives_at_all(total):
    summary = total({"task": "binary"}, label=[0, 0, 0], prediction=[0, 0, 0])
    assert summary["confusion"]["counts"] == [[3, 0], [0, 0]]
    assert_metrics(summary, precision=None, recall=None, f1=None, accuracy=1, log_loss=None, calibration_error=None)


def test_tiny_scores(total):
    assert_metrics(total({"task": "binary"}, label=[1, 0, 0], score=[1e-10, 0, 0]), auc=1)


@pytest.mark.parametrize("scores", [[1, 0], np.float32([1, 0]).tolist()])
def test_certain_and_right(total, scores):
    assert_metrics(total({"task": "binary"}, label=[1, 0], score=scores), 1e-12, log_loss=0)


def test_certain_and_wrong(total):
    assert_metrics(total({"task": "binary"}, label=[0, 1], score=[1, 1]), log_loss=-math.log(2**-52) / 2)


def test_label_spellings(tmp_path):
    labels = [True, False, 1, 0, 1.0, 0.0, "TRUE", "FALSE", "1", "0.0", 2]
    with Driver(tmp_path, {"task": "binary"}) as driver:
        driver.feed([{"id": at, "score": 1 - at % 2} for at in range(len(labels))])
        driver.feed(outcomes=[{"id": at, "label": label} for at, label in enumerate(labels)])
        assert driver.total()["confusion"]["counts"] == [[5, 0], [0, 5]]
        assert driver.report()["events"]["rejected_by_reason"] == {"bad_label": 1}


def test_a_class_that_is_absent(total):
    probabilities = [[0.7, 0.2, 0.1], [0.3, 0.5, 0.2], [0.4, 0.5, 0.1], [0.1, 0.8, 0.1]]
    summary = total({"task": "multiclass", "classes": list("abc")}, label="aabb", probabilities=probabilities)
    assert_metrics(summary, accuracy=0.75, log_loss=0.619235, auc=(0.75 + 0.875) / 2, f1=0.733333)
    assert {name: values(found)["auc"] for name, found in summary["by_class"].items()} == {"a": 0.75, "b": 0.875}


def test_class_names_that_look_like_numbers(total):
    classes = ["cat", "101", "102"]
    summary = total({"task": "multiclass", "classes": classes}, label=classes, prediction=["cat", 101, 102.0])
    assert summary["confusion"] == {"classes": classes, "counts": np.eye(3).tolist()}


def test_macro_f1_is_the_mean_of_the_classes(total):
    columns = from_matrix([[4, 6, 0], [0, 2, 0], [0, 0, 3]], "abc")
    assert_metrics(total({"task": "multiclass", "classes": list("abc")}, **columns), f1=0.657143)


def test_zero_labels_are_left_out_of_percentage_errors(total):
    summary = total({"task": "regression"}, label=[0, 100, 200], prediction=[5, 110, 180])
    assert_metrics(summary, mape=0.1, mae=11.666667)
    assert (summary["metrics"]["mape"]["n"], summary["metrics"]["mae"]["n"]) == (2, 3)


@pytest.mark.parametrize("how", ["leaves", "is corrected"])
def test_an_outlier_leaves_no_trace(tmp_path, how):
    settings = {"task": "regression", "windows": ["1h"], "labels": {"mature_after": "0"}}
    ordinary = [{"id": at, "prediction": 10.1 + at / 7, "label": 10 + at / 9} for at in range(20)]
    found = []
    for label in (1e9, 3.0):
        with Driver(tmp_path / str(label), settings) as driver:
            driver.feed([{"id": "odd", "prediction": 2.9, "label": label}])
            driver.feed(ordinary, at=START + 45 * MINUTE)
            # Windows are kept and moved along, so the outlier is taken out of a sum that held it.
            for minutes in (45, 46) if how == "is corrected" else (45, 59, 61):
                driver.feed(outcomes=[{"id": "odd", "label": 3.0}] * (minutes == 46), at=START + minutes * MINUTE)
                window = driver.version()["provisional"]["1h"]
            found.append(window)
    assert found[0]["labelled"] == (20 if how == "leaves" else 21)
    assert found[0] == alike(found[1])


@pytest.mark.parametrize(
    ("items", "relevance", "ndcg", "precision"),
    [
        (["a"], ["a"], 1, 0.2),
        (["a", "b"], ["b"], 1 / math.log2(3), 0.2),
        (["a", "b"], [], 0, 0),
        (["a", "b"], {"a": -2, "b": 1}, 1 / math.log2(3), 0.2),
        (["a", "a", "b"], ["a"], 1, 0.2),
        ([], ["a"], 0, 0),
    ],
)
def test_degenerate_rankings(total, items, relevance, ndcg, precision):
    summary = total({"task": "ranking", "k": 5}, items=[items], relevance=[relevance])
    assert_metrics(summary, ndcg_at_5=ndcg, precision_at_5=precision)


def test_each_segment_has_its_own_value_and_a_dead_one_raises_an_alert(tmp_path):
    limit = {"metric": "recall", "below": 0.3, "segment": "country"}
    settings = {"task": "binary", "segments": "country", "labels": {"mature_after": "0"}, "alerts": [limit]}
    with Driver(tmp_path, settings) as driver:
        scores = [("BR", 0.1)] * 40 + [("DE", 0.9)] * 30 + [("DE", 0.1)] * 10
        driver.feed([{"id": at, "country": c, "score": score, "label": 1} for at, (c, score) in enumerate(scores)])
        driver.advance(START + MINUTE)
        countries = driver.version()["segments"]["country"]
        assert_metrics(driver.total(), recall=0.375)
        assert_metrics(countries["BR"]["windows"]["15m"], recall=0, precision=None, f1=0)
        assert_metrics(countries["DE"]["windows"]["15m"], recall=0.75)
        assert [alert["segment"] for alert in driver.report()["alerts"]] == [{"country": "BR"}]


def test_a_window_with_no_data_is_undefined(tmp_path):
    with Driver(tmp_path, {"task": "binary"}) as driver:
        driver.feed([{"id": 1, "score": 0.9, "label": 1}])
        driver.advance(START + HOUR)
        assert set(values(driver.version()["provisional"]["15m"]).values()) == {None}
        assert_metrics(driver.version()["provisional"]["1h"], accuracy=1)
