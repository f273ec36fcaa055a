"""Protobuf from Confluent's serializer through the real broker. The registry is a stand-in."""

import json
import random
from itertools import cycle

import pytest
from kafka import KafkaProducer

from tests.driver import START, alike
from tests.running import command, produce
from tests.unit.ingest.protos import FRAMINGS, Call, Outcome, ProtobufStandIn

CALLS, ROWS = 60, 3


def traffic():
    """Return calls with their rows, and the same predictions as plain events, and then the outcomes."""
    chance, calls, predictions, outcomes = random.Random(0), [], [], []
    for at in range(CALLS):
        seconds, version, rows = START // 10**6 + at, f"v{at % 2}", []
        for index in range(ROWS):
            # The ids are too large for a 64-bit float. Scores of 0 and at the threshold are among the scores.
            row = {"id": 2**63 + ROWS * at + index, "score": chance.randrange(10) / 10}
            features = {"country": chance.choice(["BR", "DE", None]), "amount": chance.choice([0.0, 12.5, None])}
            rows.append(row | {"features": features})
            predictions.append(rows[-1] | {"ts": seconds, "version": version})
            outcomes.append({"id": row["id"], "ts": seconds + 5, "label": int(chance.random() < row["score"])})
        calls.append(Call(tags={"version": version}, served_at={"seconds": seconds}, rows=rows))
    return calls, predictions, outcomes


def totals(versions):
    """Return the totals of each version and its segments. Windows depend on when each topic happened to be read."""
    return {
        name: [version["total"], {value: each["total"] for value, each in version["segments"]["country"].items()}]
        for name, version in versions.items()
    }


@pytest.mark.parametrize("client", ["kafka-python", "confluent"])
def test_protobuf_gives_the_plain_events_report_with_batches_repeats_and_a_kill(kafka, start_daemon, client):
    calls, predictions, outcomes = traffic()
    scored, settled, *plain = (kafka.topic(1) for _ in range(4))
    model = {"task": "binary", "threshold": 0.7, "segments": ["country"], "features": {"amount": "numeric"}}
    fields = {"ts": "$message.served_at", "version": "$message.tags.version"}
    own = {"predictions": {"topics": scored, "each": "rows", "fields": fields}, "outcomes": {"topics": settled}}

    with ProtobufStandIn() as registry, KafkaProducer(bootstrap_servers=kafka.address, linger_ms=20) as producer:

        def send(first, last):
            """Send some calls and their outcomes in both formats, and return the number of events."""
            rows, framings = slice(ROWS * first, ROWS * last), cycle(FRAMINGS)
            for topic, values in ((scored, calls[first:last]), (settled, [Outcome(**each) for each in outcomes[rows]])):
                for value in values:
                    data, headers = registry.serialize(value, next(framings))
                    producer.send(topic, data, headers=headers)
            for topic, events in zip(plain, (predictions, outcomes), strict=True):
                for event in events[rows]:
                    producer.send(topic, json.dumps(event).encode())
            producer.flush()
            return 4 * ROWS * (last - first)

        source = {"bootstrap_servers": kafka.address, "predictions": plain[0], "outcomes": plain[1], "client": client}
        settings = {"kafka": source | {"schema_registry": registry.url}, "models": {"own": model | own, "plain": model}}
        count = send(0, 30)
        daemon = start_daemon(settings)
        daemon.wait_until_read(count)
        count += send(20, 50)
        daemon.process.kill()
        produce(kafka.address, scored, [registry.serialize(calls[0])[0][:-1]])
        count += send(50, CALLS) + 1
        daemon.process.start()
        report = daemon.wait_until_read(count)
        checked = command("check", daemon.config, "--topics").stdout

    events = report["events"]
    assert (events["read"], events["accepted"], events["duplicate"]) == (count, 4 * ROWS * CALLS, 4 * ROWS * 10)
    assert events["rejected_by_reason"] == {"invalid_protobuf": 1}
    found, expected = (report["models"][name]["versions"] for name in ("own", "plain"))
    assert [found[version]["total"]["labelled"] for version in ("v0", "v1")] == [ROWS * CALLS // 2] * 2
    assert totals(found) == alike(totals(expected))
    assert "1 rejected as invalid_protobuf" in checked
