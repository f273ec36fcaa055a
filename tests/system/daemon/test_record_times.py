"""Tests Kafka records whose times are the event's own, absent or wrong, and producers whose `ts` is off."""

import json
import time
from dataclasses import replace

import numpy as np
import pytest

from monitor.core.times import DAY, HOUR, MINUTE, SECOND, now
from monitor.ingest.batch import NO_TIME
from monitor.ingest.kafka.watermarks import WatermarkTracker
from tests.driver import START, Driver, records, version_of
from tests.running import command, produce
from tests.scenario.faults.inside import kafka_settings
from tests.services.waiting import wait_for

MODEL = {"task": "binary", "bucket": "1s", "windows": ["10s"]}


def event_time_ms(event):
    return event["ts"] // 1000


def test_labels_stamped_with_event_time_are_as_old_as_when_they_are_read(kafka, start_daemon):
    topics = kafka.topic(), kafka.topic()
    daemon = start_daemon({"models": {"m": MODEL}} | kafka_settings(kafka, *topics))
    wait_for(lambda: daemon.report()["models"]["m"]["clock"], "the daemon to catch up")
    scored_at = now() - 20 * SECOND
    produce(kafka.address, topics[0], [{"id": at, "ts": scored_at, "score": 0.9} for at in range(300)], event_time_ms)
    produce(
        kafka.address, topics[1], [{"id": at, "ts": scored_at, "label": at % 2} for at in range(300)], event_time_ms
    )
    learned = wait_for(lambda: daemon.report()["models"]["m"]["mature_after_seconds"], "a delay over zero")
    assert 20 <= learned <= 1.05 * (now() - scored_at) / SECOND


def test_records_with_no_time_in_a_backlog_lose_no_join(kafka, start_daemon):
    topics, size = (kafka.topic(), kafka.topic()), 60_000
    times = np.linspace(now() - 10 * DAY, now() - HOUR, size, dtype=np.int64).tolist()
    # A poll takes a round number of records, so these are the ones that it ends on.
    predictions = [{"id": at, "ts": ts, "score": 0.9} for at, ts in enumerate(times)]
    outcomes = [{"id": at, "ts": ts + 30 * MINUTE, "label": 1} for at, ts in enumerate(times)]
    for topic, events in zip(topics, (predictions, outcomes), strict=True):
        produce(kafka.address, topic, events, lambda event: 0 if event["id"] % 50 in (0, 49) else event_time_ms(event))
    model = {"task": "binary", "bucket": "1h", "windows": ["24h"], "labels": {"wait": "1h", "grace": "1h"}}
    settings = {"models": {"m": model}} | kafka_settings(kafka, *topics)
    daemon = start_daemon(settings)
    report = daemon.wait_until_read(2 * size, timeout=180)
    assert version_of(report)["total"]["labelled"] == size


@pytest.mark.parametrize("stray", [0, -1000, 1_700_000 * SECOND, START + 10 * DAY, START + 99 * DAY])
def test_a_stray_record_time_does_not_move_the_watermark(stray):
    tracker, wall = WatermarkTracker(), START + 10 * DAY + 1
    tracker.start("a", 0)
    tracker.note_ends({"a": 1000}, wall)
    timestamps = START + np.arange(100) * SECOND
    timestamps[[0, 50, 99]] = stray
    arrivals, _ = tracker.note_records("a", 100, timestamps, wall)
    assert START + 80 * SECOND < tracker.watermark < START + 100 * SECOND
    if stray != START + 10 * DAY:
        assert (arrivals[[0, 50, 99]] - START).tolist() == [SECOND, 49 * SECOND, 98 * SECOND]


def kafka_batch(driver, kind, events, stamped, read_at):
    return driver.decoder.decode(replace(records(kind, events, stamped), read_at=np.full(len(events), read_at)))


def test_labels_an_hour_late_with_event_times_as_record_times_raise_no_alert_about_the_feed(tmp_path):
    with Driver(tmp_path, {"task": "binary", "bucket": "5m", "windows": ["15m"], "baseline": "2h"}) as driver:
        for step in range(60):
            at, scored_at = START + step * 5 * MINUTE, START + (step - 12) * 5 * MINUTE
            batch = kafka_batch(driver, "prediction", [{"id": f"{at}-{n}", "score": 0.9} for n in range(100)], at, at)
            labels = [{"id": f"{scored_at}-{n}", "label": n % 2} for n in range(100 if step >= 12 else 0)]
            batch.extend(kafka_batch(driver, "outcome", labels, scored_at, at))
            driver.ingest(batch, at, commit=False)
        assert 3600 <= driver.model()["mature_after_seconds"] <= 3780
        assert driver.report()["alerts"] == []


def test_on_a_backlog_a_label_is_as_old_as_its_own_time(tmp_path):
    with Driver(tmp_path, MODEL) as driver:
        batch = kafka_batch(driver, "prediction", [{"id": n, "score": 0.9} for n in range(200)], START, NO_TIME)
        labels = [{"id": n, "label": n % 2, "ts": START + 20 * SECOND} for n in range(200)]
        batch.extend(kafka_batch(driver, "outcome", labels, START, NO_TIME))
        driver.ingest(batch, START + MINUTE)
        assert 20 <= driver.model()["mature_after_seconds"] <= 21


@pytest.mark.parametrize(
    ("offsets", "words"),
    [
        ([59 * MINUTE], "100% of the latest predictions have a `ts` that is a steady 59m ahead of"),
        ([-5 * HOUR, 0], "50% of the latest predictions have a `ts` that is a steady 5h behind"),
        ([-20 * SECOND], None),
        (range(-100 * HOUR, 0, HOUR), None),
    ],
    ids=["ahead", "one of two producers behind", "ordinary lag", "history"],
)
def test_a_steady_offset_is_named_in_the_report(tmp_path, offsets, words):
    with Driver(tmp_path, {"task": "binary"}) as driver:
        for at in range(100):
            arrival = START + at * SECOND
            driver.feed(
                [{"id": at, "score": 0.9, "ts": arrival + offsets[at % len(offsets)]}], at=arrival, commit=False
            )
        notes = [note for note in driver.report()["notes"] if "steady" in note]
        assert [words in note for note in notes] == ([True] if words else [])


def test_check_names_the_offset_of_a_topic(kafka, tmp_path):
    topics = kafka.topic(), kafka.topic()
    produce(kafka.address, topics[0], [{"id": at, "score": 0.9, "ts": time.time() - 5 * 3600} for at in range(50)])
    (tmp_path / "monitor.yml").write_text(json.dumps({"models": {"m": MODEL}} | kafka_settings(kafka, *topics)))
    assert "steady 5h behind" in " ".join(command("check", tmp_path / "monitor.yml", "--topics").stdout.split())


def test_check_names_a_file_whose_times_are_ahead(tmp_path):
    rows = [{"id": at, "score": 0.9, "ts": time.time() + 5 * 3600 - at} for at in range(50)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "monitor.yml").write_text("models: {m: {task: binary}}")
    done = command("check", tmp_path / "monitor.yml", tmp_path / "rows.jsonl")
    assert "is 5h ahead of this machine's clock" in " ".join(done.stdout.split())
