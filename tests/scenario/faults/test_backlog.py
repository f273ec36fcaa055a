"""On a Kafka backlog the daemon commits seldom, within limits, and at once for a request."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from monitor.runtime.daemon.state import LoadedState
from tests.running import produce
from tests.scenario.faults.inside import kafka_settings, scored
from tests.services.waiting import wait_for

COUNT, POLL = 3000, 50


@pytest.fixture
def commits(monkeypatch):
    """Scales the limits down, and gives what each commit held."""
    held, commit = [], LoadedState.commit

    def noting(state, *arguments):
        held.append(state.uncommitted)
        commit(state, *arguments)

    monkeypatch.setattr(LoadedState, "commit", noting)
    monkeypatch.setattr("monitor.ingest.kafka.connection.RECORD_BATCH_SIZE", POLL)
    monkeypatch.setattr("monitor.ingest.kafka.reader.ENOUGH_RECORDS", POLL)
    monkeypatch.setattr("monitor.runtime.daemon.backlog.MIN_LAG", POLL)
    monkeypatch.setattr("monitor.runtime.daemon.backlog.MAX_SECONDS", 60)
    return held


@pytest.fixture
def settings(kafka):
    topic = kafka.topic()
    produce(kafka.address, topic, scored(range(COUNT)))
    return {"models": {"m": {"task": "binary"}}} | kafka_settings(kafka, topic, kafka.topic())


@pytest.mark.parametrize(("limit", "value", "measure"), [("MAX_EVENTS", 1000, "events"), ("MAX_BYTES", 30_000, "size")])
def test_a_commit_grows_to_its_limit_and_no_further(
    start_inside, settings, commits, monkeypatch, limit, value, measure
):
    monkeypatch.setattr(f"monitor.runtime.daemon.backlog.{limit}", value)
    daemon = start_inside(settings)
    assert daemon.wait_until_read(COUNT)["events"]["accepted"] == COUNT
    assert sum(each.events for each in commits) == COUNT
    assert value <= max(getattr(each, measure) for each in commits) < 1.5 * value


def test_a_request_ends_the_reading_and_is_committed_with_it(start_inside, settings, commits, monkeypatch):
    held_at, go_on, catch_up = [], threading.Event(), LoadedState.catch_up

    def holding(state):
        catch_up(state)
        if state.uncommitted.events >= 5 * POLL and not held_at:
            held_at.append(state.uncommitted.events)
            go_on.wait(60)

    monkeypatch.setattr(LoadedState, "catch_up", holding)
    daemon = start_inside(settings)
    wait_for(lambda: held_at, "a commit to be put off")
    before = len(commits)
    with ThreadPoolExecutor() as pool:
        posted = pool.submit(daemon.predict, scored(["posted"]))
        wait_for(lambda: len(daemon.service.writer._requests), "the request to be queued")
        go_on.set()
        posted.result()
    assert commits[before].events == held_at[0] + 1
    assert daemon.wait_until_read(COUNT + 1)["events"]["accepted"] == COUNT + 1
