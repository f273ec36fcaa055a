"""Tests a disk that fills. A limit on the size of the daemon's files stands in for a small volume."""

import resource
import shutil
import subprocess
from functools import partial
from random import Random

import pytest

from monitor.alerting.notification_log import NotificationLog, Router
from monitor.alerting.routing import Silences
from monitor.alerting.tracker import AlertTracker, TrackerState
from monitor.checks.disk import DiskWatch
from monitor.core.times import HOUR, MAX_TIME, MINUTE, SECOND
from monitor.store.database import Database, DiskUsage
from tests.driver import START, printed, version_of
from tests.index_damage import damage, index_files
from tests.running import COMMAND, produce
from tests.scenario.faults.inside import PLAIN, kafka_settings, labelled, scored
from tests.services.waiting import free_port, wait_for

GB = 10**9


def limit_files(pid, size):
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_full_disk_refuses_events_and_loses_none(kafka, start_daemon):
    topics = kafka.topic(), kafka.topic()
    daemon = start_daemon({"models": {"m": PLAIN}} | kafka_settings(kafka, *topics))
    daemon.predict(scored(range(100)))
    limit_files(daemon.process.pid, 32 << 10)
    produce(kafka.address, topics[1], labelled(range(200)))
    reply = daemon.post("/v1/predictions", scored(range(100, 200)))
    assert (reply.status_code, "Cannot update the state" in reply.text) == (503, True)
    assert daemon.series("failed_commits_total")[0] > 0
    assert (daemon.get("/-/healthy").ok, daemon.report()["events"]["read"]) == (True, 100)

    limit_files(daemon.process.pid, resource.RLIM_INFINITY)
    wait_for(lambda: daemon.post("/v1/predictions", scored(range(100, 200))).ok, "a retry to succeed")
    report = daemon.wait_until_read(400)
    assert (report["events"]["read"], version_of(report)["total"]["labelled"]) == (400, 200)
    assert "Traceback" not in daemon.log


def test_a_database_that_cannot_grow_says_so_and_goes_on_when_it_can(start_inside):
    """SQLite's own limit gives the same error as a full disk."""
    daemon = start_inside({"models": {"m": PLAIN}})
    daemon.predict(scored(range(100)))

    def allow(pages):
        daemon.service.writer.state.database.connection.connection.execute(f"PRAGMA max_page_count = {pages}")

    daemon.service.writer.submit(lambda _: allow(1)).result()
    reply = daemon.post("/v1/predictions", scored(range(100, 5000)))
    assert (reply.status_code, "database or disk is full" in reply.text) == (503, True)
    allow(10**6)
    assert daemon.post("/v1/predictions", scored(range(5000))).json()["accepted"] == 4900


def test_no_room_for_the_index_is_like_any_full_disk_and_a_damaged_file_is_rebuilt(start_daemon):
    """Probabilities that repeat take room in the index, and next to none in the database."""
    classes, size, limit = [f"c{at}" for at in range(100)], 4000, 4 << 20
    daemon = start_daemon({"models": {"m": PLAIN | {"task": "multiclass", "classes": classes}}})
    state, stored = daemon.config.parent / "state", 0

    peaks = [[0.6 if at == peak else 0.4 / 99 for at in range(100)] for peak in range(100)]

    def post():
        return daemon.post(
            "/v1/predictions", [{"id": stored + at, "probabilities": peaks[at % 100]} for at in range(size)]
        )

    limit_files(daemon.process.pid, limit)
    while (reply := post()).ok:
        stored += size
    assert reply.status_code == 503
    assert max(path.stat().st_size for path in state.iterdir()) < limit
    limit_files(daemon.process.pid, resource.RLIM_INFINITY)
    assert wait_for(post, "a retry to succeed").json()["accepted"] == size
    stored += size

    (file,) = index_files(state / "index")
    assert file.stat().st_size > limit
    damage(file, "truncated", Random(0))
    assert daemon.post("/v1/outcomes", [{"id": 0, "label": "c0"}]).ok
    assert (daemon.series("index_rebuilds_total", reason="damaged"), file.name in daemon.log) == ([1], True)
    daemon.process.kill()
    index_files(state / "index")[0].unlink()
    run = [*COMMAND, "run", daemon.config]
    refused = subprocess.run(
        run, capture_output=True, text=True, timeout=120, preexec_fn=partial(limit_files, 0, limit)
    )
    assert (refused.returncode, f"Cannot load the state in {state}" in refused.stderr) == (2, True)
    assert index_files(state / "index") == []
    daemon.process.start()
    daemon.post("/v1/outcomes", [{"id": at, "label": "c0"} for at in range(1, stored)])
    assert version_of(daemon.wait_until_read(2 * stored))["total"]["labelled"] == stored
    assert "Traceback" not in daemon.log


