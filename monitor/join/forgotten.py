"""Remembers, for each version, the periods of time whose ids the join has forgotten.

The join cannot tell whether a prediction in a forgotten period is a duplicate, so it leaves the prediction out as late.
For example, with `wait: 7d` and `grace: 1d`, the predictions of 1 March count once, even if the topic is produced again
on 20 March.
"""

from functools import partial

import numpy as np

from monitor.core.arrays import Array, Bools, conform, run_starts, stack
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.join.run_files import Summariser
from monitor.join.scope import Scope
from monitor.store.database import Database
from monitor.store.journal import Journal

JOURNAL_KIND = "forgotten"
PERIOD = np.dtype([("version_hash", "<u4"), ("first", "<i8"), ("last", "<i8"), ("expires", "<i8")])
"""The timestamps of a version's first and last prediction in a period, inclusive, and when its first id expires."""
PERIOD_SUMMARY = np.dtype([*PERIOD.descr, ("count", "<i8")])
"""A period whose predictions all expire together, with their number."""
MAX_PERIODS = 20_000
"""Beyond this number, the closest periods are merged. If that is not enough, the oldest are dropped."""
SUMMARY_BATCH_SIZE = 50_000
"""Each remembered prediction is a period of its own, until this many have gathered and are summarised by bucket."""


