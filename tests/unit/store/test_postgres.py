"""Tests what is particular to a state in PostgreSQL: locks, schemas, idle transactions and URLs."""

import psycopg
import pytest
from pydantic import SecretStr

from monitor.config.load import validated
from monitor.core.errors import UserError
from monitor.store import logs
from monitor.store.database import STORE_ERRORS, Database, StateLocked, explain_store_error
from tests.services.waiting import wait_for


def test_a_newer_format_is_refused_and_left_untouched(postgres):
    url = postgres.database()
    Database(SecretStr(url)).close()
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '99'; DROP TABLE journal")
        with pytest.raises(UserError, match=r"has format 99.*Run the newer version"):
            Database(SecretStr(url))
        found = connection.execute("SELECT version_num, to_regclass('journal') FROM alembic_version")
        assert found.fetchall() == [("99", None)]


def test_schemas_do_not_meet_even_where_one_is_on_the_others_path(postgres):
    url = postgres.database()
    with psycopg.connect(url) as connection:
        connection.execute('CREATE SCHEMA a; CREATE SCHEMA "B"')
    paths = [SecretStr(f"{url}?options=-csearch_path%3D{path}") for path in ("a", "%22B%22,a")]
    with Database(paths[0]) as first, Database(paths[1]) as second:
        logs.write_offsets(first, {("t", 0): 1})
        first.commit()
        assert (logs.read_offsets(first), logs.read_offsets(second)) == ({("t", 0): 1}, {})
        with pytest.raises(StateLocked):
            Database(paths[1])


def test_a_daemon_that_lost_its_connection_cannot_write_beside_its_successor(postgres):
    url = postgres.database()
    with Database(SecretStr(url)) as first, psycopg.connect(url, autocommit=True) as other:
        others = "FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"
        other.execute(f"SELECT pg_terminate_backend(pid) {others}")
        wait_for(lambda: not other.execute(f"SELECT 1 {others}").fetchall(), "the connection to end")
        with Database(SecretStr(url)) as second:
            for _ in range(2):
                first.rollback()
                with pytest.raises(STORE_ERRORS) as caught:
                    logs.write_offsets(first, {("t", 0): 1})
            assert explain_store_error(caught.value) == "another daemon is using it"
            assert logs.read_offsets(second) == {}


def test_ending_a_read_transaction_neither_commits_nor_drops_what_was_written(postgres):
    with Database(SecretStr(postgres.database())) as database:
        logs.write_offsets(database, {("t", 0): 1})
        assert (database.end_read_transaction(), logs.read_offsets(database)) == (False, {("t", 0): 1})
        database.rollback()
        assert (logs.read_offsets(database), database.end_read_transaction()) == ({}, True)
        assert not database.connection.in_transaction()


@pytest.mark.parametrize(
    "url",
    [
        *(f"postgresql://me:hunter{sign}hunter@db/x" for sign in ("@", "/", "%", "?", "@x/")),
        "postgresql://db:5432/x?password=hunter@hunter",
        "postgresql:/me:hunter@db/x",
        "postgresql://me:hunter/x",
        "mysql://me:hunter@db/x",
    ],
)
def test_a_url_that_could_be_misread_is_refused_without_being_quoted(url):
    with pytest.raises(UserError, match=r"state: (.*write @ as %40|should be a folder, or a URL)") as caught:
        validated({"state": url, "models": ["m"]}, "the file")
    assert "hunter" not in str(caught.value)
