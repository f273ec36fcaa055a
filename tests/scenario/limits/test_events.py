"""Requests, messages and events past a limit, sent to a daemon whose memory and CPU time are capped."""

import json
import socket

import pytest
from kafka import KafkaAdminClient

from monitor.api import requests
from monitor.api.server import serving
from monitor.config.settings import Settings
from monitor.runtime.daemon.service import Service
from tests.running import produce
from tests.scenario.limits.capped import cap

MIB = 1 << 20
JSON, LINES = {"Content-Type": "application/json"}, {"Content-Type": "application/x-ndjson"}
MODELS = {
    "m": {"task": "binary", "segments": ["country"], "features": {"device": "categorical"}},
    "r": {"task": "ranking"},
}
GOOD = {"model": "m", "id": 1, "score": 0.5}


@pytest.fixture
def daemon(start_daemon):
    daemon = start_daemon({"models": MODELS})
    daemon.predict(GOOD | {"id": 0})
    cap(daemon.process.pid)
    yield daemon
    assert daemon.post("/v1/predictions", GOOD | {"id": "last"}).json()["accepted"] == 1
    assert daemon.series("failed_commits_total") == [0]
    assert "Traceback" not in daemon.log


def nested(depth, field="extra"):
    return json.dumps(GOOD | {field: "@"}).replace('"@"', "[" * (depth - 1) + "]" * (depth - 1)).encode()


def test_a_request_past_a_limit_is_refused_whole_and_counted(daemon):
    def endless():
        return (b" " * MIB for _ in range(600))

    past = [
        ("/v1/predictions", JSON, b" " * (16 * MIB + 1), "too_large", "over 16 MiB"),
        ("/v1/outcomes", LINES, endless(), "too_large", "over 16 MiB"),
        ("/v1/silences", JSON, endless(), "too_large", "over 64 KiB"),
        ("/v1/baseline/reset", JSON, b" " * MIB, "too_large", "over 64 KiB"),
        ("/v1/predictions", JSON, b"[" + b"0," * 8_000_000 + b"0]", "too_many_events", "8,000,001 events"),
        ("/v1/predictions", JSON, b"\xef\xbb\xbf [" + b"{}," * 200_000 + b"NaN]", "too_many_events", "at most 200,000"),
        ("/v1/predictions", LINES, b"0\n" * (8 * MIB), "too_many_events", "8,388,608 lines"),
        ("/v1/predictions", LINES, b"0\r" * (8 * MIB), "too_many_events", "8,388,608 lines"),
        ("/v1/predictions", JSON, b"[" * (16 * MIB), "too_deep", "nested over 500 deep"),
        ("/v1/predictions", JSON, b"[%b]" % nested(501), "too_deep", "nested over 500 deep"),
    ]
    for route, headers, body, _, words in past:
        reply = daemon.post(route, data=body, headers=headers)
        assert (reply.status_code, words in reply.json()["detail"]) == (413, True), words
    for reason in ("too_large", "too_many_events", "too_deep"):
        assert daemon.series("http_refusals_total", reason=reason) == [sum(each[3] == reason for each in past)]
    assert daemon.report()["events"]["read"] == 1
    assert daemon.post("/v1/silences", data=b'{"for": ' + b"[" * 60_000, headers=JSON).status_code == 400


def test_a_request_at_the_limits_is_taken(daemon):
    answer = daemon.post("/v1/predictions", data=b"0\r\n" * 200_000, headers=LINES).json()
    assert (answer["rejected_by_reason"], len(answer["rejects"])) == ({"not_an_object": 200_000}, 20)
    events = [GOOD | {"id": at + 1, "note": '\\",[{'} for at in range(199_999)]
    body = json.dumps(events).encode()[:-1] + b",%b]" % nested(500)
    answer = daemon.post("/v1/predictions", data=body.ljust(16 * MIB), headers=JSON).json()
    assert (answer["accepted"], answer["duplicate"]) == (199_999, 1)
    wide = ("[" + "0," * 4_000_000 + "0]").encode("utf-16")
    assert daemon.post("/v1/predictions", data=wide, headers=JSON).json()["rejected_by_reason"] == {"invalid_json": 1}


