"""Simulates a binary model whose labels take weeks, and feeds it to the engine a day at a time.

Within each class the log-odds of the scores are normal. A healthy model has a recall of 0.80 and a precision of 0.51.
Delays are log-normal. The events are made already decoded, so that a simulated month takes about a second.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import expit, ndtri

from benchmarks.traffic import MONDAY
from monitor.config.model import ModelSettings
from monitor.core.arrays import Bools, Floats, Ints
from monitor.core.times import DAY, WEEK
from monitor.engine.engine import Engine
from monitor.ingest.batch import LABEL, Batch, Events
from monitor.store.database import Database

WAIT = 60 * DAY
DELAY_SIGMA = 0.7
STALL_EVERY, STALL = 25 * DAY, 2 * DAY
SPEED_LASTS = 40 * DAY
OTHER_CHECKS = ["MetricDrop", "MetricDecay", "EstimatedDrop", "PredictionDrift", "LabelDrift", "LabelCoverageDrop"]
"""These are off, since they take most of the time and EarlyDrop does not depend on them."""


def in_weekly_batches(times: Ints) -> Ints:
    return (times - MONDAY) // WEEK * WEEK + MONDAY + WEEK + DAY // 4


def not_at_weekends(times: Ints) -> Ints:
    return np.where((times - MONDAY) % WEEK >= 5 * DAY, in_weekly_batches(times), times)


def with_stalls(times: Ints) -> Ints:
    return np.where(times % STALL_EVERY < STALL, times // STALL_EVERY * STALL_EVERY + STALL, times)


@dataclass(frozen=True)
class Job:
    """A model and the way its labels come."""

    per_day: int = 5000
    positive: float = 0.05
    median_days: tuple[float, float] = (18, 18)  # of the delay, for the lowest scores and for the highest
    delivery: Callable[[Ints], Ints] | None = None  # when a label is delivered, given when it happened
    weekend_traffic: float = 1
    speeds: tuple[float, ...] = (1,)  # the delays are multiplied by each in turn, for SPEED_LASTS
    prevalences: tuple[float, ...] = (1,)  # likewise for the share of positives
    labelled: float | None = None  # the share of both classes that is reported. By default, all positives are
    labelled_if_unsure: float | None = None  # that share for scores from 0.1 to 0.9, if it differs
    hold_out: float | None = None  # if given, flagged cases are blocked, apart from this share
    marks_blocked: bool = True  # whether `possible_where` says which

    @property
    def settings(self) -> dict[str, Any]:
        labels: dict[str, Any] = {"wait": "60d", "absent": "unknown" if self.labelled else "negative"}
        if self.hold_out is not None and self.marks_blocked:
            labels["possible_where"] = {"action": "allow"}
        periods = {"bucket": "1d", "check_every": "12h", "windows": ["1d"]}
        return {"task": "binary", "labels": labels, "checks": {"disable": OTHER_CHECKS}, **periods}


@dataclass(frozen=True)
class Quality:
    recall: float = 0.8
    false_positive_rate: float = 0.04
    version: str = "v1"


class Truth(NamedTuple):
    """One day's predictions, with the labels that they will have had within `wait`."""

    score: Floats
    label: Bools
    is_counted: Bools  # whether the final metrics include the prediction


@dataclass
class Run:
    """One seeded run. The seed also picks the weekday of the start."""

    job: Job
    seed: int
    settings: dict[str, Any] = field(default_factory=dict)

    def __enter__(self) -> "Run":
        self._random = np.random.default_rng(self.seed)
        self.start = self.now = MONDAY + int(self._random.integers(7)) * DAY
        self.days: list[Truth] = []
        self._folder = tempfile.TemporaryDirectory()
        self._database = Database(Path(self._folder.name), durable=False, throwaway=True)
        settings = ModelSettings.model_validate(self.job.settings | self.settings | {"rows": "off"})
        self.engine = Engine({"m": settings}, self._database)
        self._outcomes: pa.Table | None = None
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()
        self._folder.cleanup()

    def serve(self, days: int, quality: Quality) -> Iterator[int]:
        """Feeds some days of traffic, and yields the time after each."""
        for _ in range(days):
            events = self._events(quality)
            self.now += DAY
            self.engine.ingest(Batch([("m", events)]), self.now, self.now - DAY)
            self.engine.commit()
            yield self.now

    def _events(self, quality: Quality) -> Events:
        job, random, phase = self.job, self._random, (self.now - self.start) // SPEED_LASTS
        is_weekend = (self.now - MONDAY) % WEEK >= 5 * DAY
        size = random.poisson(job.per_day * (job.weekend_traffic if is_weekend else 1))
        ts = self.now + np.sort(random.integers(DAY, size=size))
        label = random.random(size) < job.positive * job.prevalences[phase % len(job.prevalences)]
        margin = random.normal(size=size) + ndtri(np.where(label, quality.recall, quality.false_positive_rate))
        score = expit(2 * margin)
        median = np.interp(score, (0, 1), job.median_days) * job.speeds[phase % len(job.speeds)] * DAY
        happened = ts + (median * np.exp(DELAY_SIGMA * random.normal(size=size))).astype(np.int64)
        is_blocked = (margin >= 0) & (job.hold_out is not None) & (random.random(size) >= (job.hold_out or 0))
        chance = np.where(np.abs(score - 0.5) < 0.4, job.labelled_if_unsure or job.labelled or 0, job.labelled or 0)
        is_in_time = happened <= ts + WAIT
        is_reported = (random.random(size) < chance if job.labelled else label) & is_in_time
        # Labels that depend on the score are corrected for that, so they stand for all predictions.
        is_counted = (is_in_time if job.labelled_if_unsure else is_reported) | (job.labelled is None)
        self.days.append(Truth(score, label & is_in_time, is_counted))

        ids = dict(zip(("id_hi", "id_lo"), random.integers(2**64, size=(2, size), dtype=np.uint64), strict=True))
        predictions = ids | {
            "ts": ts,
            "arrival": ts,
            "lag": np.zeros(size, np.int64),
            "version": pa.repeat(quality.version, size),
            "unit": np.zeros(size, np.uint64),
            "served": (margin >= 0).astype(np.int16),
            "output": pa.FixedSizeListArray.from_arrays(score, 1),
        }
        if "possible_where" in job.settings["labels"]:
            predictions["unlabellable"] = is_blocked
        fields = ids | {
            "ts": happened,
            "arrival": job.delivery(happened) if job.delivery else happened,
            "lag": np.zeros(size, np.int64),
            "field_id": np.full(size, LABEL, np.uint64),
            "value": label * 1.0,
            "event_id": np.zeros(size, np.uint64),
            "first": np.ones(size, bool),
            "inline": np.zeros(size, bool),
        }
        new = pa.table(fields).filter(is_reported & ~is_blocked)
        outcomes = pa.concat_tables([*filter(None, [self._outcomes]), new]).combine_chunks()
        due = outcomes["arrival"].to_numpy() < self.now + DAY
        self._outcomes = outcomes.filter(~due)
        return Events(pa.table(predictions), outcomes.filter(due).sort_by("arrival") if due.any() else None)
