"""Tests that a read and a sliding sum equal a plain sum, across compaction, resolutions, retention and restarts."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import SecretStr

from monitor.aggregates.deltas import CellDeltas, combine
from monitor.aggregates.keys import FIRST_SEGMENT_KEY
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME, MINUTE
from monitor.store.buckets import BucketStore
from monitor.store.database import Database
from monitor.store.state import StateStore
from monitor.windows import buckets
from monitor.windows.buckets import Buckets, RetentionState
from tests.driver import START

BUCKET, NEEDED, RETENTION = 20 * MINUTE, 30 * HOUR, 4 * DAY
KEYS = [1, 2, 1 | FIRST_SEGMENT_KEY]
WINDOWS = [(2 * HOUR, 0), (26 * HOUR, 0), (3 * HOUR, 2 * HOUR)]
"""The length of each window, and how long ago it ends."""

ages = st.integers(-2, 12) | st.integers(0, 400)
steps = st.tuples(
    st.lists(st.tuples(ages, st.sampled_from(KEYS), st.integers(1, 9)), max_size=6),
    st.booleans(),
    st.sampled_from([0, 0, 1, 1, 2, 5, 20, 80]),
    st.sampled_from([False, False, False, True]),
)


class Stored:
    """Buckets, and as their oracle a plain list of the rows that they hold."""

    def __init__(self, database):
        self._database, self._rows = database, []
        self.open()

    def open(self):
        self._documents = StateStore(self._database, "m")
        self._retention = self._documents.load("kept", RetentionState())
        self.buckets = Buckets(BucketStore(self._database, "m"), self._retention, BUCKET)

    def save(self):
        self.buckets.save()
        self._documents.save({"kept": self._retention})
        self._database.commit()

    def add(self, rows, retract):
        taken = [self._rows.pop(0)] if retract and self._rows else []
        self._rows += rows
        signed = [(*row, 1) for row in rows] + [(*row, -1) for row in taken]
        starts, keys, amounts, signs = np.array(signed, np.int64).reshape(-1, 4).T
        self.buckets.add(
            combine([CellDeltas(starts, keys, np.array([signs, signs * amounts, 0 * keys, 0 * keys], float))])
        )

    def expected(self, start, end, segments):
        counts, amounts = Counter(), Counter()
        for at, key, amount in self._rows:
            if start <= at < end and (segments or key < FIRST_SEGMENT_KEY):
                counts[key] += 1
                amounts[key] += amount
        return {key: [counts[key], amounts[key], 0, 0] for key in counts}


def as_dict(cells):
    return dict(zip(cells.keys.tolist(), cells.sums.T.tolist(), strict=True))


HISTORIES = {"history": st.lists(steps, min_size=10, max_size=30), "fold_at": st.sampled_from([1, 3, 200])}


@settings(max_examples=60)
@given(**HISTORIES)
def test_a_sliding_sum_and_a_read_equal_a_plain_sum(history, fold_at):
    with TemporaryDirectory() as folder:
        check_history(Path(folder), history, fold_at)


@settings(max_examples=8)
@given(**HISTORIES)
def test_the_sums_are_the_same_in_postgres(postgres, history, fold_at):
    check_history(SecretStr(postgres.database()), history, fold_at)


def check_history(state, history, fold_at):
    with Database(state) as database, pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "COMPACT_AT_BLOCKS", fold_at)
        patch.setattr(buckets, "HISTORY_STEPS", 6)
        patch.setattr("monitor.store.buckets.MAX_PARTS", 3)
        stored, now = Stored(database), START
        for rows, retract, pause, restart in history:
            stored.add([(now - age * BUCKET, key, amount) for age, key, amount in rows], retract)
            now += pause * BUCKET
            stored.buckets.expire(now, NEEDED, RETENTION)
            stored.save()
            if restart:
                stored.open()

            ranges = [(now - lag - length, now - lag) for length, lag in WINDOWS] + [(MIN_TIME, MAX_TIME)]
            for name, (start, end) in enumerate(ranges):
                for segments in (False, True):
                    expected = stored.expected(start, end, segments)
                    assert as_dict(stored.buckets.sliding_sum(name, start, end, segments)) == expected
                    assert as_dict(stored.buckets.read(start, end, segments)) == expected
            for start in range((now - RETENTION) // DAY * DAY, now, DAY):
                assert as_dict(stored.buckets.read(start, start + DAY)) == stored.expected(start, start + DAY, False)


def test_old_time_grows_coarser_and_then_goes_but_the_total_stays(state, monkeypatch):
    monkeypatch.setattr(buckets, "COMPACT_AT_BLOCKS", 1)
    monkeypatch.setattr(buckets, "HISTORY_STEPS", 24)
    with Database(state) as database:
        stored, resolutions = Stored(database), []
        stored.add([(START, 1, 5)], False)
        for age in (NEEDED, 2 * DAY, RETENTION, RETENTION + DAY):
            stored.buckets.expire(START + age, NEEDED, RETENTION)
            stored.add([(START + age, 2, 1)], False)
            resolutions.append(stored.buckets.resolution_at(START))

        assert resolutions == [BUCKET, HOUR, DAY, None]
        assert as_dict(stored.buckets.read(START, START + DAY)) == {}
        assert not any(
            BucketStore(database, "m").read(resolution, START, START + DAY, True) for resolution in (BUCKET, HOUR, DAY)
        )
        assert as_dict(stored.buckets.read(MIN_TIME, MAX_TIME))[1] == [1, 5, 0, 0]
