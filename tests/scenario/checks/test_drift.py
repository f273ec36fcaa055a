"""Tests drift: the bins of each kind of feature, the distances between distributions, and the alerts."""

import json

import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon
from scipy.stats import ks_2samp, ncx2, wasserstein_distance

from monitor.core.times import HOUR, MINUTE
from monitor.engine import commands
from monitor.join import binning
from monitor.stats import distances
from tests.driver import START, Driver, alike, printed
from tests.scenario.checks.serving import Served, events, flip


def drift_of(folder, kind, baseline, now):
    """Returns the drift of the values `now` from a reference file of `baseline`. A second feature must not move."""
    (folder / "reference.jsonl").write_text("\n".join(json.dumps({"f": value, "g": "same"}) for value in baseline))
    settings = {"features": {"f": kind, "g": "categorical"}, "reference": str(folder / "reference.jsonl")}
    with Driver(folder / "state", settings) as driver:
        assert driver.feed([{"id": at, "f": value, "g": "same"} for at, value in enumerate(now)]) == {
            "accepted": len(now)
        }
        driver.advance(START + MINUTE)
        drift = driver.version()["drift"]
    assert (drift["g"]["distance"], drift["g"]["missing_rate"]) == (0, 0)
    return drift["f"]


def counted(**counts):
    return [name for name, count in counts.items() for _ in range(count)]


def test_an_unseen_category(tmp_path):
    drift = drift_of(tmp_path, "categorical", counted(a=50, b=50), counted(a=40, b=40, c=20))
    assert (drift["jensen_shannon"], drift["unseen_rate"]) == (pytest.approx(0.328682, abs=1e-6), 0.2)
    assert [(each["name"], each["share"], each["baseline"]) for each in drift["bins"]] == [
        ("a", 0.4, 0.5),
        ("b", 0.4, 0.5),
        ("c", 0.2, 0),
    ]


@pytest.mark.parametrize(("now", "psi"), [(counted(a=60, b=40), 1.566421), (counted(a=50, b=30, c=20), 0)])
def test_psi_with_an_empty_bin(tmp_path, now, psi):
    assert drift_of(tmp_path, "categorical", counted(a=50, b=30, c=20), now)["psi"] == pytest.approx(psi, abs=1e-6)


@pytest.mark.parametrize(
    ("baseline", "now", "drifted"),
    [
        ([1, 2, 3], [1.001, 2.001, 3.001], False),
        ([1, 2, 3], [1, 2, 30], True),
        ([7], [7.001], False),
        ([7], [8], True),
        ([0, 0, 0, 0, 1], [-1, -1, -1, -1, 1], True),
        ([1e300, -1e300, 0], [1e300, -1e300, 0], False),
    ],
)
def test_numbers_with_few_values(tmp_path, baseline, now, drifted):
    assert drift_of(tmp_path, "numeric", baseline * 200, now * 200)["drifted"] == drifted


@pytest.mark.parametrize("share", [0.5, 1])
def test_nan_infinity_null_and_empty_are_missing(tmp_path, share):
    gaps = [float("nan"), float("inf"), None, "", "-Infinity"] * round(40 * share)
    drift = drift_of(tmp_path, "numeric", range(200), gaps + list(range(0, 200, 2))[: 200 - len(gaps)])
    assert (drift["missing_rate"], drift["baseline_missing_rate"], drift["drifted"]) == (share, 0, True)
    assert (drift["ks"] is None) == (share == 1)


def test_text_in_a_numeric_feature_is_counted_and_loses_no_prediction(tmp_path):
    drift = drift_of(tmp_path, "numeric", range(200), ["twelve", [1], "12"] * 50)
    assert drift["bins"][0] == {"bin": 2, "name": "__other__", "share": pytest.approx(2 / 3), "baseline": 0}


def test_the_distances_of_a_shift_agree_with_scipy(tmp_path):
    random = np.random.default_rng(0)
    baseline, now = random.normal(50, 10, 8000), random.normal(54, 10, 8000)
    drift = drift_of(tmp_path, "numeric", baseline.tolist(), now.tolist())
    p, q = np.array([[each["share"], each["baseline"]] for each in drift["bins"]]).T
    assert drift["distance"] == pytest.approx(0.4, abs=0.04)
    assert drift["jensen_shannon"] == pytest.approx(jensenshannon(p, q, base=2))
    assert drift["ks"] == pytest.approx(ks_2samp(baseline, now).statistic, abs=0.01)
    assert drift["wasserstein"] == pytest.approx(wasserstein_distance(baseline, now), rel=0.1)


def test_the_limit_is_the_quantile_of_the_noncentral_chi_squared():
    freedom, size = np.meshgrid([1, 3, 11, 250], [30, 1000, 1e5, 1e7])
    exact = np.sqrt(ncx2.isf(3e-8, freedom, size * 0.01) / size)
    assert distances.limit(3e-8, freedom, size, np.array(0.1)) == pytest.approx(exact, rel=0.04)


