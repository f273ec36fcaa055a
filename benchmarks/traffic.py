"""Describes kinds of healthy traffic, and draws their seeded rows, for the alert benchmark.

A model's output is a fixed function of its features, and each label is drawn from that output. *Noise* then spoils a
share of the labels, which is how cycles, wobble and seasons move the metrics.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from monitor.core.arrays import Array, Floats, Ints
from monitor.core.times import DAY, HOUR, MINUTE, ceil, is_weekend
from monitor.tasks.base import NO_CLASS

MONDAY = 20_458 * DAY
"""2026-01-05T00:00:00Z."""
ZONE = -5 * HOUR
"""The traffic's offset from UTC, since users' days and weekends are local."""
WEIGHTS = np.array([3.0, 2.0, 1.0, 0.5, 0.0])
"""The weights of the first features in the true log-odds. Any other feature has none. Accuracy is about 0.86."""
CLASS_WEIGHTS = np.array([np.roll(WEIGHTS, at) for at in range(len(WEIGHTS))])
"""The same for each class of a multiclass model."""
RELATIVE_ERROR, ERROR_PER_NOISE = 0.2, 1.0
"""A regression label is off by this standard deviation on the log scale, and by more in proportion to the noise."""
WOBBLE_DAYS, SEASON_DAYS, DOUBLING_DAYS = (2.3, 5.9, 17.1), 180, 60
CATEGORY_COUNTS = (5, 1000)
"""How many values each categorical feature has. Their shares follow Zipf's law."""


def zipf_shares(count: int) -> Floats:
    weights = 1 / np.arange(1, count + 1)
    return weights / weights.sum()


@dataclass
class Rows:
    """The rows of one step. An incident changes them in place, before the model scores `features`."""

    ts: Ints
    features: Floats
    categories: Ints  # a column for each categorical feature
    segment: Ints
    label: Array
    random: np.random.Generator
    muted: Array  # a binary model gives these a score near 0
    output: Floats = field(init=False)  # one column, or one for each class


Incident = Callable[[Rows], None]


