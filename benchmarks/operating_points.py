"""Measures the alerts and the experiments of a model with `operating_points`, for docs/benchmarks.md.

The fault gives some of the flagged negatives the highest scores. It changes no class served, and AUC only a little.
"""

import argparse
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import yaml
from numpy.random import Generator
from scipy.special import expit

from benchmarks.analyses import Trial, p_values
from benchmarks.real.scoring import Period, micros
from benchmarks.real.streams import SOURCES, read_stream, replay_stream
from benchmarks.streams import Run
from benchmarks.tables import heading, row
from benchmarks.traffic import WEIGHTS, Rows, Stream
from monitor.core.times import DAY, HOUR, WEEK, about
from monitor.stats.linearization import Cases

POINTS = {"fpr": [0.001, 0.01], "top": [0.02]}
PROMOTED = 0.008
"""The share of the negatives that the fault moves to the top."""
ROWS, ANALYSES = 20_000, 20


class WithPoints(Stream):
    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"operating_points": POINTS}


STREAMS = {
    "Steady, 500 rows an hour": WithPoints(500),
    "Cycles and wobble, 3 segments": WithPoints(500, cycles=True, wobble=True, segments=(0.1, 0.3, 0.6)),
    "2% positives, 2,000 rows an hour": WithPoints(intercept=-8),
}


def _listed(metrics: Iterable[str | None]) -> str:
    return ", ".join(f"{name} {count}" for name, count in Counter(metrics).items()) or "none"


def simulated(days: int) -> None:
    heading("Stream", "False `MetricDrop`s", "The fault pages on", "After")
    for title, stream in STREAMS.items():

        def promote(rows: Rows, stream: Stream = stream) -> None:
            flagged = np.flatnonzero((stream.output(rows.ts, rows.features)[:, 0] >= 0.5) & (rows.label == 0))
            chosen = rows.random.permutation(flagged)[: rows.random.poisson(PROMOTED * np.sum(rows.label == 0))]
            rows.features[chosen] += np.sign(WEIGHTS) * 3

        with closing(Run(stream, 0, "15m")) as run:
            run.hurry(days * DAY)
            false = [alert.key.metric for alert in run.engine.alerts if alert.key.name == "MetricDrop"]
            first = run.first_alert(promote, lambda key: key.name == "MetricDrop", 3 * DAY)
            row(title, _listed(false), *((first.key.metric, about(first.started - run.now)) if first else ("", "")))


def real(name: str = "flights") -> None:
    """Replays a real stream as it is, and with the fault in every eighth week."""
    if SOURCES[name].missing_files:
        return
    stream, random = read_stream(name, None), np.random.default_rng(0)
    model = {"task": "binary", "bucket": "1h", "windows": ["6h", "24h"], "rows": "off", "operating_points": POINTS}
    configuration = yaml.safe_dump({"models": {"model": model}})
    weeks = [Period(at, at + WEEK) for at in range(stream.span.start + 8 * WEEK, stream.span.end - WEEK, 8 * WEEK)]
    faulty, score, is_negative = stream, stream.columns["score"].astype(float), stream.columns["label"] == "0"
    for week in weeks:
        rows = stream.rows_in(week)
        flagged = rows[is_negative[rows] & (score[rows] >= 0.5)]
        chosen = random.permutation(flagged)[: round(PROMOTED * is_negative[rows].sum())]
        faulty = faulty.with_cells("score", chosen, "0.9999")

    heading("Stream", "`MetricDrop`s", f"Of {len(weeks)} weeks, those with a page")
    for title, each in {name: stream, f"{name}, with the fault": faulty}.items():
        drops = [alert for alert in replay_stream(each, configuration)["alerts"] if alert["name"] == "MetricDrop"]
        starts = [micros(alert["started"]) for alert in drops]
        paged = sum(any(week.start <= start < week.end + 12 * HOUR for start in starts) for week in weeks)
        row(title, _listed(alert["metric"] for alert in drops), paged)


def equal_arms(random: Generator, metric: str, noise: float | None) -> Trial:
    """Splits traffic 90 to 10. With `noise`, two versions instead score every id, and differ by that much at random."""
    step, label = np.arange(ROWS) * ANALYSES // ROWS, random.random(ROWS) < 0.1
    signal, arm = random.normal(1.8 * label - 2), (random.random(ROWS) < 0.1).astype(np.int64)
    if noise:
        step, label, signal, arm = step.repeat(2), label.repeat(2), signal.repeat(2), np.tile([0, 1], ROWS)
        signal = signal + random.normal(0, noise, 2 * ROWS)
    score = expit(signal)
    trial = Trial(ANALYSES, (metric,), step, arm, Cases(1 * (score >= 0.5), score[:, None], 1.0 * label))
    return replace(trial, id=np.arange(ROWS).repeat(2)) if noise else trial


def experiments(runs: int) -> None:
    heading("Equal arms", "Metric", "False winners", "Last p of a fixed test under 5%")
    for title, noise in {"Split 90 to 10": None, "Paired, nearly alike": 0.02, "Paired": 0.3}.items():
        for metric in ("recall_at_fpr_5pct", "precision_at_top_5pct"):
            random = np.random.default_rng(0)
            last = np.array(
                [[each[0, -1] for each in p_values(equal_arms(random, metric, noise))] for _ in range(runs)]
            )
            row(title, metric, *(f"{count} of {runs}" for count in (last < 0.05).sum(axis=0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=("simulated", "real", "experiments"))
    parser.add_argument("--days", type=int, default=45, help="of each healthy simulated stream")
    parser.add_argument("--runs", type=int, default=100, help="of each kind of experiment")
    options = parser.parse_args()
    if "simulated" in options.parts:
        simulated(options.days)
    if "real" in options.parts:
        real()
    if "experiments" in options.parts:
        experiments(options.runs)


if __name__ == "__main__":
    main()
