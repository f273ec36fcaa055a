"""The periods for which the join has forgotten ids, by version.

A prediction of such a period cannot be told from a repeat, so it is left out. For example, with `wait: 7d` and
`grace: 1d`, the predictions of 1 March count once, even if the topic is produced again on 20 March.
"""

import numpy as np

from monitor.core.arrays import Array, Bools, run_starts, stack
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.store.database import Database
from monitor.store.journal import Journal

JOURNAL_KIND = "forgotten"
PERIOD = np.dtype([("scorer", "<u4"), ("first", "<i8"), ("last", "<i8"), ("expires", "<i8")])
"""The times of a version's first and last prediction in a period, both inclusive, and when the first id expires."""
MAX_PERIODS = 20_000
"""Beyond this number, the closest periods are merged. If that is not enough, the oldest are dropped."""
SUMMARY_BATCH_SIZE = 50_000


class ForgottenPeriods:
    def __init__(self, database: Database, model: str, bucket: int) -> None:
        self._bucket = bucket
        self._journal = Journal(database, model, JOURNAL_KIND, PERIOD)
        self._forgotten = stack([np.empty(0, PERIOD), *self._journal.read()])
        self._latest = int(self._forgotten["last"].max(initial=MIN_TIME))
        self._unsaved = False
        # The periods whose ids are still remembered. They are not stored, since the ids give them again at a start.
        self._remembered = [np.empty(0, PERIOD)]
        self._unsummarised = 0
        self._next_expiry = MAX_TIME

    def remember(self, predictions: Array) -> None:
        if not len(predictions):
            return
        periods = np.empty(len(predictions), PERIOD)
        periods["scorer"], periods["expires"] = predictions["scorer"], predictions["expires"]
        periods["first"] = periods["last"] = predictions["ts"]
        self._remembered.append(periods)
        self._next_expiry = min(self._next_expiry, int(predictions["expires"].min()))
        self._unsummarised += len(periods)
        if self._unsummarised >= max(SUMMARY_BATCH_SIZE, len(self._remembered[0])):
            self._remembered, self._unsummarised = [self._by_bucket(stack(self._remembered))], 0

    def advance(self, clock: int) -> None:
        if clock < self._next_expiry:
            return
        periods = stack(self._remembered)
        expired = periods["expires"] <= clock
        self._remembered = [periods.compress(~expired)]
        self._next_expiry = int(self._remembered[0]["expires"].min(initial=MAX_TIME))
        self._forgotten = self._merged(stack([self._forgotten, periods.compress(expired)]))
        self._latest, self._unsaved = int(self._forgotten["last"].max()), True

    def covers(self, predictions: Array) -> Bools:
        covered = np.zeros(len(predictions), bool)
        old = np.flatnonzero(predictions["ts"] <= self._latest)
        scorers = predictions["scorer"][old]
        for scorer in np.intersect1d(scorers, self._forgotten["scorer"]).tolist() if len(old) else ():
            rows, periods = old[scorers == scorer], self._forgotten.compress(self._forgotten["scorer"] == scorer)
            times = predictions["ts"][rows]
            before = periods["first"].searchsorted(times, side="right") - 1
            covered[rows] = (before >= 0) & (times <= periods["last"][before])
        return covered

    def save(self) -> None:
        if self._unsaved:
            self._journal.clear()
            self._journal.append(self._forgotten)
            self._journal.save(MIN_TIME)
            self._unsaved = False

    def _by_bucket(self, periods: Array) -> Array:
        key = periods["first"] // self._bucket ^ periods["scorer"].astype(np.int64) << 31
        periods = periods.take(np.argsort(key, kind="stable"))
        return _joined(periods, run_starts(periods["scorer"], periods["first"] // self._bucket))

    def _merged(self, periods: Array) -> Array:
        """Sorts the periods by version and time, and merges those that are at most a bucket apart."""
        periods = periods.take(np.lexsort((periods["first"], periods["scorer"])))
        periods["expires"] = MAX_TIME
        starts = np.flatnonzero(run_starts(periods["scorer"]))
        reached = np.concatenate([np.maximum.accumulate(part) for part in np.split(periods["last"], starts[1:])])
        gaps = periods["first"] - np.roll(reached, 1)
        gaps[starts] = MAX_TIME
        widest_merged = self._bucket
        if len(gaps) > MAX_PERIODS:
            widest_merged = max(widest_merged, min(int(np.sort(gaps)[-MAX_PERIODS - 1]), MAX_TIME - 1))
        periods = _joined(periods, gaps > widest_merged)
        return periods.take(np.sort(np.argsort(periods["last"])[-MAX_PERIODS:]))


def _joined(periods: Array, begins: Bools) -> Array:
    """One period for each run of periods that begins where `begins` is set."""
    starts = np.flatnonzero(begins)
    joined = periods.take(starts)
    for name, extreme in {"first": np.minimum, "last": np.maximum, "expires": np.minimum}.items():
        joined[name] = extreme.reduceat(periods[name], starts)
    return joined
