"""Times the other tools. This file runs in their environment, and answers pickled calls on standard input."""

import json
import pickle
import sys
import tempfile
from time import process_time

from confluent_kafka import Consumer, Producer
from quixstreams import Application
from river import metrics, utils

WINDOW = 10_000
waiting: dict[str, float] = {}
by_class = [
    utils.Rolling(kind, window_size=WINDOW)
    for kind in (metrics.Accuracy, metrics.Precision, metrics.Recall, metrics.F1)
]
by_score = [utils.Rolling(metrics.LogLoss, window_size=WINDOW), metrics.RollingROCAUC(window_size=WINDOW)]


def learn(label: bool, score: float) -> None:
    for metric in by_class:
        metric.update(label, score >= 0.5)
    for metric in by_score:
        metric.update(label, score)


def river_waits(ids: list[str], scores: list[float]) -> None:
    """Stores predictions that wait for a label, without timing it."""
    waiting.update(zip(ids, scores, strict=True))


def river(predictions: list[bytes], outcomes: list[bytes]) -> float:
    """Joins and scores one batch with a dictionary and River, and returns the CPU-seconds that this took."""
    began = process_time()
    for payload in predictions:
        event = json.loads(payload)
        waiting[event["id"]] = event["score"]
    for payload in outcomes:
        event = json.loads(payload)
        learn(bool(event["label"]), waiting.pop(event["id"]))
    return process_time() - began


def river_nested(predictions: list[bytes], outcomes: list[bytes]) -> float:
    """Does what `river` does, for the workload's nested events."""
    began = process_time()
    for payload in predictions:
        event = json.loads(payload)
        waiting[event["request"]["id"]] = event["output"]["score"]
    for payload in outcomes:
        event = json.loads(payload)
        learn(bool(event["review"]["result"]["label"]), waiting.pop(event["request"]["id"]))
    return process_time() - began


def produce(address: str, topic: str, keys: list[str], payloads: list[bytes], times: list[int], batch: int) -> None:
    producer = Producer({"bootstrap.servers": address, "linger.ms": 50, "batch.num.messages": batch})
    for key, payload, time in zip(keys, payloads, times, strict=True):
        producer.produce(topic, payload, key, timestamp=time // 1000)
    assert not producer.flush(60)


def confluent(address: str, topics: list[str], count: int) -> float:
    """Returns the CPU-seconds to poll that many messages."""
    consumer = Consumer({"bootstrap.servers": address, "group.id": "bare", "auto.offset.reset": "earliest"})
    consumer.subscribe(topics)
    began = process_time()
    while count > 0:
        count -= len([message.value() for message in consumer.consume(min(count, 10_000), 1)])
    spent = process_time() - began
    consumer.close()
    return spent


def quix(address: str, topics: list[str], labels: int) -> float:
    """Returns the CPU-seconds to join that many labels, with the predictions in RocksDB and in a changelog topic."""
    with tempfile.TemporaryDirectory() as state:
        app = Application(
            address, consumer_group="quix", auto_offset_reset="earliest", state_dir=state, loglevel="ERROR"
        )
        predictions, outcomes = (app.dataframe(app.topic(name)) for name in topics)
        joined = outcomes.join_asof(predictions[["score"]], on_merge="keep-left")
        joined.update(lambda event: learn(bool(event["label"]), event["score"]))
        began = process_time()
        found = app.run(count=labels, timeout=60)
        assert len(found) == labels, f"Quix Streams joined {len(found)} labels of {labels}"
        return process_time() - began


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        name, *arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(globals()[name](*arguments), sys.stdout.buffer)
        sys.stdout.flush()
