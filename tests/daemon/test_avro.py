"""Confluent's wire format through the real broker. The registry is a stand-in with its two routes."""

import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fastavro
import pytest
from kafka import KafkaProducer

from monitor.config.settings import SchemaRegistry
from monitor.sources.registry import Registry
from monitor.times import MINUTE, now
from tests.driver import alike
from tests.running import command, produce
from tests.services.waiting import wait_for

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
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked += 1
            self.send_response(503 if server.is_down else 200 if self.path in ROUTES else 404)
            self.end_headers()
            answer = ROUTES.get(self.path, {"error_code": 40403, "message": "Schema not found"})
            self.wfile.write(b"<html>" if server.is_down else json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.is_down = 0, True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def framed(schema_id, body):
    return b"\0" + schema_id.to_bytes(4) + body


def avro(schema, value):
    body, named = io.BytesIO(), {}
    fastavro.parse_schema(PLACE, named)
    fastavro.schemaless_writer(body, fastavro.parse_schema(schema, named), value)
    return body.getvalue()


def test_avro_gives_the_plain_events_report_once_the_registry_is_back(kafka, registry, start_daemon):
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
    wait_for(lambda: registry.asked >= 3 and "registry answered 503" in daemon.get("/-/ready").text, "three attempts")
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
    assert "avro: 40 of 40 outcomes meet one of 40 predictions." in checked
    assert "2 as unknown_schema, such as topic" in checked


def test_a_schema_that_was_absent_is_asked_for_again_but_not_for_each_message(registry, monkeypatch):
    registry.is_down = False
    reader = Registry(SchemaRegistry(url=f"http://127.0.0.1:{registry.server_port}"))
    message = framed(7, avro("string", "t1"))
    assert [reader.read(message).reason for _ in range(3)] == ["unknown_schema"] * 3
    assert registry.asked == 1

    monkeypatch.setitem(ROUTES, "/schemas/ids/7", {"schema": '"string"'})
    for later in (MINUTE, 2 * MINUTE):
        monkeypatch.setattr("monitor.sources.registry.now", lambda later=later: now() + later)
        assert (reader.read(message), registry.asked) == ("t1", 2)
