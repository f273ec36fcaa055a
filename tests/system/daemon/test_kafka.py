"""Tests the daemon against a real broker."""

import json
import time
from contextlib import suppress
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest
from kafka import KafkaAdminClient, KafkaProducer, TopicPartition
from kafka.errors import CoordinatorLoadInProgressError, CoordinatorNotAvailableError, NotCoordinatorError

from tests import data
from tests.driver import version_of
from tests.running import produce
from tests.services.waiting import wait_for

MODEL = {"task": "binary", "bucket": "1s", "windows": ["10s"]}


def settings(broker, predictions, outcomes, model=MODEL, **more):
    kafka = {"bootstrap_servers": broker.address, "predictions": predictions, "outcomes": outcomes}
    return {"kafka": kafka | more, "models": {"m": model}}


def scored(ids):
    return [{"id": each, "score": 0.9} for each in ids]


def clock(daemon):
    found = daemon.report()["models"]["m"]["clock"]
    return datetime.fromisoformat(found).timestamp() if found else 0


def wait_until_caught_up(daemon):
    now = time.time()
    wait_for(lambda: clock(daemon) >= now, f"the clock to reach the present (see {daemon.process.log})")
    return daemon.report()


def test_census_is_counted_exactly_once_across_a_kill(kafka, start_daemon):
    rows = data.table(*data.CENSUS)
    ids, times = rows["id"].to_pylist(), rows["ts"].cast(pa.timestamp("ms", "UTC")).cast("int64").to_numpy()
    random = np.random.default_rng(0)
    known = times + random.integers(0, 3 * 86_400_000, len(ids))
    scores, labels = rows["score_strong"].to_pylist(), rows["label"].to_pylist()
    predictions = [{"id": ids[at], "ts": ts, "score": scores[at]} for at, ts in enumerate(times.tolist())]
    outcomes = [{"id": ids[at], "ts": int(known[at]), "label": labels[at]} for at in random.permutation(len(ids))]
    topics = kafka.topic(3), kafka.topic(5)
    produce(kafka.address, topics[0], predictions, compression_type="zstd")
    produce(kafka.address, topics[1], outcomes, compression_type="lz4")

    daemon = start_daemon(settings(kafka, *topics, {"task": "binary", "bucket": "1d", "windows": ["7d"]}))
    for share in (0.3, 0.9):
        read = daemon.wait_until_read(share * len(ids), timeout=300)["events"]["read"]
        daemon.process.kill()
        assert read < 2 * len(ids)
        daemon.process.start()

    daemon.wait_until_read(2 * len(ids), timeout=300)
    report = wait_until_caught_up(daemon)
    assert report["events"]["read"] == report["events"]["accepted"] == 2 * len(ids)
    assert report["models"]["m"]["waiting_outcomes"] == 0
    total, expected = version_of(report)["total"], data.expected()["census"]["score_strong"]
    assert total["confusion"]["counts"] == [[expected["all"][n] for n in row] for row in (("tn", "fp"), ("fn", "tp"))]
    assert total["metrics"]["auc"]["value"] == pytest.approx(expected["all"]["roc_auc"], abs=1e-3)


def test_poison_and_tombstones_are_counted_and_passed(kafka, start_daemon):
    topic = kafka.topic()
    first, second = scored([1, 2])
    produce(kafka.address, topic, [first, b'{"id":', b"\xff\xfe", b"[]", None, second])
    daemon = start_daemon(settings(kafka, topic, kafka.topic(), group=topic))
    events = daemon.wait_until_read(6)["events"]
    assert [events[status] for status in ("accepted", "rejected", "skipped")] == [2, 3, 1]
    assert daemon.get("/v1/rejects").json()["rejects"][0]["origin"] == f"topic {topic}, partition 0, offset 3"
    assert daemon.series("kafka_lag_records", topic=topic) == [0]

    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:

        def group_offset():
            with suppress(CoordinatorLoadInProgressError, CoordinatorNotAvailableError, NotCoordinatorError):
                found = admin.list_group_offsets(topic)[topic].get(TopicPartition(topic, 0))
                return found and found.offset

        wait_for(lambda: group_offset() == 6, "the group's offset")


