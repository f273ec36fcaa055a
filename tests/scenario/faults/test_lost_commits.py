"""Tests a start after SQLite's write-ahead log was lost or damaged."""

import pytest

from tests.scenario.faults.inside import PLAIN, scored


@pytest.mark.parametrize("fate", ["kept", "deleted", "damaged"])
def test_a_start_says_when_commits_are_missing(start_daemon, fate):
    daemon = start_daemon({"models": {"m": PLAIN}})
    daemon.predict(scored(range(10)))
    daemon.process.stop()
    log = daemon.config.parent / "state" / "monitor.sqlite-wal"
    assert not log.exists(), "a clean stop moves the log into the database"
    daemon.process.start()
    daemon.predict(scored(range(10, 30)))
    daemon.process.kill()
    if fate == "deleted":
        log.unlink()
    elif fate == "damaged":
        log.write_bytes(bytes(100) + log.read_bytes()[100:])

    for _ in range(2):
        daemon.process.start()
        daemon.predict([])
        report = daemon.report()
        said = [note for note in report["notes"] if "commits are missing" in note]
        assert (report["events"]["accepted"], len(said)) == ((30, 0) if fate == "kept" else (10, 1))
        daemon.process.stop()
    assert daemon.log.count("commits are missing") == (fate != "kept")
