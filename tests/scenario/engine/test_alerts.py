"""Tests fixed limits, and the life of the alerts that they raise."""

from itertools import count

import pytest

from monitor.core.times import DAY, MINUTE, iso
from tests.driver import START, Driver

RECALL = {"metric": "recall", "below": 0.5}
EVERYONE = {"all": {}}
_ids = count()


def model(*limits, **settings):
    """The window is one bucket, so each minute is judged alone."""
    return {"task": "binary", "windows": ["1m"], "labels": {"mature_after": "0"}, "alerts": limits} | settings


def positives(found, total=40, **fields):
    return [{"id": next(_ids), "score": 0.9 if at < found else 0.1, "label": 1} | fields for at in range(total)]


def serve(driver, *minutes, wall=None):
    """Each item is a minute's predictions, or how many of its 40 positives are found."""
    for rows in minutes:
        driver.feed(positives(rows) if isinstance(rows, int) else rows, wall=wall)
        driver.feed(at=driver.now + MINUTE, wall=wall)


def minute(number):
    return iso(START + number * MINUTE)


def alerts(driver, *keys):
    return [tuple(alert[key] for key in keys or ("started", "ended")) for alert in driver.report()["alerts"]]


def notified(driver, receiver="all"):
    """Return for each notification how its alerts ended, with None for an alert that is firing."""
    return [
        [alert.ending for alert in notification.alerts]
        for notification in driver.notifications
        if notification.receiver == receiver
    ]


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (9, "recall is 0.225, below the limit of 0.25, on 40 cases"),
        (10, None),
        (30, None),
        (31, "recall is 0.775, above the limit of 0.75, on 40 cases"),
    ],
)
def test_a_limit_is_passed_only_beyond_its_value(tmp_path, found, words):
    with Driver(tmp_path, model({"metric": "recall", "below": 0.25, "above": 0.75})) as driver:
        serve(driver, found)
        assert alerts(driver, "summary") == ([(f"{words} in the 1m up to {minute(1)}.",)] if words else [])


def test_a_limit_of_zero_on_a_regression_metric(tmp_path):
    with Driver(tmp_path, model({"metric": "bias", "above": 0, "min_n": 1}, task="regression")) as driver:
        serve(driver, *([{"id": at, "prediction": value, "label": 10}] for at, value in enumerate([9, 11, 10])))
        assert alerts(driver) == [(minute(2), minute(3))]


def test_an_alert_fires_once_resolves_and_can_fire_again(tmp_path):
    with Driver(tmp_path, model(RECALL), EVERYONE) as driver:
        serve(driver, 40, 0, 5, 40, 0)
        assert alerts(driver) == [(minute(2), minute(4)), (minute(5), None)]
        assert notified(driver) == [[None], ["recovered"], [None]]


def test_for_needs_an_unbroken_stretch(tmp_path):
    with Driver(tmp_path, model(RECALL | {"for": "2m"})) as driver:
        serve(driver, 0, 0, 40, 0, 0, 0)
        assert alerts(driver) == [(minute(6), None)]


@pytest.mark.parametrize(("min_n", "setting"), [(30, {}), (5, {"min_n": 5})])
def test_min_n_counts_the_cases_of_the_metric(tmp_path, min_n, setting):
    with Driver(tmp_path, model(RECALL | setting)) as driver:
        serve(driver, positives(0, min_n - 1) + positives(0, 100, label=0), positives(0, min_n))
        assert alerts(driver) == [(minute(2), None)]


def test_an_undefined_metric_neither_fires_nor_resolves(tmp_path):
    with Driver(tmp_path, model({"metric": "precision", "below": 0.5, "min_n": 1})) as driver:
        serve(driver, 0, [], positives(40, label=0), 0, [], 40)
        assert alerts(driver) == [(minute(3), minute(6))]


@pytest.mark.parametrize(
    ("segment", "expected"),
    [({}, []), ("country", ["BR", "IN"]), ("country=BR", ["BR"]), ({"country": "IN"}, ["IN"]), ("country=DE", [])],
)
def test_a_limit_watches_the_whole_each_value_or_one(tmp_path, segment, expected):
    with Driver(tmp_path, model(RECALL | {"segment": segment}, segments=["country", "device"])) as driver:
        failing = positives(0, country="BR", device="BR") + positives(0, country="IN", device="web")
        serve(driver, failing + positives(100, 100, country="DE"))
        assert alerts(driver, "segment") == [({"country": value},) for value in expected]


@pytest.mark.parametrize(("basis", "started"), [("provisional", 1), ("mature", 4)])
def test_a_mature_limit_waits_for_the_labels(tmp_path, basis, started):
    with Driver(tmp_path, model(RECALL | {"basis": basis}, labels={"mature_after": "3m"})) as driver:
        serve(driver, 0, 40, 40, 40, 40)
        assert alerts(driver) == [(minute(started), minute(started + 1))]
        assert ("provisional" in alerts(driver, "summary")[0][0]) == (basis == "provisional")