def test_every_codec_is_read_and_an_aborted_transaction_is_not(kafka, start_daemon):
    topic = kafka.topic(2)
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        produce(kafka.address, topic, scored(f"{codec}-{at}" for at in range(50)), compression_type=codec)
    with KafkaProducer(bootstrap_servers=kafka.address, transactional_id=topic) as producer:
        producer.init_transactions()
        for name, end in {"kept": producer.commit_transaction, "aborted": producer.abort_transaction}.items():
            producer.begin_transaction()
            producer.send(topic, json.dumps({"id": name, "score": 0.5}).encode()).get()
            end()
    daemon = start_daemon(settings(kafka, topic, kafka.topic()))
    assert wait_until_caught_up(daemon)["events"]["accepted"] == 201


@pytest.mark.parametrize(("start", "expected"), [("earliest", 4), ("1h", 3), ("latest", 2)])
def test_start_applies_only_where_no_offset_is_stored(kafka, start_daemon, start, expected):
    topic = kafka.topic()
    produce(kafka.address, topic, scored(["old"]), lambda _: int(time.time() - 7200) * 1000)
    produce(kafka.address, topic, scored(["recent"]))
    daemon = start_daemon(settings(kafka, topic, kafka.topic(), start=start))
    wait_until_caught_up(daemon)
    daemon.process.kill()
    produce(kafka.address, topic, scored(["while down", "too"]))
    daemon.process.start()
    assert wait_until_caught_up(daemon)["events"]["read"] == expected


def test_topics_that_appear_grow_lose_records_and_are_made_anew(kafka, start_daemon):
    topic = "comes-later"
    daemon = start_daemon(settings(kafka, topic, kafka.topic(), start="latest"))
    wait_for(lambda: f"Kafka has no topic {topic}." in daemon.report()["notes"], "the note")
    kafka.create(topic)
    produce(kafka.address, topic, scored(range(10)))
    daemon.wait_until_read(10)

    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
        daemon.process.stop()
        produce(kafka.address, topic, scored(range(10, 20)))
        admin.delete_records({TopicPartition(topic, 0): 14})
        daemon.process.start()
        daemon.wait_until_read(16)
        assert daemon.series("kafka_lost_records_total") == [4]

        admin.create_partitions({topic: 3})
        wait_for(lambda: len(daemon.series("kafka_lag_records", topic=topic)) == 3, "the new partitions")
        produce(kafka.address, topic, scored(range(20, 50)))
        daemon.wait_until_read(46)

        daemon.process.stop()
        admin.delete_topics([topic])
        wait_for(lambda: topic not in admin.list_topics(), "the deletion")
    kafka.create(topic)
    produce(kafka.address, topic, scored(range(100, 200)))
    daemon.process.start()
    events = wait_until_caught_up(daemon)["events"]
    assert events["read"] == events["accepted"] == 146


def test_a_broker_that_is_down_is_waited_for_and_stops_the_clock(own_kafka, start_daemon):
    topics = own_kafka.topic(), own_kafka.topic()
    produce(own_kafka.address, topics[0], scored([1]))
    own_kafka.stop()
    daemon = start_daemon(settings(own_kafka, *topics))
    wait_for(lambda: f"Cannot read Kafka at {own_kafka.address}" in daemon.log, "the log line")
    reply = daemon.get("/-/ready")
    assert (reply.status_code, own_kafka.address in reply.text) == (503, True)
    own_kafka.start()
    daemon.wait_until_read(1)
    assert daemon.get("/-/ready").ok

    own_kafka.stop()
    stopped = time.time()
    wait_for(lambda: daemon.series("kafka_up") == [0], "the outage to show")
    assert clock(daemon) <= stopped
    own_kafka.start()
    produce(own_kafka.address, topics[0], scored([2]))
    assert wait_until_caught_up(daemon)["events"]["read"] == 2
    assert "Traceback" not in daemon.log


def test_tls_and_sasl_go_through_options(secure_kafka, start_daemon):
    topics = secure_kafka.topic(), secure_kafka.topic()
    produce(secure_kafka.address, topics[0], scored([1]))
    wrong = secure_kafka.client_options | {"sasl_plain_password": "not-the-password"}
    daemon = start_daemon(settings(secure_kafka, *topics, bootstrap_servers=secure_kafka.secure_address, options=wrong))
    wait_for(lambda: "authentication" in daemon.get("/-/ready").text.lower(), "the cause")
    assert "not-the-password" not in daemon.log

    right = {"bootstrap_servers": secure_kafka.secure_address, "options": secure_kafka.client_options}
    daemon.configure(settings(secure_kafka, *topics, **right))
    assert daemon.post("/-/reload").ok
    assert daemon.wait_until_read(1)["events"]["accepted"] == 1
