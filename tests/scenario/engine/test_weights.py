"""Tests the setting `weight` from the events to the report and the alerts."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from scipy.special import expit
from sklearn.metrics import average_precision_score, precision_score, roc_auc_score

from monitor import evaluate
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, MINUTE
from monitor.runtime.replay.run import replay
from tests.driver import START, Driver, values, version_of
from tests.unit.metrics import oracles

WEIGHTED = {"task": "binary", "weight": "meta.w"}


def scored(id, score, w=None, **more):
    return {"id": id, "score": score, "meta": {"w": w}} | more


def accuracy(driver):
    return driver.total()["metrics"]["accuracy"]["value"]


def test_an_outcomes_weight_replaces_its_predictions_and_can_be_corrected(tmp_path):
    with Driver(tmp_path, WEIGHTED) as driver:
        driver.feed(
            [scored("right", 0.9, 3), scored("wrong", 0.9)], [{"id": "right", "label": 1}, {"id": "wrong", "label": 0}]
        )
        assert accuracy(driver) == 3 / 4
        driver.feed(outcomes=[{"id": "right", "label": 1, "meta": {"w": 9}}], at=START + MINUTE)
        assert accuracy(driver) == 9 / 10
        driver.restart()
        driver.feed(outcomes=[{"id": "right", "label": 1, "meta": {"w": 4}}], at=START + 2 * MINUTE)
        assert accuracy(driver) == 4 / 5
        driver.feed(outcomes=[{"id": "right", "retract": True, "label": 1}], at=START + 3 * MINUTE)
        total = driver.total()
    assert total["metrics"]["accuracy"]["value"] == 3 / 4
    assert (total["predictions"], total["labelled"], total["metrics"]["accuracy"]["n"]) == (2, 2, 2)
    assert total["confusion"]["counts"] == [[0, 1], [0, 1]]


def test_weights_can_be_turned_on_and_off_while_labels_are_awaited(tmp_path):
    with Driver(tmp_path, {"task": "binary"}) as driver:
        driver.feed([scored("before", 0.9, 100, label=0)])
        driver.restart(WEIGHTED)
        driver.feed([scored("during", 0.9, 7, label=0)], at=START + MINUTE)
        driver.restart({"task": "binary"})
        driver.feed([scored("after", 0.9, 100, label=0)], [{"id": "during", "label": 1}], at=START + 2 * MINUTE)
        assert accuracy(driver) == 7 / 9


@pytest.mark.parametrize("bad", [-1, "heavy", 1e13])
def test_a_bad_weight_rejects_its_event(tmp_path, bad):
    with Driver(tmp_path, WEIGHTED) as driver:
        driver.feed([scored("a", 0.9, bad), scored("b", 0.9, "2.5")], [{"id": "b", "label": 1, "meta": {"w": bad}}])
        events = driver.report()["events"]
    assert (events["accepted"], events["rejected_by_reason"]) == (1, {"bad_weight": 2})


def logged(days, kept_share, random_share=0.0, rows=10_000):
    """Returns traffic in which every flagged row is logged, and on each day `kept_share` of the others."""
    random = np.random.default_rng(0)
    x, noise = random.normal(size=(2, days * rows))
    seen = np.where(random.random(len(x)) < np.broadcast_to(random_share, days).repeat(rows), noise, x)
    score, ids = expit(3 * seen - 5).round(3), np.arange(len(x))
    chance = np.where(score >= 0.5, 1, np.broadcast_to(kept_share, days).repeat(rows))
    label = (random.random(len(x)) < expit(3 * x - 5)) * 1
    columns = {"id": ids, "ts": START + ids * (DAY // rows), "score": score, "label": label, "x": seen, "w": 1 / chance}
    return pa.table(columns).filter(random.random(len(x)) < chance)


def replayed(folder, table, **settings):
    pa.parquet.write_table(table, folder / "rows.parquet")
    model = ModelSettings.model_validate({"task": "binary", "features": {"x": "numeric"}} | settings)
    return replay({"m": model}, [folder / "rows.parquet"])


def test_a_change_of_the_sampling_rate_is_no_drop_and_no_drift(tmp_path):
    table = logged(14, np.repeat([0.02, 0.2], [11, 3]))
    assert {"MetricDrop", "PredictionDrift"} <= {alert["name"] for alert in replayed(tmp_path, table)["alerts"]}
    assert replayed(tmp_path, table, weight="w")["alerts"] == []


def test_a_worse_model_pages_on_sampled_rows(tmp_path):
    report = replayed(tmp_path, logged(12, 0.05, np.repeat([0, 0.5], [10, 2])), weight="w")
    started = [alert["started"] for alert in report["alerts"] if alert["name"] == "MetricDrop"]
    assert min(started)[:10] == "2026-01-11"


def test_the_report_and_a_reference_file_equal_scikit_learn(tmp_path):
    table = logged(1, 0.03)
    pa.csv.write_csv(table.drop_columns("ts"), tmp_path / "test.csv")
    version = version_of(replayed(tmp_path, table, weight="w", reference=str(tmp_path / "test.csv")))
    label, score, w = (table[name].to_numpy() for name in ("label", "score", "w"))
    expected = oracles.close_to(oracles.binary(label, score, weight=w))
    assert values(version["total"]) == expected
    assert values(version["offline"]) == expected
    (row,) = (row for row in version["total"]["thresholds"] if row["threshold"] == 0.2)
    assert row["precision"] == pytest.approx(precision_score(label, score >= 0.2, sample_weight=w))
    assert row["tp"] == pytest.approx(w[(score >= 0.2) & (label == 1)].sum())


def test_a_heavy_version_leaves_the_auc_of_a_light_one_alone(tmp_path):
    random = np.random.default_rng(0)
    score = random.random(400).round(2)
    label = 1 * (random.random(400) < score)
    with Driver(tmp_path, WEIGHTED) as driver:
        for version, w in {"heavy": 1e12, "light": 1e-4}.items():
            driver.feed([scored(at, score[at].item(), w, version=version, label=int(label[at])) for at in range(400)])
        found = values(driver.total("light"))
    assert found["auc"] == pytest.approx(roc_auc_score(label, score))
    assert found["average_precision"] == pytest.approx(average_precision_score(label, score))


def test_labels_that_all_have_the_weight_0_leave_the_metrics_undefined_and_the_page_whole():
    rows = pa.table({"prediction": [1.0, 2.0], "label": [1.5, 3.0], "w": [0, 0]})
    report = evaluate(rows, name="m", task="regression", weight="w")
    assert values(version_of(report)["total"])["rmse"] is None
    assert "Errors" in report.html


def test_an_outcomes_weight_is_only_for_the_fields_that_came_with_it(tmp_path):
    with Driver(tmp_path, WEIGHTED | {"values": ["revenue"]}) as driver:
        reviews = [{"id": "a", "label": 1, "meta": {"w": 9}}, {"id": "b", "label": 0}]
        sales = [{"id": "a", "revenue": 10}, {"id": "b", "revenue": 0, "meta": {"w": 4}}]
        driver.feed([scored("a", 0.9), scored("b", 0.9)], reviews + sales)
        assert (accuracy(driver), values(driver.total())["revenue"]) == (9 / 10, 10 / 5)
        driver.feed(outcomes=[{"id": "a", "label": None, "meta": {"w": 1}}], at=START + MINUTE)
        driver.feed(outcomes=[{"id": "b", "label": None, "meta": {"w": 3}}], at=START + MINUTE)
        assert (accuracy(driver), values(driver.total())["revenue"]) == (1 / 4, 10 / 4)
