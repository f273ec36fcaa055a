"""Tests `move`, to a single daemon on PostgreSQL."""

import json
import shutil

import pytest
from pydantic import SecretStr

from monitor.config.load import load, validated
from monitor.core.errors import UserError
from monitor.core.times import now
from monitor.rows.reader import CommittedRows
from monitor.runtime.cluster.move import move
from monitor.store.cluster import create_cluster
from monitor.store.database import Database
from monitor.store.state import stored_models
from tests.calls import KSERVE, PLAIN, Call
from tests.driver import Driver, alike
from tests.running import command
from tests.scenario.faults.fixture import RECEIVERS, STATES, held

FIXTURE = max(STATES.iterdir())


@pytest.fixture
def config(tmp_path):
    def write(state, name):
        (path := tmp_path / f"{name}.yml").write_text(json.dumps({"state": str(state), "models": ["m"]}))
        return path

    return write


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "old")


def test_the_stored_state_arrives_whole_and_can_go_back(config, folder, postgres, tmp_path):
    url, expected = postgres.database(), json.loads((FIXTURE / "expected.json").read_text())
    done = command("move", config(folder, "old"), config(url, "new"))
    assert done.returncode == 0, done.stderr
    assert postgres.password not in done.stdout + done.stderr
    move(load(config(url, "new")), load(config(tmp_path / "back", "back")))

    for state in (SecretStr(url), tmp_path / "back", folder):
        with Driver(state, expected["settings"], RECEIVERS) as driver:
            driver.now = expected["now"]
            assert held(driver) == alike(expected["held"])
            late = [{"id": name, "version": "v2", "score": 0.9} for name in ("early", "unlabelled")]
            assert driver.feed(late, [{"id": "unlabelled", "label": 1}]) == {"accepted": 2, "duplicate": 1}
            assert (driver.model()["waiting_outcomes"], driver.notifications) == (0, [])


def test_a_cluster_gets_all_the_rows(config, folder, postgres):
    cluster = {"state": postgres.database(), "kafka": {"bootstrap_servers": "unused:1"}, "cluster": {"shards": 3}}
    old, new = load(config(folder, "old")), validated(cluster | {"models": ["m"]}, "the test")
    move(old, new)
    found = []
    for settings in (old, new):
        with Database(settings.state) as database:
            rows = CommittedRows(database, "m", settings.models["m"]).read(details=True)
            found.append(sorted(zip(rows.key, rows.id.tolist(), rows.outcome_ts, strict=True)))
    assert found[0] == found[1] != []


def test_what_it_refuses(config, folder, postgres, tmp_path):
    target, clusters, empty = (postgres.database() for _ in range(3))
    with Database(SecretStr(clusters)) as database:
        create_cluster(database, 2)
        database.commit()

    def refused(old, new, words):
        with pytest.raises(UserError, match=words):
            move(load(config(old, "old")), load(config(new, "new")))

    with Database(folder):
        refused(folder, target, "Another daemon is using .*old")
    refused(clusters, target, "belongs to a cluster")
    refused(empty, target, "There is no state in postgresql://")
    refused(tmp_path / "absent", target, "There is no state in")
    refused(folder, folder, "the same `state`")
    refused(folder, clusters, "There is state in .* already")
    with Database(SecretStr(target)) as database:
        assert stored_models(database) == []
        refused(folder, target, "Another daemon is using postgresql://")
    move(load(config(folder, "old")), load(config(target, "new")))
    refused(folder, target, "There is state in .* already")


def test_a_cluster_is_refused_until_no_kserve_half_waits(config, postgres, start_inside):
    daemon, call = start_inside({"models": {"m": KSERVE}}), Call("a", now(), ((12.5, "BR", 0.9, 1),))
    daemon.predict([call.request])
    daemon.stop()
    cluster = {"state": postgres.database(), "kafka": {"bootstrap_servers": "unused:1"}, "cluster": {"shards": 2}}
    old, new = load(config(daemon.state, "old")), validated(cluster | {"models": {"m": PLAIN}}, "the test")
    with pytest.raises(UserError, match="Start the daemon once without `format: kserve`"):
        move(old, new)
    daemon.configure({"models": {"m": PLAIN}})
    daemon.start()
    daemon.stop()
    move(old, new)
