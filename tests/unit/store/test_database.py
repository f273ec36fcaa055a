"""Opening a state, in a folder and in PostgreSQL."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from monitor.core.errors import UserError
from monitor.store import logs, schema
from monitor.store.database import Database
from monitor.store.sqlite import FILE_NAME
from monitor.store.state import StateStore, stored_models


def test_the_migrations_give_the_declared_schema(state):
    with Database(state / "new" / "state" if isinstance(state, Path) else state) as database:
        assert compare_metadata(MigrationContext.configure(database.connection), schema.metadata) == []


def test_a_state_has_one_user_at_a_time(state):
    with Database(state) as first:
        for _ in range(2):
            with pytest.raises(UserError, match="Another daemon is using"):
                Database(state)
        logs.write_offsets(first, {("t", 0): 5})
        first.commit()
    with Database(state) as second:
        assert logs.read_offsets(second) == {("t", 0): 5}


def test_a_newer_format_is_refused_and_left_untouched(tmp_path):
    Database(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '99'")
    before = (tmp_path / FILE_NAME).read_bytes()
    for _ in range(2):
        with pytest.raises(UserError, match=r"has format 99.*Run the newer version"):
            Database(tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == before


@pytest.mark.parametrize("file", ["state", f"state/{FILE_NAME}"])
def test_another_file_in_the_way_is_refused_and_left_untouched(tmp_path, file):
    path = tmp_path / file
    path.parent.mkdir(exist_ok=True)
    path.write_text("notes\n" * 100)
    with pytest.raises(UserError, match="Cannot open the state in"):
        Database(tmp_path / "state")
    assert path.read_text() == "notes\n" * 100


def test_only_what_was_committed_is_kept(state):
    with Database(state) as database:
        logs.write_offsets(database, {("t", 0): 1, ("t", 1): 2})
        logs.write_offsets(database, {("t", 1): 3})
        database.commit()
        logs.write_offsets(database, {("t", 0): 9})
        logs.add_to_outbox(database, "pager", b"lost")
    with Database(state) as database:
        assert (logs.read_offsets(database), logs.read_outbox(database)) == ({("t", 0): 1, ("t", 1): 3}, [])


def test_a_log_keeps_its_latest_entries_on_disk_too(state):
    with Database(state) as database:
        recent = logs.CappedLog(database, schema.rejects, int, 3)
        recent.extend([1, 2, 3, 4])
        database.commit()
        logs.CappedLog(database, schema.rejects, int, 3).extend([0, 0])
        database.rollback()
        recent.extend([5, 6])
        assert list(recent.entries) == list(logs.CappedLog(database, schema.rejects, int, None).entries) == [4, 5, 6]


def test_names_that_differ_only_in_odd_characters_stay_apart(state):
    names = ["a", "a\0", "a\1", "a\1a", "a\1b", "\0\1\0", "a\\0", "'%s:x", "é😀"]
    with Database(state) as database:
        for name in names:
            logs.add_to_outbox(database, name, b"")
            StateStore(database, name).save({name: [name]})
        assert [entry.receiver for entry in logs.read_outbox(database)] == names
        assert sorted(stored_models(database)) == sorted(names)
        assert [StateStore(database, name).load(name, []) for name in names] == [[name] for name in names]
