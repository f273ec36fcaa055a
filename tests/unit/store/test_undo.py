"""An edit of the configuration that is undone within a day destroys nothing."""

import numpy as np
import pytest

from monitor.core.times import DAY, HOUR, MINUTE, iso
from monitor.report.history import Query, QueryCursor
from tests.driver import START, Driver, alike
from tests.running import LIMITS_ONLY, WATCHED, send_until
from tests.scenario.experiments.trials import Trial, conversions, rows
from tests.services.waiting import wait_for

DAILY = {"task": "binary", "bucket": "1d", "windows": ["1d"], "labels": {"wait": "1h", "grace": "1h"}}
FRAUD = {
    "task": "binary",
    "bucket": "1h",
    "windows": ["6h"],
    "labels": {"wait": "7d", "absent": "negative"},
    "alerts": [{"metric": "precision", "below": 0.5}],
}
WINNING = {"a": 0.3, "b": 0.5}


def labels(settings, **changes):
    return settings | {"labels": settings["labels"] | changes}


def days_of_history(driver):
    return len(QueryCursor(driver.engine, Query("m", "accuracy", START, START + 62 * DAY, DAY)).timeline.spans)


def serve_62_days(driver):
    for day in range(62):
        driver.feed([{"id": day, "score": 0.9, "label": 1}], at=START + day * DAY, commit=day == 61)


def test_a_shorter_retention_deletes_nothing_for_a_day(state):
    with Driver(state, DAILY) as driver:
        serve_62_days(driver)
        driver.restart(DAILY | {"retention": "90m"})
        driver.advance(driver.now + MINUTE)
        [note] = [note for note in driver.report()["notes"] if "`retention` was shortened from 90d to 90m" in note]
        assert iso(driver.now + DAY) in note
        driver.restart()
        driver.advance(driver.now + 23 * HOUR)
        driver.restart(DAILY)
        driver.advance(driver.now + 2 * DAY)
        driver.advance(driver.now + 1)
        assert days_of_history(driver) == 62
        assert "shortened" not in str(driver.report()["notes"])


def test_a_shorter_retention_that_stands_applies_with_no_restart(tmp_path):
    with Driver(tmp_path, DAILY) as driver:
        serve_62_days(driver)
        driver.restart(DAILY | {"retention": "10d"})
        for step in (0, DAY, MINUTE):
            driver.advance(driver.now + step)
        assert days_of_history(driver) == 10
        assert "shortened" not in str(driver.report()["notes"])


def test_a_backlog_does_not_use_up_the_day(tmp_path):
    with Driver(tmp_path, DAILY) as driver:
        serve_62_days(driver)
        driver.restart(DAILY | {"retention": "90m"})
        for day in (62, 65, 68):
            driver.feed(at=START + day * DAY, wall=START + 70 * DAY)
        assert days_of_history(driver) == 62


@pytest.mark.parametrize("slip", [{"wait": "7m"}, {"wait": "7m", "grace": "1m"}, {"mature_after": "7m"}])
def test_a_shorter_wait_makes_nothing_mature_and_no_label_late(tmp_path, slip):
    with Driver(tmp_path, FRAUD) as driver:
        for hour in range(12):
            driver.feed([{"id": f"{hour}-{at}", "score": 0.9} for at in range(20)], at=START + hour * HOUR)
        driver.restart(labels(FRAUD, **slip))
        driver.feed([{"id": "meanwhile", "score": 0.9}])
        driver.advance(driver.now + HOUR)
        driver.restart(FRAUD)
        chargebacks = [{"id": "0-0", "label": 1}, {"id": "meanwhile", "label": 1}]
        assert driver.feed(outcomes=chargebacks, at=START + 3 * DAY) == {"accepted": 2}
        assert driver.model()["mature_until"] < iso(START)
        assert (driver.total()["labelled"], driver.report()["alerts"]) == (2, [])


def test_taking_back_a_longer_wait_applies_at_once(tmp_path):
    with Driver(tmp_path, FRAUD) as driver:
        driver.feed([{"id": 1, "score": 0.9}])
        driver.restart(labels(FRAUD, wait="7w"))
        driver.advance(START + HOUR)
        driver.restart(FRAUD)
        assert driver.model()["mature_after_seconds"] == 7 * 86_400


def test_a_shorter_window_keeps_the_buckets_that_the_longer_one_needs(tmp_path):
    settings = DAILY | {"windows": ["1d", "61d"], "retention": "1d"}
    with Driver(tmp_path, settings) as driver:
        serve_62_days(driver)
        driver.restart(settings | {"windows": ["1d"]})
        driver.advance(driver.now + HOUR)
        driver.restart(settings)
        assert driver.version()["provisional"]["61d"]["predictions"] == 61


@pytest.fixture
def won(tmp_path):
    with Trial(tmp_path, split={"a": 1, "b": 1}) as trial:
        trial.served = conversions(np.random.default_rng(0), 4000, WINNING)
        assert trial.hour(trial.served)["winner"] == "b"
        yield trial


@pytest.mark.parametrize(
    "change", [{"alpha": 0.01}, {"min_effect": 0.05}, {"split": {"a": 50, "b": 50}}, {"split": {}, "arms": ["b"]}]
)
def test_a_setting_that_leaves_the_sums_alone_keeps_them_for_good(won, change):
    before = won.compared()
    won.restart(won.settings(**change))
    for _ in range(3):
        result = won.hour(length=DAY)
    assert (result["winner"], won.compared()["n"], won.compared()["value"]) == ("b", before["n"], before["value"])


