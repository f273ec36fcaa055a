"""Tests that a database whose bytes have changed is refused, and left as it is."""

import re
import resource
import shutil
import sqlite3
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from monitor.core.errors import UserError
from monitor.core.times import MINUTE
from monitor.store import logs, schema, verification
from monitor.store.backup import back_up
from monitor.store.columns import Checksummed, CorruptState
from monitor.store.database import Database
from monitor.store.halves import HalfBlocks
from monitor.store.inbox import add_to_inbox
from monitor.store.sqlite import FILE_NAME
from monitor.store.state import stored_models
from monitor.store.unclaimed import UnclaimedCodes
from tests.driver import START, Driver
from tests.running import command
from tests.scenario.faults.inside import PLAIN, labelled, scored
from tests.services.waiting import wait_for

PAGE = 4096
REMEDY = "it is damaged .* move that folder aside, and put a backup in its place"
TABLES = [each for each in schema.metadata.sorted_tables if each.name not in ("charter", "shards", "digests", "fits")]
"""A cluster's tables stay empty in a folder. A damaged fit is no error, which test_stored_fits.py shows."""
CHECKSUMMED = [column for table in TABLES for column in table.c if isinstance(column.type, Checksummed)]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A state with a row in every table."""
    folder, settings = tmp_path_factory.mktemp("sound"), {"task": "binary", "labels": {"mature_after": "0"}}
    settings |= {"windows": ["1m"], "alerts": [{"metric": "recall", "below": 0.7}]}
    with pytest.MonkeyPatch.context() as patch, Driver(folder, settings) as driver:
        patch.setattr("monitor.windows.buckets.COMPACT_AT_BLOCKS", 7)
        patch.setattr("monitor.join.index.SPILL_BYTES", 50_000)
        for minute in range(12):
            ids = range(100 * minute, 100 * minute + 100)
            driver.feed([*scored(ids, score=0.1 if minute < 2 else 0.9), b"{"], labelled(ids), START + minute * MINUTE)
        logs.write_offsets(driver.database, {("topic", 0): 0x1234567})
        logs.add_to_outbox(driver.database, "pager", b"a notification")
        add_to_inbox(driver.database, "gone", 0, b"a batch", b"its details")
        HalfBlocks(driver.database, "gone").write({1: b"a request"}, ())
        codes = UnclaimedCodes(driver.database)
        codes.set("topic id", 0, np.arange(5), 1)
        codes.save(START)
        driver.database.commit()
    assert {name for name, rows in rows_of(folder).items() if rows} == {table.name for table in TABLES}
    return folder


@pytest.fixture
def state(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "state")


def rows_of(folder):
    """Returns all the rows, without the blocks' sizes, which only decide when blocks are merged."""
    with closing(sqlite3.connect(folder / FILE_NAME)) as connection:
        return {
            name: connection.execute(
                f"SELECT {', '.join(c.name for c in table.c if c.name != 'size')} FROM {name}"
            ).fetchall()
            for name, table in schema.metadata.tables.items()
        }


def flip(folder, at, mask=1):
    data = bytearray((folder / FILE_NAME).read_bytes())
    data[at] ^= mask
    (folder / FILE_NAME).write_bytes(data)


def spoil(connection, column):
    """Changes one bit of each value, which SQLite itself would never notice."""
    for row, value in connection.execute(f"SELECT rowid, {column.name} FROM {column.table}").fetchall():
        changed = bytes([value[0] ^ 1]) + value[1:]
        connection.execute(f"UPDATE {column.table} SET {column.name} = ? WHERE rowid = ?", (changed, row))


def assert_refused_untouched(folder, words=REMEDY):
    before = (folder / FILE_NAME).read_bytes()
    with pytest.raises(UserError, match=words):
        Database(folder)
    assert (folder / FILE_NAME).read_bytes() == before


@pytest.mark.parametrize(
    "change",
    [
        lambda data: bytes(16) + data[16:],
        lambda data: data[: 5 * PAGE] + bytes(PAGE) + data[6 * PAGE :],
        lambda data: data[:-PAGE],
        lambda data: data[:1],
        lambda data: b"",
        lambda data: data.replace(b"\x01\x23\x45\x67", b"\x01\x23\x45\x68", 1),
        lambda data: data.replace(b'"accepted":2400', b'"accepted":2500'),
    ],
    ids=["header", "page", "cut short", "one byte", "emptied", "offset", "count"],
)
def test_a_damaged_file_is_refused_with_the_remedy(state, change):
    (state / FILE_NAME).write_bytes(change((state / FILE_NAME).read_bytes()))
    assert_refused_untouched(state)


def test_an_emptied_file_is_not_backed_up(state, tmp_path):
    (state / FILE_NAME).write_bytes(b"")
    with pytest.raises(UserError, match=REMEDY):
        back_up(state, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_a_first_start_that_finds_no_room_leaves_no_file_that_looks_damaged(tmp_path):
    (config := tmp_path / "monitor.yml").write_text("{listen: '127.0.0.1:0', models: [m]}")
    done = command("run", config, preexec_fn=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (0, 0)))
    assert (done.returncode, "Cannot open the state in" in done.stderr) == (2, True), done.stderr
    with Database(tmp_path / "state") as database:
        assert stored_models(database) == []


