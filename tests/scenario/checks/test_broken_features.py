"""Tests FeatureBroken: each way to break, healthy features that look odd, and how its alerts end."""

import numpy as np
import pytest

from monitor.core.times import DAY, HOUR, MINUTE
from monitor.engine import commands
from monitor.join.features import FIRST_BIN, Feature
from tests.driver import START, Driver, printed
from tests.scenario.checks.serving import Served, lose_x

WEEK = 140 * MINUTE
"""`Timing.week` of a `Served` model."""


def setting(column, value, share=1):
    def change(columns):
        columns[column][: round(share * len(columns[column]))] = value

    return change


def about_features(model):
    return [alert for alert in model.report()["alerts"] if alert["feature"]]


@pytest.mark.parametrize(
    ("change", "feature", "words", "usual", "now"),
    [
        (setting("noise", np.nan, 0.5), "noise", "is missing", 0, 0.5),
        (setting("noise", -999, 0.3), "noise", "is far out of its range", 0, 0.3),
        (setting("noise", 0.1), "noise", "is stuck at", 0.1, 1),
        (setting("device", "web"), "device", "is stuck at web", 0.5, 1),
        (setting("device", "WEB"), "device", "never seen", 0, 1),
    ],
)
def test_a_broken_feature_raises_one_alert_that_ends_with_the_repair(tmp_path, change, feature, words, usual, now):
    with Served.learned(tmp_path) as model:
        model.serve(15 * MINUTE, change, size=300)
        (alert,) = model.alerts()
        assert (alert["name"], alert["feature"], alert["severity"]) == ("FeatureBroken", feature, "warning")
        assert words in alert["summary"]
        assert (alert["values"]["usual"], alert["values"]["now"]) == pytest.approx((usual, now), abs=0.03)
        model.serve(80 * MINUTE, size=60)
        assert ([alert["ending"] for alert in model.alerts()], model.notified) == (
            ["recovered"],
            ["warning", "resolved"],
        )


@pytest.mark.parametrize("sign", [1, -1])
def test_values_in_another_unit_are_named_by_a_range_that_has_them_all(tmp_path, sign):
    def in_cents(columns):
        columns["noise"][::3] = sign * np.geomspace(1000, 100_000, len(columns["noise"][::3]))

    with Served.learned(tmp_path) as model:
        model.serve(15 * MINUTE, in_cents, size=300)
        (alert,) = about_features(model)
        (suspect,) = alert["suspects"]
        bound = suspect["value"].removesuffix(" or more") if sign > 0 else suspect["value"].removeprefix("under ")
        assert 100 < sign * float(bound) <= 1000
        assert alert["summary"].endswith(f"Most often it is {suspect['value']}.")


def test_an_alerts_values_are_all_about_the_fault_that_its_summary_names(tmp_path):
    with Served.learned(tmp_path, checks={"disable": ["MetricDrop", "EstimatedDrop"]}) as model:
        model.serve(15 * MINUTE, setting("noise", np.nan, 0.9), size=300)
        assert model.alerts()[0]["values"]["fired"] == pytest.approx(0.9, abs=0.05)
        model.serve(80 * MINUTE, setting("noise", -999, 0.3), size=300)
        (alert,) = model.alerts()
        assert "is far out of its range" in alert["summary"]
        assert alert["values"]["fired"] is None
        assert alert["values"]["now"] <= alert["values"]["worst"] < 0.4
        assert "when fired" not in printed(model.report())


def test_a_feature_that_stays_broken_never_becomes_normal_and_new_categories_do(tmp_path):
    def breaks(columns):
        columns["noise"][:] = -999
        columns["device"] += " 2"

    with Served.learned(tmp_path, checks={"disable": ["MetricDrop", "EstimatedDrop"]}) as model:
        for _ in range(2):
            model.serve(WEEK + 10 * MINUTE, breaks, size=60)
            model.restart()
        assert {alert["feature"]: alert["ending"] for alert in model.alerts()} == {"noise": None, "device": "persisted"}
        assert len(model.alerts()) == 2
        commands.reset_baseline(model.engine, "m", None, None)
        model.serve(HOUR, breaks, size=60)
        assert model.names(firing=True) == set()


def test_a_feature_that_checks_features_leaves_out_is_still_watched(tmp_path):
    with Served.learned(tmp_path, checks={"features": []}) as model:
        model.serve(15 * MINUTE, lose_x)
        assert [(alert["name"], alert["ended"]) for alert in about_features(model)] == [("FeatureBroken", None)]


