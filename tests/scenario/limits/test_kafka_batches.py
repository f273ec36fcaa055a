"""Damaged and oversized record batches, read from the real broker by a daemon whose memory is capped."""

import json
import struct

import pytest
from kafka import KafkaProducer
from kafka.record.util import calc_crc32c

from tests.running import produce
from tests.scenario.limits.capped import cap, megabytes
from tests.services.waiting import wait_for

MIB = 1 << 20
CHECKSUM_AT, CHECKED_FROM, RECORDS_AT = 17, 21, 61


def events(name, count):
    return [{"id": f"{name}{at}", "score": 0.5} for at in range(count)]


def send_batch(kafka, topic, values, codec=None):
    room = sum(len(value) + 100 for value in values) + MIB
    options = {"compression_type": codec, "batch_size": room, "max_request_size": 2 * room, "linger_ms": 60_000}
    with KafkaProducer(bootstrap_servers=kafka.address, **options) as producer:
        sent = [producer.send(topic, value, headers=[(f"header{at}", b"")]) for at, value in enumerate(values)]
        producer.flush()
        assert all(each.succeeded() for each in sent)


def send_damaged(kafka, topic, name, codec, damage, keeps_checksum):
    """The broker checks what it is sent, so ten events are damaged afterwards, in its log."""
    log = kafka.process.log.parent / "data" / f"{topic}-0" / f"{0:020}.log"
    wait_for(log.exists, "the broker to create the partition")
    start = log.stat().st_size
    send_batch(kafka, topic, [json.dumps(event).encode() for event in events(name, 10)], codec)
    batch = bytearray(damage(log.read_bytes()[start:]))
    if not keeps_checksum:
        struct.pack_into(">I", batch, CHECKSUM_AT, calc_crc32c(bytes(batch[CHECKED_FROM:])))
    with log.open("r+b") as file:
        file.seek(start)
        file.write(batch)


@pytest.fixture
def watch(kafka, start_daemon):
    def start(topic):
        source = {"bootstrap_servers": kafka.address, "predictions": topic}
        return start_daemon({"kafka": source, "models": {"m": {"task": "binary"}}})

    return start


def test_the_records_of_a_damaged_batch_are_counted_and_the_others_are_read(kafka, watch):
    def scramble(batch):
        return batch[:RECORDS_AT] + b"\xff" * (len(batch) - RECORDS_AT)

    topic = kafka.topic()
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        produce(kafka.address, topic, events(codec, 50), compression_type=codec)
    send_damaged(kafka, topic, "a", None, lambda batch: batch.replace(b"0.5", b"0.9"), keeps_checksum=True)
    send_damaged(kafka, topic, "b", "zstd", scramble, keeps_checksum=False)
    send_damaged(kafka, topic, "c", None, scramble, keeps_checksum=False)
    send_damaged(kafka, topic, "d", None, lambda batch: batch.replace(b"header4", b"\xff" * 7), keeps_checksum=False)
    produce(kafka.address, topic, events("last", 100))

    daemon = watch(topic)
    found = daemon.wait_until_read(340, 30)["events"]
    assert (found["accepted"], found["rejected_by_reason"]) == (309, {"bad_batch": 31})
    assert "partition 0, offset 234" in daemon.get("/v1/rejects").text


def test_a_batch_that_expands_past_the_limit_is_rejected_and_many_large_ones_are_read_in_turn(kafka, watch):
    topic = kafka.topic()
    daemon = watch(topic)
    produce(kafka.address, topic, events("first", 1))
    daemon.wait_until_read(1)
    cap(daemon.process.pid)
    send_batch(kafka, topic, [b" " * MIB] * 400, "zstd")
    produce(kafka.address, topic, events("next", 1))
    found = daemon.wait_until_read(402, 30)["events"]
    assert (found["accepted"], found["rejected_by_reason"]) == (2, {"too_large": 400})

    # After small records, a poll asks for many. The daemon is stopped so that all of these come in one fetch.
    daemon.process.stop()
    padded = (json.dumps(event).encode().ljust(4 * MIB) for event in events("padded", 250))
    produce(kafka.address, topic, events("small", 5000))
    produce(kafka.address, topic, padded, compression_type="zstd", max_request_size=8 * MIB)
    daemon.process.start()
    assert daemon.wait_until_read(5652)["events"]["accepted"] == 5252
    assert megabytes(daemon.process.pid, "VmHWM") < 800
