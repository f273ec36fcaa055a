"""Tests the index against a dictionary, through merges, spills, expiry, restarts and damage to its files."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_hexdigest

from monitor.core.arrays import conform
from monitor.join import index, runs
from monitor.join.index import Index, Keys
from monitor.join.records import mix
from monitor.join.run_files import FILE_FORMAT
from monitor.store import checked_file, journal
from monitor.store.backup import back_up
from monitor.store.buckets import delete_owner
from monitor.store.database import Database
from monitor.store.sqlite import FILE_NAME
from tests.index_damage import FAULTS, damage, flip, index_files
from tests.services.waiting import wait_for

RECORD = np.dtype([("id_hi", "<u8"), ("id_lo", "<u8"), ("expires", "<i8"), ("serial", "<i8")])

# Few values of each half, so that ids often share the 64 bits that runs are sorted by.
keys = st.tuples(st.sampled_from([0, 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1]), st.sampled_from([0, 5, 2**64 - 1]))
endings = st.sampled_from(["go on", "commit", "commit", "restart", "roll back", *FAULTS])
additions = st.lists(st.tuples(keys, st.integers(0, 8)), max_size=12)
steps = st.tuples(additions, st.integers(0, 3), st.lists(keys), endings)


def records_of(rows):
    return np.array([(*key, expires, serial) for key, expires, serial in rows], RECORD)


def found_in(table, wanted, clock):
    distinct, _ = Keys.from_records(records_of((key, 0, 0) for key in wanted))
    key_indexes, records = table.find(distinct, clock)
    pairs = zip(key_indexes.tolist(), records["serial"].tolist(), strict=True)
    return sorted(
        ((int(distinct.id_hi[key_index]), int(distinct.id_lo[key_index])), serial) for key_index, serial in pairs
    )


@given(st.lists(keys))
def test_keys_are_distinct_and_lead_back_to_each_record(given):
    distinct, key_index = Keys.from_records(records_of((key, 0, 0) for key in given))
    pairs = list(zip(distinct.id_hi.tolist(), distinct.id_lo.tolist(), strict=True))
    assert sorted(pairs) == sorted(set(given))
    assert [pairs[at] for at in key_index] == given


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Database(tmp_path_factory.mktemp("state"), throwaway=True) as database:
        database.connection.connection.execute("PRAGMA synchronous = OFF")
        yield database


@pytest.mark.parametrize(("spill", "seal"), [(1 << 20, 1 << 20), (64, 256), (200, 500)])
@settings(max_examples=30)
@given(history=st.lists(steps, min_size=6, max_size=14))
def test_the_index_equals_a_dictionary(shared, spill, seal, history):
    shared.rollback()
    delete_owner(shared, "m")
    shared.commit()
    assert index_files(shared.index_folder.path) == []
    table, stored, clock, serial, committed = load(shared), [], 0, 0, ([], 0)
    random = Random(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "SPILL_BYTES", spill)
        patch.setattr(index, "SEAL_BYTES", seal)
        patch.setattr(journal, "SMALL_BLOCK_RECORDS", 6)
        patch.setattr(journal, "MAX_SMALL_BLOCKS", 2)
        for added, pause, wanted, ending in history:
            rows = [(key, clock + life, serial + at) for at, (key, life) in enumerate(added)]
            table.add(records_of(rows), clock)
            stored, serial, clock = stored + rows, serial + len(rows), clock + pause
            table.expire(clock)
            if ending != "go on":
                table.save(clock)
            if ending == "roll back":
                shared.rollback()
                stored, clock = committed
            elif ending != "go on":
                shared.commit()
                committed = stored, clock
            if ending in FAULTS and (files := index_files(shared.index_folder.path)):
                damage(random.choice(files), ending, random, older=random.choice(files).read_bytes())
            if ending in ("restart", "roll back") or (ending in FAULTS and pause % 2):
                table = load(shared, clock)

            alive = [(key, number) for key, expires, number in stored if key in wanted and expires > clock]
            assert found_in(table, wanted, clock) == sorted(alive)
    assert not shared.index_folder.rebuilds["stale"]


@pytest.mark.parametrize("repeats", [1, 40])
def test_interpolation_finds_the_places_that_a_binary_search_does(repeats):
    random = np.random.default_rng(0)
    hashes = np.sort(random.integers(2**64, size=120_000 // repeats, dtype=np.uint64).repeat(repeats))
    extremes = np.array([0, hashes[0], hashes[-1], 2**64 - 1], np.uint64)
    wanted = np.concatenate([extremes, hashes[::97], random.integers(2**64, size=1000, dtype=np.uint64)])
    for sorted_hashes in (hashes, hashes >> np.uint64(9)):
        assert runs._lower_bounds(sorted_hashes, wanted).tolist() == sorted_hashes.searchsorted(wanted).tolist()


def test_the_files_of_this_format_have_the_same_filter_as_ever():
    """A changed filter would hide the records of stored files, so it needs a new FILE_FORMAT."""
    hashes = runs._sorted_hashes(mix(np.arange(1000, dtype=np.uint64)))
    digest = xxh3_64_hexdigest(hashes.tobytes() + runs._bloom_filter(hashes).tobytes())
    assert (FILE_FORMAT, digest) == (1, "cd51940f93153c79")


def load(database, clock=0, dtype=RECORD, **options):
    return Index(database, "m", "predictions", dtype, clock, **options)


def random_rows(count, seed=0, expires=1):
    halves = np.random.default_rng(seed).integers(0, 2**64, (count, 2), np.uint64).tolist()
    return [(tuple(key), expires, serial) for serial, key in enumerate(halves)]


ROWS, ABSENT = random_rows(5300), random_rows(500, seed=1)


def fill(database, rows=ROWS):
    """Leaves one sealed run of 4,000 records, a spilled one of 1,000, and 300 records that are in no file."""
    table = load(database)
    for at in range(0, len(rows), 500):
        table.add(records_of(rows[at : at + 500]), 0)
        table.save(0)
        database.commit()
    return table


def assert_holds(table, rows=ROWS, absent=ABSENT, clock=0):
    found = found_in(table, [key for key, _, _ in rows + absent], clock)
    assert found == sorted((key, serial) for key, _, serial in rows)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(index, "SPILL_BYTES", 1000 * RECORD.itemsize)
    monkeypatch.setattr(index, "SEAL_BYTES", 4000 * RECORD.itemsize)
    monkeypatch.setattr(checked_file, "BLOCK_BYTES", 1024)


@pytest.fixture
def database(tmp_path, small):
    with Database(tmp_path, throwaway=True) as database:
        yield database


@pytest.fixture
def no_background(monkeypatch):
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *_: None)


def files_of(database):
    return index_files(database.index_folder.path)


def test_a_start_reads_only_the_blocks_that_are_in_no_file(state, small, monkeypatch):
    with Database(state) as database:
        fill(database)
        before = files_of(database)
    sizes, unpack = [], journal.unpack_records
    monkeypatch.setattr(journal, "unpack_records", lambda block: (sizes.append(len(unpack(block))), unpack(block))[1])
    with Database(state) as database:
        assert_holds(load(database))
        assert (sizes, len(before), files_of(database), database.index_folder.rebuilds) == ([300], 2, before, {})


def test_a_replay_spills_between_commits_and_leaves_no_files(tmp_path, small):
    with Database(tmp_path, durable=False, throwaway=True) as database:
        table = load(database)
        for at in range(0, len(ROWS), 500):
            table.add(records_of(ROWS[at : at + 500]), 0)
        assert_holds(table)
        assert ([run.size for run in table._stored], files_of(database)) == ([4000, 1000], [])


@pytest.mark.parametrize("restart", [True, False], ids=["stopped", "running"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_file_is_rebuilt_logged_and_counted(database, no_background, caplog, fault, restart):
    caplog.set_level("INFO")
    table = fill(database)
    assert_holds(table)
    victim, other = files_of(database)
    damage(victim, fault, Random(0), older=other.read_bytes())
    assert_holds(load(database) if restart else table)
    database.commit()
    assert_holds(load(database))
    database.commit()
    assert database.index_folder.rebuilds == {"missing" if fault == "deleted" else "damaged": 1}
    assert caplog.text.count(f"index of m from the journal: {victim.name} is ") == 1
    assert (len(files_of(database)), victim.exists(), other.exists()) == (2, False, True)


def test_a_flipped_bit_in_any_part_of_a_file_hides_no_record_and_changes_none(database, no_background):
    rows = ROWS[:1000]
    fill(database, rows)
    size = files_of(database)[0].stat().st_size
    places = [*range(0, size, 701), *range(size - 900, size, 61), *range(size - 24, size, 4)]
    for at in places:
        flip(files_of(database)[0], at)
        assert_holds(load(database), rows)
        database.commit()
    assert database.index_folder.rebuilds == {"damaged": len(places)}


def test_a_lookup_verifies_only_what_it_reads_and_the_background_check_finds_the_rest(database, monkeypatch):
    fill(database, ROWS[:1000])
    flip(files_of(database)[0], 0)
    checks = []
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda _, *call: checks.append(call))
    table = load(database)
    assert_holds(table, ROWS[900:1000])
    table.save(0)
    assert not database.index_folder.rebuilds
    ((check, file),) = checks
    check(file)
    table.save(0)
    assert database.index_folder.rebuilds == {"damaged": 1}
    assert_holds(table, ROWS[:1000])


def test_the_background_check_runs_by_itself(database):
    fill(database)
    flip(files_of(database)[0], 0)
    table = load(database)
    wait_for(lambda: (table.save(0), database.index_folder.rebuilds)[1], "the rebuild")
    assert_holds(table)


def test_damage_is_not_sealed_into_a_new_file(database, no_background):
    fill(database, ROWS[:3000])
    flip(files_of(database)[0], 0)
    assert_holds(fill(database, ROWS[3000:]))
    assert database.index_folder.rebuilds == {"damaged": 1}


def test_a_state_from_a_backup_ignores_and_deletes_the_newer_files(tmp_path, small):
    with Database(tmp_path / "state") as database:
        fill(database, ROWS[:2000])
        back_up(tmp_path / "state", tmp_path / "backup")
        fill(database, ROWS[2000:])
        newer = files_of(database)
    shutil.copy(tmp_path / "backup" / FILE_NAME, tmp_path / "state")
    with Database(tmp_path / "state") as database:
        assert (len(newer), files_of(database)) == (2, [])
        assert_holds(load(database), ROWS[:2000], absent=ROWS[2000:])
        assert database.index_folder.rebuilds == {"missing": 2}


@pytest.mark.system
@pytest.mark.parametrize("state", ["postgres"], indirect=True)
def test_machines_that_share_a_database_never_use_each_others_outdated_files(state, small, tmp_path, monkeypatch):
    def on(machine):
        (tmp_path / machine).mkdir(exist_ok=True)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / machine))
        return Database(state, exclusive=False)

    with on("a") as database:
        fill(database, ROWS[:2000])
    with on("b") as database:
        load(database).remove(lambda records: records["serial"] < 100)
        fill(database, ROWS[2000:])
    with on("a") as database:
        assert files_of(database) == []
        assert_holds(load(database), ROWS[100:], absent=ROWS[:100])
        # Another worker of this machine leaves the uncommitted files alone.
        uncommitted = files_of(database)
        on("a").close()
        assert files_of(database) == uncommitted != []
        database.rollback()
        assert files_of(database) == []
    with on("b") as database:
        folder = database.index_folder.path
        folder.rename(tmp_path / "elsewhere")
        folder.symlink_to(tmp_path / "elsewhere")
        with pytest.raises(PermissionError, match="is not a folder that this user owns"):
            load(database)


def test_a_new_field_keeps_the_files_and_another_key_or_an_earlier_clock_does_not(database):
    table = fill(database, random_rows(1000, expires=9))
    table.add(records_of(random_rows(1000, seed=2, expires=9)), 5)
    table.save(5)
    database.commit()
    wider, rows = np.dtype([*RECORD.descr, ("new", "<u2")]), random_rows(1000, expires=9)
    table = load(database, 5, wider)
    for seed in range(3, 8):
        table.add(conform(records_of(random_rows(1000, seed, expires=9)), wider), 5)
        table.save(5)
    assert_holds(table, rows, clock=5)
    database.rollback()
    assert not database.index_folder.rebuilds
    assert_holds(load(database, 4), rows, clock=4)
    assert database.index_folder.rebuilds == {"stale": 1}
    load(database, 5, key=index.BY_UNIT)
    assert database.index_folder.rebuilds == {"stale": 3}


def test_expired_files_are_deleted(database):
    table = fill(database)
    table.expire(1)
    table.save(1)
    database.commit()
    assert files_of(database) == []
