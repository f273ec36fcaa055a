"""Tests a start under a system clock that is far ahead, and one after a real outage, which looks the same."""

import time
from types import SimpleNamespace

import pytest

from monitor.config.load import validated
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, MINUTE, SECOND, WallClock, now
from monitor.runtime.cluster.config import ClusterConfig, register
from tests.driver import version_of
from tests.running import WATCHED, positives, produce, send_until
from tests.scenario.faults.inside import kafka_settings, labelled, note, scored
from tests.scenario.faults.test_clock import YEAR, system  # noqa: F401
from tests.services.waiting import wait_for

MODEL = WATCHED | {"labels": {"mature_after": "1s", "wait": "1d"}}


@pytest.fixture
def site(system, start_inside):  # noqa: F811
    """A daemon with a waiting prediction, a waiting outcome and a silence, and a way to restart it at another time."""
    daemon = start_inside({"models": {"m": MODEL}})
    daemon.predict(scored(["waits"]))
    daemon.post("/v1/outcomes", labelled(["early"])).raise_for_status()
    daemon.post("/v1/silences", {"alert": "FeatureDrift", "for": "2h"}).raise_for_status()

    def restart(ahead):
        daemon.stop()
        system.ahead = ahead
        daemon.start()

    def let_pass(duration):
        system.ahead += duration
        daemon.service.clock.follow_system()

    return SimpleNamespace(daemon=daemon, restart=restart, let_pass=let_pass, system=system)


def model(daemon):
    return daemon.report()["models"]["m"]


def await_clock(daemon):
    def lag():
        return daemon.series("clock_timestamp_seconds")[0] - daemon.service.clock.now() / SECOND

    wait_for(lambda: abs(lag()) < 30, "the clock to follow")


def assert_nothing_was_lost(daemon):
    await_clock(daemon)
    daemon.predict(scored(["early"]))
    daemon.post("/v1/outcomes", labelled(["waits"]))
    wait_for(lambda: daemon.report()["events"]["read"] >= 4, "the report")
    wait_for(lambda: model(daemon)["waiting_outcomes"] == 0, "the waiting outcome to join")
    total = version_of(daemon.report())["total"]
    assert (total["labelled"], model(daemon)["unmatched_outcomes"]) == (total["predictions"], 0)
    assert len(daemon.get("/v1/silences").json()["silences"]) == 1

    def limit_fires():
        return [alert for alert in daemon.report()["alerts"] if alert["name"] == "MetricThreshold"]

    send_until(daemon.predict, 0.1, limit_fires, "the limit to fire")
    assert "clock" not in str(daemon.report()["notes"])


@pytest.mark.parametrize("meanwhile", ["nothing", "events with a ts", "events without", "an hour"])
def test_one_start_under_a_clock_a_year_ahead_loses_nothing(site, meanwhile):
    site.restart(YEAR)
    if meanwhile.startswith("events"):
        site.daemon.predict(positives(0.9, **({"ts": time.time()} if "ts" in meanwhile.split() else {})))
    if meanwhile == "an hour":
        note(site.daemon, "The system clock is")
        site.let_pass(50 * MINUTE)
    if meanwhile in ("an hour", "events without"):
        await_clock(site.daemon)
    site.restart(0)
    assert_nothing_was_lost(site.daemon)


def test_the_doubt_is_reported_and_a_correction_needs_no_restart(site):
    site.restart(YEAR)
    assert "nothing is checked before" in note(site.daemon, "The system clock is 365d ahead")
    site.system.ahead = 0
    wait_for(lambda: abs(site.daemon.service.clock.now() / SECOND - time.time()) < 30, "the daemon to follow")
    assert_nothing_was_lost(site.daemon)


def test_after_a_real_outage_the_first_event_with_a_ts_lets_ids_expire(site):
    site.restart(10 * DAY)
    note(site.daemon, "The system clock is")
    assert model(site.daemon)["stored_ids"] == 2
    site.daemon.predict(scored(["new"], ts=now() - SECOND))
    wait_for(lambda: model(site.daemon)["unmatched_outcomes"] == 1, "the old ids to expire")
    assert model(site.daemon)["stored_ids"] == 1
    assert "clock" not in str(site.daemon.report()["notes"])


