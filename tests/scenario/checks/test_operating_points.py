"""Operating points from JSON events to alerts, Prometheus, slices and experiments."""

from itertools import compress, product
from unittest.mock import patch

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_curve

from monitor import evaluate
from monitor.baseline.variation import VariationState
from monitor.checks.runner import VARIATION
from monitor.core.times import HOUR, MINUTE
from monitor.export.page.history import HistoryCharts
from monitor.store.state import StateStore
from tests.driver import START, Driver, printed, values
from tests.scenario.checks.serving import STEP, Served, apart, events
from tests.unit.export.test_outputs import scrape
from tests.unit.rows.querying import summary

POINTS = {"operating_points": {"fpr": [0.01], "top": [0.02]}}
RECALL, PRECISION = "recall_at_fpr_1pct", "precision_at_top_2pct"


def payments(size, seed=0):
    random = np.random.default_rng(seed)
    label = random.random(size) < 0.05
    return label, expit(random.normal(2 * label - 2.5)), random


def recall_at(rate, label, score):
    return np.interp(rate, *roc_curve(label, score)[:2])


def promote_flagged_negatives(columns):
    """Gives the highest scores to the flagged cases in DE that are close to the threshold. No class served changes."""
    columns["seen"][(columns["x"] > 0) & (columns["x"] < 0.3) & (columns["country"] == "DE")] = 5


def test_points_that_are_added_later_have_a_past_and_page_at_once(tmp_path):
    with Served.learned(tmp_path, length=4 * HOUR) as model:
        model.restart(model.settings | {"operating_points": {"fpr": 0.005, "top": 0.02}})
        assert model.total()["metrics"]["recall_at_fpr_0_5pct"]["n"] > 6000
        model.serve(10 * MINUTE)
        assert model.alerts() == []
        assert model.version()["watched"]["30m"]["recall_at_fpr_0_5pct"]["baseline"] == pytest.approx(0.5, abs=0.1)
        tables = StateStore(model.database, "m").load(VARIATION, VariationState()).tables
        drops = [table.array()[0] for name, table in tables.items() if name.startswith("drops") and len(table.days) > 3]
        assert drops
        assert all(np.isfinite(each[:, -1, 0]).sum() == np.isfinite(each[:, 0, 0]).sum() for each in drops)

        model.serve(30 * MINUTE, promote_flagged_negatives)
        paged = {alert["metric"] for alert in model.alerts("MetricDrop")}
        assert PRECISION in paged
        assert not paged & {"accuracy", "precision", "recall"}


def test_points_are_in_every_output(tmp_path):
    label, score, _ = payments(3000)
    rows = [{"id": at, "score": round(score[at], 3), "label": int(label[at]), "city": at % 2} for at in range(3000)]
    limit = {"metric": RECALL, "below": 0.9}
    settings = {"task": "binary", "segments": ["city"], "windows": ["15m"], "labels": {"mature_after": "0"}}
    with Driver(tmp_path, settings | POINTS | {"main_metric": RECALL, "alerts": [limit]}) as driver:
        driver.feed(rows)
        driver.advance(START + 3 * MINUTE)
        truth, series = recall_at(0.01, label, score.round(3)), scrape(driver)
        assert values(driver.total())[RECALL] == pytest.approx(truth)
        assert [(labels["fpr"], value) for labels, value in series["recall_at_fpr"]] == [
            ("1pct", pytest.approx(truth))
        ] * 2
        assert {labels["top"] for labels, _ in series["segment_precision_at_top"]} == {"2pct"}
        assert {labels["metric"] for labels, _ in series["main_metric"]} == {RECALL}
        assert [(alert["name"], alert["metric"]) for alert in driver.report()["alerts"]] == [
            ("MetricThreshold", RECALL)
        ]
        assert RECALL in printed(driver.report(), width=200)
        of_city = recall_at(0.01, label[1::2], score.round(3)[1::2])
        assert values(summary(driver, "city=1"))[RECALL] == pytest.approx(of_city)


@pytest.mark.parametrize("elsewhere", [0.1, 0])
def test_the_top_share_is_of_all_predictions_when_labels_are_selective(elsewhere):
    label, score, random = payments(30_000)
    ids, is_reviewed = np.arange(len(label)), random.random(len(label)) < np.where(score >= 0.5, 1, elsewhere)
    outcomes = {"id": ids[is_reviewed], "label": label[is_reviewed]}
    report = evaluate({"id": ids, "score": score}, outcomes, task="binary", **POINTS)
    found = report["models"]["model"]["versions"]["default"]["mature"]["metrics"]
    # The top 2% are all reviewed. The other rows are known only through the reviews, each of which stands for ten.
    top, weight = label[np.argsort(-score)[:600]], is_reviewed * np.where(score >= 0.5, 1, 10)
    recall = np.interp(0.01, *roc_curve(label, score, sample_weight=weight)[:2])
    truths = {PRECISION: top.mean(), "recall_at_top_2pct": top.sum() / (weight @ label), RECALL: recall}
    for name, truth in truths.items():
        if elsewhere or name == PRECISION:
            assert found[name]["value"] == pytest.approx(truth, abs=0.015)
        else:
            assert (found[name]["value"], "no prediction in some range" in found[name]["reason"]) == (None, True)


