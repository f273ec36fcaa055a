"""Measures the fairness ratios' intervals, and the alerts of fixed limits on them. It prints Markdown tables.

- intervals: how often a 95% interval holds the true ratio, over many samples of 1,000 rows.
- noise: the alerts of a limit that is judged every minute, for groups of many sizes, with and without a real gap.
- census: the alerts on four years of real predictions, through the engine. It needs the folder of the Census files.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.random import Generator

from benchmarks.tables import heading, row
from monitor import evaluate
from monitor.aggregates.deltas import DeltaBuilder, combine
from monitor.checks.thresholds import LIMIT_Z
from monitor.config.model import ModelSettings
from monitor.config.sections import DEFAULT_WINDOWS, Automatic
from monitor.core.arrays import Floats
from monitor.core.times import MINUTE
from monitor.stats.intervals import proportion
from monitor.stats.ratios import rate_ratio
from monitor.tasks.base import NO_GRADES, with_adjustments
from monitor.tasks.fairness import RATIOS, add_group_units
from monitor.tasks.selection import SelectionAdjustment

SIZE, RUNS = 1000, 1000
POSITIVES, RECALL, FALSE_POSITIVES = np.array([0.45, 0.35]), np.array([0.8, 0.65]), np.array([0.25, 0.2])
"""The true rates of the reference group, and of the other group."""
SAMPLES = {
    "A group of 30%": {},
    "A group of 10%": {"share": 0.1},
    "Log-normal weights": {"weighted": True},
    "Each unit sent 5 times": {"repeats": 5},
    "A group of 3%, whose units alone are sent 8 times": {"share": 0.03, "repeats": 8, "only_group": True},
    "Labels for 30% of the predicted negatives": {"labelled": 0.3},
}
LIMIT, NOISE_DAYS = 0.8, 360


def true_ratios() -> dict[str, float]:
    selected = POSITIVES * RECALL + (1 - POSITIVES) * FALSE_POSITIVES
    rates = selected, RECALL, FALSE_POSITIVES, POSITIVES * RECALL / selected
    return {name: rate[1] / rate[0] for name, rate in zip(RATIOS.values(), rates, strict=True)}


def coverage(
    runs: int,
    share: float = 0.3,
    weighted: bool = False,
    repeats: int = 1,
    only_group: bool = False,
    labelled: float = 1.0,
) -> dict[str, tuple[float, float]]:
    """Returns two shares for each ratio: of intervals that hold the truth, and of samples that gave an interval.

    Each sample counts as a version. The reference group is segment 1, and the other group segment 2.
    """
    random = np.random.default_rng(0)
    size = round(SIZE / (share * repeats + (1 - share) * (1 if only_group else repeats)))
    versions = np.repeat(np.arange(1, runs + 1), size)
    group = (random.random(len(versions)) < share).astype(np.int64)
    label = random.random(len(group)) < POSITIVES[group]
    served = (random.random(len(group)) < np.where(label, RECALL[group], FALSE_POSITIVES[group])).astype(np.int64)
    units = random.integers(1, 2**32, len(group), np.uint32)
    at = np.repeat(np.arange(len(group)), np.where(only_group & (group == 0), 1, repeats))
    versions, group, label, served = versions[at], group[at], label[at].astype(np.float64), served[at]
    builder = DeltaBuilder(
        np.zeros_like(at),
        versions,
        group[:, None] + 1,
        np.zeros((len(at), 0), np.int64),
        weights=random.lognormal(0, 1, len(at)) if weighted else None,
        units=units[at] if repeats > 1 else None,
    )
    task, output = ModelSettings(task="binary", fairness={"sex": "M"}).ml_task, 0.25 + served[:, None] / 2
    task.add_predictions(builder, served, output)
    known = (served == 1) | (random.random(len(at)) < labelled)
    task.add_labels(builder.subset(known), task.cases(served[known], output[known], label[known], NO_GRADES, ()))
    add_group_units(builder, [0], served)
    add_group_units(builder.subset(known), [0], served[known], label[known])
    adjustments = (SelectionAdjustment(task, by_score=True),) if labelled < 1 else ()
    stats = with_adjustments(task, adjustments, ((1, 1), (2, 1))).adjusted_stats(combine(builder.parts).cells())
    metrics, found = {metric.name: metric for metric in task.metrics}, {}
    for name, truth in true_ratios().items():
        estimate = stats.estimate(metrics[name]).at(stats.segments == 2)
        given = np.count_nonzero(~np.isnan(estimate.low))
        held = np.count_nonzero((estimate.low <= truth) & (truth <= estimate.high))
        found[name] = held / max(given, 1), given / runs
    return found


def intervals() -> None:
    heading("Sample", *RATIOS)
    for title, options in SAMPLES.items():
        shares = coverage(RUNS, **options).values()
        row(title, *(f"{held:.1%}" + (f" of {given:.0%} given" if given < 0.995 else "") for held, given in shares))


def breached_days(random: Generator, per_day: int, rate: float, ratio: float) -> tuple[float, float]:
    """Returns the shares of days on which a group is clearly under the limit, and on which its ratio is ever under it.

    The reference group has 10,000 predictions a day.
    """

    def running_counts(per_day: int, rate: float) -> Floats:
        cases = random.poisson(per_day / 1440, (NOISE_DAYS + 7) * 1440)
        return np.cumsum([random.binomial(cases, rate), cases], axis=1, dtype=np.float64)

    both = running_counts(per_day, rate * ratio), running_counts(10_000, rate)
    sides, midnights = [each[:, 6 * 1440 :] for each in both], [each[:, ::1440] for each in both]
    weeks = rate_ratio(*(proportion(*(each[:, 7:] - each[:, :-7])) for each in midnights), LIMIT_Z)
    breached = np.zeros((2, NOISE_DAYS * 1440), bool)
    for minutes in (length // MINUTE for length in DEFAULT_WINDOWS.values()):
        estimate = rate_ratio(
            *(proportion(*(each[:, 1440:] - each[:, 1440 - minutes : -minutes])) for each in sides), LIMIT_Z
        )
        breached |= np.array([estimate.high, estimate.value]) < LIMIT
    breached[0] |= np.repeat(weeks.high < LIMIT, 1440)
    clear, plain = breached.reshape(2, NOISE_DAYS, -1).any(axis=2).mean(axis=1)
    return clear, plain


def noise() -> None:
    random, ratios = np.random.default_rng(0), (1, 0.85, 0.7, 0.5)
    heading("The group's predictions a day", *(f"True ratio {ratio:g}" for ratio in ratios))
    for per_day in (50, 200, 1000, 5000):
        shares = (breached_days(random, per_day, 0.4, ratio) for ratio in ratios)
        row(f"{per_day:,}", *(f"{clear:.1%} ({plain:.0%})" for clear, plain in shares))


def census(folder: Path) -> None:
    """Each field also comes shuffled, which keeps the sizes of its groups and makes every true ratio 1."""
    table = pa.concat_tables(pyarrow.csv.read_csv(folder / f"census_{year}.csv.gz") for year in range(2015, 2019))
    references, random = {"SEX": 1, "RAC1P": 1, "DIS": 2}, np.random.default_rng(0)
    table = table.select(["id", "ts", "prediction", "label", *references])
    for field in [*references]:
        table = table.append_column(f"shuffled_{field}", table[field].take(random.permutation(len(table))))
        references[f"shuffled_{field}"] = references[field]
    report = evaluate(
        table,
        task="binary",
        fairness=references,
        bucket="1d",
        rows="off",
        checks={"disable": Automatic.__args__},
        alerts=[{"metric": name, "below": LIMIT} for name in RATIOS.values()],
    )
    (version,) = next(iter(report["models"].values()))["versions"].values()
    heading("Group", "Predictions", "Rate", "Ratio in all four years", "Alerts")
    for field, groups in version["fairness"].items():
        for group, ratios in groups.items():
            for rate, figure in ratios.items():
                key = RATIOS[rate], {field: group}
                alerts = sum((alert["metric"], alert["segment"]) == key for alert in report["alerts"])
                if alerts or (figure["ratio"] or 1) < LIMIT:
                    size = version["segments"][field][group]["total"]["predictions"]
                    row(f"{field}={group}", f"{size:,}", rate, f"{figure['ratio']:.2f}", alerts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--census", type=Path, metavar="FOLDER")
    if folder := parser.parse_args().census:
        census(folder)
    else:
        intervals()
        noise()
