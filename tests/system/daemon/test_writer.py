"""Tests the writer's thread, as the routes see it."""

import pytest

from monitor.alerting.routing import KnownReceivers
from monitor.config.settings import Settings
from monitor.core.times import DAY, MAX_TIME, now
from monitor.runtime.daemon.commands import Unavailable
from monitor.runtime.daemon.service import Service
from monitor.store import schema
from monitor.store.database import Database
from monitor.store.logs import read_outbox
from monitor.store.state import StateStore


def test_a_command_that_comes_after_the_stop_is_refused(tmp_path):
    """A worker that is no longer the evaluator stops its writer, and goes on serving the requests under way."""
    with Service(lambda: Settings.model_validate({"state": tmp_path, "models": ["m"]})) as service:
        assert service.writer.submit(lambda state: "done").result(30) == "done"
    with pytest.raises(Unavailable, match="stopping"):
        service.writer.submit(lambda state: "done").result(5)


def test_a_removed_receiver_may_leave_more_notifications_than_a_statement_has_parameters(postgres):
    settings = Settings.model_validate({"state": postgres.database(), "models": ["m"]})
    with Database(settings.state) as database:
        database.connection.execute(schema.outbox.insert(), [{"receiver": "gone", "body": b"{}"}] * 2**16)
        database.commit()
    with Service(lambda: settings):
        pass
    with Database(settings.state) as database:
        assert len(read_outbox(database)) == 2**16
        assert StateStore(database).load("receivers", KnownReceivers()).expire(now() + DAY, MAX_TIME, database)
        assert read_outbox(database) == []
