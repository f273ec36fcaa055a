"""Tests a failure at each statement that the daemon runs, and at the COMMIT itself."""

import itertools
import re
import sqlite3
import time

import pytest
import sqlalchemy as sql

from monitor.store import schema
from monitor.store.database import Database
from monitor.store.logs import read_outbox
from tests.driver import version_of
from tests.running import LIMITS_ONLY, WATCHED, produce
from tests.scenario.faults.inside import kafka_settings, labelled, scored
from tests.services.waiting import wait_for

SIZE = 40


def break_each_statement_once(connection, monkeypatch):
    """Makes each statement fail once, after it has taken effect, which leaves the most to undo."""
    broken, begin = set(), connection.dialect.do_begin

    @sql.event.listens_for(connection, "after_cursor_execute")
    def fail(_, cursor, statement, *details):
        if (key := re.sub(r"[?(), ]+", " ", statement)) not in broken:
            broken.add(key)
            cursor.close()
            raise sqlite3.OperationalError("disk I/O error")

    def fail_to_begin(raw):
        begin(raw)
        fail(None, raw.cursor(), "BEGIN")

    monkeypatch.setattr(connection.dialect, "do_begin", fail_to_begin)
    return broken


def break_commits(connection, monkeypatch):
    """Makes some commits fail with their transaction left open, and others although they have been stored."""
    broken, turns = set(), itertools.cycle(["open", "stored", *["fine"] * 4, "stored", "open", *["fine"] * 4])

    def commit(raw):
        if (turn := next(turns)) != "open":
            raw.commit()
        if turn != "fine":
            broken.add(turn)
            raise sqlite3.OperationalError("disk I/O error")

    monkeypatch.setattr(connection.dialect, "do_commit", commit)
    return broken


@pytest.mark.parametrize("source", ["http", pytest.param("kafka", marks=pytest.mark.system)])
@pytest.mark.parametrize("fault", [break_each_statement_once, break_commits])
def test_nothing_is_lost_or_counted_twice(fault, source, start_inside, start_webhook, monkeypatch, request, caplog):
    monkeypatch.setattr("monitor.windows.buckets.COMPACT_AT_BLOCKS", 3)
    monkeypatch.setattr("monitor.join.index.SPILL_BYTES", 1000)
    webhook = start_webhook()
    settings = {"models": {"m": WATCHED}, "notify": [{"webhook": webhook.url, "match": LIMITS_ONLY}]}
    if source == "kafka":
        broker = request.getfixturevalue("kafka")
        topics = {"predictions": broker.topic(2), "outcomes": broker.topic()}
        settings |= kafka_settings(broker, **topics)
    daemon = start_inside(settings)
    writer, scores, refused = daemon.service.writer, [], []
    broken = fault(writer.state.database.connection, monkeypatch)

    def post(kind, events):
        if not (reply := daemon.post(f"/v1/{kind}", events)).ok:
            assert (reply.status_code, "disk I/O error" in reply.text) == (503, True)
            refused.append(events)
        return reply.ok

    def send(kind, events):
        if source == "kafka":
            produce(broker.address, topics[kind], events)
        else:
            wait_for(lambda: post(kind, events), "a retry to succeed", 180)

    def serve_until(score, status):
        ids = range(len(scores), len(scores) + SIZE)
        scores.extend([score] * SIZE)
        send("predictions", [*scored(ids, score=score, ts=time.time()), {"id": "bad", "score": 2}])
        send("outcomes", labelled(ids, ts=time.time()))
        return status in webhook.statuses

    wait_for(lambda: serve_until(0.1, "firing"), "the alert", 180)
    wait_for(lambda: serve_until(0.9, "resolved"), "its end", 180)
    wait_for(lambda: daemon.report()["events"]["accepted"] >= 2 * len(scores), "the last events")
    monkeypatch.undo()
    assert daemon.series("failed_commits_total")[0] >= len(broken)
    daemon.stop()

    with Database(daemon.state) as database:
        assert read_outbox(database) == []
    daemon.start()
    report = daemon.report()
    events = report["events"]
    assert version_of(report)["total"]["confusion"]["counts"] == [[0, 0], [scores.count(0.1), scores.count(0.9)]]
    assert (events["accepted"], report["models"]["m"]["stored_ids"]) == (2 * len(scores), len(scores))
    # A request that was stored and yet refused is sent again. No other event may be read twice.
    assert 0 <= events["read"] - len(scores) // SIZE * (2 * SIZE + 1) <= sum(map(len, refused))
    assert webhook.statuses == ["firing", "resolved"]
    # kafka-python logs a traceback when its socket is closed during a read. The command never shows that logger.
    shown = [record for record in caplog.records if not record.name.startswith("kafka")]
    assert not any("Traceback" in caplog.handler.format(record) for record in shown)
    if fault is break_commits:
        assert broken == {"open", "stored"}
    else:
        written = {found[1] for key in broken if (found := re.match(r'INSERT INTO "?(\w+)', key))}
        assert "BEGIN" in broken
        unused = {"charter", "shards", "digests"} | ({"offsets"} if source == "http" else set())
        # The inbox is written only if events come during a job, and the others only after longer traffic.
        # Only a model that reads KServe's logs has halves.
        assert written | {"inbox", "fits", "unclaimed", "halves"} == schema.metadata.tables.keys() - unused
