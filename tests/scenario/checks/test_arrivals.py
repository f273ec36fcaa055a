"""Tests the alerts on how events arrive, and the inhibition of metric alerts while labels are lacking."""

from operator import itemgetter

import numpy as np
import pytest

from monitor.core.times import DAY, HOUR, MINUTE, is_weekend
from tests.driver import START, Driver
from tests.scenario.checks.serving import Served, apart, at, events, flip

PRECISION = [{"metric": "precision", "below": 0.7}]


def times(driver, name):
    return [(alert["started"], alert["ended"]) for alert in driver.report()["alerts"] if alert["name"] == name]


def send_at(driver, instants):
    """Sends 50 predictions at each of the times, as a backlog."""
    for instant in instants:
        driver.feed(
            [{"id": f"{instant}-{n}"} for n in range(50)], at=int(instant), wall=START + 999 * DAY, commit=False
        )


def test_predictions_stop(tmp_path):
    with Served.learned(tmp_path) as model:
        model.advance(model.now + 2 * HOUR)
        model.serve(HOUR)
        assert [(alert["name"], alert["started"], alert["ended"]) for alert in model.alerts()] == [
            ("NoPredictions", at(170), at(275))
        ]
        assert model.notified == ["critical", "resolved"]


@pytest.mark.parametrize(("settings", "hours"), [({}, (36, 40)), ({"expect_every": "1d"}, (26, 27))])
def test_a_model_that_runs_once_a_day(tmp_path, settings, hours):
    runs = START + np.arange(12) * DAY + np.random.default_rng(0).integers(0, 2 * HOUR, 12)
    with Driver(tmp_path, settings) as driver:
        send_at(driver, [*runs, runs[-1] + 2 * DAY, runs[-1] + 3 * DAY])
        (alert,) = driver.engine.alerts
        assert hours[0] <= (alert.started - runs[-1]) / HOUR <= hours[1]
        assert alert.ended


