"""Tests a running daemon's rows through its reloads, a backup and a move."""

import numpy as np

from monitor.config.load import validated
from monitor.core.times import now
from monitor.runtime.cluster.move import move
from monitor.runtime.daemon.service import Service
from monitor.store.backup import back_up
from tests.driver import records


def settings(state, model=(), **more):
    return validated({"state": str(state), "models": {"m": {"task": "binary", **dict(model)}}, **more}, "the test")


def post(service, events):
    service.accept(lambda take: take(records("prediction", events, now()))).result()


def ids(service):
    return service.rows("m").read(details=True).id.tolist()


def test_rows_survive_a_backup_and_a_move_and_go_with_the_token(tmp_path):
    # A `Service` opens no socket, so `listen` is only a setting here.
    configured = [settings(tmp_path / "state", listen="0.0.0.0:1", token="sesame")]
    with Service(lambda: configured[-1]) as service:
        post(service, [{"id": "first", "score": 0.2}])
        assert ids(service) == ["first"]
        back_up(tmp_path / "state", tmp_path / "backup")
        configured.append(settings(tmp_path / "state", listen="0.0.0.0:1"))
        service.reload()
        post(service, [{"id": "second", "score": 0.2}])
        assert ids(service) == []
        configured.append(configured[0])
        service.reload()
        assert ids(service) == []
    move(settings(tmp_path / "backup"), settings(tmp_path / "moved"))
    with Service(lambda: settings(tmp_path / "moved")) as service:
        assert ids(service) == ["first"]


def test_a_daemon_keeps_within_rows_disk(tmp_path):
    random = np.random.default_rng(0)
    with Service(lambda: settings(tmp_path, rows_disk="1MB")) as service:
        post(service, [{"id": random.bytes(4000).hex(), "score": 0.2} for _ in range(400)])
        rows = service.rows("m").read()
    assert rows.sampled
    assert 50 < len(rows) < 10**6 / 4000
