"""Kills a daemon in the middle of a check, while answered events are waiting for that check."""

import sys
from functools import partial

import pytest

from monitor.store.database import Database
from monitor.store.inbox import models_with_inbox
from tests.running import LIMITS_ONLY, Daemon, positives
from tests.services.process import Process, answers
from tests.services.waiting import wait_for

MODEL = {"task": "binary", "bucket": "1s", "windows": ["10m"], "check_every": "1s", "segments": ["country"]}
LIMIT = {"metric": "recall", "below": 0.7, "basis": "provisional"}
HANG_IN_THE_CHECK_THAT_ALERTS = """
import runpy, sys, threading
from monitor.engine.slice_finder import SliceFinder

def hang(self, tracker, isolation):
    if tracker.firing:
        print("The check hangs", file=sys.stderr, flush=True)
        threading.Event().wait()

SliceFinder.update = hang
runpy.run_module("monitor", run_name="__main__")
"""


@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.system)])
def test_the_check_is_repeated_and_no_event_is_lost_or_doubled(tmp_path, start_webhook, request, store):
    webhook = start_webhook()
    state = request.getfixturevalue("postgres").database() if store == "postgres" else str(tmp_path / "state")
    notify = [{"webhook": webhook.url, "match": LIMITS_ONLY}]
    daemon = Daemon(
        tmp_path, {"state": state, "models": {"m": MODEL | {"alerts": [LIMIT]}}, "notify": notify}, fork=True
    )
    command = [sys.executable, "-c", HANG_IN_THE_CHECK_THAT_ALERTS, "run", daemon.config]
    hanging = Process("hanging", command, tmp_path, partial(answers, f"{daemon.url}/-/healthy"))
    before, during = positives(0.1, country="DE"), positives(0.9, country="BR")
    try:
        hanging.start()
        daemon.predict(before)
        wait_for(lambda: "The check hangs" in hanging.log.read_text(), "the check")
        answer = daemon.post("/v1/predictions", [before[0], *during]).json()
        assert (answer["accepted"], answer["duplicate"]) == (40, 1)
        assert daemon.post("/v1/outcomes", {"id": before[0]["id"], "label": 0}).json()["accepted"] == 1
    finally:
        hanging.kill()
    assert webhook.statuses == []
    if store == "sqlite":
        with Database(tmp_path / "state") as database:
            assert models_with_inbox(database) == ["m"]

    try:
        daemon.process.start()
        wait_for(lambda: webhook.statuses, "the alert")
        assert daemon.post("/v1/predictions", during).json()["duplicate"] == 40
        report = daemon.wait_until_read(122)
    finally:
        daemon.process.stop()
    version = report["models"]["m"]["versions"]["default"]
    assert (report["events"]["accepted"], report["events"]["duplicate"]) == (81, 41)
    assert version["total"]["confusion"]["counts"] == [[1, 0], [39, 40]]
    assert {name: each["total"]["predictions"] for name, each in version["segments"]["country"].items()} == {
        "BR": 40,
        "DE": 40,
    }
    assert report["models"]["m"]["stored_rows"] == 80
    assert webhook.statuses == ["firing"]
    # The repeated check saw only the events from before it. With the later ones, recall is 0.51.
    assert "recall is 0, below the limit of 0.7, on 40 cases" in str(webhook.bodies[0])
