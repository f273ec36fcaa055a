"""Tests the start of a worker."""

import socket

import pytest

from monitor.config.load import validated
from monitor.core.errors import UserError
from monitor.runtime.cluster.worker import Worker
from monitor.store.cluster import is_cluster
from monitor.store.database import Database
from tests.services.waiting import free_port


def test_a_host_whose_name_has_no_address_is_told_to_advertise_one_and_does_not_register(postgres, monkeypatch):
    def unknown(name):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "gethostbyname", unknown)
    given = {"state": postgres.database(), "listen": "0.0.0.0:8077", "cluster": {"shards": 2}, "models": ["m"]}
    settings = validated(given | {"kafka": {"bootstrap_servers": f"127.0.0.1:{free_port()}"}}, "the test")
    with pytest.raises(UserError, match=r"Name or service not known.*`cluster\.advertise`"):
        Worker(lambda: settings)
    with Database(settings.state) as database:
        assert not is_cluster(database)