def test_low_disk_space_is_notified_once_shown_everywhere_and_resolves(
    start_inside, start_webhook, start_alertmanager, monkeypatch
):
    """The daemon has two models, and no broker to move their clocks."""
    hook, chat, team = start_webhook(), start_webhook(), start_webhook()
    alertmanager = start_alertmanager(team.url)
    notify = [{"webhook": hook.url}, {"apprise": chat.apprise_url}, {"alertmanager": alertmanager.url}]
    kafka = {"bootstrap_servers": f"127.0.0.1:{free_port()}"}
    daemon = start_inside({"models": {"m": PLAIN, "n": PLAIN}, "notify": notify, "kafka": kafka})
    free = wait_for(lambda: daemon.series("disk_free_bytes"), "the series")
    assert free == [pytest.approx(shutil.disk_usage(daemon.state).free, abs=GB)]

    monkeypatch.setattr(Database, "disk_usage", lambda _: DiskUsage(GB // 2, 20 * GB))
    wait_for(lambda: hook.bodies and chat.bodies and team.bodies, "the notifications")
    daemon.stop()
    daemon.start()
    (alert,) = daemon.report()["alerts"]
    assert (alert["name"], alert["model"], alert["severity"], alert["ended"]) == (
        "LowDiskSpace",
        None,
        "critical",
        None,
    )
    assert "has 500.0 MB free of 20.0 GB" in alert["summary"]
    assert daemon.series("alert_active", alert="LowDiskSpace", id=alert["id"]) == [1]
    assert "1 alert firing on the monitor itself" in daemon.get("/").text
    assert "LowDiskSpace on the monitor" in printed(daemon.report())
    assert chat.bodies[0]["title"] == "[CRITICAL] model-monitor: LowDiskSpace"

    monkeypatch.setattr(Database, "disk_usage", lambda _: DiskUsage(10 * GB, 20 * GB))
    wait_for(lambda: "resolved" in hook.statuses and "resolved" in team.statuses, "the resolution")
    assert hook.statuses == ["firing", "resolved"]
    wait_for(lambda: daemon.series("alert_active") == [], "the series to go")
    assert daemon.report()["alerts"][0]["ending"] == "recovered"
    assert "1 alert ended" in daemon.get("/").text


def alerts_of(free, length, total=100 * GB, restart_at=None):
    """Returns each alert's severity, and its first and last minute. `free` takes the time since the start."""
    tracker = AlertTracker("", TrackerState(), MAX_TIME, Router({}, Silences(), NotificationLog()))
    watch, ended = DiskWatch("state"), []
    for time in range(0, length, 5 * SECOND):
        watch = DiskWatch("state") if time == restart_at else watch
        findings = [*watch.check(DiskUsage(round(free(time)), total), START + time, tracker.firing)]
        ended += tracker.record(findings, START + time, {}, MAX_TIME)
    return [
        (each.severity, (each.started - START) // MINUTE, each.ended and (each.ended - START) // MINUTE)
        for each in (*ended, *tracker.firing_alerts.values())
    ]


def test_a_steady_fill_is_notified_twelve_hours_ahead_and_a_fast_one_within_minutes():
    assert alerts_of(lambda time: 40 * GB * (1 - time / (20 * HOUR + SECOND)), 20 * HOUR) == [
        ("warning", 8 * 60, None),
        ("critical", 19 * 60, None),
    ]
    assert alerts_of(lambda time: 40 * GB * (1 - time / (30 * MINUTE)), 10 * MINUTE) == [("warning", 3, None)]


def test_a_large_file_a_sawtooth_and_a_small_empty_volume_raise_nothing():
    assert alerts_of(lambda time: (90 if time < HOUR else 10) * GB, 2 * HOUR) == []
    assert alerts_of(lambda time: 5 * GB - time % (2 * MINUTE), 2 * HOUR) == []
    assert alerts_of(lambda time: 0.9 * GB, HOUR, total=GB) == []


def test_it_ends_when_the_filling_stops_but_not_at_a_restart_nor_at_the_limit_itself():
    def filling(time):
        return 40 * GB - 10 * GB * min(time, HOUR) / HOUR

    ((severity, began, ended),) = alerts_of(filling, 2 * HOUR, restart_at=40 * MINUTE)
    assert (severity, began, 60 < ended <= 90) == ("warning", 30, True)
    assert alerts_of(lambda time: (1.9 + time // MINUTE % 2 / 5) * GB, HOUR) == [("critical", 0, None)]
