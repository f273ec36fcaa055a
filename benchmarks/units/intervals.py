"""Measures how often intervals hold the truth where units repeat, with cells from the product's own code."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy.special import expit, softmax

from benchmarks.coverage import BINARY, CLASSES, MULTICLASS, NO_TASK, RANKING, REGRESSION
from benchmarks.tables import heading, row
from benchmarks.units.churn import THRESHOLD, draw_customers
from monitor.aggregates.cells import Cells, merge
from monitor.aggregates.deltas import DeltaBuilder, combine
from monitor.core.arrays import Array, Floats, Ints
from monitor.stats.intervals import Estimate
from monitor.stats.linearization import Cases
from monitor.tasks.base import NO_CLASS, Grades, Task
from monitor.tasks.values import add_values, value_metric

CHURN_METRICS = "precision", "recall", "auc", "accuracy"
TRUTH_SEATS, TRUTH_DAYS, TRUTH_UNITS = 150_000, 60, 200_000
ICC = 0.3
"""Outside the churn job, this share of the variance of each random number is its unit's own."""

Draw = Callable[[DeltaBuilder, Callable[[], Floats]], None]
"""Adds a row for each of the builder's. The second argument draws a standard normal number for each row."""


def builder_for(run: int, units: Array) -> DeltaBuilder:
    """Returns a builder for one run, which counts as a version, so that one pass computes the metrics of all runs."""
    empty = np.zeros((len(units), 0), np.int64)
    return DeltaBuilder(np.zeros(len(units), np.int64), np.full(len(units), run), empty, empty, units=units)


def add_rows(builder: DeltaBuilder, task: Task, served: Ints, output: Floats, label: Array) -> None:
    task.add_predictions(builder, served, output)
    task.add_labels(builder, Cases(served, output, label * 1.0))


def _binary(builder: DeltaBuilder, normal: Callable[[], Floats]) -> None:
    signal = normal()
    add_rows(builder, BINARY, (signal > 0.3) * 1, expit(2 * signal - 0.6)[:, None], signal + 0.8 * normal() > 0.3)


def _multiclass(builder: DeltaBuilder, normal: Callable[[], Floats]) -> None:
    signal, noise = (np.column_stack([normal() for _ in range(CLASSES)]) for _ in range(2))
    add_rows(builder, MULTICLASS, signal.argmax(axis=1), softmax(2 * signal, axis=1), (signal + noise).argmax(axis=1))


def _regression(builder: DeltaBuilder, normal: Callable[[], Floats]) -> None:
    prediction = 100 * np.exp(0.3 * normal())
    label = prediction * np.exp(0.2 * np.exp(0.3 * normal()) * normal())
    add_rows(builder, REGRESSION, np.full(len(label), NO_CLASS), prediction[:, None], label)


def _ranking(builder: DeltaBuilder, normal: Callable[[], Floats]) -> None:
    depth, ease = max(RANKING.cutoffs), normal()
    rows, items = np.nonzero(np.column_stack([ease + normal() > 0.5 + at / depth for at in range(2 * depth)]))
    lists = np.tile(np.arange(1, depth + 1, dtype=np.uint64), (len(ease), 1))
    grades = Grades(rows, items.astype(np.uint64) + np.uint64(1), np.ones(len(rows)))
    RANKING.add_labels(builder, RANKING.cases(np.full(len(ease), NO_CLASS), lists, ease, grades, RANKING.cutoffs))


def _revenue(builder: DeltaBuilder, normal: Callable[[], Floats]) -> None:
    add_values(builder, 0, (normal() > 0.5) * np.exp(3 + 0.7 * normal()))


