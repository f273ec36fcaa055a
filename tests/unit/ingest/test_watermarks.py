"""The time up to which Kafka has been read."""

import pytest

from monitor.core.times import HOUR, MIN_TIME
from monitor.ingest.kafka.watermarks import WatermarkTracker


@pytest.fixture
def progress():
    progress = WatermarkTracker()
    progress.start("a", 0)
    progress.start("b", 0)
    return progress


def test_nothing_is_known_until_every_partition_has_answered(progress):
    progress.note_ends({"a": 0}, asked=100)
    assert progress.until == MIN_TIME


def test_idle_partitions_follow_the_wall_clock_and_an_unreachable_one_stops_it(progress):
    progress.note_ends({"a": 0, "b": 0}, asked=100)
    progress.note_ends({"a": 0, "b": 0}, asked=200)
    assert progress.until == 200
    progress.note_ends({"a": 0}, asked=300)
    assert progress.until == 200
    progress.drop("b")
    assert progress.until == 300


def test_with_no_partition_time_still_passes():
    progress = WatermarkTracker()
    progress.note_ends({}, asked=100)
    assert progress.until == 100


def test_the_slowest_backlog_sets_the_time(progress):
    progress.note_ends({"a": 10, "b": 10}, asked=1000)
    progress.note_read("a", 8, arrival=80)
    progress.note_read("b", 3, arrival=30)
    assert (progress.until, progress.lag, progress.positions) == (30, {"a": 2, "b": 7}, {"a": 8, "b": 3})
    progress.note_read("b", 4, arrival=5)
    assert progress.until == 30
    progress.note_read("b", 10, arrival=40)
    assert progress.until == 80
    progress.note_read("a", 12, arrival=90)
    assert (progress.until, progress.lag) == (1000, {"a": 0, "b": 0})


def test_a_busy_partition_that_is_never_at_its_end_still_moves_on(progress):
    progress.note_ends({"a": 10, "b": 0}, asked=100)
    progress.note_ends({"a": 20, "b": 0}, asked=200)
    progress.note_read("a", 15, arrival=1)
    assert (progress.until, progress.lag["a"]) == (100, 5)


def test_a_partition_far_ahead_is_paused_only_while_another_has_records_left(progress):
    progress.note_ends({"a": 10, "b": 10}, asked=9 * HOUR)
    progress.note_read("a", 5, arrival=HOUR)
    progress.note_read("b", 5, arrival=2 * HOUR)
    assert progress.ahead == set()
    progress.note_read("b", 6, arrival=3 * HOUR)
    assert progress.ahead == {"b"}
    progress.note_read("a", 10, arrival=HOUR)
    assert "b" not in progress.ahead


def test_a_partition_waits_for_those_of_other_workers(progress):
    progress.note_ends({"a": 9, "b": 9}, asked=100 * HOUR)
    progress.note_read("a", 1, 50 * HOUR)
    progress.note_read("b", 1, 50 * HOUR)
    assert progress.ahead == set()
    progress.elsewhere = 48 * HOUR
    assert progress.ahead == {"a", "b"}
    progress.elsewhere = 49 * HOUR
    assert progress.ahead == set()
