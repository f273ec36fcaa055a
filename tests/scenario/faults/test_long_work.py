"""Holds up a check, a report, a query or a reload, and expects the daemon to go on taking events."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from monitor.checks.runner import CheckRunner
from monitor.engine.engine import Engine
from monitor.engine.pipeline import ModelPipeline
from monitor.report.history import QueryCursor
from monitor.runtime.daemon.parts import PartBuilder
from monitor.store.backup import back_up
from monitor.store.database import Database
from monitor.store.inbox import models_with_inbox
from monitor.store.index_folder import IndexFolder
from tests.running import produce
from tests.scenario.faults.inside import PLAIN, kafka_settings, labelled, scored
from tests.services.waiting import wait_for
from tests.settings import changed

SETTINGS = {"models": {"m": PLAIN | {"check_every": "1s", "segments": ["country"]}, "other": PLAIN}}
WORK = {"check": (CheckRunner, "run"), "report": (PartBuilder, "build"), "query": (QueryCursor, "advance")}


@contextmanager
def held(owner, name, start=lambda: None, error=None):
    """Holds the next call of a method until the end of the block. `start` brings the call about, on another thread."""
    method, has_begun, may_go_on = getattr(owner, name), threading.Event(), threading.Event()

    def holding(*args, **options):
        result = method(*args, **options)
        if not has_begun.is_set():
            has_begun.set()
            assert may_go_on.wait(120)
            if error:
                raise error
        return result

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(owner, name, holding)
        started = thread.submit(start)
        try:
            assert has_begun.wait(60)
            yield started
        finally:
            may_go_on.set()


def post(daemon, kind, events):
    reply = daemon.post(f"/v1/{kind}", events)
    assert reply.ok, reply.text
    return {status: reply.json()[status] for status in ("accepted", "duplicate") if reply.json()[status]}


def post_to_both(daemon):
    """Posts to a model that has the prediction 0, in a new country, and to the other model."""
    assert post(daemon, "predictions", scored([0, 1, 2], model="m", country="BR")) == {"accepted": 2, "duplicate": 1}
    assert post(daemon, "predictions", scored([2], model="m", country="BR")) == {"duplicate": 1}
    assert post(daemon, "outcomes", labelled([0, 1], model="m")) == {"accepted": 2}
    assert post(daemon, "predictions", scored([0], model="other")) == {"accepted": 1}


def assert_all_counted(daemon):
    report = wait_for(lambda: (found := daemon.report())["events"]["read"] == 8 and found, "the waiting events")
    version = report["models"]["m"]["versions"]["default"]
    by_country = {name: each["total"]["labelled"] for name, each in version["segments"]["country"].items()}
    assert (report["events"]["accepted"], version["total"]["predictions"], by_country) == (6, 3, {"BR": 1, "DE": 1})
    assert [report["models"][name]["stored_rows"] for name in ("m", "other")] == [3, 1]


@pytest.fixture
def daemon(start_inside):
    started = start_inside(SETTINGS)
    post(started, "predictions", scored([0], model="m", country="DE"))
    return started


@pytest.mark.parametrize("work", WORK)
def test_requests_are_answered_during_long_work(daemon, work):
    start = (lambda: daemon.get("/v1/history", model="m", metric="accuracy")) if work == "query" else lambda: None
    with held(*WORK[work], start):
        post_to_both(daemon)
        assert daemon.post("/v1/silences", {"for": "1h"}).ok
    assert_all_counted(daemon)
    assert daemon.service.writer.health.failed_commits == 0


def test_a_model_takes_events_while_its_replacement_is_loaded(daemon):
    daemon.configure(changed(SETTINGS, {"models.m.features": {"amount": "numeric"}}))
    with held(Engine, "load", daemon.service.reload) as reloading:
        post_to_both(daemon)
    reloading.result()
    assert_all_counted(daemon)
    assert "amount" in daemon.service.snapshot.settings["m"].features
    assert post(daemon, "predictions", scored([1], model="m", amount=3)) == {"duplicate": 1}


def test_an_error_in_a_check_goes_back_to_the_last_commit_which_has_the_waiting_events(daemon):
    with held(*WORK["check"], error=sqlite3.OperationalError("disk I/O error")):
        post_to_both(daemon)
    wait_for(lambda: daemon.service.writer.health.failed_commits == 1, "the failure")
    assert_all_counted(daemon)


def test_the_first_report_after_a_crash_has_the_events_that_were_waiting(daemon, start_inside, tmp_path, monkeypatch):
    with held(*WORK["check"]):
        post_to_both(daemon)
        back_up(daemon.config.parent / "state", tmp_path / "crashed")
    monkeypatch.setattr("monitor.runtime.daemon.freshness.MAX_WAIT_SECONDS", 120)
    restarted = start_inside(SETTINGS | {"state": str(tmp_path / "crashed")})
    assert restarted.report()["models"]["m"]["versions"]["default"]["total"]["predictions"] == 3


def test_a_quick_check_waits_for_one_slow_check_at_most_and_the_slow_ones_take_turns(start_inside, monkeypatch):
    order, daemons, check = [], [], ModelPipeline.check

    def timed_check(model, is_live):
        """Has each model but "a" report a long time, and go on until the next check of "a" is due."""
        result = check(model, is_live)
        if len(order) < 8:
            order.append(model.name)
            model.check_seconds = 0 if model.name == "a" else 30
            if model.name != "a":
                quick = wait_for(lambda: daemons, "the start")[0].service.writer.state.engine.models["a"]
                wait_for(lambda: len(order) == 8 or (quick.due_check and quick.clock.is_check_due), "a due check")
        return result

    monkeypatch.setattr(ModelPipeline, "check", timed_check)
    daemons.append(start_inside({"models": {name: PLAIN | {"check_every": "1s"} for name in "abcd"}}))
    wait_for(lambda: len(order) == 8, "eight checks")
    assert "".join(order) == "abacadab"


def test_a_reload_writes_no_index_file_on_the_background_thread(start_inside, monkeypatch):
    """The writer closes the descriptors of all new files at each commit, so no other thread may be writing to one."""
    settings = {"models": {"m": PLAIN}, "experiments": {"e": {"model": "m", "control": "v1", "metrics": ["accuracy"]}}}
    daemon = start_inside(settings)
    post(daemon, "predictions", [{"id": at, "unit": at, "score": 0.9, "version": "v1"} for at in range(300)])
    daemon.wait_until_read(300)
    threads, create = [], IndexFolder.create

    def recording(folder, is_kept):
        threads.append(threading.current_thread().name)
        return create(folder, is_kept)

    def load_with_small_files(engine, *given):
        """Has the units' index need a file, as does a large one from before there were files."""
        with monkeypatch.context() as patch:
            patch.setattr("monitor.join.index.SPILL_BYTES", 1000)
            return load(engine, *given)

    load = Engine.load
    monkeypatch.setattr(IndexFolder, "create", recording)
    monkeypatch.setattr(Engine, "load", load_with_small_files)
    daemon.configure(changed(settings, {"models.m.segments": ["country"]}))
    daemon.service.reload()
    assert threads == ["writer"]
    assert daemon.service.writer.health.failed_commits == 0


