"""A restart under other settings: what carries on, and what is refused."""

import pytest

from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, MINUTE
from tests.driver import START, Driver, values

SETTINGS = {"task": "binary", "segments": ["country"], "values": ["tip"], "labels": {"wait": "2h"}}
BREAKING = [
    ({"task": "regression"}, "`task` was binary and is now regression"),
    ({"bucket": "5m"}, "`bucket` was 1m and is now 5m"),
    ({"windows": ["30s"]}, "`bucket` was 1m and is now 30s"),
    ({"classes": ["legit", "fraud"]}, "`classes` was"),
    ({"labels": {"absent": "negative"}}, "`labels.absent` was unknown"),
    ({"values": {"tip": {"combine": "sum"}}}, "the value tip had another"),
]


def prediction(number):
    return {"id": number, "score": 0.6, "country": "BR", "device": "ios"}


@pytest.fixture
def driver(state):
    with Driver(state, SETTINGS) as driver:
        driver.feed([prediction(1)], [{"id": 1, "label": 1, "tip": 4}])
        yield driver


@pytest.mark.parametrize(("change", "words"), BREAKING)
def test_a_change_that_would_mix_sums_is_refused_and_can_be_undone(driver, change, words):
    before = driver.report()
    with pytest.raises(UserError, match=words):
        driver.restart(SETTINGS | change)
    driver.restart(SETTINGS)
    assert driver.report() == before


@pytest.mark.parametrize("change", [change for change, _ in BREAKING])
def test_anything_may_change_before_the_first_event(state, change):
    with Driver(state, SETTINGS) as driver:
        driver.advance(START)
        driver.advance(START + HOUR)
        driver.restart(SETTINGS | change)
        driver.feed([{"id": 1, "prediction": 1, "label": 1}])
        driver.restart()
        assert driver.total()["labelled"] == 1


def test_a_waiting_outcome_is_data_too(state):
    with Driver(state, SETTINGS) as driver:
        driver.feed(outcomes=[{"id": 1, "label": 1}])
        with pytest.raises(UserError, match="`task` was binary"):
            driver.restart(SETTINGS | {"task": "regression"})


def test_a_new_window_covers_earlier_data(driver):
    driver.advance(START + 30 * MINUTE)
    driver.restart(SETTINGS | {"windows": ["10m", "2h"], "check_every": "5m", "retention": "30d"})
    assert {name: w["labelled"] for name, w in driver.version()["provisional"].items()} == {"10m": 0, "2h": 1}


def test_a_new_threshold_is_for_new_predictions(driver):
    driver.restart(SETTINGS | {"threshold": 0.7})
    driver.feed([prediction(2)], [{"id": 1, "label": 0}, {"id": 2, "label": 1}], at=START + MINUTE)
    assert driver.total()["confusion"]["counts"] == [[0, 1], [1, 0]]


def test_a_prediction_keeps_the_wait_that_it_was_read_under(driver):
    driver.restart(SETTINGS | {"labels": {"wait": "1d"}})
    driver.feed([prediction(2)])
    assert driver.feed(outcomes=[{"id": 1, "label": 0}], at=START + DAY // 2) == {"late": 1}
    assert driver.feed(outcomes=[{"id": 2, "label": 0}]) == {"accepted": 1}


def test_segments_and_values_can_be_swapped_and_brought_back(driver):
    def matrices():
        segments = driver.version()["segments"].items()
        return {(f, v): found["total"]["confusion"]["counts"] for f, of in segments for v, found in of.items()}

    driver.restart(SETTINGS | {"segments": ["device"], "values": ["rating"]})
    driver.feed([prediction(2)], [{"id": 1, "label": 0}, {"id": 2, "label": 1, "rating": 5}], at=START + MINUTE)
    assert matrices() == {("device", "ios"): [[0, 0], [0, 1]]}
    assert "tip" not in values(driver.total())

    driver.restart(SETTINGS | {"segments": ["device", "country"], "values": ["rating", "tip"]})
    assert matrices() == {("device", "ios"): [[0, 0], [0, 1]], ("country", "BR"): [[0, 1], [0, 0]]}
    assert [values(driver.total())[name] for name in ("tip", "rating")] == [4, 5]
