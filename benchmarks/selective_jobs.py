"""Simulates jobs whose labels are selective, with known truth, and feeds them to an engine a day at a time."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import expit, logit, softmax
from scipy.stats import rankdata

from benchmarks.traffic import MONDAY
from monitor.aggregates.cells import Cells, merge
from monitor.aggregates.deltas import DeltaBuilder
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.core.arrays import Floats, Ints
from monitor.core.times import DAY, HOUR
from monitor.engine.engine import Engine
from monitor.ingest.batch import LABEL, Batch, Events
from monitor.report.build import build_report
from monitor.report.schema import Report
from monitor.store.database import Database
from monitor.tasks.base import NO_GRADES, Task

SETTINGS = {"bucket": "1d", "windows": ["1d", "7d"], "segments": ["shop"]}
SHOPS = pa.array(["a", "b", "c"])


@dataclass(frozen=True)
class Cases:
    label: Ints
    output: Floats  # one column for a binary model

    @property
    def served(self) -> Ints:
        return (self.output[:, 0] >= 0.5).astype(np.int64) if self.output.shape[1] == 1 else self.output.argmax(axis=1)

    @property
    def confidence(self) -> Floats:
        return np.maximum(self.output, 1 - self.output)[:, 0] if self.output.shape[1] == 1 else self.output.max(axis=1)


@dataclass(frozen=True)
class Model:
    """A calibrated classifier. The evidence for each class is normal, and `skill` SDs higher for the true class."""

    shares: tuple[float, ...]
    skill: float

    def draw(self, random: np.random.Generator, size: int, noise: float = 0) -> Cases:
        """Draws some cases. In the share `noise` of them, the evidence is that of a case drawn at random."""
        classes = len(self.shares)
        label = random.choice(classes, size, p=self.shares)
        shown = np.where(random.random(size) < noise, random.permutation(label), label)
        if classes == 2:
            evidence = random.normal(size=size) + self.skill * (shown - 0.5)
            return Cases(label, expit(self.skill * evidence + logit(self.shares[1]))[:, None])
        evidence = random.normal(size=(size, classes)) + self.skill * (shown[:, None] == np.arange(classes))
        return Cases(label, softmax(self.skill * evidence + np.log(self.shares), axis=1))


@cache
def truth(model: Model) -> dict[str, float]:
    """Returns the model's metrics on a million cases."""
    cases = model.draw(np.random.default_rng(0), 1_000_000)
    label, served, classes = cases.label, cases.served, len(model.shares)
    matrix = np.bincount(label * classes + served).reshape(classes, classes)
    recall, precision = (matrix.diagonal() / matrix.sum(axis=axis) for axis in (1, 0))
    f1, accuracy = 2 / (1 / recall + 1 / precision), matrix.trace() / matrix.sum()
    if classes > 2:
        log_loss = -np.log(cases.output[np.arange(len(label)), label]).mean()
        return {"accuracy": accuracy, "f1": f1.mean(), "recall": recall.mean(), "log_loss": log_loss}
    negatives, positives = matrix.sum(axis=1)
    auc = (rankdata(cases.output[:, 0])[label == 1].mean() - (positives + 1) / 2) / negatives
    missed = matrix[1, 0] / matrix[:, 0].sum()
    return {
        "accuracy": accuracy,
        "precision": precision[1],
        "recall": recall[1],
        "auc": auc,
        "false_omission_rate": missed,
    }


Chance = Callable[[Cases, int], Floats]
"""Gives each case's chance of a label, on a day that is counted from 0."""


@dataclass(frozen=True)
class Job:
    model: Model
    chance: Chance
    labels: dict[str, Any] = field(default_factory=lambda: {"wait": "1d"})
    per_day: int = 10_000

    @property
    def settings(self) -> dict[str, Any]:
        classes = len(self.model.shares)
        task = {"task": "binary"} if classes == 2 else {"task": "multiclass", "classes": [*"abcdefghij"[:classes]]}
        return SETTINGS | task | {"labels": self.labels}


FRAUD, CLASSIFIER = Model((0.98, 0.02), 3.1), Model((0.7, 0.3), 2.65)
TOPICS = Model((0.4, 0.25, 0.2, 0.1, 0.05), 2.75)
CHARGEBACKS = {"wait": "1d", "absent": "negative"}
MARKED = CHARGEBACKS | {"possible_where": {"action": ["allow", "holdout"]}}


def blocking(held_out: float = 0, at: float = 0.5) -> Chance:
    return lambda cases, day: np.where(cases.output[:, 0] >= at, held_out, 1)


def below_a_cut(cases: Cases, day: int) -> Floats:
    return np.where(cases.confidence < 0.7, 0.15, 0.005)


def by_doubt(cases: Cases, day: int) -> Floats:
    return 0.003 + 0.8 * (1 - cases.confidence) ** 2


def evenly(cases: Cases, day: int) -> Floats:
    return np.full(len(cases.label), 0.02)


def changing(cases: Cases, day: int) -> Floats:
    """Samples evenly for 10 days, below a cut for 5, by doubt for 5, and then evenly again."""
    return (below_a_cut if 10 <= day < 15 else by_doubt if 15 <= day < 20 else evenly)(cases, day)