def test_a_log_whose_file_was_deleted_is_not_applied_to_a_new_one(state, tmp_path):
    (other := tmp_path / "other").mkdir()
    with Database(state) as database:
        logs.write_offsets(database, {("topic", 0): 1})
        database.commit()
        shutil.copy(state / f"{FILE_NAME}-wal", other)
    with Database(other) as database:
        assert logs.read_offsets(database) == {}


@pytest.mark.parametrize("column", CHECKSUMMED, ids=str)
def test_a_damaged_block_or_document_is_refused_with_its_table(state, column):
    with closing(sqlite3.connect(state / FILE_NAME)) as connection, connection:
        spoil(connection, column)
    assert_refused_untouched(state, f"damaged .in the table {column.table}, ")


def test_every_other_column_has_a_copy_in_an_index():
    bare = [
        str(column)
        for table in TABLES
        for column in table.c
        if not (isinstance(column.type, Checksummed) or column.primary_key)
        if not any(column.name in index.columns for index in table.indexes)
    ]
    assert bare == ["journal.size"]


def test_a_flipped_bit_anywhere_is_refused_or_changes_no_row(sound, tmp_path):
    random, expected, refused = np.random.default_rng(0), rows_of(sound), 0
    used = np.flatnonzero(np.frombuffer((sound / FILE_NAME).read_bytes(), np.uint8))
    places = [*random.choice(used, 100), *random.integers(100, size=20), *random.choice(used[used < PAGE], 30)]
    for trial, at in enumerate(places):
        state = shutil.copytree(sound, tmp_path / str(trial))
        flip(state, at, 1 << random.integers(8))
        try:
            Database(state).close()
        except UserError:
            refused += 1
        else:
            assert rows_of(state) == expected, at
    assert 0 < refused < len(places)


@pytest.fixture
def large(monkeypatch):
    """Makes every state count as too large to be read whole at a start."""
    monkeypatch.setattr(verification, "VERIFY_AT_ONCE_BYTES", 0)


def test_a_large_state_is_verified_in_the_background_and_takes_no_commit_once_damage_is_found(
    sound, state, large, caplog
):
    caplog.set_level("INFO")
    with Database(state):
        wait_for(lambda: "Verified the state" in caplog.text, "the check")
    with closing(sqlite3.connect(state / FILE_NAME)) as connection, connection:
        spoil(connection, schema.journal.c.block)
    with Database(state) as database:
        wait_for(lambda: database._check.damage, "the check")
        for step in (database.commit, database.end_read_transaction):
            with pytest.raises(CorruptState, match="in the table journal"):
                step()
    # A restart must not take events again while it looks for the same damage.
    assert_refused_untouched(state, "in the table journal")
    shutil.copy(sound / FILE_NAME, state)
    with Database(state) as database:
        database.commit()
    assert not (state / verification.DAMAGE_FILE).exists()


def test_a_flipped_bit_in_a_key_of_a_large_state_is_refused_at_the_start(sound, large, tmp_path):
    data = (sound / FILE_NAME).read_bytes()
    places = [found.start() for found in re.finditer(b"predictions|topic\x01\x23\x45\x67|pager", data)]
    expected, refused = rows_of(sound), 0
    for at in places[:: max(len(places) // 25, 1)]:
        state = shutil.copytree(sound, tmp_path / str(at))
        flip(state, at)
        try:
            Database(state).close()
        except UserError:
            refused += 1
        else:
            # The bit was in free space, or in a blob, which is verified when it is read.
            found = rows_of(state)
            assert all([row[:-1] for row in found[name]] == [row[:-1] for row in expected[name]] for name in found)
            assert found["offsets"] == expected["offsets"]
            with closing(sqlite3.connect(state / FILE_NAME)) as connection:
                assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert refused >= 5


def test_the_commands_give_no_traceback_and_leave_the_log_of_a_killed_daemon_alone(start_daemon, tmp_path):
    daemon = start_daemon({"models": {"m": PLAIN}})
    daemon.predict(scored(range(100)))
    state = daemon.config.parent / "state"
    with closing(sqlite3.connect(state / FILE_NAME, timeout=30)) as connection, connection:
        connection.execute("BEGIN IMMEDIATE")
        spoil(connection, schema.journal.c.block)
    daemon.process.kill()
    files = state / FILE_NAME, state / f"{FILE_NAME}-wal"
    before = [path.read_bytes() for path in files]
    for arguments in (["run", daemon.config], ["backup", daemon.config, tmp_path / "copy"]):
        done = command(*arguments)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert f"{state}: it is damaged (in the table journal" in done.stderr
    assert [path.read_bytes() for path in files] == before
    assert list(tmp_path.iterdir()) == []


def test_damage_under_a_running_daemon_stops_it_from_taking_events(start_inside, caplog):
    daemon = start_inside({"models": {"m": PLAIN}})
    daemon.predict(scored(range(100)))

    def damage(state):
        spoil(state.database.connection.connection, schema.journal.c.block)
        state.changed = True

    daemon.service.writer.submit(damage).result()
    daemon.configure({"models": {"m": PLAIN | {"windows": ["20m"]}}})  # A reload reads only the models that changed.
    assert daemon.post("/-/reload").status_code == 503
    reply = daemon.post("/v1/outcomes", labelled(range(100)))
    assert (reply.status_code, "put a backup in its place" in reply.text) == (503, True)
    wait_for(lambda: "it is damaged" in daemon.get("/-/ready").text, "the cause")
    assert (caplog.text.count("it is damaged"), "Traceback" in caplog.text) == (1, False)