class ForgottenPeriods:
    """The forgotten periods of one model. A period is forgotten as soon as the first of its ids expires."""

    def __init__(self, database: Database, model: str, bucket: int) -> None:
        self._bucket = bucket
        self._journal = Journal(database, model, JOURNAL_KIND, PERIOD)
        self._forgotten = stack([np.empty(0, PERIOD), *self._journal.read()])
        self._latest = int(self._forgotten["last"].max(initial=MIN_TIME))
        self._unmerged: list[Array] = []  # forgotten too, but merged only when they are next searched or saved
        self._unsaved = False
        # The periods whose ids are still remembered. They are not stored, since a start gets them from the index.
        self._remembered = [np.empty(0, PERIOD)]
        self._unsummarised = 0
        self._next_expiry = MAX_TIME

    def remember(self, predictions: Array) -> None:
        """Notes the times of accepted predictions, which will be forgotten when they expire."""
        if len(predictions):
            self._remember(_as_periods(predictions))

    def remember_summary(self, summary: Array) -> None:
        """Does what `remember` does, for the predictions of a summary from `summarise_periods`."""
        self._remember(summary[list(PERIOD.names or ())].astype(PERIOD))

    def _remember(self, periods: Array) -> None:
        self._remembered.append(periods)
        self._next_expiry = min(self._next_expiry, int(periods["expires"].min()))
        self._unsummarised += len(periods)
        if self._unsummarised >= max(SUMMARY_BATCH_SIZE, len(self._remembered[0])):
            self._remembered, self._unsummarised = [self._by_bucket(stack(self._remembered))], 0

    def advance(self, clock: int) -> None:
        """Forgets the periods that have an id which expires at or before `clock`."""
        if clock < self._next_expiry:
            return
        periods = stack(self._remembered)
        expired = periods["expires"] <= clock
        self._remembered = [periods.compress(~expired)]
        self._next_expiry = int(self._remembered[0]["expires"].min(initial=MAX_TIME))
        self._unmerged.append(periods.compress(expired))
        self._latest, self._unsaved = max(self._latest, int(self._unmerged[-1]["last"].max())), True

    def covers(self, predictions: Array) -> Bools:
        """Marks each prediction whose timestamp lies in a forgotten period of its version."""
        covered = np.zeros(len(predictions), bool)
        old = np.flatnonzero(predictions["ts"] <= self._latest)
        if not len(old):
            return covered
        self._merge_forgotten()
        versions = predictions["version_hash"][old]
        for version in np.intersect1d(versions, self._forgotten["version_hash"]).tolist():
            rows, periods = (
                old[versions == version],
                self._forgotten.compress(self._forgotten["version_hash"] == version),
            )
            times = predictions["ts"][rows]
            before = periods["first"].searchsorted(times, side="right") - 1
            covered[rows] = (before >= 0) & (times <= periods["last"][before])
        return covered

    def overlaps(self, scope: Scope) -> bool:
        """Says whether some ids of a scope may have expired."""
        return bool(self._touched_by(scope).any())

    def reopen(self, scope: Scope) -> None:
        """Cuts a scope out of the periods, after its predictions were removed. They then count if they come again."""
        is_touched = self._touched_by(scope)
        before, after = self._forgotten.compress(is_touched), self._forgotten.compress(is_touched)
        before["last"], after["first"] = scope.start - 1, scope.end
        periods = stack([self._forgotten.compress(~is_touched), before, after])
        periods = periods.compress(periods["first"] <= periods["last"])
        self._forgotten, self._unsaved = periods.take(np.lexsort((periods["first"], periods["version_hash"]))), True

    def _touched_by(self, scope: Scope) -> Bools:
        self._merge_forgotten()
        periods = self._forgotten
        touched: Bools = (periods["first"] < scope.end) & (periods["last"] >= scope.start)
        return touched if scope.version is None else touched & (periods["version_hash"] == scope.version_hash)

    def save(self) -> None:
        if self._unsaved:
            self._merge_forgotten()
            self._journal.clear()
            self._journal.append(self._forgotten)
            self._journal.save(MIN_TIME)
            self._unsaved = False

    def _merge_forgotten(self) -> None:
        if self._unmerged:
            self._forgotten, self._unmerged = self._merged(stack([self._forgotten, *self._unmerged])), []

    def _by_bucket(self, periods: Array) -> Array:
        """Merges the periods of each version that begin in the same bucket."""
        # The hash is mixed in above the bucket's number, so that one sort brings equal (version, bucket) pairs
        # together.
        key = periods["first"] // self._bucket ^ periods["version_hash"].astype(np.int64) << 31
        periods = periods.take(np.argsort(key, kind="stable"))
        return _merge_runs(periods, run_starts(periods["version_hash"], periods["first"] // self._bucket))

    def _merged(self, periods: Array) -> Array:
        """Sorts the periods by version and time, and merges those that are at most a bucket apart."""
        periods = periods.take(np.lexsort((periods["first"], periods["version_hash"])))
        periods["expires"] = MAX_TIME
        starts = np.flatnonzero(run_starts(periods["version_hash"]))
        reached = np.concatenate([np.maximum.accumulate(part) for part in np.split(periods["last"], starts[1:])])
        gaps = periods["first"] - np.roll(reached, 1)
        gaps[starts] = MAX_TIME
        max_gap = self._bucket
        if len(gaps) > MAX_PERIODS:
            max_gap = max(max_gap, min(int(np.sort(gaps)[-MAX_PERIODS - 1]), MAX_TIME - 1))
        periods = _merge_runs(periods, gaps > max_gap)
        return periods.take(np.sort(np.argsort(periods["last"])[-MAX_PERIODS:]))


def period_summariser(bucket: int) -> Summariser:
    return Summariser(f"periods of {bucket}", partial(summarise_periods, bucket=bucket))


def summarise_periods(predictions: Array, bucket: int) -> Array:
    """Returns a PERIOD_SUMMARY for each expiry time, version and bucket of the predictions, in order of expiry."""
    periods = _as_periods(predictions)
    columns = [periods["first"] // bucket, periods["version_hash"], periods["expires"]]
    # Neighbours mostly belong together, and merging those first leaves little to sort.
    begins = run_starts(*columns)
    counts = np.diff(np.flatnonzero(begins), append=len(begins))
    periods, columns = _merge_runs(periods, begins), [column[begins] for column in columns]
    order = np.lexsort(columns)
    begins = run_starts(*(column[order] for column in columns))
    summary = conform(_merge_runs(periods.take(order), begins), PERIOD_SUMMARY)
    summary["count"] = np.add.reduceat(counts[order], np.flatnonzero(begins))
    return summary


def _as_periods(predictions: Array) -> Array:
    periods = np.empty(len(predictions), PERIOD)
    periods["version_hash"], periods["expires"] = predictions["version_hash"], predictions["expires"]
    periods["first"] = periods["last"] = predictions["ts"]
    return periods


def _merge_runs(periods: Array, begins: Bools) -> Array:
    """Returns one period for each run of neighbours. `begins` marks the first period of each run."""
    starts = np.flatnonzero(begins)
    merged = periods.take(starts)
    for name, extreme in {"first": np.minimum, "last": np.maximum, "expires": np.minimum}.items():
        merged[name] = extreme.reduceat(periods[name], starts)
    return merged