TASKS: dict[str, tuple[Task, Draw]] = {
    "binary": (BINARY, _binary),
    "multiclass": (MULTICLASS, _multiclass),
    "regression": (REGRESSION, _regression),
    "ranking": (RANKING, _ranking),
    "revenue": (NO_TASK, _revenue),
}
_ROWS = np.arange(2000)
PATTERNS: dict[str, tuple[Ints, float]] = {
    "No unit repeats": (_ROWS + 1, ICC),
    "20 units, no correlation": (_ROWS % 20 + 1, 0),
    "5 units": (_ROWS % 5 + 1, ICC),
    "20 units": (_ROWS % 20 + 1, ICC),
    "100 units": (_ROWS % 100 + 1, ICC),
    "Units of 2 rows": (_ROWS // 2 + 1, ICC),
    "One unit has half the rows": (np.maximum(_ROWS - 998, 1), ICC),
    "20 units, and half the rows have none": (_ROWS // 2 % 20 * (_ROWS % 2) + _ROWS % 2, ICC),
}
"""The number of each row's unit, where 0 is none, and the correlation within a unit."""
WEIGHTED = "100 units, log-normal weights"


def sample(draw: Draw, random: Generator, run: int, unit: Ints, icc: float, is_weighted: bool = False) -> Cells:
    own = np.where(unit > 0, unit, unit.max() + 1 + np.arange(len(unit)))

    def normal() -> Floats:
        return np.sqrt(icc) * random.standard_normal(own.max() + 1)[own] + np.sqrt(1 - icc) * random.standard_normal(
            len(own)
        )

    builder = builder_for(run, random.integers(1, 2**64, size=own.max() + 1, dtype=np.uint64)[own] * (unit > 0))
    builder = replace(builder, weights=random.lognormal(0, 1, len(unit))) if is_weighted else builder
    draw(builder, normal)
    return combine(builder.parts).cells()


def estimates(task: Task, runs: Iterable[Cells]) -> dict[str, tuple[Estimate, Estimate]]:
    """Returns each metric's estimates by run: as they are shown, and as they would be without `unit`."""
    stats, metrics = task.stats_by_group(merge(runs)), task.metrics or [value_metric("mean", 0, "higher")]
    return {metric.name: (stats.estimate(metric), metric.estimate(stats)) for metric in metrics}


def held(estimate: Estimate, truth: float) -> float:
    """Returns the share of the runs whose interval holds the truth, or that give none."""
    return 1 - float(((estimate.low > truth) | (truth > estimate.high)).mean())


def of_tasks(runs: int, seed: int) -> None:
    """Prints the median and the lowest coverage among each task's metrics, and how much wider the intervals are."""
    random = np.random.default_rng(seed)
    truths = {
        name: estimates(task, [sample(draw, random, 0, np.zeros(TRUTH_UNITS, np.int64), 0)])
        for name, (task, draw) in TASKS.items()
    }
    heading("2,000 rows", *TASKS, "Without `unit`", "Mean width against that")
    for title, (unit, icc) in (PATTERNS | {WEIGHTED: PATTERNS["100 units"]}).items():
        cells, plain, widths = [], [], []
        for name, (task, draw) in TASKS.items():
            found = estimates(task, [sample(draw, random, run, unit, icc, title == WEIGHTED) for run in range(runs)])
            shares = {metric: held(pair[0], truths[name][metric][0].value[0]) for metric, pair in found.items()}
            worst = min(shares, key=shares.__getitem__)
            cells.append(f"{np.median([*shares.values()]):.0%} ({shares[worst]:.0%}, {worst})")
            plain += [held(found[metric][1], truths[name][metric][0].value[0]) for metric in shares]
            widths += [np.mean((a.high - a.low) / (b.high - b.low)) for a, b in found.values()]
        row(title, *cells, f"{np.median(plain):.0%}", f"{np.nanmedian(widths):.2f}")


def churn_truth(seed: int) -> dict[str, float]:
    """Returns each metric over so many customers that its error is about a tenth of that of 1,000."""
    random = np.random.default_rng([seed, 1])
    parts = (_churn_cells(random, 0, TRUTH_SEATS // 10, (TRUTH_DAYS,), every=6)[0] for _ in range(10))
    return {name: float(plain.value[0]) for name, (_, plain) in estimates(BINARY, parts).items()}


def _churn_cells(random: Generator, run: int, seats: int, periods: tuple[int, ...], every: int = 1) -> list[Cells]:
    customers, tables = draw_customers(random, seats, max(periods)), []
    columns = customers.units, customers.score, customers.label
    for days in periods:
        units, score, label = (column[:days:every].ravel() for column in columns)
        builder = builder_for(run, units)
        add_rows(builder, BINARY, (score >= THRESHOLD) * 1, score[:, None], label)
        tables.append(combine(builder.parts).cells())
    return tables


def of_churn(runs: int, seed: int) -> None:
    """Prints the coverage of the churn job. Its cells are the same whichever way the outcomes come."""
    random, truth = np.random.default_rng(seed), churn_truth(seed)
    print("\nTrue values:", ", ".join(f"{name} {truth[name]:.3f}" for name in CHURN_METRICS))
    heading("Customers", "Days", *CHURN_METRICS, "Lowest of all metrics")
    for seats, periods in {1000: (1, 7, 60), 5000: (7,)}.items():
        by_run = [_churn_cells(random, run, seats, periods) for run in range(runs)]
        for days, tables in zip(periods, zip(*by_run, strict=True), strict=True):
            shares = {
                name: [held(each, truth[name]) for each in pair] for name, pair in estimates(BINARY, tables).items()
            }
            worst = min(shares, key=lambda name: shares[name][0])
            cells = (f"{shares[name][0]:.0%} ({shares[name][1]:.0%})" for name in CHURN_METRICS)
            row(f"{seats:,}", days, *cells, f"{shares[worst][0]:.0%}, {worst}")
