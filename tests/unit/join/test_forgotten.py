"""Tests predictions that come again after their ids have expired."""

import json

import numpy as np
import pytest

from monitor.core.times import DAY, HOUR, MINUTE, SECOND
from tests.driver import START, Driver
from tests.running import command, produce
from tests.scenario.faults.inside import kafka_settings
from tests.services.waiting import wait_for

SETTINGS = {"task": "binary", "labels": {"wait": "1h", "grace": "1h"}}


def scored(prefix, times, **fields):
    return [{"id": f"{prefix}{ts}", "ts": ts, "score": 0.9, "label": 1} | fields for ts in times]


@pytest.mark.parametrize("restarts", [False, True])
def test_only_the_periods_and_versions_that_were_counted_are_late(state, restarts):
    first = scored("a", range(START - HOUR, START, 10 * SECOND))
    with Driver(state, SETTINGS) as driver:
        driver.feed(first)
        for at in (START + HOUR, START + DAY):
            if restarts:
                driver.restart()
            driver.advance(at)
        if restarts:
            driver.restart()
        assert driver.feed(first) == {"late": 360}
        assert driver.feed(scored("a", range(START - HOUR, START, MINUTE), version="v2")) == {"accepted": 60}
        assert driver.feed(scored("b", [START - HOUR - 1, START])) == {"accepted": 2}
        driver.advance(START + DAY + HOUR)
        assert (driver.total()["predictions"], driver.model()["irregular"]) == (362, {"late_predictions": 360})
        assert "LateOutcomes" not in {alert["name"] for alert in driver.report()["alerts"]}


def test_history_that_is_sent_in_parts_counts_whole(tmp_path):
    times = range(START - 30 * DAY, START - 29 * DAY, MINUTE)
    with Driver(tmp_path, SETTINGS) as driver:
        assert driver.feed(scored("a", times[::2])) == {"accepted": 720}
        assert driver.feed(scored("a", times), at=START + HOUR) == {"accepted": 720, "duplicate": 720}


@pytest.mark.parametrize("max_periods", [20_000, 5])
def test_no_prediction_counts_twice_whenever_it_comes_again(tmp_path, monkeypatch, max_periods):
    monkeypatch.setattr("monitor.join.forgotten.MAX_PERIODS", max_periods)
    monkeypatch.setattr("monitor.join.forgotten.SUMMARY_BATCH_SIZE", 50)
    random, sent = np.random.default_rng(0), []
    with Driver(tmp_path, SETTINGS | {"check_every": "1h"}) as driver:
        for step in range(40):
            now = START + step * 30 * MINUTE
            new = scored("a", (now - random.integers(20 * MINUTE, size=10)).tolist(), version=f"v{step % 3}")
            assert driver.feed(new, at=now) == {"accepted": 10}
            sent += new
            assert "accepted" not in driver.feed(random.choice(sent, 30).tolist())
            if step % 9 == 0:
                driver.restart()
        assert sum(each["total"]["predictions"] for each in driver.model()["versions"].values()) == 400


def test_a_topic_that_is_produced_again_counts_once_and_send_says_why(kafka, start_daemon, tmp_path):
    topics = kafka.topic(), kafka.topic()
    events = scored("a", range(START - 500 * SECOND, START, SECOND))
    produce(kafka.address, topics[0], events, lambda event: event["ts"] // 1000)
    daemon = start_daemon({"models": {"m": SETTINGS}} | kafka_settings(kafka, *topics))
    daemon.wait_until_read(500)
    wait_for(lambda: daemon.report()["models"]["m"]["stored_ids"] == 0, "the ids to expire")

    produce(kafka.address, topics[0], events)
    report = daemon.wait_until_read(1000)
    assert report["models"]["m"]["versions"]["default"]["total"]["predictions"] == 500
    assert report["events"]["late"] == 500

    (tmp_path / "again.jsonl").write_text("\n".join(map(json.dumps, events)))
    done = command("send", tmp_path / "again.jsonl", "--url", daemon.url)
    assert (done.returncode, "500 predictions were left out as late" in done.stderr) == (0, True)
