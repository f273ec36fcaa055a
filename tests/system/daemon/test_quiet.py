"""Tests that backlogs and outages do not pass for a worse model. In each, the labels of positives are slower."""

import time
from datetime import datetime

import numpy as np
import pytest

from monitor.core.times import DAY, HOUR, MINUTE, SECOND, now
from tests.driver import version_of
from tests.running import command, produce
from tests.scenario.checks.serving import apart, events, flip
from tests.services.waiting import wait_for

METRIC_ALERTS = {"MetricDrop", "MetricThreshold", "LabelDrift"}
MODEL = {"task": "binary", "features": {"x": "numeric"}}
DAYS = MODEL | {
    "bucket": "10m",
    "check_every": "2s",
    "windows": ["2h", "6h"],
    "baseline": "1d",
    "labels": {"wait": "12h"},
}
SECONDS = MODEL | {"bucket": "1s", "windows": ["2s", "4s"], "baseline": "7s", "labels": {"wait": "10m"}}


def traffic(random, start, end, size, slow, change=None):
    predictions, outcomes = apart(events(random, size, change=change))
    for prediction, outcome, ts in zip(
        predictions, outcomes, np.sort(random.integers(start, end, size)).tolist(), strict=True
    ):
        prediction["ts"], outcome["ts"] = ts, ts + int(slow * random.uniform(0.5, 1) * outcome["label"])
    return predictions, sorted(outcomes, key=lambda outcome: outcome["ts"])


def instant(report, key):
    found = report["models"]["m"][key]
    return datetime.fromisoformat(found).timestamp() * SECOND if found else 0


def names(report):
    return {alert["name"] for alert in report["alerts"]}


def is_watching(report):
    versions = report["models"]["m"]["versions"]
    watched = version_of(report)["watched"].values() if versions else ()
    return any(each["precision"]["detectable_drop"] for each in watched) and not version_of(report)["held"]


def checked_again(daemon):
    later = now() + 2 * SECOND
    wait_for(lambda: instant(daemon.report(), "clock") >= later, f"a check (see {daemon.process.log})", 120)
    return daemon.report()


def source(broker, topics):
    return {"bootstrap_servers": broker.address, "predictions": topics[0], "outcomes": topics[1]}


def at_its_time(event):
    return event["ts"] // 1000


@pytest.mark.parametrize(("days", "days_of_outcomes"), [(3, 3), (5, 3)], ids=["backlog", "fewer outcomes"])
def test_days_of_history_in_kafka(kafka, start_daemon, days, days_of_outcomes):
    end, topics = now(), (kafka.topic(3), kafka.topic(2))
    predictions, outcomes = traffic(np.random.default_rng(0), end - days * DAY, end, days * 12_000, 3 * HOUR)
    outcomes = [outcome for outcome in outcomes if end - days_of_outcomes * DAY <= outcome["ts"] < end]
    produce(kafka.address, topics[0], predictions, at_its_time)
    produce(kafka.address, topics[1], outcomes, at_its_time)
    daemon = start_daemon({"kafka": source(kafka, topics), "models": {"m": DAYS}})
    daemon.wait_until_read(len(predictions) + len(outcomes), 180)
    report = checked_again(daemon)
    assert is_watching(report)
    assert names(report) <= ({"NoOutcomes"} if days > days_of_outcomes else set())


def test_a_week_of_history_over_http_with_the_predictions_first(start_daemon):
    end = now() - 5 * MINUTE
    predictions, outcomes = traffic(np.random.default_rng(0), end - 7 * DAY, end, 60_000, 3 * HOUR)
    limit = {"metric": "precision", "below": 0.7}
    daemon = start_daemon({"models": {"m": DAYS | {"labels": {"mature_after": "1h"}, "alerts": [limit]}}})
    assert daemon.post("/v1/predictions", predictions).ok
    outcomes = [outcome | {"ts": min(outcome["ts"], end)} for outcome in outcomes]
    for first, last in [(0, 30_000), (30_000, 58_500), (58_500, 60_000)]:
        checked_again(daemon)
        assert daemon.post("/v1/outcomes", outcomes[first:last]).ok
    wait_for(lambda: is_watching(daemon.report()), "the checks to start")
    assert not names(checked_again(daemon)) & METRIC_ALERTS


class Live:
    """A model that goes on whether or not its events can be delivered. They are kept until they can."""

    def __init__(self, broker, daemon, topics):
        self._broker, self._daemon, self._topics = broker, daemon, topics
        self._random, self._until, self._unsent = np.random.default_rng(0), now(), ([], [])

    def until(self, condition, what, delivered=(0, 1), change=None):
        def step():
            start, self._until = self._until, now()
            size = 400 * (self._until - start) // SECOND
            for unsent, more in zip(
                self._unsent, traffic(self._random, start, self._until, size, SECOND, change), strict=True
            ):
                unsent += more
            for kind in delivered:
                due = [event for event in self._unsent[kind] if event["ts"] < self._until]
                produce(self._broker.address, self._topics[kind], due)
                self._unsent[kind][:] = [event for event in self._unsent[kind] if event["ts"] >= self._until]
            return condition(self._daemon.report())

        wait_for(step, f"{what} (see {self._daemon.process.log})", 120)

    def until_mature(self, instant_):
        self.until(lambda report: instant(report, "mature_until") >= instant_ and is_watching(report), "maturity")


def test_a_paused_label_feed_and_a_broker_outage_then_a_real_drop_and_a_reset(own_kafka, start_daemon):
    topics = own_kafka.topic(2), own_kafka.topic(2)
    daemon = start_daemon({"kafka": source(own_kafka, topics), "models": {"m": SECONDS}, "token": "secret"})
    live = Live(own_kafka, daemon, topics)
    live.until_mature(now() + 12 * SECOND)

    resumes = now() + 6 * SECOND
    live.until(lambda report: instant(report, "clock") >= resumes, "the end of the pause", delivered=[0])
    live.until_mature(now() + 2 * SECOND)

    own_kafka.stop()
    live.until(lambda _: daemon.series("kafka_up") == [0], "the outage to show", delivered=[])
    own_kafka.start()
    live.until(lambda report: instant(report, "clock") >= (time.time() - 2) * SECOND, "reconnecting", delivered=[0])
    live.until_mature(now() + 2 * SECOND)
    assert not names(daemon.report()) & METRIC_ALERTS

    live.until(lambda report: "MetricDrop" in names(report), "the drop", change=flip(0.5))
    assert daemon.series("baseline", metric="auc", window="4s") == [pytest.approx(0.95, abs=0.02)]
    assert command("baseline", "reset", "m", "--url", daemon.url).returncode == 2
    done = command("baseline", "reset", "m", "--url", daemon.url, "--token", "secret")
    assert "The baseline for metrics runs from" in done.stdout
    wait_for(lambda: not daemon.series("alert_active", alert="MetricDrop"), "the alert to end")
    assert "accepted" in {alert["ending"] for alert in daemon.report()["alerts"]}