def test_a_top_share_has_a_precision_only_as_far_down_as_every_version_is_reviewed():
    label, score, random = payments(30_000)
    ids, version = np.arange(len(label)), np.arange(len(label)) % 2
    is_reviewed = (score >= np.where(version, 0.45, 0.2)) & (random.random(len(label)) < 0.9)
    predictions = {"id": ids, "score": score, "version": version, "city": ids // 2 % 2}
    outcomes = {"id": ids[is_reviewed], "label": label[is_reviewed]}
    report = evaluate(predictions, outcomes, task="binary", segments=["city"], operating_points={"top": [0.02, 0.1]})
    for code, (share, is_known) in product((0, 1), {0.02: (True, True), 0.1: (True, False)}.items()):
        found, name = report["models"]["model"]["versions"][str(code)], f"precision_at_top_{share * 100:g}pct"
        figure, own = found["mature"]["metrics"][name], version == code
        if is_known[code]:
            truth = label[own][np.argsort(-score[own])[: round(share * own.sum())]].mean()
            assert figure["value"] == pytest.approx(truth, abs=0.02)
            assert figure["low"] < truth < figure["high"]
        else:
            assert (figure["value"], "no prediction in some range" in figure["reason"]) == (None, True)
        assert found["segments"]["city"]["0"]["mature"]["metrics"][name]["value"] is None


def test_a_team_that_reviews_only_flagged_cases_is_paged_on_its_top_share(tmp_path):
    def serve(length, change=None):
        for _ in range(length // STEP):
            predictions, outcomes = apart(events(model.random, 300, change=change))
            model.feed(predictions, compress(outcomes, (each["score"] >= 0.5 for each in predictions)))
            model.advance(model.now + STEP)

    with Served(tmp_path, operating_points={"top": 0.02}) as model:
        serve(3 * HOUR)
        assert model.alerts() == []
        serve(30 * MINUTE, promote_flagged_negatives)
        assert {alert["metric"] for alert in model.alerts("MetricDrop")} == {PRECISION}
        assert not model.model()["failing_checks"]


def test_a_crowded_page_draws_what_the_user_asked_for_on_the_scale_of_a_share():
    label, score, _ = payments(3000)
    table = {"ts": START + np.arange(3000) * MINUTE, "score": score, "label": label}
    points, own = {"fpr": [0.05, 0.1], "top": [0.02, 0.1]}, {"own": {"mean": "label", "better": "lower"}}
    settings = {"bucket": "1h", "windows": ["1d"], "check_every": "1d", "labels": {"mature_after": "0"}}
    with patch.object(HistoryCharts, "_chart", autospec=True, side_effect=HistoryCharts._chart) as drawn:
        page = evaluate(table, task="binary", operating_points=points, metrics=own, **settings).html
    assert "Not drawn: accuracy, precision, recall." in page
    ranges = [call.args[1]["range"] for call in drawn.call_args_list if call.args[1]["kind"] == "number"]
    assert (len(ranges), np.min(ranges) >= -0.05, np.max(ranges) <= 1.05) == (8, True, True)


def test_an_experiment_compares_each_arm_at_its_own_threshold():
    label, score, random = payments(40_000)
    arm = random.choice(["a", "rescaled", "worse"], len(label))
    score = np.select([arm == "rescaled", arm == "worse"], [score**3, expit(random.normal(label - 2.5))], score)
    table = {"id": np.arange(len(label)), "version": arm, "score": score, "label": label}
    experiments = {"x": {"control": "a", "metrics": [RECALL]}}
    report = evaluate(table, task="binary", labels={"mature_after": "0"}, experiments=experiments, **POINTS)
    arms = {name: each[RECALL] for name, each in report["experiments"]["x"]["arms"].items()}
    assert (arms["rescaled"]["verdict"], arms["worse"]["verdict"]) == ("undecided", "worse")
    for name, found in arms.items():
        assert found["value"] == pytest.approx(recall_at(0.01, label[arm == name], score[arm == name]), abs=0.005)
