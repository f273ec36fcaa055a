"""Measures the intervals and the alerts of jobs whose labels are selective, and prints Markdown tables.

- intervals: how often a 95% interval holds the truth, over three weeks and over one day. The cells are built and
  corrected by the product's own code, without an engine.
- alerts: the pages in a healthy month, through the engine. Each run then gets a fault: a new version with far less
  skill, or inputs that are wrong for a fifth of the cases while the model stays as sure as before.
"""

import argparse
from collections import Counter
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.selective_jobs import JOBS, Run, cells_of_day, truth
from benchmarks.tables import heading, row
from monitor.aggregates.cells import merge
from monitor.config.model import ModelSettings
from monitor.core.times import DAY
from monitor.tasks.base import with_adjustments
from monitor.windows.selection import Selection, SelectionState

INTERVAL_DAYS, JUDGED_DAY = 21, 12
"""The single day lies within the time in which the sampling has changed."""
HEALTHY_DAYS, FAULTY_DAYS = 32, 14
"""Labels are mature after a day, so the healthy days give a month of checks."""
FAULTS = ("a worse version", "wrong inputs")
WORSE_SKILL, WRONG_SHARE = 0.6, 0.2

Outcomes = Counter[tuple[str, str, str]]
"""Counts intervals by metric, by period, and by whether they `held` or `missed`, the metric was `undefined`,
or there was `none`.
"""


def judge_intervals(name: str, seed: int) -> Outcomes:
    job, random, outcomes = JOBS[name], np.random.default_rng(seed), Outcomes()
    settings = ModelSettings.model_validate(job.settings)
    days = [cells_of_day(job, settings.ml_task, random, day) for day in range(INTERVAL_DAYS)]
    selection, total = Selection(SelectionState(), settings), merge(days)
    selection.learn_from_total(total, 0, INTERVAL_DAYS * DAY)
    task = with_adjustments(settings.ml_task, tuple(selection.adjustments(bool(settings.labels.possible_where))))
    metrics = {metric.name: metric for metric in task.metrics}
    for period, cells in (("total", total), ("day", days[JUDGED_DAY])):
        stats = task.adjusted_stats(cells)
        for metric, true_value in truth(job.model).items():
            estimate = metrics[metric].estimate(stats)
            if stats.caveats and stats.caveats.against(metrics[metric].needs)[0]:
                outcomes[metric, period, "undefined"] += 1
            elif np.isnan(estimate.low[0]):
                outcomes[metric, period, "none"] += 1
            else:
                outcomes[metric, period, "held" if estimate.low[0] <= true_value <= estimate.high[0] else "missed"] += 1
    return outcomes


def intervals(pool: Executor, names: list[str], seeds: range) -> None:
    def coverage(outcomes: Outcomes, metric: str, period: str) -> str:
        held, missed, none = (outcomes[metric, period, kind] for kind in ("held", "missed", "none"))
        if not held + missed:
            return "without an interval" if none else "undefined"
        return f"{held / (held + missed):.0%}" + (f" of {held + missed}" if held + missed < len(seeds) else "")

    heading("Job", "Three weeks", "One day")
    for name in names:
        outcomes = sum(pool.map(judge_intervals, [name] * len(seeds), seeds), Outcomes())
        metrics = dict.fromkeys(metric for metric, _, _ in outcomes)
        row(
            name,
            *(
                ", ".join(f"{each} {coverage(outcomes, each, period)}" for each in metrics)
                for period in ("total", "day")
            ),
        )


class Pages(NamedTuple):
    healthy: int
    fault: str
    day: int | None  # on which day of the fault it paged. That day's labels are mature at the end of the next day


def count_pages(name: str, seed: int) -> Pages:
    job, fault = JOBS[name], FAULTS[seed % len(FAULTS)]
    with Run(job, seed) as run:
        run.feed(HEALTHY_DAYS)
        healthy = run.pages()
        for day in range(1, FAULTY_DAYS + 1):
            if fault == FAULTS[0]:
                run.feed(1, {"v2": replace(job.model, skill=WORSE_SKILL * job.model.skill)})
            else:
                run.feed(1, noise=WRONG_SHARE)
            if run.pages() > healthy:
                return Pages(healthy, fault, day)
    return Pages(healthy, fault, None)


def alerts(pool: Executor, names: list[str], seeds: range) -> None:
    def detection(results: list[Pages], fault: str) -> str:
        trials = [result.day for result in results if result.fault == fault]
        days = [day for day in trials if day]
        return f"{len(days)} of {len(trials)}" + (f", on day {median(days):g}" if days else "")

    heading("Job", "Healthy months", "Pages in them", *(f"Paged for {fault}" for fault in FAULTS))
    for name in names:
        results = [*pool.map(count_pages, [name] * len(seeds), seeds)]
        row(name, len(results), sum(each.healthy for each in results), *(detection(results, each) for each in FAULTS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=("intervals", "alerts"), help="by default both")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--only", default="", help="run only the jobs whose name has this")
    parser.add_argument("--seed", type=int, default=0, help="the first run's seed")
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    names, seeds = [name for name in JOBS if options.only in name], range(options.seed, options.seed + options.runs)
    with ProcessPoolExecutor(options.processes) as pool:
        for part in (intervals, alerts):
            if options.part in (None, part.__name__):
                part(pool, names, seeds)


if __name__ == "__main__":
    main()
