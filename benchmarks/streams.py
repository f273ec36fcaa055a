"""Runs the engine over simulated traffic, as a daemon that is never behind, for the alert benchmark.

The events are made already decoded, so that months of traffic take seconds. To save more time, a run sets
`check_every` to suit what it is doing, and a trial starts from a copy of the state, which needs no healing afterwards.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from copy import copy, deepcopy
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.traffic import CATEGORY_COUNTS, MONDAY, Incident, Rows, Stream
from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.checks.findings import AlertKey
from monitor.config.base import period
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, HOUR, MINUTE, format_duration
from monitor.engine.engine import Engine
from monitor.ingest.batch import LABEL, Batch, Events
from monitor.store import sqlite
from monitor.store.database import Database

MAX_STEP_ROWS = 100_000
TRIAL_PACE = ((2 * HOUR, 0), (12 * HOUR, 15 * MINUTE), (7 * DAY, HOUR))
"""Up to each age of an incident, the time between its checks. That time is always at least a bucket."""
_CATEGORIES = pa.array([f"v{at}" for at in range(max(CATEGORY_COUNTS))])


class Run:
    """Feeds one stream to an engine with buckets of `every`. The seed picks the weekday and the hour of the start."""

    def __init__(self, stream: Stream, seed: int, every: str) -> None:
        self.stream = stream
        self.notifications: list[Notification] = []
        """What a receiver with no `match` was sent."""
        self._bucket = period(every)
        self._random = np.random.default_rng(seed)
        self.start = self.now = MONDAY + int(self._random.integers(7 * 24)) * HOUR
        self._phases = self._random.random(stream.features) * 2 * np.pi
        self._outcomes: pa.Table | None = None  # those that have not happened yet
        self._open(tempfile.TemporaryDirectory(), self._bucket)

    def close(self) -> None:
        self._database.close()
        self._folder.cleanup()

    def copy(self) -> "Run":
        """Returns a run that starts from this one's state, as a restarted daemon would. It checks every bucket."""
        twin, folder = copy(self), tempfile.TemporaryDirectory()
        sqlite.copy(self._database.folder, Path(folder.name))
        twin.notifications, twin._random = [], deepcopy(self._random)
        twin._open(folder, self._bucket)
        return twin

    def steps(self, length: int, check_every: int, step: int = DAY, incident: Incident | None = None) -> Iterator[Rows]:
        """Feeds `length` of traffic, and yields the rows of each step. Heavy traffic takes shorter steps."""
        if max(check_every, self._bucket) != self._check_every:
            self._load_engine(max(check_every, self._bucket))
        step, end = min(step, max(MAX_STEP_ROWS // self.stream.rate, 1) * HOUR), self.now + length
        for start in range(self.now, end, step):
            self.now = min(start + step, end)
            rows = self.stream.rows(start, self.now, self._random, self._phases)
            if incident:
                incident(rows)
            rows.output = self.stream.output(rows.ts, rows.features) * np.where(rows.muted, 1e-3, 1)[:, None]
            # With the wall clock at the step's start, none of its checks is on a backlog.
            self.notifications += self.engine.ingest(Batch([("m", self._events(rows))]), self.now, start).notifications
            self.engine.commit()
            yield rows

    def hurry(self, length: int, check_every: int = HOUR) -> None:
        """Feeds `length` of healthy traffic."""
        for _ in self.steps(length, check_every):
            pass

    def trial(self, incident: Incident, timeout: int) -> Iterator["Run"]:
        """Applies an incident to a copy of this run, at `TRIAL_PACE`. Yields the copy every few checks."""
        with closing(self.copy()) as twin:
            for age, check_every in TRIAL_PACE:
                if (length := self.now + min(age, timeout) - twin.now) > 0:
                    for _ in twin.steps(length, check_every, max(4 * check_every, 10 * MINUTE), incident):
                        yield twin

    def first_alert(self, incident: Incident, wanted: Callable[[AlertKey], bool], timeout: int) -> Alert | None:
        """Returns the first `wanted` alert that starts in a trial of the incident, or None after `timeout`."""
        with closing(self.trial(incident, timeout)) as trial:
            for twin in trial:
                if found := [alert for alert in twin.engine.alerts if alert.started > self.now and wanted(alert.key)]:
                    return found[0]
        return None

    def _open(self, folder: tempfile.TemporaryDirectory[str], check_every: int) -> None:
        self._folder, self._database = folder, Database(Path(folder.name))
        self._load_engine(check_every)

    def _load_engine(self, check_every: int) -> None:
        periods = {"bucket": format_duration(self._bucket), "check_every": format_duration(check_every)}
        settings = ModelSettings.model_validate(self.stream.settings | periods | {"rows": "off"})
        self.engine, self._check_every = Engine({"m": settings}, self._database, {"all": {}}), check_every

    def _events(self, rows: Rows) -> Events:
        size = len(rows.ts)
        ids = dict(zip(("id_hi", "id_lo"), self._random.integers(2**64, size=(2, size), dtype=np.uint64), strict=True))
        names = pa.array([f"c{at}" for at in range(len(self.stream.segments) or 1)])
        features = [*map(np.ascontiguousarray, rows.features.T), *map(_CATEGORIES.take, rows.categories.T.copy())]
        predictions = ids | {
            "ts": rows.ts,
            "arrival": rows.ts,
            "lag": np.zeros(size, np.int64),
            "version": pa.repeat("v1", size),
            "unit": np.zeros(size, np.uint64),
            "served": self.stream.served(rows.output).astype(np.int16),
            "segment_0": names.take(rows.segment),
            "output": pa.FixedSizeListArray.from_arrays(rows.output.ravel(), rows.output.shape[1]),
        }
        predictions |= {f"feature_{at}": column for at, column in enumerate(features)}
        known = self.stream.label_times(rows)
        fields = ids | {
            "ts": known,
            "arrival": known,
            "lag": np.zeros(size, np.int64),
            "field_id": np.full(size, LABEL, np.uint64),
            "value": rows.label * 1.0,
        }
        fields |= {"event_id": np.zeros(size, np.uint64), "first": np.ones(size, bool), "inline": np.zeros(size, bool)}
        outcomes = pa.concat_tables([*filter(None, [self._outcomes]), pa.table(fields)]).combine_chunks()
        due = outcomes["ts"].to_numpy() < self.now
        self._outcomes = outcomes.filter(~due)
        return Events(pa.table(predictions), outcomes.filter(due))
