"""Tests the join rules that the reference leaves out: expiry, warnings, rankings and the cap on segment values."""

import pytest

from monitor.core.times import DAY, HOUR, MINUTE
from monitor.join import joiner
from monitor.store import journal
from tests.driver import START, Driver, alike, values

LABELS = {"wait": "1h", "grace": "1h"}
FORGOTTEN = START + 2 * HOUR + MINUTE
PREDICTION = {"id": 1, "ts": START, "score": 0.9}


@pytest.fixture
def driver(state):
    with Driver(state, {"task": "binary", "labels": LABELS}) as driver:
        yield driver


def unjoined(driver):
    return driver.model()["waiting_outcomes"], driver.model()["unmatched_outcomes"]


def test_an_id_is_remembered_for_wait_and_grace(driver):
    driver.feed([PREDICTION])
    assert driver.feed([PREDICTION], at=START + 2 * HOUR) == {"duplicate": 1}
    assert driver.model()["stored_ids"] == 1
    driver.advance(FORGOTTEN)
    assert driver.model()["stored_ids"] == 0
    assert driver.feed([PREDICTION]) == {"late": 1}
    assert driver.feed([PREDICTION | {"ts": FORGOTTEN}]) == {"accepted": 1}


def test_history_is_remembered_from_its_arrival(driver):
    driver.feed([PREDICTION | {"ts": START - 30 * DAY}])
    driver.feed(outcomes=[{"id": 1, "ts": START - 30 * DAY + HOUR, "label": 1}], at=START + 2 * HOUR)
    assert driver.total()["labelled"] == 1


def test_an_outcome_is_late_just_after_wait(driver):
    driver.feed([PREDICTION, PREDICTION | {"id": 2}])
    outcomes = [{"id": 1, "ts": START + HOUR, "label": 1}, {"id": 2, "ts": START + HOUR + 1, "label": 1}]
    assert driver.feed(outcomes=outcomes, at=START + 2 * HOUR) == {"accepted": 1, "late": 1}
    assert driver.total()["labelled"] == 1


def test_an_outcome_waits_and_is_unmatched_once_it_expires(driver):
    driver.feed(outcomes=[{"id": 1, "label": 1}, {"id": 2, "label": 1}])
    assert unjoined(driver) == (2, 0)
    driver.restart()
    driver.feed([PREDICTION], at=START + 2 * HOUR)
    assert unjoined(driver) == (1, 0)
    driver.feed([PREDICTION | {"id": 2}], at=FORGOTTEN)
    driver.restart()
    assert unjoined(driver) == (0, 1)
    assert (driver.total()["predictions"], driver.total()["labelled"]) == (2, 1)


def test_an_early_outcome_can_be_corrected_for_as_long_as_its_prediction_lives(driver):
    driver.feed(outcomes=[{"id": 1, "ts": START, "label": 0}])
    driver.feed([PREDICTION], at=START + 110 * MINUTE)
    driver.advance(START + 3 * HOUR)
    driver.restart()
    driver.feed(outcomes=[{"id": 1, "ts": START + MINUTE, "label": 1}])
    assert driver.total()["confusion"]["counts"] == [[0, 0], [0, 1]]


def test_repeats_that_disagree_are_counted_apart(driver):
    repeats = [PREDICTION, PREDICTION | {"score": 0.1}, PREDICTION | {"ts": START - DAY}]
    assert driver.feed([PREDICTION, *repeats], [{"id": 1, "label": 1}]) == {"accepted": 2, "duplicate": 3}
    assert driver.model()["irregular"] == {"conflicting_repeats": 2}
    assert values(driver.total())["accuracy"] == 1


def test_every_id_survives_a_restart_after_small_blocks_are_joined(driver, monkeypatch):
    monkeypatch.setattr(journal, "MAX_SMALL_BLOCKS", 4)
    for at in range(15):
        driver.feed([PREDICTION | {"id": at}])
    driver.restart()
    driver.feed(outcomes=[{"id": at, "label": 1} for at in range(15)])
    assert driver.total()["labelled"] == 15


def test_a_batch_may_be_joined_in_chunks(tmp_path, monkeypatch):
    predictions = [{"id": at % 20, "prediction": at} for at in range(25)]
    outcomes = [{"id": at % 22, "label": at * 2, "tip": at} for at in range(30)]
    reports = []
    for size in (1000, 3):
        monkeypatch.setattr(joiner, "NUMBER_BATCH_SIZE", size)
        monkeypatch.setattr(joiner, "MIN_CELLS_PER_DELTA", size)
        with Driver(tmp_path / str(size), {"task": "regression", "values": "tip"}) as driver:
            driver.feed(predictions, outcomes)
            reports.append(driver.report())
    assert reports[1] == alike(reports[0])


def test_the_newest_grade_of_each_item_counts(tmp_path):
    with Driver(tmp_path, {"task": "ranking", "k": 2}) as driver:
        driver.feed([{"id": 1, "items": ["a", 7, "c"]}], [{"id": 1, "item": "7"}])
        assert (values(driver.total())["mrr_at_2"], values(driver.total())["recall_at_2"]) == (0.5, 1)
        driver.feed(outcomes=[{"id": 1, "relevance": ["a", "c"]}], at=START + MINUTE)
        assert values(driver.total())["recall_at_2"] == pytest.approx(2 / 3)
        driver.feed(outcomes=[{"id": 1, "relevance": {"a": 0}}], at=START + 2 * MINUTE)
        assert (values(driver.total())["mrr_at_2"], values(driver.total())["recall_at_2"]) == (0.5, 0.5)
        driver.feed(outcomes=[{"id": 1, "retract": True}], at=START + 3 * MINUTE)
        assert (driver.total()["labelled"], values(driver.total())["mrr_at_2"]) == (0, None)


def test_segment_values_past_the_cap_are_pooled(tmp_path):
    with Driver(tmp_path, {"task": "binary", "segments": {"shop": {"max": 2}}}) as driver:
        driver.feed([{"id": at, "score": 0.5, "shop": shop} for at, shop in enumerate(["a", None, "b", "c", "d", "a"])])
        driver.restart()
        driver.feed([{"id": 10, "score": 0.5, "shop": "e"}, {"id": 11, "score": 0.5, "shop": "b"}])
        counts = {shop: found["total"]["predictions"] for shop, found in driver.version()["segments"]["shop"].items()}
    assert counts == {"a": 2, "b": 2, "__missing__": 1, "__other__": 3}
