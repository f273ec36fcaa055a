"""A cluster splits messages that hold several events, and reports what a single daemon does for the plain events."""

import random
import time

from tests.running import produce
from tests.system.cluster.workers import clustered, counts_of, report_after, settle

MODEL = {"task": "binary", "segments": ["shop"]}
LISTS = {"predictions": {"each": "rows", "fields": {"shop": "$message.shop"}}, "outcomes": {"each": "rows"}}


def calls(ts):
    """Returns messages of predictions and of labels. Some are repeats, and some have a row to reject."""
    chance, predictions, outcomes = random.Random(0), [], []
    for number in range(60):
        head, size = {"id": f"call-{number}", "ts": ts}, chance.choice([1, 2, 9])
        scores = [{"score": 7 if chance.random() < 0.05 else chance.random()} for _ in range(size)]
        predictions += [head | {"shop": chance.choice("ab"), "rows": scores}] * (1 + (number % 7 == 0))
        outcomes.append(head | {"rows": [{"label": chance.randrange(2)} for _ in range(size)]})
    return predictions, outcomes


def as_plain(messages):
    return [
        {key: value for key, value in message.items() if key != "rows"}
        | row
        | ({"id": f"{message['id']}:{at}"} if message["rows"][1:] else {})
        for message in messages
        for at, row in enumerate(message["rows"])
    ]


def test_rows_from_kafka_and_http_join_across_shards(kafka, postgres, start_daemon):
    topics, (predictions, outcomes) = (kafka.topic(2), kafka.topic(2)), calls(time.time())
    worker = start_daemon(clustered(kafka, postgres.database(), topics, models={"m": MODEL | LISTS}))
    alone = start_daemon({"models": {"m": MODEL}})
    settle([worker])
    for topic, route, messages in zip(topics, ("predictions", "outcomes"), (predictions, outcomes), strict=True):
        produce(kafka.address, topic, messages[::2])
        reply = worker.post(f"/v1/{route}", messages[1::2]).json()
        assert reply["accepted"] + reply["rejected"] == len(as_plain(messages[1::2]))
        alone.post(f"/v1/{route}", as_plain(messages)).raise_for_status()
    count = len(as_plain(predictions + outcomes))
    expected = counts_of(report_after(alone, count))
    assert min(expected["events"]["duplicate"], expected["events"]["rejected"]) > 0
    assert counts_of(report_after(worker, count)) == expected
