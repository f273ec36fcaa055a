"""Measures EarlyDrop and nowcasts with the engine, and prints Markdown tables.

- detection: the days from a fault to its warning.
- healthy: false warnings, and how often a nowcast's range holds the final value.
- hotel: the warnings on the hotel's real cancellations, as they are and with injected faults.
"""

import argparse
import re
from collections import defaultdict
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from math import inf

import numpy as np
import yaml
from sklearn import metrics

from benchmarks.real.faults import Fault, inject
from benchmarks.real.scoring import MONTH, Period, micros
from benchmarks.real.streams import SAMPLE, SOURCES, read_stream, replay_stream
from benchmarks.slow_labels import (
    OTHER_CHECKS,
    Job,
    Quality,
    Run,
    Truth,
    in_weekly_batches,
    not_at_weekends,
    with_stalls,
)
from benchmarks.tables import heading, row
from monitor.core.times import DAY
from monitor.report.nowcasts import nowcast_windows
from monitor.report.schema import AlertReport

LOW_RECALL, LOW_PRECISION = Quality(recall=0.65), Quality(false_positive_rate=0.068)
BAD_VERSION = replace(LOW_RECALL, version="v2")
FAULTS: dict[str, tuple[Job, int, Quality]] = {
    "Recall 0.80 to 0.65": (Job(), 45, LOW_RECALL),
    "The same, in a new version": (Job(), 45, BAD_VERSION),
    "The same, the monitor 14 days old": (Job(), 14, LOW_RECALL),
    "The same, weekly batches": (Job(delivery=in_weekly_batches), 45, LOW_RECALL),
    "The same, delays of 30 to 12 days by score": (Job(median_days=(30, 12)), 45, LOW_RECALL),
    "The same, both classes reported for 30%": (Job(labelled=0.3), 45, LOW_RECALL),
    "Precision down a quarter": (Job(), 45, LOW_PRECISION),
    "Blocks what it flags, a bad version": (Job(hold_out=0, marks_blocked=False), 100, BAD_VERSION),
    "The same, `possible_where` and a 2% hold-out": (Job(hold_out=0.02), 100, BAD_VERSION),
    "Blocks, `possible_where`, weekly batches": (Job(hold_out=0, delivery=in_weekly_batches), 100, BAD_VERSION),
}
"""Each fault's job, its healthy days, and the quality after them."""
TIMEOUT_DAYS = 45
HEALTHY = {
    "Steady": Job(),
    "Weekly batches": Job(delivery=in_weekly_batches),
    "Quiet weekends, with no labels": Job(delivery=not_at_weekends, weekend_traffic=0.3),
    "A stall of 2 days in every 25": Job(delivery=with_stalls),
    "Delays ±30%, and 30 to 12 days by score": Job(median_days=(30, 12), speeds=(1, 0.7, 1, 1.3, 0.7)),
    "Positives up by half, and back": Job(prevalences=(1, 1.5)),
    "Both classes reported for 30%, delays ±30%": Job(labelled=0.3, speeds=(1, 1.3, 0.7)),
    "Reported for 10%, and for 60% where unsure": Job(labelled=0.1, labelled_if_unsure=0.6),
    "Blocks, with a 2% hold-out, delays ±30%": Job(hold_out=0.02, speeds=(1, 0.7, 1, 1.3)),
    "Blocks, weekly batches, delays ±30%": Job(hold_out=0, delivery=in_weekly_batches, speeds=(1, 1.3, 1, 0.7)),
}
NOWCASTS = {
    "recall": lambda label, score: metrics.recall_score(label, score >= 0.5),
    "auc": metrics.roc_auc_score,
    "precision": lambda label, score: metrics.precision_score(label, score >= 0.5),
    "accuracy": lambda label, score: metrics.accuracy_score(label, score >= 0.5),
    "f1": lambda label, score: metrics.f1_score(label, score >= 0.5),
    "false_omission_rate": lambda label, score: label[score < 0.5].mean(),
    "positive_rate": lambda label, score: label.mean(),
}
NOWCAST_EVERY = 8
"""In days, so that the windows do not overlap, and end on every weekday."""
HOTEL = {
    "task": "binary",
    "bucket": "1d",
    "check_every": "12h",
    "labels": {"wait": "120d"},
    "checks": {"disable": [*OTHER_CHECKS, "LateOutcomes", "NoOutcomes", "NoPredictions"]},
}
HALVED = "halved"
HOTEL_FAULT, HOTEL_FAULTS_APART = 28 * DAY, 140 * DAY


def days_to_warn(job: Job, healthy_days: int, quality: Quality, seed: int) -> float:
    """Returns the days from the fault to the first EarlyDrop after it, or infinity if none came in time."""
    with Run(job, seed) as run:
        *_, began = run.serve(healthy_days, Quality())
        for _ in run.serve(TIMEOUT_DAYS, quality):
            if starts := [
                each.started for each in run.engine.alerts if each.key.name == "EarlyDrop" and each.started > began
            ]:
                return (min(starts) - began) / DAY
    return inf


def detection(pool: Executor, options: argparse.Namespace) -> None:
    heading("Fault", "Median days", "Slowest", f"Warned within {TIMEOUT_DAYS} days")
    for name, fault in FAULTS.items():
        if not re.search(options.only, name):
            continue
        days = np.array([*pool.map(partial(days_to_warn, *fault), range(options.seed, options.seed + options.runs))])
        row(name, f"{np.median(days):.1f}", f"{days.max():.1f}", f"{np.isfinite(days).sum()} of {len(days)}")


