"""Counts the false alerts of the churn job, and the faults that it catches, through the whole engine."""

import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from benchmarks.real.scoring import announcements, micros
from benchmarks.tables import heading, row
from benchmarks.traffic import MONDAY
from benchmarks.units.churn import THRESHOLD, WAIT_DAYS, Customers, Fault, Outcomes, draw_customers, run_engine
from benchmarks.units.intervals import CHURN_METRICS, churn_truth
from monitor.core.arrays import Floats
from monitor.core.times import DAY
from monitor.report.schema import Report

JUDGED_DAYS = 60
"""How many days of a healthy run become mature."""
FAULT_DAY, CATCH_DAYS = 24, 10
"""A fault starts on this day. It is caught if MetricDrop fires within so many days of its first mature predictions."""


def _shuffled(score: Floats, random: Generator) -> Floats:
    return score[:, random.permutation(score.shape[1])]


def _half_shuffled(score: Floats, random: Generator) -> Floats:
    return np.where(random.random(score.shape[1]) < 0.5, _shuffled(score, random), score)


FAULTS: dict[str, Fault] = {
    "Scores go to the wrong customers": _shuffled,
    "Half of them do": _half_shuffled,
    "Scores shrink by 40%": lambda score, _: 0.6 * score,
}


def _nowcasts_hold(report: Report, customers: Customers) -> Iterator[bool]:
    """Says whether the ranges of recall and precision hold the values that the last week will have."""
    for window in report["models"]["m"]["versions"]["v1"].get("nowcast", {}).values():
        first = (micros(window["start"]) - MONDAY) // DAY
        flagged, label = customers.score[first:] >= THRESHOLD, customers.label[first:] == 1
        for name, final in {"recall": flagged[label].mean(), "precision": label[flagged].mean()}.items():
            if nowcast := window["metrics"].get(name):
                yield nowcast["low"] <= final <= nowcast["high"]


def healthy(jobs: list[Outcomes], seats: int, is_quick: bool, runs: int, seed: int) -> None:
    """Prints the incidents of healthy runs, and how often the intervals in their last reports hold the truth."""
    truth, months = churn_truth(seed), runs * JUDGED_DAYS / 30
    rates = "Runs that paged", "Critical incidents a month", "Notified incidents a month"
    heading(
        "Outcomes", "Customers", "Months", *rates, "Intervals that hold the truth", "Nowcasts that hold the final value"
    )
    for job in jobs:
        paged, critical, notified, holding, nowcasts = 0, 0, 0, 0, list[bool]()
        for run in range(runs):
            random = np.random.default_rng([seed, seats, run, job == "by customer"])
            customers = draw_customers(random, seats, JUDGED_DAYS + WAIT_DAYS + 1)
            report = run_engine(customers, job, is_quick, random)
            nowcasts += _nowcasts_hold(report, customers)
            sent = [*announcements(report)]
            pages = len({each.incident for each in sent if each.severity == "critical"})
            paged, critical = paged + bool(pages), critical + pages
            notified += len({each.incident for each in sent})
            for alert in report["alerts"]:
                print(f"{job}, run {run}: {alert['started']} {alert['name']}: {alert['summary']}", file=sys.stderr)
            figures = report["models"]["m"]["versions"]["v1"]["mature"]["metrics"]
            holding += sum(figures[name]["low"] <= truth[name] <= figures[name]["high"] for name in CHURN_METRICS)
        counts = (f"{count / months:.2f} ({count})" for count in (critical, notified))
        row(
            job,
            f"{seats:,}",
            f"{months:g}",
            f"{paged} of {runs}",
            *counts,
            f"{holding / runs / len(CHURN_METRICS):.0%}",
            f"{sum(nowcasts)} of {len(nowcasts)}",
        )


def faults(jobs: list[Outcomes], seats: int, is_quick: bool, runs: int, seed: int) -> None:
    """Prints how many faults page, and the median time from when their first predictions are mature."""
    heading("Fault", "Customers", *jobs)
    mature_at = MONDAY + (FAULT_DAY + WAIT_DAYS + 1) * DAY
    for title, fault in FAULTS.items():
        cells = []
        for job in jobs:
            delays = []
            for run in range(runs):
                random = np.random.default_rng([seed, seats, run, 2])
                customers = draw_customers(random, seats, FAULT_DAY + WAIT_DAYS + 1 + CATCH_DAYS)
                score = np.concatenate([customers.score[:FAULT_DAY], fault(customers.score[FAULT_DAY:], random)])
                alerts = run_engine(replace(customers, score=score), job, is_quick, random)["alerts"]
                starts = [micros(alert["started"]) for alert in alerts if alert["name"] == "MetricDrop"]
                delays += sorted((start - mature_at) / DAY for start in starts if start >= mature_at)[:1]
            cells.append(f"{len(delays)} of {runs}" + (f", in {np.median(delays):.1f} days" if delays else ""))
        row(title, f"{seats:,}", *cells)
