"""Tests MetricDrop: when it fires, which suspects it names, and when it ends."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chi2_contingency

from monitor.baseline.metrics import Expected, Observed
from monitor.checks.comparison import compare_metrics
from monitor.checks.findings import AlertKey, Breach
from monitor.core.times import DAY, HOUR, MINUTE
from monitor.tasks.catalogue import task_class
from tests.driver import START, Driver
from tests.scenario.checks.serving import TASKS, Served, at, events, flip, lose_x

LEADING = {
    "binary": "auc",
    "multiclass": "log_loss",
    "regression": "rmse",
    "ranking": "ndcg_at_3",
    "value": "rating",
}


@pytest.mark.parametrize("task", TASKS)
def test_a_broken_feature_is_one_incident_that_names_it(tmp_path, task):
    def incident(columns):
        lose_x(columns)
        columns["noise"] += 1

    with Served.learned(tmp_path, task) as model:
        assert model.alerts() == []
        model.serve(30 * MINUTE, incident)
        (alert,) = (each for each in model.alerts("MetricDrop") if each["metric"] == LEADING[task])
        assert (alert["severity"], alert["segment"]) == ("critical", None)
        assert alert["suspects"][0] == {"field": "x", "value": "__missing__"}
        assert re.fullmatch(
            rf"{LEADING[task]} (fell|rose) from [\d.]+ to [\d.]+, on [\d,]+ cases from \S+ to \S+\. "
            r"Look at the cases where x is missing.*",
            alert["summary"],
        )
        model.restart()
        model.serve(10 * MINUTE, incident)
        model.serve(90 * MINUTE)
        assert {each["ending"] for each in model.alerts()} == {"recovered"}
        assert model.notified in (["critical", "resolved"], ["warning", "critical", "resolved"])


def test_the_summary_gives_the_figures_of_the_report(tmp_path):
    with Served(tmp_path, windows=["5m"], checks={"metrics": ["recall"]}) as model:
        model.learn()
        healthy = model.total()["metrics"]["recall"]["value"]
        model.serve(5 * MINUTE, flip(0.8))
        (alert,), version = model.alerts("MetricDrop"), model.version()
        now, expected = version["windows"]["5m"]["metrics"]["recall"], version["watched"]["5m"]["recall"]["baseline"]
        figures = f"from {expected:.4g} to {now['value']:.4g}, on {now['n']:,} cases from {at(150)} to {at(155)}."
        assert alert["summary"].startswith(f"recall fell {figures}")
        assert expected == pytest.approx(healthy, abs=0.02)
        assert alert["suspects"] == []


def test_a_segment_whose_recall_falls_to_zero(tmp_path):
    def dead(columns):
        columns["seen"][columns["country"] == "BR"] = -3

    with Served.learned(tmp_path) as model:
        model.serve(30 * MINUTE, dead)
        assert model.version()["segments"]["country"]["BR"]["windows"]["30m"]["metrics"]["recall"]["value"] == 0
        of_segments = [alert for alert in model.alerts("MetricDrop") if alert["segment"]]
        assert {alert["segment"]["country"] for alert in of_segments} == {"BR"}
        assert "recall" in {alert["metric"] for alert in of_segments}
        assert of_segments[0]["suspects"][0] == {"field": "country", "value": "BR"}


def test_a_segment_that_only_shares_the_drop_of_all_traffic_is_not_listed(tmp_path):
    with Served.learned(tmp_path) as model:
        model.serve(30 * MINUTE, flip(0.5))
        assert {alert["segment"] for alert in model.alerts("MetricDrop")} == {None}


@pytest.mark.parametrize(
    ("sensitivity", "times", "fires"), [("normal", 0.3, False), ("normal", 1.6, True), ("low", 0.3, False)]
)
def test_the_detectable_drop_is_about_where_alerts_begin(tmp_path, sensitivity, times, fires):
    checks = {"metrics": ["accuracy"], "sensitivity": sensitivity}
    with Served.learned(tmp_path, windows=["30m"], checks=checks) as model:
        watched = model.version()["watched"]["30m"]["accuracy"]
        model.serve(30 * MINUTE, flip(times * watched["detectable_drop"] / (2 * watched["baseline"] - 1)))
        assert bool(model.alerts("MetricDrop")) == fires


def test_sensitivity_orders_the_detectable_drops(tmp_path):
    with Served.learned(tmp_path) as model:
        drops = []
        for sensitivity in ("high", "normal", "low"):
            model.restart(model.settings | {"checks": {"sensitivity": sensitivity}})
            drops.append(model.version()["watched"]["30m"]["auc"]["detectable_drop"])
        assert drops[0] < drops[1] < drops[2]


def test_a_thin_window_has_no_detectable_drop(tmp_path):
    with Served(tmp_path) as model:
        model.learn(size=20)
        watched = model.version()["watched"]
        assert watched["10m"]["recall"]["detectable_drop"] is None
        assert watched["30m"]["accuracy"]["detectable_drop"] > 0.15


def estimates(value, variance, n):
    return np.array([value, variance, n, n], float).reshape(4, 1, 1)


@pytest.mark.parametrize(("hits", "n"), [(0, 30), (40, 50), (700, 1000)])
def test_a_proportion_takes_the_g_test(hits, n):
    (accuracy,) = (metric for metric in task_class("binary")().metrics if metric.name == "accuracy")
    now = Observed(np.array([1]), estimates(hits / n, 0, n))
    expected = Expected(estimates(1.0, 0, 80), np.zeros((1, 1)), np.ones((1, 1)), False)
    g = chi2_contingency([[hits, n - hits], [80, 0]], correction=False, lambda_="log-likelihood").statistic
    assert compare_metrics(None, [accuracy], now, [expected], [np.zeros((1, 1))], 4.5).drop_z.item() == pytest.approx(
        g**0.5
    )


@pytest.mark.parametrize(("rows_per_weight", "fires"), [(1, True), (1 / 30, False)])
def test_a_window_that_happens_to_lack_the_heavy_hits_is_no_drop(rows_per_weight, fires):
    """If one caught positive in 50 is logged, 40 missed positives and no caught one are nothing unusual."""
    (recall,) = (metric for metric in task_class("binary")().metrics if metric.name == "recall")
    usual = np.array([0.6, 0, 30_000 * rows_per_weight, 30_000]).reshape(4, 1, 1)
    expected = Expected(usual, np.zeros((1, 1)), np.ones((1, 1)), False)
    now = Observed(np.array([1]), estimates(0, 0, 40))
    assert compare_metrics(None, [recall], now, [expected], [np.zeros((1, 1))], 4.5).fires.item() == fires


def test_a_proportion_that_should_be_low_is_judged_as_its_complement_is():
    (accuracy,) = (metric for metric in task_class("binary")().metrics if metric.name == "accuracy")

    def judged(metric, expected_value, now):
        now = Observed(np.array([1]), estimates(now, 0, 1000))
        expected = Expected(estimates(expected_value, 0, 5000), np.zeros((1, 1)), np.ones((1, 1)), False)
        comparison = compare_metrics(None, [metric], now, [expected], [np.full((1, 1), 0.001)], 4.5)
        return comparison.drop_z.item(), comparison.past_tolerance_z.item(), comparison.detectable_drop().item()

    error_rate = replace(accuracy, name="error_rate", better="lower")
    assert judged(error_rate, 0.01, 0.1) == pytest.approx(judged(accuracy, 0.99, 0.9))


@pytest.mark.parametrize(("expected_value", "detectable"), [(0.1, False), (0.9, True)])
def test_no_drop_is_detectable_that_would_take_a_share_below_zero(expected_value, detectable):
    (ndcg,) = (metric for metric in task_class("ranking")(cutoffs=(5,)).metrics if metric.name == "ndcg_at_5")
    now = Observed(np.array([1]), estimates(expected_value, 0.04**2, 50))
    expected = Expected(estimates(expected_value, 0.004**2, 5000), np.zeros((1, 1)), np.ones((1, 1)), False)
    comparison = compare_metrics(None, [ndcg], now, [expected], [np.zeros((1, 1))], 4.5)
    assert (
        (comparison.z_score(expected_value, 0) > comparison.z_threshold).item()
        == np.isfinite(comparison.detectable_drop()).item()
        == detectable
    )


def test_a_loss_is_compared_on_the_log_scale():
    (mae,) = (metric for metric in task_class("regression")().metrics if metric.name == "mae")
    now = Observed(np.array([1]), estimates(30, 3**2, 100.0))
    expected = Expected(estimates(10, 0.5**2, 400.0), np.zeros((1, 1)), np.ones((1, 1)), False)
    comparison = compare_metrics(None, [mae], now, [expected], [np.full((1, 1), 0.5)], 4.5)
    error = np.hypot(0.1, 0.05)
    assert comparison.drop_z.item() == pytest.approx(np.log(3) / error)
    assert comparison.past_tolerance_z.item() == pytest.approx(np.log(30 / 10.5) / error)
    assert comparison.detectable_drop().item() == pytest.approx(10 * np.expm1(4.5 * error))


def test_an_alert_that_was_stored_without_its_period_is_handed_over_and_not_called_recovered(tmp_path):
    with Served.learned(tmp_path, checks={"disable": ["MetricDrop", "MetricDecay"]}) as model:
        fired = model.now + 10 * MINUTE
        model.serve(3 * HOUR, flip(0.3))
        model.restart(model.settings | {"checks": {"metrics": ["accuracy"]}})
        breach = Breach(AlertKey("MetricDrop", "default", "accuracy"), fired, "critical", "accuracy fell.", size=0.2)
        model.engine.models["m"].alerts.record([breach], fired, {}, fired)
        model.serve(15 * MINUTE, flip(0.3))
        assert [alert["ending"] for alert in model.alerts("MetricDrop")] == ["persisted"]
        assert len(model.alerts("MetricDecay", firing=True)) == 1


def test_missing_data_resolves_nothing(tmp_path):
    with Served.learned(tmp_path, checks={"metrics": ["accuracy"], "disable": ["NoPredictions"]}) as model:
        model.serve(30 * MINUTE, flip(0.12))
        model.serve(2 * HOUR, flip(0.12), size=6)
        model.advance(model.now + 3 * HOUR)
        assert [alert["ended"] for alert in model.alerts("MetricDrop")] == [None]


def test_a_bad_version_is_named_and_rolling_it_back_ends_its_alerts(tmp_path):
    with Served(tmp_path) as model:
        model.learn(version="v1")
        model.serve(20 * MINUTE, lose_x, version="v2")
        first = model.alerts("MetricDrop")[0]
        assert (first["version"], first["suspects"][0]) == ("v2", {"field": "version", "value": "v2"})
        assert "Look at the new version v2; then the cases where x is missing" in first["summary"]
        model.serve(20 * MINUTE, version="v1")
        assert {(alert["version"], alert["ending"]) for alert in model.alerts()} == {("v2", "retired")}
        assert model.notified == ["critical", "resolved"]


@pytest.mark.parametrize(("successor", "paged"), [("v1", False), ("v3", True)])
def test_slow_labels_page_for_a_drifting_version_only_if_it_was_not_rolled_back(tmp_path, successor, paged):
    with Served.learned(tmp_path, length=4 * HOUR, serving={"version": "v1"}, labels={"mature_after": "1h"}) as model:
        model.serve(20 * MINUTE, lose_x, version="v2")
        model.serve(80 * MINUTE, version=successor)
        assert {alert["ending"] for alert in model.alerts("FeatureBroken")} == {"retired"}
        assert ("critical" in model.notified) == paged


def test_a_version_in_the_baseline_is_compared_with_its_own_past(tmp_path):
    with Served(tmp_path) as model:
        for _ in range(40):
            model.serve(5 * MINUTE, flip(0.3), version="weak")
            model.now -= 5 * MINUTE
            model.serve(5 * MINUTE, version="strong")
        expected = {name: model.version(name)["watched"]["30m"]["accuracy"]["baseline"] for name in ("weak", "strong")}
        assert expected["weak"] < expected["strong"] - 0.15
        assert model.alerts() == []


@pytest.mark.parametrize("checks", [{"disable": ["MetricDrop"]}, {"metrics": []}])
def test_turning_a_check_off_ends_its_alerts(tmp_path, checks):
    with Served.learned(tmp_path) as model:
        model.serve(10 * MINUTE, flip(0.5))
        model.restart(model.settings | {"checks": checks})
        model.serve(10 * MINUTE, flip(0.5))
        assert {alert["ending"] for alert in model.alerts("MetricDrop")} == {"removed"}


def test_a_short_incident_is_seen_when_a_batch_of_labels_matures_hours_at_once(tmp_path):
    with Served(tmp_path, windows=["10m"], checks={"disable": ["NoOutcomes"]}) as model:
        model.learn()
        withheld = []
        for length, change in [(30, None), (15, flip(0.5)), (120, None)]:
            model.serve(length * MINUTE, change, labelled=withheld.append)
        assert model.alerts() == []
        model.feed(outcomes=withheld)
        model.serve(5 * MINUTE)
        assert f"from {at(180)} to {at(195)}" in model.alerts("MetricDrop")[0]["summary"]


def test_trial_requests_before_a_deployment_do_not_delay_the_end_of_its_alert(tmp_path):
    with Served(tmp_path) as model:
        model.serve(5 * MINUTE, version="v1")
        model.serve(5 * MINUTE, size=3, version="v2")
        model.learn(version="v1")
        model.serve(20 * MINUTE, flip(0.3), version="v2")
        model.serve(20 * MINUTE, version="v1")
        assert {(alert["suspects"][0]["value"], alert["ending"]) for alert in model.alerts()} == {("v2", "retired")}


def test_turning_a_broken_segment_off_ends_its_alert(tmp_path):
    with Served.learned(tmp_path) as model:
        model.serve(20 * MINUTE, lambda columns: columns.update(flipped=columns["country"] == "BR"))
        model.serve(2 * HOUR, lambda columns: columns.update(country=np.char.replace(columns["country"], "BR", "US")))
        assert {alert["ending"] for alert in model.alerts() if alert["segment"]} == {"retired"}
        assert model.notified == ["critical", "resolved"]


def test_history_that_comes_after_a_check_is_judged_at_the_next_one(tmp_path):
    settings = {"task": "binary", "bucket": "1h", "check_every": "1m", "windows": ["2d"], "baseline": "7d"}
    random = np.random.default_rng(0)

    def days(first, last, change=None):
        times = np.linspace(START + first * DAY, START + last * DAY - 1, 300 * (last - first), dtype=np.int64).tolist()
        return [row | {"ts": ts} for row, ts in zip(events(random, len(times), change=change), times, strict=True)]

    with Driver(tmp_path, settings | {"labels": {"mature_after": "0"}}) as driver:
        driver.feed(days(0, 10), at=START + 12 * DAY)
        driver.advance(driver.now + MINUTE)
        driver.feed(days(10, 12, flip(0.4)))
        driver.advance(driver.now + MINUTE)
        assert "MetricDrop" in {alert["name"] for alert in driver.report()["alerts"]}