def healthy_run(job: Job, months: int, seed: int) -> tuple[int, dict[str, list[tuple[bool, float]]]]:
    """Returns the incidents with an EarlyDrop, and for each nowcast whether its range held, and its width."""
    ranges = defaultdict(list)
    with Run(job, seed) as run:
        for day, _ in enumerate(run.serve(30 * months, Quality())):
            windows = nowcast_windows(run.engine.models["m"].view()) if day % NOWCAST_EVERY == 0 else {}
            for figures in (each["7d"]["metrics"] for each in windows.values()):
                week = Truth(*map(np.concatenate, zip(*run.days[-7:], strict=True)))
                for name in NOWCASTS.keys() & figures.keys():
                    final = NOWCASTS[name](week.label[week.is_counted], week.score[week.is_counted])
                    low, high = figures[name]["low"], figures[name]["high"]
                    ranges[name].append((low <= final <= high, high - low))
        return len({alert.incident for alert in run.engine.alerts if alert.key.name == "EarlyDrop"}), ranges


def healthy(pool: Executor, options: argparse.Namespace) -> None:
    heading("Healthy job", "Months", "False warnings", "Nowcasts", *(f"{name}: held, width" for name in NOWCASTS))
    results, seeds = {}, range(options.seed, options.seed + options.healthy_runs)
    for at, (name, job) in enumerate(HEALTHY.items()):
        if not re.search(options.only, name):
            continue
        results[name] = [*pool.map(partial(healthy_run, job, options.months), [seed + 1000 * at for seed in seeds])]
        _healthy_row(name, results[name], options.months)
    _healthy_row("**All**", [*chain.from_iterable(results.values())], options.months)


def _healthy_row(name: str, runs: list[tuple[int, dict[str, list[tuple[bool, float]]]]], months: int) -> None:
    ranges = [np.array([each for _, by_metric in runs for each in by_metric[metric]]) for metric in NOWCASTS]
    cells = (f"{each[:, 0].mean():.0%}, {np.median(each[:, 1]):.2f}" if len(each) else "" for each in ranges)
    row(name, months * len(runs), sum(count for count, _ in runs), max(map(len, ranges)), *cells)


def hotel_warnings(faults: list[Fault]) -> list[AlertReport]:
    stream = read_stream("hotel")
    for fault in faults:
        if fault.kind == HALVED:
            rows = stream.rows_in(fault.week)
            stream = stream.with_cells(
                "score", rows, [f"{float(cell) / 2:.6f}" for cell in stream.columns["score"][rows]]
            )
        else:
            stream = inject(stream, fault)
    report = replay_stream(stream, yaml.safe_dump({"models": {"model": HOTEL}}), stream.span.end)
    return [alert for alert in report["alerts"] if alert["name"] == "EarlyDrop"]


def hotel(pool: Executor, options: argparse.Namespace) -> None:
    """Spoils the scores for four weeks at a time. A warning of the untouched stream earns no credit."""
    if missing := SOURCES["hotel"].missing_files:
        print(f"Skipped the hotel: {', '.join(missing)} is missing.")
        return
    span, random = read_stream("hotel").span, np.random.default_rng(options.seed)
    firsts = (span.start + SAMPLE + random.integers(HOTEL_FAULTS_APART, size=options.hotel_runs)).tolist()
    plans = [
        [
            Fault(kind, "score", Period(start, start + HOTEL_FAULT), int(random.integers(2**32)))
            for start in range(first, span.end - HOTEL_FAULT, HOTEL_FAULTS_APART)
        ]
        for kind in ("half shuffled", HALVED)
        for first in firsts
    ]
    control, *injected = pool.map(hotel_warnings, [[], *plans])
    months, incidents = (span.end - span.start) / MONTH, len({alert["incident"] for alert in control})
    firing = [Period(micros(each["started"]), micros(each["ended"]) if each["ended"] else span.end) for each in control]
    share = np.mean([any(each.holds(day) for each in firing) for day in range(span.start, span.end, DAY)])
    heading("The hotel's scores", "Warnings")
    row("As they are", f"{incidents} in {months:.0f} months, firing for {share:.0%} of the time")

    known, by_kind = {(alert["started"], alert["metric"]) for alert in control}, defaultdict(list)
    for plan, alerts in zip(plans, injected, strict=True):
        starts = [micros(alert["started"]) for alert in alerts if (alert["started"], alert["metric"]) not in known]
        for fault in plan:
            by_kind[fault.kind].append(min(filter(fault.week.holds, starts), default=inf) - fault.week.start)
    for kind, delays in by_kind.items():
        days = [delay / DAY for delay in delays if delay < inf]
        median = f", after a median of {np.median(days):.0f} days" if days else ""
        row(f"{kind.capitalize()} for 4 weeks", f"{len(days)} of {len(delays)}{median}")


PARTS = {"detection": detection, "healthy": healthy, "hotel": hotel}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5, help="of each fault")
    parser.add_argument("--only", default="", metavar="REGEX", help="run only the faults and jobs with such a name")
    parser.add_argument("--healthy-runs", type=int, default=2, help="of each healthy job")
    parser.add_argument("--months", type=int, default=10, help="of each healthy run")
    parser.add_argument(
        "--hotel-runs", type=int, default=2, help="of each kind of fault; a run has three or four faults"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part named {min(unknown)}; choose from {', '.join(PARTS)}")
    with ProcessPoolExecutor(options.processes) as pool:
        for name in options.parts or PARTS:
            PARTS[name](pool, options)


if __name__ == "__main__":
    main()
