"""Tests figures by class, models that send only their class, data warnings, clicks and business values."""

import numpy as np
import pytest
from sklearn import metrics as sk

from monitor.config.model import ModelSettings
from monitor.core.times import HOUR, MINUTE
from monitor.report.summaries import MAX_CONFUSED_PAIRS
from monitor.runtime.replay.run import replay
from tests import data
from tests.driver import START, Driver, values, version_of
from tests.scenario.report.samples import CLASSES, TASKS, binary, multiclass, ranking, report_of, rows, total_of
from tests.unit.metrics import oracles
from tests.unit.metrics.oracles import close_to

MANY = [f"c{at}" for at in range(1000)]


def assert_by_class(summary, classes, label, served, probabilities=None, binning=1e-3):
    seen = [name for name in classes if name in {*label, *served}]
    assert list(summary["by_class"]) == seen
    rates = sk.precision_recall_fscore_support(label, served, labels=seen, zero_division=np.nan)
    for name, *of_class, support in zip(seen, *rates, strict=True):
        found = summary["by_class"][name]
        expected = {m: None if np.isnan(x) else x for m, x in zip(("precision", "recall", "f1"), of_class, strict=True)}
        ranked = probabilities is not None and 0 < support < len(label)
        expected["auc"] = sk.roc_auc_score(label == name, probabilities[:, classes.index(name)]) if ranked else None
        expected["selection_rate"] = np.mean(served == name)
        assert values(found) == close_to(expected, binning)
        assert (found["actual"], found["predicted"]) == (support, np.count_nonzero(served == name))


def assert_most_confused(summary, classes, label, served):
    matrix = sk.confusion_matrix(label, served, labels=classes)
    np.fill_diagonal(matrix, 0)
    pairs = summary["most_confused"]
    assert [pair["count"] for pair in pairs] == sorted(matrix[matrix > 0], reverse=True)[:MAX_CONFUSED_PAIRS]
    assert all(
        pair["count"] == matrix[classes.index(pair["actual"]), classes.index(pair["predicted"])] for pair in pairs
    )


def test_each_version_has_its_own_classes_and_each_segment_its_own_mistakes():
    drawn = {f"v{seed}": multiclass(300, seed, skill=seed) for seed in (2, 1, 3)}
    shop = np.array(["north", "south", "south"] * 100)
    events = [row for name, columns in drawn.items() for row in rows(columns | {"shop": shop}, name, version=name)]
    versions = report_of(TASKS["multiclass"] | {"segments": "shop"}, events)["models"]["m"]["versions"]
    for name, columns in drawn.items():
        label, probabilities = columns.values()
        served, found = np.array(CLASSES)[probabilities.argmax(axis=1)], versions[name]
        for summary in (found["total"], found["windows"]["5m"]):
            assert_by_class(summary, CLASSES, label, served, probabilities)
            assert_most_confused(summary, CLASSES, label, served)
        for value in ("north", "south"):
            mine = shop == value
            assert_most_confused(found["segments"]["shop"][value]["total"], CLASSES, label[mine], served[mine])


def test_image_segments():
    expected = data.expected()["segment"]
    settings = {"task": "multiclass", "classes": expected["classes"], "fields": {"version": "split"}}
    report = replay({"m": ModelSettings.model_validate(settings)}, [data.path("segment.csv.gz")])
    for split in ("reference", "production"):
        by_class = report["models"]["m"]["versions"][split]["total"]["by_class"]
        assert {name: values(of)["f1"] for name, of in by_class.items()} == pytest.approx(
            expected[split]["f1_per_class"]
        )


def test_classes_that_are_never_served_never_true_or_never_seen():
    label, served = np.array(["ant", "ant", "bee"]), np.array(["ant", "cat", "ant"])
    assert_by_class(total_of(TASKS["multiclass"], label=label, prediction=served), CLASSES, label, served)


def test_a_binary_model_that_sends_only_its_class():
    label, score = binary(200).values()
    total = total_of(TASKS["binary"], label=label, prediction=score >= 0.5)
    of_scores = ("auc", "average_precision", "log_loss", "brier", "calibration_error", "calibration_ratio")
    assert values(total) == close_to(oracles.binary(label, score) | dict.fromkeys(of_scores))
    assert not {"thresholds", "best_thresholds", "curve", "calibration", "histograms"} & total.keys()


def test_a_multiclass_model_that_sends_only_its_class():
    label, probabilities = multiclass(200).values()
    served = np.array(CLASSES)[probabilities.argmax(axis=1)]
    total = total_of(TASKS["multiclass"], label=label, prediction=served)
    expected = oracles.multiclass(np.searchsorted(CLASSES, label), probabilities, [2])
    assert values(total) == close_to(expected | dict.fromkeys(("auc", "log_loss", "accuracy_at_2")))
    assert_by_class(total, CLASSES, label, served)


def test_a_thousand_classes():
    label, probabilities = multiclass(400, skill=3, classes=MANY).values()
    served = np.array(MANY)[probabilities.argmax(axis=1)]
    events = rows({"label": label, "probabilities": probabilities})
    found = version_of(report_of({"task": "multiclass", "classes": MANY}, events))
    total, window = found["total"], found["windows"]["5m"]
    expected = oracles.multiclass([MANY.index(name) for name in label], probabilities, [2, 3, 5])
    assert values(total) == close_to(expected, binning=1e-3)
    assert total["confusion"]["counts"] == sk.confusion_matrix(label, served, labels=MANY).tolist()
    assert "confusion" not in window
    assert_most_confused(window, MANY, label, served)
    # With many classes the bins are coarse, and a class with one positive has nothing to average that out.
    assert_by_class(window, MANY, label, served, probabilities, binning=0.05)