def test_forget_removes_the_events_that_were_waiting(daemon):
    with ThreadPoolExecutor(1) as thread:
        with held(*WORK["check"]):
            post_to_both(daemon)
            forgetting = thread.submit(daemon.post, "/v1/forget", {"model": "m", "all": True, "confirm": True})
        assert forgetting.result().json()["predictions"] == 3
    assert daemon.report()["models"]["m"]["versions"] == {}
    daemon.stop()
    with Database(daemon.state) as database:
        assert models_with_inbox(database) == []


def test_requests_wait_while_the_inboxes_are_full(daemon, monkeypatch):
    monkeypatch.setattr("monitor.runtime.daemon.state.MAX_INBOX_FOR_REQUESTS", 100)
    with held(*WORK["report"]):
        post(daemon, "predictions", scored(range(1, 101), model="m"))
        waiting = daemon.service.accept(lambda _: "taken")
        assert daemon.get("/v1/silences").ok  # The writer has taken a step since.
        assert not waiting.done()
    assert waiting.result(60) == "taken"


@pytest.mark.system
def test_kafka_is_read_during_a_check_until_the_inboxes_are_full(start_inside, kafka, monkeypatch):
    monkeypatch.setattr("monitor.runtime.daemon.state.MAX_INBOX_FOR_KAFKA", 100)
    topics = {"predictions": kafka.topic(), "outcomes": kafka.topic()}
    daemon = start_inside({"models": {"m": SETTINGS["models"]["m"]}} | kafka_settings(kafka, **topics))
    reader = daemon.service.writer.state.source.reader

    def committed():
        return sum(reader.committed_offsets.values())

    with held(*WORK["check"]):
        produce(kafka.address, topics["predictions"], scored(range(100)))
        wait_for(lambda: committed() >= 75, "the events to be stored")
        produce(kafka.address, topics["outcomes"], labelled(range(100)))
        wait_for(lambda: reader.lag and not any(reader.lag.values()), "the reader to have the rest")
        assert daemon.get("/v1/silences").ok
        assert committed() <= 100
    wait_for(lambda: daemon.report()["events"]["accepted"] == 200, "all the events")
    assert daemon.report()["models"]["m"]["versions"]["default"]["total"]["labelled"] == 100
