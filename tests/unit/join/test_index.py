"""Tests the index against a dictionary, through merges, spills and expiry."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitor.join import index
from monitor.join.index import Index, Keys

RECORD = np.dtype([("id_hi", "<u8"), ("id_lo", "<u8"), ("expires", "<i8"), ("serial", "<i8")])

# Few values of each half, so that ids often share the 64 bits that runs are sorted by.
keys = st.tuples(st.sampled_from([0, 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1]), st.sampled_from([0, 5, 2**64 - 1]))
steps = st.tuples(st.lists(st.tuples(keys, st.integers(0, 8)), max_size=12), st.integers(0, 3), st.lists(keys))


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


@pytest.mark.parametrize(("spill", "seal"), [(1 << 20, 1 << 20), (64, 1 << 20), (64, 256)])
@given(history=st.lists(steps, max_size=12))
def test_the_index_equals_a_dictionary(tmp_path_factory, spill, seal, history):
    table, stored, clock, serial = Index(RECORD, tmp_path_factory.getbasetemp()), {}, 0, 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "SPILL_BYTES", spill)
        patch.setattr(index, "SEAL_BYTES", seal)
        for added, pause, wanted in history:
            rows = [(key, clock + life, serial + at) for at, (key, life) in enumerate(added)]
            table.add(records_of(rows), clock)
            for key, expires, number in rows:
                stored.setdefault(key, []).append((expires, number))
            serial, clock = serial + len(rows), clock + pause
            table.expire(clock)

            alive = [(key, number) for key in set(wanted) for expires, number in stored.get(key, ()) if expires > clock]
            assert found_in(table, wanted, clock) == sorted(alive)


def test_many_random_ids_are_all_found_and_spilled_runs_leave_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "SPILL_BYTES", 1 << 16)
    halves = np.random.default_rng(0).integers(0, 2**64, (30_000, 2), np.uint64).tolist()
    rows = [(tuple(key), 1, serial) for serial, key in enumerate(halves)]
    table = Index(RECORD, tmp_path)
    for at in range(0, 20_000, 500):
        table.add(records_of(rows[at : at + 500]), 0)

    assert found_in(table, [key for key, _, _ in rows], 0) == sorted((key, serial) for key, _, serial in rows[:20_000])
    assert list(tmp_path.iterdir()) == []
