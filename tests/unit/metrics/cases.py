"""Draws labelled predictions of every task, and builds the cells that they add."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from benchmarks.coverage import add_labelled
from monitor.aggregates.deltas import DeltaBuilder, combine
from monitor.ingest.batch import item_field_id
from monitor.tasks.base import Grades
from monitor.tasks.catalogue import task_class
from monitor.tasks.values import add_values, value_metric
from tests.unit.metrics import oracles

CLASSES = 4
CUTOFFS = (1, 3)


@dataclass(frozen=True)
class Task:
    """A case is a pair of what was observed and what was predicted; `add` and `oracle` take a column of each."""

    name: str | None
    case: st.SearchStrategy
    add: Callable
    oracle: Callable

    @property
    def task(self):
        return task_class(self.name)(tuple("abcd"[: 2 if self.name == "binary" else CLASSES]), CUTOFFS)

    @property
    def metrics(self):
        return self.task.metrics or [value_metric("tip", 0, "higher")]

    def cells(self, cases, versions=None, sign=1, weights=None):
        size = len(cases)
        versions = np.ones(size, np.int64) if versions is None else np.array(versions)
        weights = None if weights is None else np.array(weights, float)
        builder = DeltaBuilder(np.zeros(size, np.int64), versions, *np.zeros((2, size, 0), np.int64), weights=weights)
        if cases:
            self.add(builder, self.task, *zip(*cases, strict=True))
        return combine([part if sign > 0 else -part for part in builder.parts]).cells()

    def estimates(self, cells):
        sample = self.task.stats_by_group(cells)
        return {metric.name: metric.estimate(sample) for metric in self.metrics}

    def values(self, cells, group=0):
        found = {name: estimate.value[group] for name, estimate in self.estimates(cells).items()}
        return {name: None if np.isnan(value) else float(value) for name, value in found.items()}

    def expected(self, cases, weights=None):
        return self.oracle(*zip(*cases, strict=True), weight=weights)


def _labelled(builder, task, label, output):
    add_labelled(builder, task, np.array(label), np.array(output))


def _ranking(builder, task, judgements, lists):
    served = np.array([[*map(item_field_id, items), 0, 0, 0][: max(CUTOFFS)] for items in lists], np.uint64)
    owner = np.array([at for at, grades in enumerate(judgements) for _ in grades], np.int64)
    item = np.array([item_field_id(name) for grades in judgements for name in grades], np.uint64)
    grade = np.array([grade for grades in judgements for grade in grades.values()], float)
    add_labelled(builder, task, np.zeros(len(lists)), served, Grades(owner, item, grade))


# Scores lie on bin edges, where AUC and average precision are exact. The short lists make ties common.
_scores = st.integers(0, 2000).map(lambda k: k / 2000) | st.sampled_from([0.0, 0.3, 0.5, 1.0])
_cuts = st.lists(st.integers(0, 20), min_size=CLASSES - 1, max_size=CLASSES - 1)
_probabilities = _cuts.map(lambda cuts: (np.diff([0, *sorted(cuts), 20]) / 20).tolist())
_numbers = st.integers(-(10**6), 10**6).map(lambda k: k / 1000) | st.sampled_from([0.0, 1.0, 1.1, 100.0, 1e9])
_items = st.sampled_from("abcdef")

TASKS = [
    Task("binary", st.tuples(st.integers(0, 1), _scores), _labelled, oracles.binary),
    Task(
        "multiclass",
        st.tuples(st.integers(0, CLASSES - 1), _probabilities),
        _labelled,
        lambda label, probabilities, weight: oracles.multiclass(label, probabilities, CUTOFFS, weight),
    ),
    Task(
        "regression",
        st.tuples(_numbers, _numbers),
        _labelled,
        oracles.regression,
    ),
    Task(
        "ranking",
        st.tuples(st.dictionaries(_items, st.integers(-1, 3)), st.lists(_items, unique=True, min_size=1)),
        _ranking,
        lambda judgements, lists, weight: oracles.ranking(lists, judgements, CUTOFFS, weight),
    ),
    Task(
        None,
        st.tuples(_numbers, st.none()),
        lambda builder, task, amount, _: add_values(builder, 0, np.array(amount)),
        lambda amount, _, weight: {"tip": statistics.fmean(amount, weight)},
    ),
]
