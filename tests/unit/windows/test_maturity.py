"""Tests when predictions become mature, so that their labels are taken as complete."""

from collections import defaultdict
from datetime import datetime

import pytest

from monitor.core.times import DAY, HOUR, MINUTE, from_datetime
from tests.driver import START, Driver, alike, values

STEP = 10 * MINUTE
PER_STEP = 50


def settings(**labels):
    return {"task": "binary", "bucket": "10m", "windows": ["1h"], "labels": {"wait": "6h", "grace": "2h"} | labels}


def mature_until(driver):
    text = driver.model()["mature_until"]
    return text and from_datetime(datetime.fromisoformat(text))


def run(driver, length, delay, positives=10, delivered=lambda ts: ts):
    """Sends steady traffic, and yields after each step. `delay(number, label)` is None if the outcome never comes."""
    due = defaultdict(list)
    for now in range(START, START + length + 1, STEP):
        predictions = []
        for number in range(PER_STEP):
            label = int(number < positives)
            predictions.append({"id": f"{now}-{number}", "ts": now, "score": 0.9 if number % 2 else 0.1})
            if (wait := delay(number, label)) is not None:
                due[delivered(now + wait)].append({"id": f"{now}-{number}", "ts": now + wait, "label": label})
        driver.feed(predictions, due.pop(now, ()), at=now)
        yield now


def assert_complete(driver, share=1.0):
    for window in driver.version()["windows"].values():
        assert window["labelled"] == share * window["predictions"]


def test_a_fixed_age(tmp_path):
    with Driver(tmp_path, settings(mature_after="1h")) as driver:
        for now in run(driver, 3 * HOUR, lambda number, label: 30 * MINUTE):
            assert_complete(driver)
            assert now < START + HOUR or now - HOUR - STEP <= mature_until(driver) <= now - HOUR
        assert driver.version()["windows"]["1h"]["predictions"] == 6 * PER_STEP
        # The hour that ends now holds the steps of 60 to 10 minutes ago, and those up to 30 minutes ago have labels.
        assert driver.version()["provisional"]["1h"]["labelled"] == 4 * PER_STEP


def test_the_age_is_learned_and_kept_across_a_restart(tmp_path):
    with Driver(tmp_path, settings()) as driver:
        for now in run(driver, 4 * HOUR, lambda number, label: number % 5 * STEP):
            assert_complete(driver)
            assert now > START + 40 * MINUTE or mature_until(driver) is None
        before = driver.model()
        driver.restart()
        assert driver.model() == alike(before)
        assert before["mature_after_seconds"] == pytest.approx(40 * 60, rel=0.05)


@pytest.mark.parametrize("positives", [1, 10])
def test_a_slow_class_is_waited_for(tmp_path, positives):
    with Driver(tmp_path, settings()) as driver:
        for _ in run(driver, 8 * HOUR, lambda number, label: 3 * HOUR * label, positives):
            assert_complete(driver)
        assert values(driver.version()["windows"]["1h"])["positive_rate"] == positives / PER_STEP


def test_labels_that_partly_never_come_are_learned_after_wait(tmp_path):
    with Driver(tmp_path, settings()) as driver:
        for now in run(driver, 8 * HOUR, lambda number, label: None if number % 2 else STEP):
            assert now >= START + 6 * HOUR or mature_until(driver) is None
            assert_complete(driver, 0.5)
        assert driver.model()["mature_after_seconds"] == pytest.approx(10 * 60, rel=0.05)


def test_maturity_waits_for_outcomes_that_pause(tmp_path):
    pause = range(START + 2 * HOUR, START + 210 * MINUTE)
    with Driver(tmp_path, settings(mature_after="20m")) as driver:
        for _ in run(driver, 5 * HOUR, lambda *_: STEP, delivered=lambda ts: pause.stop if ts in pause else ts):
            assert_complete(driver)
        assert mature_until(driver) >= driver.now - 30 * MINUTE


def test_outcomes_that_stop_are_waited_for_no_longer_than_grace(tmp_path):
    with Driver(tmp_path, settings(mature_after="20m")) as driver:
        list(run(driver, 5 * HOUR, lambda *_: STEP, delivered=lambda ts: ts if ts < START + HOUR else None))
        assert mature_until(driver) == driver.now - 2 * HOUR - 20 * MINUTE


def test_an_absent_outcome_is_negative_only_once_it_is_mature(tmp_path):
    with Driver(tmp_path, settings(absent="negative", wait="2h")) as driver:
        for now in run(driver, 4 * HOUR, lambda number, label: STEP if label else None):
            assert_complete(driver)
            assert sum(driver.version()["provisional"]["1h"]["confusion"]["counts"][0]) == 0
            mature_steps = max((mature_until(driver) or START) - START, 0) // STEP
            assert sum(driver.total()["confusion"]["counts"][0]) == 40 * mature_steps
            assert mature_steps == 0 or mature_until(driver) <= now - 2 * HOUR
        assert driver.version()["windows"]["1h"]["confusion"]["counts"] == [[120, 120], [30, 30]]


def test_an_assumed_negative_gives_way_to_a_label_that_is_delivered_late(tmp_path):
    with Driver(tmp_path, settings(absent="negative", wait="1h")) as driver:
        driver.feed([{"id": 1, "score": 0.9}])
        driver.advance(START + 90 * MINUTE)
        assert driver.total()["confusion"]["counts"] == [[0, 1], [0, 0]]
        driver.feed(outcomes=[{"id": 1, "ts": START + HOUR, "label": 1}])
        assert driver.total()["confusion"]["counts"] == [[0, 0], [0, 1]]


def test_a_list_with_no_click_has_nothing_relevant(tmp_path):
    with Driver(tmp_path, settings(absent="negative", wait="1h") | {"task": "ranking", "k": 1}) as driver:
        driver.feed([{"id": at, "items": ["a"]} for at in range(4)], [{"id": 0, "item": "a"}])
        driver.advance(START + 2 * HOUR)
        assert (driver.total()["labelled"], values(driver.total())["precision_at_1"]) == (4, 0.25)


def test_a_backfill_revises_totals_and_teaches_no_delay(tmp_path):
    with Driver(tmp_path, settings()) as driver:
        for now in run(driver, 4 * HOUR, lambda *_: STEP):
            if now == START + STEP:
                driver.feed([{"id": at, "ts": START - 9 * DAY, "score": 0.9, "label": at % 2} for at in range(500)])
        assert driver.total()["predictions"] == 25 * PER_STEP + 500
        assert driver.model()["mature_after_seconds"] == pytest.approx(10 * 60, rel=0.05)
