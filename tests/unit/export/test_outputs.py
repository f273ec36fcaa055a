"""Tests what an engine's state looks like to Prometheus and in a terminal."""

import re

import pytest

from monitor.core.times import MINUTE, SECOND, WallClock
from monitor.runtime.daemon.snapshot import Snapshots
from tests.driver import START, Driver, printed
from tests.running import parse_series

SETTINGS = {
    "task": "binary",
    "segments": "city",
    "values": "tip",
    "windows": ["5m"],
    "labels": {"mature_after": "0"},
    "alerts": [{"metric": "recall", "below": 0.5, "min_n": 1, "segment": "city"}],
}
MISSED = {"id": 1, "score": 0.1, "label": 1, "city": "Faro", "tip": 3}
MATURE = {"model": "m", "version": "default", "window": "5m", "basis": "mature"}


@pytest.fixture
def driver(tmp_path):
    with Driver(tmp_path, SETTINGS) as driver:
        yield driver


def serve(driver, *predictions):
    driver.feed(predictions)
    driver.advance(driver.now + MINUTE)


def scrape(driver):
    return parse_series(Snapshots(driver.engine, WallClock()).latest.scrape().text().decode())


def test_zero_has_a_series_and_undefined_has_none(driver):
    serve(driver, MISSED)
    series = scrape(driver)
    assert series["recall"] == [(MATURE, 0), (MATURE | {"basis": "provisional"}, 0)]
    assert not {"precision", "auc", "segment_precision"} & set(series)
    assert re.search(r"^recall +0 ", printed(driver.report(), width=200), re.MULTILINE)
    assert re.search(r"^precision +- +- +- *$", printed(driver.report(), width=200), re.MULTILINE)


def test_the_families_and_their_labels(driver):
    serve(driver, MISSED, MISSED, MISSED | {"id": 2, "score": 0.9, "city": "Porto", "tip": 5}, b"[]")
    series = scrape(driver)
    assert [value for _, value in series["recall"]] == [0.5, 0.5]
    assert (MATURE | {"segment": "city", "value": "Porto"}, 1) in series["segment_recall"]
    assert (MATURE | {"name": "tip"}, 4) in series["value"]
    assert (MATURE | {"actual": "0", "predicted": "1"}, 0) in series["confusion"]
    assert {value for _, value in series["window_end_timestamp_seconds"]} == {(START + MINUTE) / SECOND}
    statuses = {labels["status"]: value for labels, value in series["events_total"]}
    assert statuses == {"accepted": 2, "duplicate": 1, "late": 0, "rejected": 1, "skipped": 0}
    ((labels, value),) = series["alert_active"]
    assert (labels["alert"], labels["model"], labels["value"], value) == ("MetricThreshold", "m", "Faro", 1)


def test_a_version_that_stops_keeps_only_its_counter_once_its_windows_are_empty(driver):
    def families():
        return {name for name, found in scrape(driver).items() if any(s.get("version") == "old" for s, _ in found)}

    serve(driver, MISSED | {"version": "old"})
    for number in range(2, 7):
        assert {"recall", "segment_recall", "confusion", "alert_active"} <= families()
        serve(driver, MISSED | {"id": number, "version": "new"})
    assert families() == {"predictions_total", "alert_active"}
    serve(driver, MISSED | {"id": 7, "version": "new"})
    serve(driver)
    assert families() == {"predictions_total"}


def test_a_model_with_no_data(driver):
    assert "No predictions yet." in printed(driver.report())
    assert scrape(driver)["alerts_firing"] == [({"model": "m"}, 0)]
    assert not {"recall", "clock_timestamp_seconds", "mature_until_timestamp_seconds"} & set(scrape(driver))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("</pre><b>&amp;", None),
        ("[/bold] :smile: {code}", None),
        ('São "P\\n"} 1', None),
        ("a\nb\x1b[31m", r"a\nb\x1b[31m"),
    ],
)
def test_users_text_stays_text(driver, text, shown):
    serve(driver, MISSED | {"version": text, "city": text})
    series = scrape(driver)
    for family in ("segment_recall", "alert_active"):
        assert {(labels["version"], labels["value"]) for labels, _ in series[family]} == {(text, text)}
    output = printed(driver.report(), width=200)
    assert f"where city is {shown or text} is 0" in output
    assert f"MetricThreshold on m {shown or text}," in output