def test_probabilities_that_do_not_sum_to_1_count_for_their_class_alone():
    label, probabilities = multiclass(200).values()
    sent = probabilities * np.where(np.arange(200) < 50, 0.7, 1)[:, None]
    report = report_of(TASKS["multiclass"], rows({"label": label, "probabilities": sent}))
    model, label = report["models"]["m"], np.searchsorted(CLASSES, label)
    sound = oracles.multiclass(label[50:], probabilities[50:], [2])
    sound = {name: sound[name] for name in ("auc", "log_loss", "accuracy_at_2")}
    total = model["versions"]["default"]["total"]
    assert values(total) == close_to(oracles.multiclass(label, probabilities, [2]) | sound, binning=1e-3)
    assert [total["metrics"][name]["n"] for name in ("accuracy", *sound)] == [200, 150, 150, 150]
    assert model["irregular"] == {"probabilities_not_summing_to_1": 50}
    assert "50 predictions have probabilities that do not sum to 1" in report["notes"][0]


def test_an_unknown_class_is_rejected_wherever_it_stands(tmp_path):
    unknown = [
        {"prediction": "eel"},
        {"probabilities": {"ant": 0.5, "eel": 0.5}},
        {"prediction": "ant", "label": "eel"},
    ]
    with Driver(tmp_path, TASKS["multiclass"]) as driver:
        driver.feed([{"id": at} | event for at, event in enumerate([{"prediction": "ant"}, *unknown])])
        driver.feed(outcomes=[{"id": 0, "label": "eel"}])
        reasons = driver.report()["events"]["rejected_by_reason"]
        assert reasons == {"bad_label": 2, "bad_prediction": 1, "bad_probabilities": 1}
        assert (driver.total()["predictions"], driver.total()["labelled"]) == (1, 0)


def test_a_repeated_item_keeps_its_place_and_gains_nothing():
    report = report_of(TASKS["ranking"], [{"id": 1, "items": ["a", "a", "b"], "relevance": {"a": 2, "b": 1}}])
    expected = oracles.ranking([["a", "nothing", "b"]], [{"a": 2, "b": 1}], [1, 3])
    assert values(version_of(report)["total"]) == close_to(expected)
    assert report["models"]["m"]["irregular"] == {"lists_with_repeated_items": 1}
    assert "1 predictions list an item twice" in report["notes"][0]


@pytest.mark.parametrize("absent", ["unknown", "negative"])
def test_single_clicks_merge_and_a_list_with_none_counts_only_if_absent_means_negative(tmp_path, absent):
    lists, grades = ranking(60).values()
    grades[40:] = [{}] * 20
    clicks = [{"id": at, "item": item, "grade": grade} for at, of in enumerate(grades) for item, grade in of.items()]
    np.random.default_rng(0).shuffle(clicks)
    with Driver(tmp_path, TASKS["ranking"] | {"labels": {"absent": absent, "wait": "1h", "grace": "0"}}) as driver:
        driver.feed(rows({"items": lists}))
        for part in range(3):
            driver.feed(outcomes=clicks[part::3], at=START + part * MINUTE)
        assert values(driver.total()) == close_to(oracles.ranking(lists[:40], grades[:40], [1, 3]))
        driver.advance(START + 2 * HOUR)
        counted = 60 if absent == "negative" else 40
        assert values(driver.total()) == close_to(oracles.ranking(lists[:counted], grades[:counted], [1, 3]))


def test_a_model_with_values_and_no_task(tmp_path):
    settings = {"values": {"rating": {}, "revenue": {"combine": "sum"}}, "labels": {"mature_after": "10m"}}
    with Driver(tmp_path, settings) as driver:
        driver.feed([{"id": at} for at in range(4)], [{"id": 0, "rating": 1, "revenue": 10}, {"id": 1, "rating": 2}])
        driver.feed(outcomes=[{"id": 0, "values": {"rating": 5, "revenue": 2}}], at=START + MINUTE)
        assert values(driver.total()) == {"rating": 3.5, "revenue": 12}
        driver.advance(START + 15 * MINUTE)
        assert values(driver.total()) == {"rating": 3.5, "revenue": 3}
        assert (driver.total()["predictions"], driver.total()["labelled"]) == (4, 2)


def test_the_selection_rate_needs_no_labels_and_no_scores():
    served, shop = np.array([1, 1, 1, 0, 1, 0, 0, 0]), ["north"] * 4 + ["south"] * 4
    version = version_of(
        report_of({"task": "binary", "segments": ["shop"]}, rows({"prediction": served, "shop": shop}))
    )
    by_shop = {name: values(each["total"])["selection_rate"] for name, each in version["segments"]["shop"].items()}
    assert (version["total"]["labelled"], values(version["total"])["selection_rate"]) == (0, 0.5)
    assert by_shop == {"north": 0.75, "south": 0.25}


@pytest.mark.parametrize(("task", "name"), [("regression", "wape"), ("binary", "selection_rate")])
def test_a_business_value_keeps_its_name_against_a_new_metric(task, name):
    total = total_of({"task": task, "values": [name]}, prediction=[1, 0], label=[1, 1], **{name: [30, 50]})
    assert values(total)[name] == 40
