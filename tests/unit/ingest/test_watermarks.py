"""The watermark: the time up to which Kafka has been read."""

import pytest

from monitor.core.times import HOUR, MIN_TIME
from monitor.ingest.kafka.watermarks import WatermarkTracker


@pytest.fixture
def tracker():
    tracker = WatermarkTracker()
    tracker.start("a", 0)
    tracker.start("b", 0)
    return tracker


def test_nothing_is_known_until_every_partition_has_answered(tracker):
    tracker.note_ends({"a": 0}, asked=100)
    assert tracker.watermark == MIN_TIME


def test_idle_partitions_follow_the_wall_clock_and_an_unreachable_one_stops_it(tracker):
    tracker.note_ends({"a": 0, "b": 0}, asked=100)
    tracker.note_ends({"a": 0, "b": 0}, asked=200)
    assert tracker.watermark == 200
    tracker.note_ends({"a": 0}, asked=300)
    assert tracker.watermark == 200
    tracker.drop("b")
    assert tracker.watermark == 300


def test_with_no_partition_time_still_passes():
    tracker = WatermarkTracker()
    tracker.note_ends({}, asked=100)
    assert tracker.watermark == 100


def test_the_slowest_backlog_sets_the_time(tracker):
    tracker.note_ends({"a": 10, "b": 10}, asked=1000)
    tracker.note_read("a", 8, arrival=80)
    tracker.note_read("b", 3, arrival=30)
    assert (tracker.watermark, tracker.lag, tracker.positions) == (30, {"a": 2, "b": 7}, {"a": 8, "b": 3})
    tracker.note_read("b", 4, arrival=5)
    assert tracker.watermark == 30
    tracker.note_read("b", 10, arrival=40)
    assert tracker.watermark == 80
    tracker.note_read("a", 12, arrival=90)
    assert (tracker.watermark, tracker.lag) == (1000, {"a": 0, "b": 0})


def test_a_busy_partition_that_is_never_at_its_end_still_moves_on(tracker):
    tracker.note_ends({"a": 10, "b": 0}, asked=100)
    tracker.note_ends({"a": 20, "b": 0}, asked=200)
    tracker.note_read("a", 15, arrival=1)
    assert (tracker.watermark, tracker.lag["a"]) == (100, 5)


def test_a_partition_far_ahead_is_paused_only_while_another_has_records_left(tracker):
    tracker.note_ends({"a": 10, "b": 10}, asked=9 * HOUR)
    tracker.note_read("a", 5, arrival=HOUR)
    tracker.note_read("b", 5, arrival=2 * HOUR)
    assert tracker.ahead == set()
    tracker.note_read("b", 6, arrival=3 * HOUR)
    assert tracker.ahead == {"b"}
    tracker.note_read("a", 10, arrival=HOUR)
    assert "b" not in tracker.ahead


def test_a_partition_waits_for_those_of_other_workers(tracker):
    tracker.note_ends({"a": 9, "b": 9}, asked=100 * HOUR)
    tracker.note_read("a", 1, 50 * HOUR)
    tracker.note_read("b", 1, 50 * HOUR)
    assert tracker.ahead == set()
    tracker.peer_watermark = 48 * HOUR
    assert tracker.ahead == {"a", "b"}
    tracker.peer_watermark = 49 * HOUR
    assert tracker.ahead == set()
