"""Confluent's wire format through the real broker. The registry is a stand-in."""

import io
import json
import random

import fastavro
import pytest
from kafka import KafkaProducer

from tests.driver import alike
from tests.running import command, produce
from tests.scenario.limits.capped import cap
from tests.services.waiting import wait_for
from tests.unit.ingest.registry import StandIn, framed, zigzag

PLACE = {"type": "record", "name": "shop.Place", "fields": [{"name": "country", "type": ["null", "string"]}]}
SCORED = {
    "type": "record",
    "name": "Scored",
    "fields": [
        {"name": "ts", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "score", "type": "double"},
        {"name": "features", "type": "shop.Place"},
    ],
}
ROUTES = {
    "/schemas/ids/1": {
        # As old producers have registered them, with a default that its type does not allow.
        "schema": json.dumps(SCORED).replace('"double"', '"double", "default": null'),
        "references": [{"name": "shop.Place", "subject": "place", "version": 1}],
    },
    "/schemas/ids/2": {"schema": '{"type": "object"}', "schemaType": "JSON"},
    "/schemas/ids/3": {"schema": '"string"'},
    "/schemas/ids/4": {"schema": 'syntax = "proto3";', "schemaType": "PROTOBUF"},
    "/subjects/place/versions/1": {"subject": "place", "version": 1, "id": 9, "schema": json.dumps(PLACE)},
}
SERVED = [
    {"id": f"t{at}", "ts": 1_767_225_600_000 + at, "score": at / 40, "features": {"country": [None, "BR"][at % 2]}}
    for at in range(40)
]
KNOWN = [{"id": row["id"], "ts": row["ts"] + 5, "label": int(at % 3 > 0)} for at, row in enumerate(SERVED)]


@pytest.fixture
def registry():
    with StandIn(ROUTES) as server:
        yield server


def avro(schema, value):
    body, named = io.BytesIO(), {}
    fastavro.parse_schema(PLACE, named)
    fastavro.schemaless_writer(body, fastavro.parse_schema(schema, named), value)
    return body.getvalue()


def test_avro_gives_the_plain_events_report_once_the_registry_is_back(kafka, registry, start_daemon):
    registry.is_down = True
    scored, settled, *plain = (kafka.topic(1) for _ in range(4))
    produce(kafka.address, plain[0], SERVED)
    produce(kafka.address, plain[1], KNOWN)
    with KafkaProducer(bootstrap_servers=kafka.address) as producer:
        for row, outcome in zip(SERVED, KNOWN, strict=True):
            producer.send(scored, framed(1, avro(SCORED, row)), framed(3, avro("string", row["id"])))
            body = json.dumps({"ts": outcome["ts"], "label": outcome["label"]}).encode()
            producer.send(settled, framed(2, body), headers=[("txn", row["id"].encode())])
        for bad in (framed(7, b"x"), framed(4, b"x"), framed(1, b"\x02")):
            producer.send(scored, bad)
        producer.flush()

    model = {"task": "binary", "segments": ["country"]}
    own = {
        "predictions": {"topics": scored, "fields": {"id": "$key"}},
        "outcomes": {"topics": settled, "fields": {"id": "$headers.txn"}},
    }
    source = {"bootstrap_servers": kafka.address, "predictions": plain[0], "outcomes": plain[1]}
    source["schema_registry"] = f"http://user:hunter2@127.0.0.1:{registry.server_port}"
    daemon = start_daemon({"kafka": source, "models": {"avro": model | own, "plain": model}})
    wait_for(
        lambda: registry.asked.count("/schemas/ids/1") >= 3 and "registry answered 503" in daemon.get("/-/ready").text,
        "three attempts",
    )
    assert daemon.report()["events"]["rejected"] == 0

    registry.is_down = False
    report = daemon.wait_until_read(4 * len(SERVED) + 3)
    assert report["events"]["rejected_by_reason"] == {"unknown_schema": 2, "invalid_avro": 1}
    found, expected = (report["models"][name]["versions"]["default"] for name in ("avro", "plain"))
    assert (found["total"]["labelled"], report["events"]["duplicate"]) == (len(SERVED), 0)
    assert found["total"] == alike(expected["total"])
    assert found["segments"]["country"]["BR"]["total"] == alike(expected["segments"]["country"]["BR"]["total"])
    assert "hunter2" not in daemon.log

    checked = command("check", daemon.config, "--topics").stdout
    assert "avro: 40 of 40 outcomes match one of 40 predictions." in checked
    assert "2 rejected as unknown_schema, such as topic" in checked


def watch(kafka, registry, start_daemon, topic):
    source = {"bootstrap_servers": kafka.address, "predictions": topic, "schema_registry": registry.url}
    return start_daemon({"kafka": source, "models": {"m": {"task": "binary"}}})


def test_binary_keys_that_look_like_the_wire_format_hold_up_nothing(kafka, registry, start_daemon):
    topic, keys = kafka.topic(), random.Random(0)
    with KafkaProducer(bootstrap_servers=kafka.address, linger_ms=20) as producer:
        for at in range(2000):
            key = b"\0" + keys.randbytes(15) if at % 100 == 0 else keys.randbytes(16)
            producer.send(topic, framed(2, json.dumps({"id": at, "score": 0.5}).encode()), key)
        producer.flush()
    daemon = watch(kafka, registry, start_daemon, topic)
    assert daemon.wait_until_read(2000, 30)["events"]["accepted"] == 2000
    assert registry.asked == ["/schemas/ids/2"]

    registry.asked.clear()
    assert command("check", daemon.config, "--topics").stderr == ""
    assert registry.asked == ["/schemas/ids/2"]


def test_no_answer_about_one_schema_holds_up_the_other_messages(kafka, registry, start_daemon):
    def referring(subject):
        return {"schema": json.dumps(SCORED), "references": [{"name": "shop.Place", "subject": subject, "version": 1}]}

    nulls = {"type": "record", "name": "R", "fields": [{"name": "a", "type": {"type": "array", "items": "null"}}]}
    registry.soft_deleted["/subjects/old/versions/1"] = ROUTES["/subjects/place/versions/1"]
    registry.routes |= {
        "/schemas/ids/10": referring("old"),
        "/schemas/ids/11": referring("gone"),
        "/schemas/ids/12": (500, b"{}"),
        "/schemas/ids/13": {"schema": json.dumps(nulls)},
    }
    scored = avro(SCORED, SERVED[1])
    odd = [*(framed(schema, scored) for schema in (10, 11, 12, -5)), framed(13, zigzag(200_000_000) + b"\0")]
    topic = kafka.topic()
    daemon = watch(kafka, registry, start_daemon, topic)
    produce(kafka.address, topic, [{"id": "first", "score": 0.5}])
    daemon.wait_until_read(1)
    cap(daemon.process.pid)
    produce(kafka.address, topic, [*odd, *({"id": at, "score": 0.5} for at in range(2000))])

    events = daemon.wait_until_read(2006, 40)["events"]
    # The message of schema 10 is decoded, and has no id.
    assert events["rejected_by_reason"] == {"missing_id": 1, "unknown_schema": 3, "too_large": 1}
    assert events["accepted"] == 2001
