"""Tests MetricDrop and MetricDecay over months of traffic, at the default periods."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from scipy.special import expit

from monitor.config.model import ModelSettings
from monitor.core.times import DAY, HOUR
from monitor.runtime.replay.run import replay
from tests.driver import START, Driver, version_of

QUIET = {"checks": {"disable": ["PredictionDrift", "LabelDrift"]}}


def forecasts(error, demand=1.0, rows=200, seed=0):
    """Returns a regression's columns. `error` and `demand` multiply the usual ones, and have an entry for each day."""
    random, (error, demand) = np.random.default_rng(seed), np.broadcast_arrays(error, demand)
    x, noise = random.normal(size=(2, len(error) * rows))
    label = demand.repeat(rows) * (100 + 20 * x)
    return timed({"label": label, "prediction": label + 10 * (demand * error).repeat(rows) * noise}, rows)


def scores(random_share, rows=600, seed=0):
    """Returns a classifier's columns. On each day, that share of the scores says nothing about the label."""
    random = np.random.default_rng(seed)
    x, noise = random.normal(size=(2, len(random_share) * rows))
    seen = np.where(random.random(len(x)) < np.repeat(random_share, rows), noise, x)
    return timed({"label": (random.random(len(x)) < expit(4 * x)) * 1, "score": expit(4 * seen)}, rows)


