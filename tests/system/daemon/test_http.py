"""Tests the routes of a daemon that has no Kafka."""

import json
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.running import command
from tests.services.waiting import wait_for

MODEL = {"task": "binary", "segments": ["country"], "bucket": "1s", "windows": ["10m"]}
SETTINGS = {"models": {"fraud": MODEL}}
LINES = {"Content-Type": "application/x-ndjson"}


def total(report):
    return report["models"]["fraud"]["versions"]["default"]["total"]


def test_an_object_an_array_and_lines_are_taken_and_survive_a_kill(start_daemon):
    daemon = start_daemon(SETTINGS)
    one = daemon.post("/v1/predictions", {"id": 1, "score": 0.9}).json()
    array = daemon.post("/v1/predictions", [{"id": 1, "score": 0.9}, {"id": 2, "score": 0.2}, None]).json()
    body = b'{"id": "1", "label": true}\n\n{"id":\r\n{"id": 2, "label": 1}'
    lines = daemon.post("/v1/outcomes", data=body, headers=LINES).json()
    assert (one["read"], one["accepted"], one["events"]["accepted"]) == (1, 1, 1)
    assert [array[status] for status in ("read", "accepted", "duplicate", "rejected")] == [3, 1, 1, 1]
    assert lines["rejected_by_reason"] == {"invalid_json": 1}

    daemon.process.kill()
    daemon.process.start()
    report = daemon.report()
    assert total(report)["confusion"]["counts"] == [[0, 0], [1, 1]]
    assert report["events"]["read"] == 7
    newest, oldest = daemon.get("/v1/rejects").json()["rejects"]
    assert (newest["origin"], newest["event"]) == ("POST /v1/outcomes from 127.0.0.1, line 3", '{"id":')
    assert oldest["reason"] == "not_an_object"


def test_requests_at_the_same_time_each_get_their_own_counts(start_daemon):
    daemon = start_daemon(SETTINGS)

    def post(size):
        return daemon.post("/v1/predictions", [{"id": f"{size}-{at}", "score": 0.5} for at in range(size)]).json()

    with ThreadPoolExecutor(8) as pool:
        assert [reply["accepted"] for reply in pool.map(post, range(40))] == list(range(40))
    assert total(daemon.wait_until_read(780))["predictions"] == 780


def test_wrong_requests_are_refused_with_the_cause(start_daemon):
    daemon = start_daemon(SETTINGS | {"token": "sésame"})
    event, key = {"id": 1, "score": 0.9}, {"Authorization": "Bearer sésame".encode()}
    for route in ("/v1/predictions", "/v1/outcomes", "/-/reload"):
        assert daemon.post(route, event).status_code == 401
        assert daemon.post(route, event, headers={"Authorization": "Bearer other"}).status_code == 401
    assert daemon.post("/v1/predictions", data=json.dumps(event), headers=key).status_code == 415
    assert daemon.post("/v1/predictions", data=b" " * (17 << 20), headers=key | LINES).status_code == 413
    assert daemon.get("/nowhere").status_code == 404
    assert daemon.report()["events"]["read"] == 0

    future = daemon.post("/v1/predictions", [event, {"id": 2, "score": 0.1, "ts": "2999-01-01"}], headers=key).json()
    assert (future["accepted"], future["rejected_by_reason"]) == (1, {"future_ts": 1})


def test_users_text_stays_text(start_daemon):
    daemon = start_daemon(SETTINGS)
    odd = '<script>"[bold]\\\n\x1b[31m'
    daemon.post("/v1/predictions", {"id": 1, "score": 0.9, "label": 1, "version": odd, "country": odd})
    assert wait_for(lambda: daemon.series("segment_recall", version=odd, value=odd), "the series")
    page = daemon.get("/").text
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    printed = command("report", "--full", "--url", daemon.url).stdout
    assert "[bold]" in printed
    assert "\x1b" not in printed


def test_sigterm_exits_0_and_a_second_daemon_is_refused(start_daemon, tmp_path):
    daemon = start_daemon(SETTINGS)
    second = command("run", daemon.config)
    assert (second.returncode, "Another daemon is using" in second.stderr) == (2, True)
    other = tmp_path / "monitor.yml"
    other.write_bytes(daemon.config.read_bytes())
    second = command("run", other)
    assert (second.returncode, f"Cannot listen on {daemon.address}" in second.stderr) == (2, True)
    daemon.process.stop()
    assert daemon.process.exit_status == 0


def test_a_reload_keeps_the_state_and_a_wrong_one_changes_nothing(start_daemon):
    daemon = start_daemon(SETTINGS)
    daemon.post("/v1/predictions", {"id": 1, "score": 0.9})
    daemon.configure({"models": {"fraud": MODEL, "eta": {"task": "regression"}}})
    daemon.process.signal(signal.SIGHUP)
    wait_for(lambda: "eta" in daemon.report()["models"], "the new model")

    for model, cause in [({"task": "regression"}, "cannot be continued"), ({"tusk": "binary"}, "did you mean task")]:
        daemon.configure({"models": {"fraud": model}})
        reply = daemon.post("/-/reload")
        assert (reply.status_code, cause in reply.json()["detail"]) == (400, True)
    daemon.post("/v1/outcomes", {"id": 1, "model": "fraud", "label": 1})
    assert total(daemon.wait_until_read(2))["labelled"] == 1


def test_a_failed_commit_is_not_acknowledged_and_a_retry_counts_once(start_daemon):
    daemon = start_daemon(SETTINGS)
    event = {"id": 1, "score": 0.9}
    daemon.process.stop()
    with closing(sqlite3.connect(daemon.config.parent / "state" / "monitor.sqlite", timeout=30)) as database:
        database.execute("CREATE TRIGGER fail BEFORE INSERT ON journal BEGIN SELECT RAISE(FAIL, 'disk is full'); END")
        daemon.process.start()
        reply = daemon.post("/v1/predictions", event)
        assert (reply.status_code, "disk is full" in reply.text) == (503, True)
        assert daemon.get("/-/ready").status_code == 503
        database.execute("DROP TRIGGER fail")
    wait_for(lambda: daemon.post("/v1/predictions", event).ok, "a retry to succeed")
    assert daemon.get("/-/ready").ok
    events = daemon.wait_until_read(1)["events"]
    assert events["read"] == events["accepted"] == 1


def test_a_wrong_baseline_reset_names_its_cause(start_daemon):
    daemon = start_daemon({"models": {"m": {"task": "binary"}}})
    daemon.post("/v1/predictions", {"id": 1, "score": 0.5})
    refusals = {
        "There is no model 'other'": {"model": "other"},
        "from: 'monday' is not a time": {"model": "m", "from": "monday"},
        "No prediction from 2020-01-01T00:00:00Z to 2020-01-08T00:00:00Z": {"model": "m", "from": "2020-01-01"},
        "unknown field `since`": {"model": "m", "since": "2020-01-01"},
    }
    for words, body in refusals.items():
        reply = daemon.post("/v1/baseline/reset", body)
        assert (reply.status_code, words in reply.json()["detail"]) == (400, True)
    assert daemon.report()["models"]["m"]["baseline"]["inputs"]["source"] == "first days"
