"""Tests a running daemon whose Kafka topics lose records, or are deleted and created again."""

import signal
import threading

import pytest
from kafka import KafkaAdminClient, TopicPartition

from monitor.core.times import HOUR
from monitor.store.database import Database
from monitor.store.logs import read_offsets
from tests.running import produce
from tests.scenario.faults.inside import PLAIN, kafka_settings, note, scored
from tests.services.waiting import wait_for
from tests.system.daemon.test_kafka import wait_until_caught_up


def test_records_lost_to_retention_are_counted_and_said(kafka, start_daemon):
    topic = kafka.topic()
    daemon = start_daemon({"models": {"m": PLAIN}} | kafka_settings(kafka, topic, kafka.topic()))
    produce(kafka.address, topic, scored(range(10)))
    daemon.wait_until_read(10)
    daemon.process.signal(signal.SIGSTOP)
    # A fetch that is under way may still bring the first of these.
    for start in range(10, 100, 30):
        produce(kafka.address, topic, scored(range(start, start + 30)))
    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
        admin.delete_records({TopicPartition(topic, 0): 90})
    daemon.process.signal(signal.SIGCONT)

    events = wait_until_caught_up(daemon)["events"]
    lost = 100 - events["accepted"]
    assert (events["duplicate"], 0 < lost <= 80) == (0, True)
    daemon.process.kill()
    daemon.process.start()
    assert wait_until_caught_up(daemon)["events"] == events
    assert daemon.series("kafka_lost_records_total") == [lost]
    assert note(daemon, "Kafka deleted").startswith(f"Kafka deleted {lost} records before they were read")


@pytest.mark.parametrize(("partitions", "size"), [(3, 3), (1, 300)], ids=["smaller", "past the old offset"])
def test_a_topic_that_is_made_again_is_read_once_from_its_start(kafka, start_inside, monkeypatch, partitions, size):
    """The topic is remade while the writer is busy, and before the reader would list its topics again."""
    monkeypatch.setattr("monitor.ingest.kafka.connection.DISCOVER_EVERY", HOUR)
    topic, done = kafka.topic(partitions), threading.Event()
    daemon = start_inside({"models": {"m": PLAIN}} | kafka_settings(kafka, topic, kafka.topic()))
    produce(kafka.address, topic, scored(range(60)))
    daemon.wait_until_read(60)
    daemon.service.writer.submit(lambda state: done.wait(60))
    wait_for(daemon.service.writer.state.source.reader._polls.full, "the reader to be held up")
    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
        admin.delete_topics([topic])
        wait_for(lambda: topic not in admin.list_topics(), "the deletion")
    kafka.create(topic)
    produce(kafka.address, topic, scored(range(100, 100 + size)))
    done.set()
    wait_for(lambda: daemon.report()["events"]["read"] > 60, "the new records")
    monkeypatch.undo()

    assert topic in note(daemon, "deleted and created again")
    events = wait_until_caught_up(daemon)["events"]
    assert events["read"] == events["accepted"] == 60 + size
    assert (daemon.series("kafka_remade_topics_total"), daemon.series("kafka_lost_records_total")) == ([1], [0])
    daemon.stop()
    # An offset left from the old topic would skip records, if the new one gained that partition.
    with Database(daemon.state) as database:
        assert {key: at for key, at in read_offsets(database).items() if key[0] == topic} == {(topic, 0): size}