def test_after_a_real_outage_ids_expire_a_day_later_if_no_event_has_a_ts(site):
    site.restart(10 * DAY)
    site.daemon.predict(scored(["new"]))
    await_clock(site.daemon)
    assert model(site.daemon)["stored_ids"] == 3
    site.restart(10 * DAY + 25 * HOUR)
    wait_for(lambda: model(site.daemon)["unmatched_outcomes"] == 1, "the old ids to expire")


def test_a_state_that_is_stuck_in_the_future_returns_when_events_agree_with_the_clock(site):
    """The producer's clock was wrong too, so that the leap was believed."""
    site.restart(YEAR)
    site.daemon.predict(scored(["future"], ts=now() - SECOND))
    await_clock(site.daemon)
    site.restart(0)
    note(site.daemon, "The state's clock")

    def limit_fires():
        site.daemon.predict(positives(0.1, ts=time.time()))
        return [alert for alert in site.daemon.report()["alerts"] if alert["name"] == "MetricThreshold"]

    wait_for(limit_fires, "the limit to fire")


def test_a_worker_whose_clock_is_far_ahead_of_the_database_does_not_join(system, postgres):  # noqa: F811
    settings = {"models": {"m": MODEL}, "state": postgres.database(), "kafka": {"bootstrap_servers": "127.0.0.1:1"}}
    config = ClusterConfig.from_settings(validated(settings | {"cluster": {"shards": 2}}, "The test"))
    system.ahead = YEAR
    with pytest.raises(UserError, match="clock is 365d ahead"):
        register(config, WallClock())


def test_a_start_under_a_clock_that_is_behind_keeps_the_baseline_although_events_agree(system, start_inside):  # noqa: F811
    daemon = start_inside({"models": {"m": MODEL | {"baseline": "1h"}}})
    daemon.predict(positives(0.9, ts=now() - SECOND))
    daemon.stop()
    system.ahead = 2 * HOUR
    daemon.start()
    daemon.predict(positives(0.9, ts=now() - SECOND))
    await_clock(daemon)
    before = model(daemon)["baseline"]["inputs"]["start"]
    for ahead in (-YEAR, 2 * HOUR):
        daemon.stop()
        system.ahead = ahead
        daemon.start()
        daemon.predict(positives(0.9, ts=now() - SECOND))
    daemon.wait_until_read(160)
    assert model(daemon)["baseline"]["inputs"]["start"] == before


def test_history_that_is_sent_first_after_a_long_stop_waits_for_its_labels(site):
    old = now() + HOUR
    site.restart(30 * DAY)
    site.daemon.predict(scored(["buffered"], ts=old))
    site.daemon.predict(scored(["live"], ts=now() - SECOND))
    site.daemon.post("/v1/outcomes", labelled(["buffered"], ts=old + MINUTE))
    assert version_of(site.daemon.wait_until_read(5))["total"]["labelled"] == 1


def test_a_kafka_record_with_no_time_does_not_confirm_a_wrong_clock(system, kafka, start_inside):  # noqa: F811
    topics = kafka.topic(), kafka.topic()
    daemon = start_inside({"models": {"m": MODEL}} | kafka_settings(kafka, *topics))
    daemon.predict(scored(["waits"]))
    wait_for(lambda: model(daemon)["clock"], "the daemon to catch up")
    daemon.stop()
    system.ahead = YEAR
    daemon.start()
    produce(kafka.address, topics[0], scored(["untimed"], ts=time.time()), lambda event: 0)
    report = daemon.wait_until_read(2)
    assert (report["models"]["m"]["stored_ids"], "The system clock is" in str(report["notes"])) == (2, True)


def test_a_reload_after_idle_hours_is_no_leap(system, start_inside):  # noqa: F811
    daemon = start_inside({"models": {"m": {"task": "binary", "bucket": "1d", "check_every": "30d"}}})
    daemon.predict(scored([1]))
    for _ in range(4):
        system.ahead += 30 * MINUTE
        daemon.service.clock.follow_system()
        daemon.get("/v1/silences").raise_for_status()
    daemon.post("/-/reload").raise_for_status()
    daemon.get("/v1/silences").raise_for_status()
    assert not [*daemon.service.writer.state.notes()]
