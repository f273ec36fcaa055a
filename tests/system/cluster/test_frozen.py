"""Checks that PostgreSQL frees the locks of a worker that freezes, and not those of one that is only busy."""

import pytest
import sqlalchemy as sql
from pydantic import SecretStr

from monitor.core.times import SECOND
from monitor.store import postgres as store
from monitor.store.database import Database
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


def test_a_writer_that_is_kept_alive_outlasts_one_that_fell_silent_later(postgres):
    urls = postgres.database(), postgres.database()
    with (
        store.connect(urls[0], False, None) as beside_busy,
        store.connect(urls[1], False, None) as beside_silent,
        Database(SecretStr(urls[0]), idle_timeout=3 * SECOND) as busy,
        store.connect(urls[1], True, idle_timeout=4 * SECOND) as silent,
    ):
        wait_for(lambda: busy.keep_alive() or not store.has_writer(beside_silent), "the silent one to time out")
        assert store.has_writer(beside_busy)
        silent.invalidate()