def test_all_of_a_thousand_categories_are_replaced(tmp_path):
    random = np.random.default_rng(0)
    settings = {"features": {"shop": "categorical", "order": "categorical"}, "bucket": "5m"}
    with Driver(tmp_path, settings | {"windows": ["10m"], "baseline": "2h"}) as driver:

        def serve(steps, prefix):
            for _ in range(steps):
                shops = enumerate(random.integers(1000, size=400).tolist())
                rows = [{"id": f"{driver.now}-{at}", "shop": f"{prefix}{shop}"} for at, shop in shops]
                driver.feed([row | {"order": row["id"]} for row in rows])
                driver.advance(driver.now + 5 * MINUTE)
            return driver.version()["drift"]["shop"]["unseen_rate"]

        assert (serve(30, "old") < 0.05, driver.report()["alerts"]) == (True, [])
        assert any(note.endswith("cannot raise FeatureBroken: order.") for note in driver.report()["notes"])
        assert serve(3, "new") > 0.95
        assert [(alert["name"], alert["feature"]) for alert in driver.report()["alerts"]] == [("FeatureBroken", "shop")]


def test_the_calendar_and_the_weather_are_not_broken_and_a_placeholder_among_them_is(tmp_path):
    """The stream has 24 rows a day and default periods. Its temperature falls far below its first bins."""
    random = np.random.default_rng(0)
    kinds = dict.fromkeys(("hour", "temp", "rain"), "numeric") | dict.fromkeys(
        ("weekday", "month", "holiday"), "categorical"
    )
    weather = np.convolve(random.normal(size=90 * 24), np.ones(48), "same") / 4

    def row(hour):
        day = hour // 24
        temp = 20 - day / 2 + 3 * np.sin(hour / 24 * 2 * np.pi) + weather[hour]
        calendar = {"hour": hour % 24, "weekday": day % 7, "month": 1 + day // 30, "holiday": int(day in (20, 41))}
        rain = round(random.exponential(), 1) if day % 9 == 8 else 0
        return {"id": hour, "ts": START + hour * HOUR, "temp": temp, "rain": rain} | calendar

    with Driver(tmp_path, {"features": kinds}) as driver:

        def serve(days, **broken):
            for day in days:
                driver.feed([row(hour) | broken for hour in range(24 * day, 24 * day + 24)], at=START + (day + 1) * DAY)
            return {(alert["name"], alert["feature"]) for alert in about_features(driver)}

        assert serve(range(70)) == set()
        assert any("no shift can raise FeatureDrift: " in note and "month" in note for note in driver.report()["notes"])
        broken = {feature for name, feature in serve(range(70, 75), temp=-999, weekday=3) if name == "FeatureBroken"}
        assert broken == {"temp", "weekday"}
        assert len({alert["incident"] for alert in about_features(driver) if alert["feature"] == "weekday"}) == 1


@pytest.mark.parametrize(
    "sample", [np.linspace(-3, 40, 200), np.zeros(5), np.array([0.0, 1]), np.array([-1e300, 1e300])]
)
def test_each_number_lies_within_its_bin_and_folds_to_its_stored_range(sample):
    feature = Feature("f", "numeric")
    feature.fit(sample)
    values = np.concatenate([sample, *(sign * np.geomspace(1e-3, 1e20, 300) for sign in (-1, 1))])
    bins = feature.bins_of_numbers(values).astype(np.int64)
    low, _, high = feature.extents(bins)
    assert ((low <= values) & (values <= high)).all()
    assert (feature.fold(bins) == FIRST_BIN + np.searchsorted(feature.edges, values, side="right")).all()


def test_an_old_fault_is_never_taken_for_normal_as_it_ages(tmp_path):
    """The first fault becomes 90 days old while the second lasts. A day is one bucket here."""
    random = np.random.default_rng(0)
    with Driver(tmp_path, {"features": {"x": "numeric"}, "bucket": "1d", "windows": ["1d"]}) as driver:
        for day in range(130):
            values = np.full(60, 0.1) if 20 <= day < 28 or day >= 112 else random.normal(size=60)
            driver.feed([{"id": f"{day}-{at}", "x": x} for at, x in enumerate(values.tolist())], at=START + day * DAY)
        firing = [(alert.key.name, alert.started) for alert in driver.engine.models["m"].alerts.firing_alerts.values()]
        assert firing == [("FeatureBroken", START + 113 * DAY)]
