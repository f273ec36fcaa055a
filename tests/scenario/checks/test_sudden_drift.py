"""Tests that drift notifies only when it is sudden and worthwhile, and how its alerts follow the change and end."""

import numpy as np
import pytest

from monitor.baseline.bin_history import POOLED
from monitor.baseline.counts import count_features
from monitor.core.times import DAY, HOUR, MINUTE
from tests.driver import START, Driver
from tests.scenario.checks.serving import LEARNING, STEP, Served, at, events

WEEK = 140 * MINUTE
"""`Timing.week` of a `Served` model."""
ONLY_DRIFT = {"disable": ["MetricDrop", "MetricDecay", "EstimatedDrop"]}


def shifted(by):
    def change(columns):
        columns["noise"] += by

    return change


@pytest.mark.parametrize(("named", "alerts"), [({}, []), ({"features": ["noise"]}, ["FeatureDrift"])])
def test_slow_drift_is_reported_and_alerts_only_if_asked_for(tmp_path, named, alerts):
    with Served.learned(tmp_path, checks=ONLY_DRIFT | named) as model:
        for step in range(20):
            model.serve(20 * MINUTE, shifted(step * 0.03), size=100)
        assert model.version()["drift"]["noise"]["drifted"]
        assert (
            [alert["name"] for alert in model.alerts(firing=True)]
            == [alert["name"] for alert in model.alerts()]
            == alerts
        )


def test_a_lasting_shift_persists_after_a_week_and_the_next_one_alerts_again(tmp_path):
    with Served.learned(tmp_path, checks=ONLY_DRIFT) as model:
        model.serve(20 * MINUTE, shifted(1))
        (alert,) = model.alerts()
        assert (alert["name"], alert["onset"]) == ("FeatureDrift", at(LEARNING // MINUTE))
        model.serve(WEEK, shifted(1), size=100)
        model.restart()
        model.serve(HOUR, shifted(1), size=100)
        assert [alert["ending"] for alert in model.alerts()] == ["persisted"]
        model.serve(20 * MINUTE, shifted(2))
        assert [alert["feature"] for alert in model.alerts(firing=True)] == ["noise"]


def test_a_shift_that_a_feature_often_makes_raises_nothing(tmp_path):
    random = np.random.default_rng(0)
    with Served(tmp_path, checks=ONLY_DRIFT) as model:
        for level in [0, 1, 0, *random.integers(2, size=12), 0, 0, 0, 1]:
            model.serve(15 * MINUTE, shifted(level), size=200)
        assert model.alerts() == []


def test_the_suspect_is_a_value_that_is_there_now(tmp_path):
    def adds(device):
        def change(columns):
            columns["device"][::5] = device

        return change

    with Served.learned(tmp_path, checks=ONLY_DRIFT) as model:
        for device in ("tv", "watch"):
            model.serve(20 * MINUTE, adds(device))
            assert [alert["suspects"] for alert in model.alerts()] == [[{"field": "device", "value": device}]]


@pytest.mark.parametrize(("column", "name"), [("label", "LabelDrift"), ("score", "PredictionDrift")])
def test_a_rare_class_that_triples_is_seen(tmp_path, column, name):
    """A day has 15,000 rows, and 0.2% of them are labelled or flagged as positive. It starts on a Monday."""
    random = np.random.default_rng(0)
    settings = {"task": "binary", "bucket": "1d", "windows": ["1d"], "labels": {"mature_after": "0"}}
    with Driver(tmp_path, settings | {"checks": ONLY_DRIFT}) as driver:
        for day, rate in enumerate([0.002] * 8 + [0.006] * 2):
            assert day > 8 or driver.engine.alerts == []
            columns = {"label": np.zeros(15_000), "score": np.full(15_000, 0.1)}
            columns[column][random.random(15_000) < rate] = 1
            rows = enumerate(zip(columns["label"].tolist(), columns["score"].tolist(), strict=True))
            driver.feed(
                [{"id": f"{day}-{i}", "label": y, "score": p} for i, (y, p) in rows], at=START + (day + 4) * DAY
            )
        driver.advance(driver.now + DAY)
        (alert,) = driver.report()["alerts"]
        assert alert["name"] == name
        assert (alert["values"]["usual"], alert["values"]["now"]) == pytest.approx((0.002, 0.006), abs=0.0015)


def test_summer_time_is_no_drift(tmp_path):
    with Driver(tmp_path, {"features": {"hour": "categorical"}, "bucket": "30m", "windows": ["1h"]}) as driver:
        for hour in range(7 * 24):
            local = (hour + (hour >= 5 * 24)) % 24
            driver.feed([{"id": f"{hour}-{i}", "hour": local} for i in range(70)], at=START + hour * HOUR)
        assert driver.report()["alerts"] == []


def test_too_little_traffic_gets_a_note(tmp_path):
    with Driver(tmp_path, {"features": {"x": "categorical"}}) as driver:
        for day in range(16):
            driver.feed([{"id": f"{day}-{i}", "x": i} for i in range(3)], at=START + day * DAY)
        assert "no version has 30 predictions in 7d" in " ".join(driver.report()["notes"])


def test_the_running_totals_equal_the_buckets_after_late_events_and_a_restart(tmp_path):
    with Served.learned(tmp_path) as model:
        model.serve(2 * STEP)
        model.feed([row | {"ts": model.now - 20 * MINUTE} for row in events(model.random, 400, change=shifted(50))])
        for _ in range(2):
            model.serve(STEP)
            checks, view = model.engine.models["m"].checks, model.engine.models["m"].view()
            history = checks._memory(checks._input_drift, view).baseline.sampler.history
            for start in range(history.end - HOUR, history.end, STEP):
                expected = history.dense(count_features(view.between(start, history.end)), POOLED)
                of_features = slice(history.layout.offsets[-1])
                assert (history.counts(POOLED, start, history.end)[of_features] == expected[of_features]).all()
            model.restart()
