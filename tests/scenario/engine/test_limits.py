"""Tests when a fixed limit may be judged, and when its alert ends."""

import pytest

from monitor.core.times import HOUR, MINUTE
from monitor.engine import commands
from tests.driver import START, Driver
from tests.scenario.engine.test_alerts import RECALL, alerts, minute, model, positives, serve


def test_an_alert_on_a_segment_that_vanishes_ends_as_retired(tmp_path):
    with Driver(tmp_path, model(RECALL | {"segment": "country", "window": "5m"}, segments=["country"])) as driver:
        serve(driver, positives(0, country="BR") + positives(40, country="DE"))
        serve(driver, *(positives(40, country="DE") for _ in range(4)))
        assert alerts(driver, "segment", "ending") == [({"country": "BR"}, None)]
        serve(driver, positives(40, country="DE"))
        assert alerts(driver, "segment", "ending") == [({"country": "BR"}, "retired")]


def test_an_alert_on_a_segment_stays_while_the_whole_model_is_silent(tmp_path):
    with Driver(tmp_path, model(RECALL | {"segment": "country"}, segments=["country"])) as driver:
        serve(driver, positives(0, country="BR"))
        driver.advance(START + HOUR)
        assert alerts(driver, "name", "ending") == [("MetricThreshold", None)]


def test_a_baseline_reset_does_not_restart_the_wait_of_a_limit(tmp_path):
    with Driver(tmp_path, model(RECALL | {"for": "3m"})) as driver:
        serve(driver, 0, 0, 0)
        commands.reset_baseline(driver.engine, "m", None, None)
        serve(driver, 0)
        assert alerts(driver, "started") == [(minute(4),)]


@pytest.mark.parametrize(("basis", "fired"), [({}, []), ({"basis": "provisional"}, [("MetricThreshold",)])])
def test_the_fast_labels_alone_raise_an_alert_only_on_request(tmp_path, basis, fired):
    """The missed positives are labelled at once, and the labels of the others are still to come."""
    with Driver(tmp_path, model(RECALL | basis, labels={})) as driver:
        waiting = [{key: value for key, value in row.items() if key != "label"} for row in positives(200, of=200)]
        serve(driver, positives(0) + waiting)
        assert driver.model()["mature_until"] is None
        assert alerts(driver, "name") == fired
        assert any("fixed limits judge only" in note for note in driver.report()["notes"]) == (not fired)


def test_a_window_that_has_all_its_labels_is_judged_before_the_delay_is_learned(tmp_path):
    with Driver(tmp_path, model(RECALL, labels={})) as driver:
        driver.feed(positives(0))
        driver.advance(START + MINUTE)
        assert driver.model()["mature_until"] is None
        assert alerts(driver, "name") == [("MetricThreshold",)]