def test_an_event_past_a_limit_is_rejected_and_holds_up_no_other(daemon):
    ranked = {"model": "r", "id": 1, "items": ["a"]}
    past = [
        (nested(4 * MIB), "too_deep"),
        (GOOD | {"id": "x" * 10_001}, "bad_id"),
        (GOOD | {"unit": "x" * 8 * MIB}, "bad_unit"),
        (GOOD | {"version": "x" * 201}, "bad_version"),
        (GOOD | {"label": "x" * 8 * MIB}, "bad_label"),
        (GOOD | {"ts": "1" * 30 + "." + "1" * 8 * MIB}, "bad_ts"),
        (GOOD | {"ts": "1 " * 4 * MIB}, "bad_ts"),
        (GOOD | {"score": 1e39}, "bad_score"),
        (b'{"id": %b}' % (b"9" * 8 * MIB), "invalid_json"),
        (ranked | {"items": ["x" * 10_001]}, "bad_items"),
        (ranked | {"relevance": [*range(100_001)]}, "bad_relevance"),
        (GOOD | {"id": "x" * 10_000, "version": "x" * 200}, None),
        (GOOD | {"country": "\u0301" * MIB + "\u0316" * MIB}, None),
        (ranked | {"items": [*range(1_000_000)], "relevance": [*range(100_000)]}, None),
    ]
    for at, (event, reason) in enumerate(past):
        line = event if isinstance(event, bytes) else json.dumps(event).encode()
        body = b"%b\n%b" % (line, json.dumps(GOOD | {"id": f"beside {at}"}).encode())
        reply = daemon.post("/v1/predictions", data=body, headers=LINES)
        assert reply.json()["rejected_by_reason"] == ({reason: 1} if reason else {}), at
        assert (reply.json()["accepted"], len(reply.content) < 3000) == (1 + (not reason), True)
    assert daemon.wait_until_read(1 + 2 * len(past))["events"]["rejected"] == 11


def test_versions_and_segment_values_past_their_limits_are_pooled(daemon):
    daemon.predict([GOOD | {"id": at + 1, "country": f"c{at}", "device": f"d{at}"} for at in range(50_000)])
    daemon.predict([GOOD | {"id": -1, "version": f"v{at}"} for at in range(50_000)])
    versions = daemon.wait_until_read(100_001)["models"]["m"]["versions"]
    assert (len(versions), versions["__other__"]["total"]["predictions"]) == (201, 50_000 - 199)
    countries = versions["default"]["segments"]["country"]
    assert (len(countries), countries["__other__"]["total"]["predictions"]) == (102, 49_900)


def test_a_kafka_message_past_the_limit_is_rejected(kafka, start_daemon):
    topic = f"{kafka.topic()}-large"
    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
        options = {"num_partitions": 1, "configs": {"max.message.bytes": str(32 * MIB)}}
        admin.create_topics({topic: options}, wait_for_metadata=True)
    daemon = start_daemon({"kafka": {"bootstrap_servers": kafka.address, "predictions": topic}, "models": MODELS})
    produce(kafka.address, topic, [GOOD])
    daemon.wait_until_read(1)
    cap(daemon.process.pid)
    large = b'{"extra": [%b0]}' % (b"[{}]," * 6 * MIB)
    produce(kafka.address, topic, [large, GOOD | {"id": 2}], max_request_size=32 * MIB)
    events = daemon.wait_until_read(3)["events"]
    assert (events["accepted"], events["rejected_by_reason"]) == (2, {"too_large": 1})


def test_a_sender_that_hangs_loses_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "BODY_SECONDS", 0.1)
    settings = Settings.model_validate({"listen": ":0", "state": tmp_path, "models": MODELS})
    with Service(lambda: settings) as service, serving(service) as address, socket.create_connection(address) as link:
        link.sendall(b"POST /v1/outcomes HTTP/1.1\nHost: h\nContent-Type: application/json\nContent-Length: 9\n\n{")
        assert link.recv(100).startswith(b"HTTP/1.1 408")
