"""Checks that PostgreSQL frees the locks of a worker that freezes while it writes."""

import pytest
import sqlalchemy as sql

from monitor.core.times import SECOND
from monitor.store import postgres as store
from tests.services.waiting import wait_for


def test_a_writer_that_freezes_between_the_rows_of_a_statement_loses_its_lock(postgres):
    url = postgres.database()
    with store.connect(url, False, None) as other, store.connect(url, True, idle_timeout=2 * SECOND) as writer:

        class Freezing(dict):
            def __getitem__(self, name):
                wait_for(lambda: not store.has_writer(other), "the lock to be freed", 20)
                return super().__getitem__(name)

        writer.exec_driver_sql("CREATE TABLE numbers (n int)")
        assert store.has_writer(other)
        with pytest.raises(sql.exc.DBAPIError):
            writer.exec_driver_sql("INSERT INTO numbers VALUES (%(n)s)", [{"n": 1}, {"n": 2}, Freezing(n=3)])