def timed(columns, rows):
    ids = np.arange(len(columns["label"]))
    return columns | {"id": ids, "ts": START + ids * (DAY // rows)}


def days(*stretches):
    """Spells out pairs of a number of days and their value."""
    return np.repeat([value for _, value in stretches], [count for count, _ in stretches]).astype(float)


def replayed(folder, columns, **settings):
    pa.parquet.write_table(pa.table(columns), folder / "rows.parquet")
    task = "binary" if "score" in columns else "regression"
    return replay({"m": ModelSettings.model_validate({"task": task} | QUIET | settings)}, [folder / "rows.parquet"])


def day_of(time):
    return (np.datetime64(time.rstrip("Z"), "us").astype(np.int64) - START) / DAY


def sent(report, severity):
    """Returns the day and the status of each notification of that severity."""
    return [(day_of(each["time"]), each["status"]) for each in report["notifications"] if each["severity"] == severity]


def pages(report):
    return [day for day, status in sent(report, "critical") if status == "firing"]


def endings(report, name):
    return {alert["ending"] for alert in report["alerts"] if alert["name"] == name}


def wandering(count, seed):
    """Returns errors that differ by about 15% from day to day, in runs of a few days."""
    steps = np.random.default_rng(seed).normal(size=count + 2)
    return np.exp(0.15 * np.convolve(steps, np.ones(3) / 3**0.5, "valid"))


@pytest.mark.parametrize("seed", range(2))
def test_a_wandering_model_pages_for_each_of_three_alike_faults_and_for_nothing_else(tmp_path, seed):
    faults = days((40, 1), (5, 3), (16, 1), (5, 3), (16, 1), (5, 3), (10, 1))
    report = replayed(tmp_path, forecasts(faults * wandering(len(faults), seed), seed=seed))
    assert pages(report) == pytest.approx([42.5, 63.5, 84.5], abs=2.5)
    assert endings(report, "MetricDrop") == {"recovered"}


@pytest.mark.parametrize(("is_wandering", "paged"), [(False, True), (True, False)])
def test_one_bad_day_pages_only_where_days_are_usually_alike(tmp_path, is_wandering, paged):
    errors = wandering(56, seed=2) if is_wandering else np.ones(56)
    errors[50] = 1.9
    assert bool(pages(replayed(tmp_path, forecasts(errors)))) == paged


@pytest.mark.parametrize("first", [0, 3])
def test_a_weekday_that_has_been_worse_from_the_start_stops_paging(tmp_path, first):
    errors = np.ones(50)
    errors[first::7] = 1.6
    errors[46] = 6
    *early, fault = pages(replayed(tmp_path, forecasts(errors)))
    assert (max(early, default=0) < 23, 46 < fault <= 47) == (True, True)


def test_a_week_of_far_larger_errors_pages_however_bad_single_days_have_been(tmp_path):
    errors = wandering(60, seed=3)
    errors[[4, 5, 16, 30]] *= 4
    errors[50:] *= 2.5
    assert 50 < pages(replayed(tmp_path, forecasts(errors, rows=24)))[-1] < 57


def test_a_lasting_drop_is_handed_to_decay_and_a_deeper_one_pages_again(tmp_path):
    report = replayed(tmp_path, scores(days((21, 0), (10, 0.3), (4, 1))))
    assert sent(report, "critical") == [
        (pytest.approx(21.5, abs=0.5), "firing"),
        (pytest.approx(28.5, abs=0.5), "resolved"),
        (pytest.approx(31.5, abs=0.5), "firing"),
    ]
    assert sent(report, "info")[0] == (pytest.approx(28.5, abs=0.5), "firing")
    assert (endings(report, "MetricDrop"), endings(report, "MetricDecay")) == ({"persisted", None}, {None})


def test_decay_that_was_handed_over_ends_when_the_model_is_mended(tmp_path):
    report = replayed(tmp_path, scores(days((21, 0), (10, 0.3), (12, 0))))
    assert (endings(report, "MetricDrop"), endings(report, "MetricDecay")) == ({"persisted"}, {"recovered"})


def test_slow_decay_is_announced_once_and_again_when_doubled_but_never_pages(tmp_path):
    errors = np.concatenate([np.ones(14), np.linspace(1, 1.6, 110)])
    report = replayed(tmp_path, forecasts(errors))
    assert pages(report) == []
    assert [status for _, status in sent(report, "info")] == ["firing", "worse"]
    for alert in report["alerts"]:
        assert 1.45 < alert["values"]["now"] / alert["values"]["usual"] < 1.6
        assert "at the start" in alert["summary"]


@pytest.mark.parametrize(("error", "paged"), [(0.9, False), (1.6, True)])
def test_more_volume_is_not_a_worse_model(tmp_path, error, paged):
    report = replayed(tmp_path, forecasts(days((20, 1), (20, error)), demand=days((5, 1), (15, 2), (20, 5))))
    assert (bool(pages(report)), bool(report["alerts"])) == (paged, paged)


def test_a_new_version_is_held_against_the_one_before_it_and_not_against_the_first(tmp_path):
    columns = scores(days((10, 0.4), (20, 0), (2, 0.3)))
    columns["version"] = np.repeat(["v1", "v2", "v3"], [10 * 600, 20 * 600, 2 * 600])
    assert {(alert["name"], alert["version"]) for alert in replayed(tmp_path, columns)["alerts"]} == {
        ("MetricDrop", "v3")
    }


def test_thin_traffic_is_judged_over_a_week_and_its_page_ends_within_days(tmp_path):
    report = replayed(tmp_path, forecasts(days((28, 1), (2, 10), (12, 1)), rows=24))
    assert sent(report, "critical") == [
        (pytest.approx(29, abs=0.6), "firing"),
        (pytest.approx(33, abs=1.6), "resolved"),
    ]
    watched = version_of(report)["watched"]
    assert [name for name in watched if watched[name]["rmse"]["detectable_drop"]] == ["7d"]
    assert endings(report, "MetricDecay") == set()
    assert not any("cannot fire" in note for note in report["notes"] if "MetricDrop" in note)


@pytest.mark.parametrize(
    ("stretches", "paged_on"),
    [
        ([(9, 0), (1, 1), (6, 0), (1, 1), (8, 0), (1, 1), (1, 0)], [9, 16, 25]),
        ([(15, 0), (9, 0.3), (3, 0), (3, 0.3)], [15, 27]),
    ],
    ids=["two early outages a week apart", "a lasting drop that was mended"],
)
def test_earlier_faults_do_not_excuse_the_next(tmp_path, stretches, paged_on):
    assert pages(replayed(tmp_path, scores(days(*stretches)))) == pytest.approx(np.add(paged_on, 0.5), abs=0.5)


def test_a_thin_drop_that_was_mended_within_the_week_is_not_called_decay(tmp_path):
    report = replayed(tmp_path, forecasts(days((28, 1), (4, 5), (16, 1)), rows=6))
    assert (endings(report, "MetricDrop"), endings(report, "MetricDecay")) == ({"recovered"}, set())


def test_decay_is_announced_though_each_day_has_a_new_version(tmp_path):
    columns = forecasts(np.concatenate([np.ones(14), np.linspace(1, 1.3, 60)]))
    report = replayed(tmp_path, columns | {"version": (columns["id"] // 200).astype(str)})
    assert ([status for _, status in sent(report, "info")], pages(report)) == (["firing"], [])
    assert {alert["version"] for alert in report["alerts"]} == {None}


def test_a_lasting_drop_stops_paging_though_each_day_has_a_new_version(tmp_path):
    columns = forecasts(days((15, 1), (25, 2)), rows=600)
    report = replayed(tmp_path, columns | {"version": (columns["id"] // 600).astype(str)})
    assert 15 < min(pages(report)) < max(pages(report)) < 25
    assert None in endings(report, "MetricDecay")


def test_another_versions_incidents_do_not_hide_decay(tmp_path):
    slow, flaky = forecasts(np.linspace(1, 1.45, 60)), forecasts(np.tile(days((11, 1), (1, 5)), 5), rows=50, seed=1)
    slow["version"], flaky["version"], flaky["id"] = ["a"] * 12_000, ["b"] * 3000, -1 - flaky["id"]
    report = replayed(tmp_path, {name: np.concatenate([slow[name], flaky[name]]) for name in slow})
    assert {(alert["name"], alert["version"]) for alert in report["alerts"]} == {
        ("MetricDecay", "a"),
        ("MetricDrop", "b"),
    }


def test_a_segment_that_is_worse_than_on_the_reference_pages_only_once(tmp_path):
    def with_regions(columns):
        return columns | {"region": np.where(columns["id"] % 10, "north", "south")}

    pa.parquet.write_table(pa.table(with_regions(forecasts(np.ones(20), seed=1))), tmp_path / "holdout.parquet")
    live = with_regions(forecasts(np.ones(26)))
    live["prediction"] += (live["region"] == "south") * (live["prediction"] - live["label"])
    report = replayed(tmp_path, live, segments=["region"], reference=str(tmp_path / "holdout.parquet"))
    assert (len(pages(report)), endings(report, "MetricDrop")) == (1, {"persisted"})


def test_the_usual_value_is_that_of_the_same_hours_on_the_last_alert_free_days_of_the_same_kind(tmp_path):
    random, rows = np.random.default_rng(0), 2400
    hour, day = np.arange(26 * rows) % rows // 100, np.arange(26 * rows) // rows
    is_weekday = np.is_busday(np.datetime64(START, "us").astype("M8[D]") + day)
    is_outage = (day == 18) & (hour >= 8) & (hour < 22)
    is_right = random.random(len(day)) < np.where(is_outage, 0.2, 0.7 + 0.01 * hour - 0.05 * is_weekday)
    columns = timed({"label": is_right * 1, "score": np.full(len(day), 0.9)}, rows)
    report = replayed(
        tmp_path, columns, windows=["1h"], bucket="1h", checks=QUIET["checks"] | {"metrics": ["accuracy"]}
    )
    assert [int(page) for page in pages(report)] == [18]
    # The last window is 23:00 to 24:00 on day 25, a Monday. The alert was over by that hour of day 18.
    alike = (hour == 23) & is_weekday & (day >= 11) & (day < 25)
    assert version_of(report)["watched"]["1h"]["accuracy"]["baseline"] == pytest.approx(is_right[alike].mean())


def test_a_check_that_cannot_fire_says_so(tmp_path):
    (note,) = (note for note in replayed(tmp_path, scores(np.zeros(30), rows=6))["notes"] if "MetricDrop" in note)
    assert "MetricDrop cannot fire for precision, recall, auc of version default" in note


def test_the_ups_and_downs_outlive_the_hourly_buckets_and_a_restart(tmp_path):
    errors = np.ones(45)
    errors[:7] = [1, 0.7, 1.3, 0.7, 1.5, 0.8, 1.2]
    rows = pa.table(forecasts(errors, rows=100)).to_pylist()
    settings = {"task": "regression", "bucket": "1h", "windows": ["24h"], "labels": {"mature_after": "0"}}
    with Driver(tmp_path, settings | {"checks": {"disable": ["NoPredictions"]}}) as model:
        for day in range(45):
            model.feed(rows[100 * day : 100 * (day + 1)], at=START + (day + 1) * DAY)
            model.advance(model.now + HOUR)
        before = model.version()["watched"]["24h"]["rmse"]
        model.restart()
        assert model.version()["watched"]["24h"]["rmse"] == pytest.approx(before)
        assert before["tolerance"] > 0.06 * before["baseline"]