def test_nights_and_weekends_are_learned_without_an_alert(tmp_path):
    hours = START + 4 * DAY + np.arange(0, 16 * DAY, HOUR // 2)
    with Driver(tmp_path, {"bucket": "1h"}) as driver:
        send_at(driver, hours[(is_weekend(hours) == 0) & (hours % DAY >= 8 * HOUR) & (hours % DAY < 18 * HOUR)])
        assert driver.engine.alerts == []
        driver.advance(driver.now + 5 * DAY)
        assert len(times(driver, "NoPredictions")) == 1


@pytest.mark.parametrize(("days_off", "alerts"), [((15, 18), 0), ((15, 18, 19), 1)], ids=["Easter", "a day more"])
def test_two_holidays_may_lengthen_a_weekend(tmp_path, days_off, alerts):
    assert [bool(is_weekend(START + day * DAY)) for day in (15, 16, 17, 18)] == [False, True, True, False]
    hours = START + np.arange(0, 21 * DAY, 3 * HOUR)
    at_work = (is_weekend(hours) == 0) & (hours % DAY >= 9 * HOUR) & (hours % DAY <= 18 * HOUR)
    with Driver(tmp_path, {"bucket": "1h", "windows": "24h"}) as driver:
        send_at(driver, hours[at_work & ~np.isin((hours - START) // DAY, days_off)])
        assert len(times(driver, "NoPredictions")) == alerts


def test_an_outage_does_not_become_normal(tmp_path):
    steps = START + np.arange(0, 12 * HOUR, 2 * MINUTE)
    with Driver(tmp_path, {"baseline": "2h"}) as driver:
        send_at(driver, steps[~np.isin((steps - START) // HOUR, (3, 10))])
        assert len(times(driver, "NoPredictions")) == 2


def test_a_model_that_never_sends_is_reported_once_across_a_restart(tmp_path):
    with Driver(tmp_path, {"expect_every": "10m"}, {"all": {}}) as driver:
        for minutes in range(20):
            driver.advance(START + minutes * MINUTE)
            if minutes in (5, 15):
                driver.restart()
        assert (times(driver, "NoPredictions"), len(driver.notifications)) == ([(at(12), None)], 1)
        driver.restart({"task": "regression", "expect_every": "10m"})


def test_outcomes_that_never_come_warn_once(tmp_path):
    with Served(tmp_path, labels={"wait": "1h"}) as model:
        model.serve(4 * HOUR, labelled=lambda _: False, size=50)
        assert (model.names(), model.notified) == ({"NoOutcomes"}, ["warning"])


@pytest.mark.parametrize(
    ("absent", "sent"), [("unknown", bool), ("negative", itemgetter("label"))], ids=["unknown", "negative"]
)
@pytest.mark.parametrize("resent", [True, False])
def test_a_paused_label_feed_is_reported_as_that(tmp_path, absent, sent, resent):
    labels = {"wait": "10m", "grace": "20m", "absent": absent}
    with Served.learned(
        tmp_path, length=3 * HOUR, serving={"labelled": sent}, labels=labels, alerts=PRECISION
    ) as model:
        withheld = []
        for _ in range(24):
            model.serve(5 * MINUTE, labelled=lambda outcome: withheld.append(outcome | {"ts": model.now}))
        assert model.version()["held"]
        for part in (True, False) if resent else ():
            model.feed(outcomes=[outcome for outcome in withheld if outcome["label"] == part and sent(outcome)])
            model.serve(5 * MINUTE, labelled=sent)
        model.serve(2 * HOUR, labelled=sent)
        assert model.names() == {"NoOutcomes", "LabelCoverageDrop"}
        assert model.notified == ["warning", "resolved"]
        model.serve(40 * MINUTE, flip(0.5), labelled=sent)
        assert {"MetricDrop", "MetricThreshold"} <= model.names()


@pytest.mark.parametrize("share", [0.5, 0.02])
def test_the_labels_of_one_class_stop(tmp_path, share):
    def rare(columns):
        columns["x"] -= 2.2 * (share < 0.5)
        columns["seen"] -= 2.2 * (share < 0.5)

    with Served(tmp_path, alerts=[{"metric": "precision", "below": 0.4}]) as model:
        model.learn(change=rare, size=1000)
        model.serve(HOUR, rare, 1000, labelled=lambda outcome: not outcome["label"])
        (alert,) = model.alerts()
        assert alert["name"] == "LabelCoverageDrop"
        assert "that got the label 1 fell from" in alert["summary"]


def test_a_small_even_loss_of_labels_inhibits_nothing(tmp_path):
    with Served.learned(tmp_path) as model:
        model.serve(HOUR, flip(0.3), labelled=lambda outcome: outcome["id"] % 12)
        assert model.names() == {"MetricDrop"}


def test_fewer_clicks_are_a_drop_and_no_broken_feed(tmp_path):
    with Served(tmp_path, "ranking", labels={"wait": "5m", "absent": "negative"}) as model:
        model.serve(3 * HOUR)
        model.serve(40 * MINUTE, labelled=lambda outcome: outcome["id"] % 2)
        assert model.names() == {"MetricDrop"}


def test_clicks_that_a_broken_feed_lost_are_no_drop(tmp_path):
    with Served(tmp_path, "ranking", labels={"wait": "5m", "grace": "30m", "absent": "negative"}) as model:
        model.serve(3 * HOUR)
        model.serve(HOUR, labelled=lambda _: False)
        model.serve(90 * MINUTE)
        assert (model.names(), model.names(firing=True)) == ({"NoOutcomes", "LabelCoverageDrop"}, set())


def test_late_outcomes(tmp_path):
    with Served(tmp_path, labels={"wait": "10m", "mature_after": "0"}) as model:
        predictions, outcomes = apart(events(model.random, 200))
        model.feed(predictions)
        model.serve(15 * MINUTE)
        model.feed(outcomes=outcomes)
        model.serve(HOUR)
        (alert,) = model.alerts("LateOutcomes")
        assert alert["summary"].startswith("200 of the latest 1,400 outcomes came over 10m after their prediction")
        assert alert["ending"] == "recovered"


def late_alerts(folder, shares):
    """Sends a daily batch of 200 rows for each share of late labels. Returns each alert's days, and its ending."""
    settings = {"bucket": "1d", "windows": "1d", "labels": {"wait": "1h"}, "checks": {"disable": "LabelCoverageDrop"}}
    with Driver(folder, {"task": "binary", **settings}) as driver:
        for day, share in enumerate(shares):
            now, ids = START + day * DAY, [f"{day}-{n}" for n in range(200)]
            driver.feed([{"id": id_, "score": 0.9} for id_ in ids], at=now, commit=False)
            for part, delay in (ids[round(200 * share) :], MINUTE), (ids[: round(200 * share)], 2 * HOUR):
                driver.feed(outcomes=[{"id": id_, "label": 1} for id_ in part], at=now + delay, commit=False)
        alerts = [alert for alert in driver.engine.alerts if alert.key.name == "LateOutcomes"]
    return [((a.started - START) // DAY, a.ended and (a.ended - START) // DAY, a.ending) for a in alerts]


def test_a_long_tail_of_late_outcomes_is_announced_once_and_again_when_it_grows(tmp_path):
    shares = [0.25, 0.15, 0.3, 0.2] * 5 + [0.7] + [0.2] * 3
    assert late_alerts(tmp_path, shares) == [(1, 8, "persisted"), (21, 22, "recovered")]


def test_late_outcomes_that_come_and_go_become_usual(tmp_path):
    assert [started for started, *_ in late_alerts(tmp_path, [0.3, 0, 0] * 7)] == [1, 4, 7]


def test_it_never_becomes_usual_that_all_outcomes_are_late(tmp_path):
    assert late_alerts(tmp_path, [1] * 12 + [0] * 2 + [1] * 3) == [(1, 13, "recovered"), (15, None, None)]


@pytest.mark.parametrize(("bad", "fires"), [(5, False), (60, True)])
def test_rejected_events(tmp_path, bad, fires):
    with Served(tmp_path) as model:
        model.serve(10 * MINUTE)
        model.feed([b"{"] * 2 + [{"id": n, "score": 7} for n in range(bad)])
        model.serve(HOUR)
        alerts = [
            (alert["ending"], "most as bad_score" in alert["summary"]) for alert in model.alerts("RejectedEvents")
        ]
        assert alerts == [("recovered", True)] * fires


def test_the_silence_after_a_smoke_test_does_not_become_normal(tmp_path):
    with Driver(tmp_path, {"bucket": "1h"}) as driver:
        driver.feed([{"id": "smoke"}])
        send_at(driver, START + 3 * DAY + np.arange(0, 2 * DAY, 20 * MINUTE))
        driver.advance(driver.now + 3 * HOUR)
        assert len(times(driver, "NoPredictions")) == 1