@pytest.mark.parametrize("slip", ["removed", "redefined"])
def test_an_experiment_that_is_put_back_has_counted_all_along(won, slip, tmp_path_factory):
    more = conversions(np.random.default_rng(1), 500, WINNING)
    corrections = [{"id": row["id"], "sale": 3} for row in won.served[:50]]
    with Trial(tmp_path_factory.mktemp("undisturbed"), split={"a": 1, "b": 1}) as undisturbed:
        undisturbed.hour(won.served)
        undisturbed.hour(more, corrections)
        expected = undisturbed.hour()
    won.restart(won.model_settings if slip == "removed" else won.settings(metrics=["kept"]))
    won.feed(more, corrections)
    won.restart()
    won.advance(won.now + HOUR)
    won.restart(won.settings())
    result = won.hour()
    assert result["winner"] == "b"
    assert (result["traffic"], result["by_day"]) == alike((expected["traffic"], expected["by_day"]))


def test_an_experiment_that_stays_removed_for_a_day_starts_again(won):
    won.restart(won.model_settings)
    for step in (0, DAY, 1):
        won.advance(won.now + step)
    won.restart(won.settings())
    assert won.hour(rows(version=["a", "b"], sale=1))["traffic"]["b"]["predictions"] == 1


def test_events_that_a_removed_experiment_could_not_count_are_reported(won):
    won.restart(won.model_settings | {"values": ["kept"]})
    won.feed(rows(version=["a", "b", "b"]))
    won.restart(won.settings())
    assert won.hour()["winner"] == "b"
    assert "the experiment e lacks 3 events" in str(won.report()["notes"])


def test_a_correction_does_not_subtract_an_outcome_that_the_experiment_missed(tmp_path):
    with Trial(tmp_path, metrics=["sale", "kept"]) as trial:
        trial.hour(rows(id=[0, 1, 2, 3], version=["a", "a", "b", "b"], sale=10, kept=1))
        trial.restart(trial.model_settings | {"values": ["sale"]})
        trial.feed(outcomes=[{"id": 0, "sale": 2}])
        trial.advance(trial.now + HOUR)
        trial.restart(trial.settings())
        trial.hour(outcomes=[{"id": 0, "sale": 6}])
        assert (trial.compared()["control"], trial.compared()["control_n"]) == ((6 + 10) / 2, 2)


@pytest.mark.parametrize("slip", [{"min_duration": "2w"}, {"min_effect": 0.01}, {"end": iso(START - DAY)}])
def test_undoing_an_edit_brings_back_the_evidence_of_earlier_analyses(won, slip):
    best = won.compared()["p"]
    won.hour(conversions(np.random.default_rng(1), 6000, {"a": 0.45, "b": 0.35}))
    won.restart(won.settings(**slip))
    won.hour()
    won.restart(won.settings())
    won.hour()
    assert won.compared()["p"] == best


def test_a_receiver_that_is_put_back_gets_what_it_missed(start_daemon, start_webhook):
    webhook = start_webhook()
    webhook.status = 503
    notify = [{"webhook": webhook.url, "match": LIMITS_ONLY}]
    daemon = start_daemon({"models": {"m": WATCHED}, "notify": notify})
    send_until(daemon.predict, 0.1, lambda: webhook.refused, "an attempt to deliver")
    daemon.configure({"models": {"m": WATCHED}})
    daemon.post("/-/reload").raise_for_status()
    send_until(daemon.predict, 0.9, lambda: daemon.report()["alerts"][0]["ended"], "the alert to end")
    webhook.status = 200
    daemon.configure({"models": {"m": WATCHED}, "notify": notify})
    daemon.post("/-/reload").raise_for_status()
    wait_for(lambda: webhook.statuses[-1:] == ["resolved"], "the end to be delivered")
    assert webhook.statuses[0] == "firing"


def test_predictions_read_past_a_mistaken_end_count_once_it_is_undone(won):
    won.restart(won.settings(end=iso(START)))
    won.hour(rows(version=["a", "b"] * 50, sale=1))
    won.restart(won.settings())
    assert sum(arm["predictions"] for arm in won.hour()["traffic"].values()) == 4100


def test_a_second_edit_within_the_day_can_be_undone_too(won):
    won.restart(won.settings(end=iso(START + HOUR)))
    for _ in range(2):
        won.hour(length=DAY)
    won.restart(won.settings(end=iso(START + 9 * DAY)))
    won.hour()
    won.restart(won.settings(end=iso(START)))
    won.hour(rows(version=["a", "b"] * 50, sale=1))
    won.restart(won.settings(end=iso(START + 9 * DAY)))
    assert sum(arm["predictions"] for arm in won.hour()["traffic"].values()) == 4100


def test_dropping_mature_after_makes_nothing_mature(tmp_path):
    learning = {"task": "binary", "bucket": "1h", "windows": ["6h"]}
    with Driver(tmp_path, learning) as driver:
        driver.feed([{"id": at, "score": 0.9, "label": at % 2} for at in range(200)])
        driver.advance(START + HOUR)
        assert driver.model()["mature_after_seconds"] == 0
        driver.restart(learning | {"labels": {"mature_after": "3d"}})
        for day in (1, 3, 5):
            driver.advance(START + day * DAY)
        driver.restart(learning)
        driver.advance(driver.now + HOUR)
        assert driver.model()["mature_until"] == iso(START + 2 * DAY + HOUR)