JOBS = {
    "Fraud that is blocked, with no setting": Job(FRAUD, blocking(), CHARGEBACKS),
    "Fraud with a 2% hold-out and `possible_where`": Job(FRAUD, blocking(0.02), MARKED),
    "Review of 2%, binary, more the less sure": Job(CLASSIFIER, by_doubt),
    "Review of 2%, five classes, mostly below a cut": Job(TOPICS, below_a_cut),
    "Review of 2%, binary, with three changes of the sampling": Job(CLASSIFIER, changing),
    "Review of 2%, five classes, with three changes of the sampling": Job(TOPICS, changing),
}


def cells_of_day(job: Job, task: Task, random: np.random.Generator, day: int) -> Cells:
    """Returns the cells that the join would make of one day, once it is mature. This is far quicker than a `Run`."""
    cases, size = job.model.draw(random, job.per_day), job.per_day
    served, output, is_seen = cases.served, cases.output, random.random(size) < job.chance(cases, day)
    no_columns = np.zeros((size, 0), np.int64)
    builder = DeltaBuilder(np.zeros(size, np.int64), np.ones(size, np.int64), no_columns, no_columns)
    task.add_predictions(builder, served, output)
    label, has_label = cases.label * is_seen * 1.0, is_seen
    if "possible_where" in job.labels:
        task.add_unlabellable(builder.subset(~is_seen), served[~is_seen], output[~is_seen])
    elif job.labels.get("absent") == "negative":
        has_label = np.ones(size, bool)
    labelled = task.cases(served[has_label], output[has_label], label[has_label], NO_GRADES, task.cutoffs)
    task.add_labels(builder.subset(has_label), labelled)
    task.add_labels_by_output(builder.subset(has_label), labelled)
    return merge(builder.parts)


class Run:
    """One job in an engine. An outcome comes an hour after its prediction."""

    def __init__(self, job: Job, seed: int, experiment: dict[str, Any] | None = None, **settings: Any) -> None:
        self.job, self.day = job, 0
        self._random = np.random.default_rng(seed)
        self._folder = tempfile.TemporaryDirectory()
        self._database = Database(Path(self._folder.name))
        self._experiments = {"x": ExperimentSettings.model_validate({"model": "m"} | experiment)} if experiment else {}
        self._settings = job.settings | settings
        self.restart()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()
        self._folder.cleanup()

    def restart(self, **settings: Any) -> None:
        """Loads the engine from its last commit, with any changed settings."""
        self._settings |= settings
        models = {"m": ModelSettings.model_validate(self._settings | {"rows": "off"})}
        self.engine = Engine(models, self._database, {"all": {}}, experiments=self._experiments)

    def feed(self, days: int, versions: dict[str, Model] | None = None, noise: float = 0) -> None:
        """Feeds some days of traffic, which the `versions` share equally."""
        versions = versions or {"v1": self.job.model}
        for day in range(self.day, self.day + days):
            size, start = self.job.per_day // len(versions), MONDAY + day * DAY
            parts = [
                ("m", self._events(name, each.draw(self._random, size, noise), day)) for name, each in versions.items()
            ]
            self.engine.ingest(Batch(parts), start + DAY, start)
        self.day += days

    def report(self) -> Report:
        return build_report(self.engine)

    def pages(self) -> int:
        """Counts the incidents that have had a critical alert."""
        return len({alert.incident for alert in self.engine.alerts if alert.severity == "critical"})

    def _events(self, version: str, cases: Cases, day: int) -> Events:
        random, size, labels = self._random, len(cases.label), self._settings["labels"]
        ts = MONDAY + day * DAY + np.sort(random.integers(DAY, size=size))
        is_seen = random.random(size) < self.job.chance(cases, day)
        common = dict(zip(("id_hi", "id_lo"), random.integers(2**64, size=(2, size), dtype=np.uint64), strict=True))
        common["lag"] = np.zeros(size, np.int64)
        predictions = common | {
            "ts": ts,
            "arrival": ts,
            "version": pa.repeat(version, size),
            "arm": pa.repeat(version, size),
            "unit": np.zeros(size, np.uint64),
            "served": cases.served.astype(np.int16),
            "segment_0": SHOPS.take(random.integers(len(SHOPS), size=size)),
            "output": pa.FixedSizeListArray.from_arrays(cases.output.ravel(), cases.output.shape[1]),
        }
        if "possible_where" in labels:
            predictions["unlabellable"] = ~is_seen
        known = np.minimum(ts + HOUR, MONDAY + (day + 1) * DAY - 1)
        outcomes = common | {"ts": known, "arrival": known, "value": cases.label * 1.0}
        outcomes |= {"field_id": np.full(size, LABEL, np.uint64), "event_id": np.zeros(size, np.uint64)}
        outcomes |= {"first": np.ones(size, bool), "inline": np.zeros(size, bool)}
        is_sent = is_seen & (cases.label == 1) if labels.get("absent") == "negative" else is_seen
        return Events(pa.table(predictions), pa.table(outcomes).filter(is_sent))