def test_a_model_that_never_gets_labels_gets_drift_alerts(tmp_path):
    def drifts(columns):
        columns["seen"] += 0.6
        columns["device"][::5] = "[bold]tv"

    with Served(tmp_path, labels={}) as model:
        model.learn(labelled=lambda _: False)
        assert model.alerts() == []
        model.serve(20 * MINUTE, drifts, labelled=lambda _: False)
        alerts = {alert["feature"] or alert["name"]: alert for alert in model.alerts()}
        assert alerts.keys() == {"x", "device", "PredictionDrift"}
        assert alerts["device"]["summary"].startswith("device has drifted: it is [bold]tv in 20.0% of cases, against")
        assert "it is [bold]tv in" in " ".join(printed(model.report()).split())
        assert {name for name, each in model.version()["drift"].items() if each["drifted"]} == {"x", "device"}
        model.serve(90 * MINUTE, labelled=lambda _: False)
        assert model.notified == ["warning", "resolved"]


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_label_drift(tmp_path, task):
    def moves(columns):
        columns["x"] += 1

    with Served.learned(tmp_path, task) as model:
        model.serve(20 * MINUTE, moves)
        assert model.version()["label_drift"]["drifted"]
        assert model.names() == {"LabelDrift", "MetricDrop"}


def test_only_the_chosen_features_alert_and_all_are_reported(tmp_path):
    def moves(columns):
        columns["noise"] += 1

    with Served.learned(tmp_path, checks={"features": ["x"]}) as model:
        model.serve(20 * MINUTE, moves)
        assert (model.alerts(), model.version()["drift"]["noise"]["drifted"]) == ([], True)


def test_features_can_be_added_and_removed(tmp_path):
    with Served(tmp_path, features={"device": "categorical", "x": "numeric"}) as model:
        model.learn()
        model.restart(model.settings | {"features": {"noise": "numeric", "x": "numeric"}})
        model.serve(HOUR, flip(0))
        assert {name: each["distance"] is None for name, each in model.version()["drift"].items()} == {
            "noise": True,
            "x": False,
        }
        commands.reset_baseline(model.engine, "m", None, None)
        model.serve(10 * MINUTE)
        assert (model.version()["drift"]["noise"]["distance"] > 0, model.alerts()) == (True, [])


@pytest.mark.parametrize("prefix", "abc")
def test_bins_and_drift_depend_on_neither_batch_size_nor_restarts_nor_repeats(tmp_path, monkeypatch, prefix):
    monkeypatch.setattr(binning, "MAX_SAMPLE_SIZE", 150)
    rows = events(np.random.default_rng(0), 9000)
    rows = [row | {"id": f"{prefix}{at}", "ts": START + at * 3 * HOUR // len(rows)} for at, row in enumerate(rows)]
    reports = []
    for size in (9000, 400):
        with Served(tmp_path / str(size)) as model:
            for first in range(0, len(rows), size):
                model.feed(rows[max(first - 50, 0) : first + size], at=START + 3 * HOUR)
                model.restart()
            model.advance(model.now + 5 * MINUTE)
            reports.append(model.version()["drift"])
    assert reports[0]["x"]["n"] > 1000
    assert reports[1] == alike(reports[0])


def test_a_sampled_start_weighs_as_much_as_the_time_after_it(tmp_path, monkeypatch):
    monkeypatch.setattr(binning, "MAX_SAMPLE_SIZE", 400)
    with Driver(tmp_path, {"features": {"f": "numeric"}, "windows": ["14m"], "baseline": "14m"}) as driver:
        for minute in range(30):
            driver.feed([{"id": f"{minute}-{at}", "f": int(minute % 14 < 2)} for at in range(1000)])
            driver.advance(driver.now + MINUTE)
        assert driver.version()["drift"]["f"]["bins"][-1]["baseline"] == pytest.approx(1 / 7, abs=0.02)


def test_a_long_tail_of_categories_and_the_day_of_the_week_are_no_drift(tmp_path):
    random = np.random.default_rng(0)
    settings = {"features": {"user": "categorical", "day": "categorical"}, "bucket": "1h", "windows": ["6h", "24h"]}
    with Driver(tmp_path, settings) as driver:
        for hour in range(0, 10 * 24, 2):
            users = random.zipf(1.2, 80).astype(str).tolist()
            rows = [{"id": f"{hour}-{at}", "user": user, "day": hour // 24 % 7} for at, user in enumerate(users)]
            driver.feed(rows, at=START + hour * HOUR)
        assert driver.report()["alerts"] == []
        driver.feed([{"id": at, "user": "1", "day": 2} for at in range(300)])
        driver.advance(driver.now + 2 * HOUR)
        assert [alert["feature"] for alert in driver.report()["alerts"]] == ["user"]


def test_a_model_that_awaits_no_outcome_is_never_held(tmp_path):
    with Driver(tmp_path, {"features": {"x": "numeric"}}) as driver:
        driver.feed([{"id": at, "x": at} for at in range(50)])
        driver.advance(driver.now + 5 * MINUTE)
        assert driver.model()["mature_until"] is not None
        assert (driver.version()["held"], any("on hold" in note for note in driver.report()["notes"])) == (False, False)
