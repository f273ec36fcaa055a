"""Tests `backup`, and a daemon that starts from a backup."""

import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from monitor.core.errors import UserError
from monitor.store.backup import back_up
from monitor.store.database import Database
from monitor.store.sqlite import FILE_NAME
from tests.driver import version_of
from tests.running import command, produce
from tests.scenario.faults.inside import PLAIN, kafka_settings, labelled, scored
from tests.system.daemon.test_kafka import wait_until_caught_up

SIZE = 200


def test_a_backup_made_under_traffic_is_restored_and_goes_on_from_its_offsets(kafka, start_inside, tmp_path):
    topics, copy, done = (kafka.topic(2), kafka.topic()), tmp_path / "backups" / "first", threading.Event()
    daemon = start_inside({"models": {"m": PLAIN}} | kafka_settings(kafka, *topics))
    daemon.predict(scored(["over HTTP"]))
    produce(kafka.address, topics[0], scored(range(SIZE)))
    daemon.wait_until_read(SIZE + 1)

    def serve():
        sent = SIZE
        while not done.wait(0.05):
            produce(kafka.address, topics[0], scored(range(sent, sent + SIZE)))
            sent += SIZE
        return sent

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        try:
            made = command("backup", daemon.config, copy)
        finally:
            done.set()
    assert (made.returncode, made.stderr) == (0, "")
    assert [path.name for path in copy.parent.rglob("*")] == ["first", FILE_NAME]
    assert daemon.series("failed_commits_total") == [0]
    sent = serving.result()
    produce(kafka.address, topics[1], labelled([*range(sent), "over HTTP"]))
    wait_until_caught_up(daemon)
    daemon.predict(scored(["after the backup"]))

    daemon.stop()
    daemon.state.rename(tmp_path / "aside")
    shutil.copytree(copy, daemon.state)
    daemon.start()
    report = wait_until_caught_up(daemon)
    total = version_of(report)["total"]
    assert total["predictions"] == total["labelled"] == sent + 1
    assert report["events"]["read"] == report["events"]["accepted"] == 2 * (sent + 1)


def test_it_overwrites_nothing_and_makes_no_state(tmp_path):
    state, taken = tmp_path / "state", tmp_path / "taken"
    with pytest.raises(UserError, match="There is no state in"):
        back_up(state, tmp_path / "copy")
    assert list(tmp_path.iterdir()) == []
    Database(state).close()
    taken.write_text("notes")
    for destination in (taken, state):
        with pytest.raises(UserError, match="exists already"):
            back_up(state, destination)
    assert taken.read_text() == "notes"


def test_one_that_finds_no_room_leaves_nothing_behind(tmp_path):
    Database(tmp_path / "state").close()
    (config := tmp_path / "monitor.yml").write_text("models: {m: {task: binary}}")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40 << 10, 40 << 10))

    done = command("backup", config, tmp_path / "backups" / "copy", preexec_fn=limit)
    assert (done.returncode, done.stderr.endswith("copy was not made.\n")) == (2, True)
    assert list((tmp_path / "backups").iterdir()) == []