def test_a_limit_may_have_its_own_window(tmp_path):
    with Driver(tmp_path, model(RECALL, RECALL | {"window": "3m"})) as driver:
        serve(driver, 40, 40, 0, 0)
        assert alerts(driver, "window", "started") == [("1m", minute(3)), ("3m", minute(4))]


def test_the_alert_of_a_version_ends_when_another_replaces_it(tmp_path):
    with Driver(tmp_path, model(RECALL)) as driver:
        serve(driver, positives(0, version="v1") + positives(40, version="v2"))
        assert alerts(driver, "version", "ending") == [("v1", None)]
        serve(driver, *(positives(40, version="v2") for _ in range(3)))
        assert alerts(driver, "version", "ending") == [("v1", "retired")]


def test_a_receiver_is_sent_what_it_matches_and_when_it_gets_worse(tmp_path):
    limits = {"metric": "recall", "below": 0.8, "severity": "warning"}, RECALL
    matches = EVERYONE | {"pager": {"severity": "critical"}, "other": {"model": "other"}}
    with Driver(tmp_path, model(*limits), matches) as driver:
        serve(driver, 30, 0, 30, 40)
        assert notified(driver) == [[None], [None, None], ["recovered", "recovered"]]
        assert notified(driver, "pager") == [[None], ["recovered"]]
        assert notified(driver, "other") == []


@pytest.mark.parametrize(("last", "ended", "notifications"), [(40, minute(3), []), (0, None, [[None]])])
def test_an_alert_in_a_backlog_is_recorded_and_notifies_only_if_still_firing(tmp_path, last, ended, notifications):
    with Driver(tmp_path, model(RECALL), EVERYONE) as driver:
        serve(driver, 40, 0, last, wall=START + DAY)
        assert alerts(driver) == [(minute(2), ended)]
        assert notified(driver) == []
        driver.advance(START + DAY)
        assert notified(driver) == notifications


def test_a_restart_changes_neither_alerts_nor_notifications(tmp_path):
    with Driver(tmp_path, model(RECALL | {"for": "1m"}), EVERYONE) as driver:
        for found in (0, 0, 0, 40, 0, 0):
            serve(driver, found)
            before = driver.report()["alerts"]
            driver.restart()
            assert driver.report()["alerts"] == before
        assert alerts(driver) == [(minute(2), minute(4)), (minute(6), None)]
        assert notified(driver) == [[None], ["recovered"], [None]]


def test_an_alert_that_was_not_committed_is_found_again(tmp_path):
    with Driver(tmp_path, model(RECALL)) as driver:
        driver.feed(positives(0))
        driver.feed(at=START + MINUTE, commit=False)
        lost = driver.report()["alerts"]
        driver.restart()
        assert (len(lost), alerts(driver)) == (1, [])
        driver.advance(START + MINUTE)
        assert driver.report()["alerts"] == lost


@pytest.mark.parametrize("without", [model(), {"models": {"other": model(RECALL)}}], ids=["limit", "model"])
def test_an_alert_resolves_once_when_its_cause_leaves_the_configuration(tmp_path, without):
    with Driver(tmp_path, model(RECALL), EVERYONE) as driver:
        serve(driver, 0)
        for number in (2, 3):
            driver.restart(without)
            driver.advance(START + number * MINUTE)
            assert alerts(driver, "model", "ended", "ending") == [("m", minute(2), "removed")]
            assert notified(driver) == [[None], ["removed"]]

        driver.restart(model(RECALL))
        serve(driver, 0)
        assert alerts(driver) == [(minute(1), minute(2)), (minute(4), None)]
        assert driver.total()["labelled"] == 80


def test_a_version_that_is_replaced_before_its_labels_mature_is_still_checked(tmp_path):
    with Driver(tmp_path, model(RECALL, labels={"mature_after": "10m"}), EVERYONE) as driver:
        serve(driver, positives(0, version="v1"), *(positives(40, version="v2") for _ in range(14)))
        assert alerts(driver, "version", "started", "ending") == [("v1", minute(11), "retired")]
        assert "has since stopped serving" in alerts(driver, "summary")[0][0]
        assert notified(driver) == [[None], ["retired"]]


def test_a_version_that_is_rolled_back_under_an_alert_raises_no_more(tmp_path):
    with Driver(tmp_path, model(RECALL, labels={"mature_after": "10m"})) as driver:
        serve(driver, *(positives(0, version="bad") for _ in range(12)))
        for _ in range(15):
            serve(driver, positives(40, version="good"))
            driver.restart()
        assert alerts(driver, "version", "started", "ended", "ending") == [("bad", minute(11), minute(15), "retired")]
