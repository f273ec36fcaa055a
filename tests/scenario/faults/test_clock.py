"""Tests the daemon and its scheduler under a system clock that jumps."""

import time
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest

from monitor.core import times
from monitor.core.times import DAY, HOUR, MINUTE, SECOND, WallClock
from tests.driver import START, version_of
from tests.running import LIMITS_ONLY, WATCHED, produce, send_until
from tests.scenario.faults.inside import PLAIN, kafka_settings, labelled, note, scored
from tests.services.waiting import wait_for

YEAR = 365 * DAY


@pytest.fixture
def system():
    """Set `system.ahead` to move the clock."""
    system = SimpleNamespace(ahead=0)

    class Moved(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(microseconds=system.ahead)

    moved = SimpleNamespace(time_ns=lambda: time.time_ns() + system.ahead * 1000, monotonic_ns=time.monotonic_ns)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(times, "time", moved)
        for module in ("schedulers.base", "executors.base", "triggers.interval"):
            patch.setattr(f"apscheduler.{module}.datetime", Moved)
        yield system


def clock(daemon):
    return datetime.fromisoformat(daemon.report()["models"]["m"]["clock"]).timestamp()


def await_a_check(daemon):
    since = time.time()
    wait_for(lambda: clock(daemon) > since, "the model's clock to move")


@pytest.mark.parametrize("jump", [30 * YEAR, -30 * YEAR], ids=["forwards", "backwards"])
def test_a_jump_is_reported_and_changes_nothing(system, jump, kafka, start_inside, start_webhook, caplog):
    webhook, topics = start_webhook(), (kafka.topic(), kafka.topic())
    notify = [{"webhook": webhook.url, "match": LIMITS_ONLY}]
    daemon = start_inside({"models": {"m": WATCHED}, "notify": notify} | kafka_settings(kafka, *topics))
    daemon.predict(scored(["waits"]))
    daemon.post("/v1/outcomes", labelled(["early"]))
    wait_for(lambda: daemon.get("/-/ready").ok, "Kafka")

    system.ahead = jump
    assert f"jumped 10950d {'ahead' if jump > 0 else 'back'}" in note(daemon, "The system clock")
    assert daemon.series("system_clock_offset_seconds") == [pytest.approx(jump / SECOND, abs=60)]
    produce(kafka.address, topics[0], scored(["early"], ts=time.time()))
    await_a_check(daemon)
    assert clock(daemon) < time.time() + 1
    send_until(daemon.predict, 0.1, lambda: webhook.bodies, "an alert to be sent meanwhile")

    system.ahead = 0
    send_until(daemon.predict, 0.9, lambda: "resolved" in webhook.statuses, "its end to be sent afterwards")
    daemon.post("/v1/outcomes", labelled(["waits"]))
    await_a_check(daemon)
    report = daemon.report()
    model, total = report["models"]["m"], version_of(report)["total"]
    assert (model["waiting_outcomes"], model["unmatched_outcomes"], report["events"]["rejected"]) == (0, 0, 0)
    assert total["labelled"] == total["predictions"]
    assert [alert["name"] for alert in report["alerts"]] == ["MetricThreshold"]
    assert "system clock" not in str(report["notes"])
    assert caplog.text.count("The system clock has jumped") == 1


def test_while_the_clocks_disagree_events_of_either_time_are_taken(system, start_inside):
    daemon = start_inside({"models": {"m": PLAIN}})
    system.ahead = 5 * HOUR
    events = [{"id": hours, "score": 0.9, "ts": time.time() + hours * 3600} for hours in (0, 5, 7)]
    reply = daemon.post("/v1/predictions", events).json()
    assert (reply["accepted"], reply["rejected_by_reason"]) == (2, {"future_ts": 1})


def test_a_start_under_a_clock_that_is_behind_is_reported_and_recovers_with_the_clock(system, start_inside):
    daemon = start_inside({"models": {"m": PLAIN}})
    daemon.predict(scored([1]))
    daemon.stop()
    system.ahead = -YEAR
    daemon.start()
    assert "nothing is checked until then" in note(daemon, "The state's clock")
    assert "Clock ahead" in daemon.get("/").text
    assert daemon.post("/v1/outcomes", {"id": 1, "label": 1, "ts": time.time()}).json()["accepted"] == 1

    system.ahead = 0
    await_a_check(daemon)
    assert "clock" not in str(daemon.report()["notes"])
    assert version_of(daemon.report())["total"]["labelled"] == 1


@pytest.mark.parametrize(
    ("jump", "at_once", "in_the_end"),
    [(MINUTE, True, True), (-MINUTE, True, True), (DAY, False, True), (2 * DAY, False, False), (-HOUR, False, False)],
)
def test_which_jumps_are_followed(monkeypatch, jump, at_once, in_the_end):
    clocks = SimpleNamespace(time_ns=lambda: (START + elapsed + ahead) * 1000, monotonic_ns=lambda: elapsed * 1000)
    monkeypatch.setattr(times, "time", clocks)
    elapsed = ahead = 0
    wall, ahead = WallClock(), jump
    for elapsed, followed in ((SECOND, at_once), (HOUR, at_once), (HOUR + SECOND, in_the_end), (YEAR, in_the_end)):
        assert (wall.now(), wall.offset) == (START + elapsed + jump * followed, jump * (not followed))