@dataclass(frozen=True)
class Stream:
    """Describes a kind of healthy traffic."""

    rate: int = 2000  # rows an hour
    task: str = "binary"  # or "multiclass", or "regression"
    features: int = len(WEIGHTS)
    categorical: bool = False  # has the features of CATEGORY_COUNTS too
    segments: tuple[float, ...] = ()  # the share of the traffic in each segment
    cycles: bool = False  # daily and weekly cycles in volume, features and accuracy
    wobble: bool = False  # accuracy moves by up to 1.5 points either way, in cycles of WOBBLE_DAYS
    season: bool = False  # accuracy moves by 3 points either way, in a cycle of SEASON_DAYS
    growth: bool = False  # a regressor's labels, predictions and last feature double every DOUBLING_DAYS
    intercept: float = -1.5
    delays: str = "prompt"  # or "by class", or "nightly"
    repeats: int = 1  # how many times each row is sent, under different ids

    @property
    def settings(self) -> dict[str, Any]:
        """The model's section of the configuration."""
        features = {f"x{at}": "numeric" for at in range(self.features)}
        features |= {f"k{at}": "categorical" for at in range(len(self._category_counts))}
        settings: dict[str, Any] = {"task": self.task, "features": features}
        if self.segments:
            settings["segments"] = {"country": {"max": len(self.segments)}}
        if self.task == "multiclass":
            settings["classes"] = [f"class{at}" for at in range(len(CLASS_WEIGHTS))]
        if self.delays == "prompt":
            # A short `wait` keeps few ids, which makes a state quick to copy. One that is too short slows the join.
            wait = "1h" if self.rate > 20_000 else "1d"
            settings["labels"] = {"wait": wait, "grace": wait}
        return settings

    def rows(self, start: int, end: int, random: np.random.Generator, phases: Floats) -> Rows:
        """Draws the rows of a period. `phases` has an angle for each feature, and is the same throughout a run."""
        peak = 1.7 if self.cycles else 1
        count = random.poisson(peak * self.rate * (end - start) / HOUR / self.repeats)
        ts = np.sort(random.integers(start, end, count))
        if self.cycles:
            ts = ts[random.random(count) * peak < (1 + 0.7 * _daily(ts, 0)) * (1 - 0.4 * is_weekend(ts + ZONE))]
        features = random.standard_normal((len(ts), self.features))
        if self.cycles:
            features += 0.5 * _daily(ts[:, None], phases) + 0.3 * is_weekend(ts + ZONE)[:, None]
        if self.growth:
            features[:, -1] = self._level(ts) * np.exp(RELATIVE_ERROR * features[:, -1])
        categories = np.empty((len(ts), len(self._category_counts)), np.int64)
        for at, values in enumerate(self._category_counts):
            categories[:, at] = random.choice(values, len(ts), p=zipf_shares(values))
        label = self._labels(self.output(ts, features), self._noise(ts, phases), random)
        segment = random.choice(len(self.segments) or 1, len(ts), p=self.segments or None)
        columns = (column.repeat(self.repeats, axis=0) for column in (ts, features, categories, segment, label))
        return Rows(*columns, random, np.zeros(len(ts) * self.repeats, bool))

    def output(self, ts: Ints, features: Floats) -> Floats:
        """Returns the model's scores, probabilities or predictions. It takes a missing feature for 0."""
        used = np.nan_to_num(features[:, : len(WEIGHTS)])
        if self.task == "multiclass":
            return softmax(used @ CLASS_WEIGHTS.T, axis=1)
        if self.task == "regression":
            return (self._level(ts) * np.exp(used @ WEIGHTS / 8))[:, None]
        return expit(self.intercept + used @ WEIGHTS)[:, None]

    def served(self, output: Floats) -> Ints:
        if self.task == "regression":
            return np.full(len(output), NO_CLASS)
        return output.argmax(axis=1) if self.task == "multiclass" else (output[:, 0] >= 0.5).astype(np.int64)

    def label_times(self, rows: Rows) -> Ints:
        if self.delays == "nightly":
            return ceil(rows.ts + 1, DAY) + 2 * HOUR + rows.random.integers(20 * MINUTE, size=len(rows.ts))
        mean = np.where(rows.label, 8 * HOUR, 20 * MINUTE) if self.delays == "by class" else MINUTE
        return rows.ts + rows.random.exponential(mean, len(rows.ts)).astype(np.int64)

    @property
    def _category_counts(self) -> tuple[int, ...]:
        return CATEGORY_COUNTS if self.categorical else ()

    def _level(self, ts: Ints) -> Floats:
        """Returns the size of a regressor's typical label."""
        return 100 * 2 ** ((ts - MONDAY) / DAY / DOUBLING_DAYS) if self.growth else np.full(len(ts), 100.0)

    def _noise(self, ts: Ints, phases: Floats) -> Floats:
        """Returns each label's chance of being spoiled. A chance of 1% costs a binary model 0.74 points of accuracy."""
        noise = np.zeros(len(ts))
        if self.cycles:
            noise += 0.025 * (1 + _daily(ts, 2)) + 0.03 * is_weekend(ts + ZONE)
        if self.wobble:
            noise += 0.007 * (1 + np.sin(2 * np.pi * ts[:, None] / DAY / WOBBLE_DAYS + phases[:3])).sum(axis=1)
        if self.season:
            noise += 0.04 * (1 + np.sin(2 * np.pi * ts / DAY / SEASON_DAYS + phases[3]))
        return noise

    def _labels(self, output: Floats, noise: Floats, random: np.random.Generator) -> Array:
        size = len(output)
        if self.task == "regression":
            return output[:, 0] * np.exp(random.normal(0, RELATIVE_ERROR + ERROR_PER_NOISE * noise))
        draws, is_spoiled = random.random(size), random.random(size) < noise
        if self.task == "binary":
            return (draws < output[:, 0]) ^ is_spoiled
        classes = output.shape[1]
        label = (output.cumsum(axis=1)[:, :-1] < draws[:, None]).sum(axis=1)
        return (label + is_spoiled * random.integers(1, classes, size)) % classes


def _daily(ts: Ints, phase: Floats | float) -> Floats:
    return np.sin(2 * np.pi * ((ts + ZONE) % DAY) / DAY + phase)
