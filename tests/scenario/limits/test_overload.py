"""More than the daemon can store: HTTP answers 429, Kafka lags, and memory stays flat."""

import json
import socket
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from tests.running import produce
from tests.scenario.limits.capped import megabytes
from tests.services.waiting import wait_for

MIB = 1 << 20
SETTINGS = {"models": {"m": {"task": "binary"}}}
LINES = {"Content-Type": "application/x-ndjson"}


@contextmanager
def locked(daemon):
    """Stall the writer, as another program does that has the database open for writing."""
    with closing(sqlite3.connect(daemon.config.parent / "state" / "monitor.sqlite", timeout=60)) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


def event(number, size):
    return json.dumps({"id": number, "score": 0.5}).encode().ljust(size)


def growth(daemon):
    """Measure the daemon's peak growth in memory from this call on."""
    before = megabytes(daemon.process.pid, "VmRSS")
    return lambda: megabytes(daemon.process.pid, "VmHWM") - before


def begin_upload(daemon, opened, size):
    link = opened.enter_context(socket.create_connection(daemon.address.split(":"), 60))
    head = f"POST /v1/predictions HTTP/1.1\nHost: h\nContent-Type: application/json\nContent-Length: {size}\n\n"
    link.sendall(head.encode())
    return link


def test_a_stalled_writer_turns_requests_away_and_a_retry_counts_each_once(start_daemon):
    daemon = start_daemon(SETTINGS)
    daemon.predict({"id": "first", "score": 0.5})
    grown, numbers = growth(daemon), range(150)

    def post(number):
        return daemon.post("/v1/predictions", data=event(number, 8 * MIB), headers=LINES)

    with locked(daemon), ThreadPoolExecutor(30) as pool:
        replies = list(pool.map(post, numbers))
        assert daemon.get("/-/healthy").ok
    statuses = Counter(reply.status_code for reply in replies)
    assert statuses.keys() == {429, 503}
    assert all(reply.headers["Retry-After"] for reply in replies if reply.status_code == 429)
    assert daemon.series("http_refusals_total", reason="overloaded") == [statuses[429]]
    assert grown() < 300, "of the 1,200 MiB that were sent"

    again = [{"id": number, "score": 0.5} for number in numbers]
    wait_for(lambda: daemon.post("/v1/predictions", again).ok, "the daemon to recover")
    events = daemon.wait_until_read(151)["events"]
    assert events["read"] == events["accepted"] == 151


def test_uploads_that_all_begin_before_any_is_large_are_bounded_too(start_daemon):
    daemon = start_daemon(SETTINGS)
    grown = growth(daemon)
    with ExitStack() as opened:
        links = [begin_upload(daemon, opened, 4 * MIB + 1) for _ in range(256)]
        wait_for(lambda: daemon.post("/v1/predictions", []).status_code == 429, "every place to be taken")
        for link in links * 4:
            link.sendall(b" " * MIB)
        wait_for(lambda: daemon.series("http_refusals_total", reason="overloaded")[0] > 240, "the refusals")
        assert grown() < 250, "of the 1,024 MiB that were sent"
    wait_for(lambda: daemon.post("/v1/predictions", data=event(1, 16 * MIB), headers=LINES).ok, "room")
    assert "Traceback" not in daemon.log


def test_short_events_are_bounded_by_their_number(start_daemon):
    daemon = start_daemon(SETTINGS)
    with locked(daemon), ThreadPoolExecutor(12) as pool:
        replies = pool.map(lambda _: daemon.post("/v1/outcomes", data=b"\n" * 200_000, headers=LINES), range(24))
        assert 429 in {reply.status_code for reply in replies}


def test_kafka_lags_behind_a_stalled_writer_and_nothing_is_lost(kafka, start_daemon):
    """The records compress so well that one fetch holds them all."""
    topic, count = kafka.topic(), 10_000
    daemon = start_daemon(SETTINGS | {"kafka": {"bootstrap_servers": kafka.address, "predictions": topic}})
    produce(kafka.address, topic, [event("first", 100_000)])
    daemon.wait_until_read(1)
    grown = growth(daemon)
    with locked(daemon):
        backlog = (event(number, 100_000) for number in range(count))
        produce(kafka.address, topic, backlog, compression_type="zstd", batch_size=1_000_000)
        (failed,) = daemon.series("failed_commits_total")
        wait_for(lambda: sum(daemon.series("kafka_lag_records", topic=topic)) > count / 2, "the lag")
        wait_for(lambda: daemon.series("failed_commits_total")[0] >= failed + 6, "more attempts")
        assert daemon.report()["events"]["read"] == 1
        assert grown() < 500, "of the 1,000 MB that wait"
    events = daemon.wait_until_read(count + 1, 180)["events"]
    assert events["read"] == events["accepted"] == count + 1
