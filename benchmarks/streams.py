"""Simulates the seeded traffic of a binary model, and runs the engine over it, for the alert benchmarks.

The events are made already decoded, so that months of traffic take minutes.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.special import expit

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.checks.findings import AlertKey
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Floats, Ints
from monitor.core.times import DAY, HOUR, MINUTE, ceil, is_weekend
from monitor.engine.engine import Engine
from monitor.ingest.batch import LABEL, Batch, Events
from monitor.store.database import Database

MONDAY = 20_458 * DAY
"""2026-01-05T00:00:00Z."""
WEIGHTS = np.array([3.0, 2.0, 1.0, 0.5, 0.0])
"""The weights of the first features in the true log-odds. Any other feature has none. Accuracy is about 0.86."""
ZONE = -5 * HOUR
"""The traffic's offset from UTC, since users' days and weekends are local."""


@dataclass
class Rows:
    """The rows of one step. An incident changes them in place, before the model scores `features`."""

    ts: Ints
    features: Floats
    segment: Ints
    label: Array
    random: np.random.Generator
    muted: Array  # the model gives these a score near 0
    score: Floats = field(init=False)


Incident = Callable[[Rows], None]


@dataclass(frozen=True)
class Stream:
    """Describes a kind of healthy traffic."""

    rate: int = 2000  # rows an hour
    features: int = len(WEIGHTS)
    segments: tuple[float, ...] = ()  # the share of the traffic in each segment
    cycles: bool = False  # daily and weekly cycles in volume, features and accuracy
    wobble: bool = False  # a slow, harmless movement in accuracy
    intercept: float = -1.5
    delays: str = "prompt"  # or "by class", or "nightly"
    repeats: int = 1  # how many times each row is sent, under different ids

    def settings(self, every: str) -> ModelSettings:
        features = {f"x{at}": "numeric" for at in range(self.features)}
        segments = {"country": {"max": len(self.segments)}} if self.segments else {}
        # A short `wait` keeps few ids in memory, where labels take minutes.
        labels = {"wait": "1h", "grace": "1h"} if self.rate > 20_000 else {}
        return ModelSettings.model_validate(
            {"task": "binary", "features": features, "segments": segments, "bucket": every, "labels": labels}
        )

    def rows(self, start: int, end: int, random: np.random.Generator, phases: Floats) -> Rows:
        peak = 1.7 if self.cycles else 1
        count = random.poisson(peak * self.rate * (end - start) / HOUR / self.repeats)
        ts = np.sort(random.integers(start, end, count))
        if self.cycles:
            ts = ts[random.random(count) * peak < (1 + 0.7 * _daily(ts, 0)) * (1 - 0.4 * is_weekend(ts + ZONE))]
        features = random.standard_normal((len(ts), self.features))
        wrong = np.zeros(len(ts))
        if self.cycles:
            features += 0.5 * _daily(ts[:, None], phases[: self.features]) + 0.3 * is_weekend(ts + ZONE)[:, None]
            wrong += 0.025 * (1 + _daily(ts, 2)) + 0.03 * is_weekend(ts + ZONE)
        if self.wobble:
            wrong += 0.007 * (3 + np.sin(2 * np.pi * ts[:, None] / DAY / [2.3, 5.9, 17.1] + phases[:3]).sum(axis=1))
        label = random.random(len(ts)) < self.score(features)
        label ^= random.random(len(ts)) < wrong
        segment = random.choice(len(self.segments) or 1, len(ts), p=self.segments or None)
        columns = (column.repeat(self.repeats, axis=0) for column in (ts, features, segment, label))
        return Rows(*columns, random, np.zeros(len(ts) * self.repeats, bool))

    def score(self, features: Floats) -> Floats:
        return expit(self.intercept + features[:, : len(WEIGHTS)] @ WEIGHTS)

    def label_times(self, rows: Rows) -> Ints:
        if self.delays == "nightly":
            return ceil(rows.ts + 1, DAY) + 2 * HOUR + rows.random.integers(20 * MINUTE, size=len(rows.ts))
        mean = np.where(rows.label, 8 * HOUR, 20 * MINUTE) if self.delays == "by class" else MINUTE
        return rows.ts + rows.random.exponential(mean, len(rows.ts)).astype(np.int64)


def _daily(ts: Ints, phase: Floats | float) -> Floats:
    return np.sin(2 * np.pi * ((ts + ZONE) % DAY) / DAY + phase)


class Run:
    """Feeds one stream to an engine. The seed picks the day of the week and the hour at which the stream starts."""

    def __init__(self, stream: Stream, seed: int, every: str) -> None:
        self.stream = stream
        self.notifications: list[Notification] = []
        self._random = np.random.default_rng(seed)
        self.start = self.now = MONDAY + int(self._random.integers(7 * 24)) * HOUR
        self._phases = self._random.random(max(stream.features, 3)) * 2 * np.pi
        self._folder = tempfile.TemporaryDirectory()
        self._database = Database(Path(self._folder.name), durable=False)
        self.engine = Engine({"m": stream.settings(every)}, self._database, {"all": {}})
        self._outcomes: pa.Table | None = None

    def close(self) -> None:
        self._database.close()
        self._folder.cleanup()

    @property
    def notified(self) -> list[Alert]:
        """The newest alert of each notification that was not a resolution."""
        return [sent.alerts[-1] for sent in self.notifications if sent.is_firing]

    def steps(self, length: int, step: int, incident: Incident | None = None, hurried: bool = False) -> Iterator[Rows]:
        """Feeds `length` of traffic, and yields the rows of each step. A `hurried` step is checked only at its end."""
        for start in range(self.now, self.now + length, step):
            self.now = start + step
            if hurried and start > self.start:
                self.engine.models["m"].clock.last_check = self.now - 1
            rows = self.stream.rows(start, self.now, self._random, self._phases)
            if incident:
                incident(rows)
            rows.score = self.stream.score(np.nan_to_num(rows.features)) * np.where(rows.muted, 1e-3, 1)
            # With the wall clock at the step's start, none of its checks is on a backlog.
            self.notifications += self.engine.ingest(Batch([("m", self._events(rows))]), self.now, start).notifications
            self.engine.commit()
            yield rows

    def hurry(self, length: int, step: int = 3 * HOUR) -> None:
        """Feeds `length` of healthy traffic quickly, with one check for each step."""
        for _ in self.steps(length, step, hurried=True):
            pass

    def first_alert(self, incident: Incident, wanted: Callable[[AlertKey], bool], timeout: int) -> Alert | None:
        """Applies the incident until a `wanted` alert fires, and returns that alert, or None after `timeout`.

        Healthy traffic then follows until no alert fires, so that the next trial starts clean.
        """
        tracker, fired = self.engine.models["m"].alerts, None
        for _ in self.steps(timeout, 15 * MINUTE, incident):
            if fired := next((alert for key, alert in tracker.firing_alerts.items() if wanted(key)), None):
                break
        self.hurry(DAY)
        while tracker.firing:
            self.hurry(2 * HOUR, HOUR)
        return fired

    def _events(self, rows: Rows) -> Events:
        size = len(rows.ts)
        ids = dict(zip(("id_hi", "id_lo"), self._random.integers(2**64, size=(2, size), dtype=np.uint64), strict=True))
        names = pa.array([f"c{at}" for at in range(len(self.stream.segments) or 1)])
        predictions = ids | {
            "ts": rows.ts,
            "arrival": rows.ts,
            "lag": np.zeros(size, np.int64),
            "version": pa.repeat("v1", size),
        }
        predictions |= {"served": (rows.score >= 0.5).astype(np.int16), "segment_0": names.take(rows.segment)}
        predictions |= {"output": pa.FixedSizeListArray.from_arrays(rows.score, 1)}
        predictions |= {f"feature_{at}": np.ascontiguousarray(column) for at, column in enumerate(rows.features.T)}
        known = self.stream.label_times(rows)
        fields = ids | {
            "ts": known,
            "arrival": known,
            "lag": np.zeros(len(known), np.int64),
            "field_id": np.full(size, LABEL, np.uint64),
            "value": rows.label * 1.0,
        }
        fields |= {"event_id": np.zeros(size, np.uint64), "first": np.ones(size, bool), "inline": np.zeros(size, bool)}
        outcomes = pa.concat_tables([*filter(None, [self._outcomes]), pa.table(fields)]).combine_chunks()
        due = outcomes["ts"].to_numpy() < self.now
        self._outcomes = outcomes.filter(~due)
        return Events(pa.table(predictions), outcomes.filter(due))
