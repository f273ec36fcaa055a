"""Counts the incidents of healthy simulated streams, each of which is one model that runs for months."""

import argparse
import sys
import time
import zlib
from collections import Counter
from concurrent.futures import Executor
from contextlib import closing

import numpy as np
from scipy.stats import ks_2samp

from benchmarks.real.scoring import MONTH, Noise, Period, noise
from benchmarks.streams import Run
from benchmarks.tables import heading, row
from benchmarks.traffic import Rows, Stream, zipf_shares
from monitor.config.base import period
from monitor.core.times import HOUR
from monitor.report.build import build_report

BUCKET = "15m"
RATE = 500
_COUNTRIES = (0.1, 0.3, 0.6)
STREAMS = {
    "Steady": Stream(RATE),
    "Daily and weekly cycles, 3 segments": Stream(RATE, cycles=True, segments=_COUNTRIES),
    "Wobble, 2,000 rows an hour": Stream(wobble=True),
    "Wobble and a season, 2,000 rows an hour": Stream(wobble=True, season=True),
    "Categorical features with a long tail": Stream(RATE, categorical=True),
    "Multiclass, with wobble": Stream(RATE, "multiclass", wobble=True),
    "Regression, with cycles and wobble": Stream(RATE, "regression", cycles=True, wobble=True),
    "Regression, with growing volume": Stream(RATE, "regression", growth=True),
    "0.2% positives": Stream(RATE, intercept=-12),
    "Labels in a nightly batch": Stream(RATE, delays="nightly"),
}
MORE_STREAMS = {
    "20 rows an hour": Stream(20),
    "Labels whose delay depends on the class": Stream(RATE, delays="by class"),
    "Rows repeated five times": Stream(RATE, repeats=5),
    "20 features": Stream(RATE, features=20),
    "300 uneven segments, 2,000 rows an hour": Stream(segments=tuple(zipf_shares(300))),
    "Cycles, wobble and a season, 20,000 rows an hour": Stream(20_000, cycles=True, wobble=True, season=True),
    "200,000 rows an hour": Stream(200_000),
}
COMMON_RULES = "Mean ± 3 SD", "KS at 5%"


class CommonRules:
    """Counts the alarms of two common rules: a metric outside its mean ± 3 SD, and a KS test of each numeric feature.

    Each hour is compared with the first week, with every label known at once. An alarm that goes on counts once.
    """

    BASELINE_HOURS, BASELINE_ROWS_PER_HOUR, MAX_ROWS = 7 * 24, 60, 4000

    def __init__(self, stream: Stream) -> None:
        self.alarms: Counter[str] = Counter()
        self._stream = stream
        self._metrics: list[float] = []
        self._features: list[np.ndarray] = []
        self._alarming: set[tuple[str, int]] = set()

    def observe(self, rows: Rows) -> None:
        is_regression, hours = self._stream.task == "regression", rows.ts // HOUR
        losses = (
            abs(rows.label - rows.output[:, 0]) if is_regression else rows.label != self._stream.served(rows.output)
        )
        for hour in np.unique(hours):
            features = rows.features[hours == hour]
            self._observe_hour(losses[hours == hour].mean(), features[:: len(features) // self.MAX_ROWS + 1])

    def _observe_hour(self, metric: float, features: np.ndarray) -> None:
        if len(self._metrics) < self.BASELINE_HOURS:
            self._metrics.append(metric)
            self._features.append(features[: self.BASELINE_ROWS_PER_HOUR])
            return
        sigma, ks = COMMON_RULES
        p_values = ks_2samp(features, np.concatenate(self._features), method="asymp").pvalue
        alarming = {(ks, at) for at in np.flatnonzero(p_values < 0.05)}
        if abs(metric - np.mean(self._metrics)) > 3 * np.std(self._metrics):
            alarming.add((sigma, 0))
        self.alarms.update(rule for rule, _ in alarming - self._alarming)
        self._alarming = alarming


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the part quiet")
    group.add_argument("--months", type=float, default=4, help="how long each model runs")
    group.add_argument("--models", type=int, default=1, help="how many models run on each stream")
    group.add_argument("--every", type=period, default="3h", help=f"the time between checks, from {BUCKET} up")
    group.add_argument("--only", default="", help="run only the streams whose name has this")
    group.add_argument("--more-streams", action="store_true", help="add streams, of which some take far longer")
    group.add_argument("--common-rules", action="store_true", help="count the alarms of two common rules too")


def run(pool: Executor, options: argparse.Namespace) -> None:
    names = [name for name in STREAMS | (MORE_STREAMS if options.more_streams else {}) if options.only in name]
    runs = {name: [pool.submit(_run_model, name, at, options) for at in range(options.models)] for name in names}
    rules = COMMON_RULES if options.common_rules else ()

    def show(name: str, results: list[tuple[Noise, Counter[str]]]) -> None:
        months = sum(scores.months for scores, _ in results)
        counts = sum(scores.critical for scores, _ in results), sum(scores.notified for scores, _ in results)
        firing = np.mean([scores.firing for scores, _ in results])
        alarms = (f"{sum(alarms[rule] for _, alarms in results) / months:.1f}" for rule in rules)
        row(name, f"{months:g}", *(f"{count / months:.2f} ({count})" for count in counts), f"{firing:.0%}", *alarms)

    rates = "Critical incidents a month", "Notified incidents a month"
    heading("Stream", "Months", *rates, "Time alerting", *(f"{rule}, a month" for rule in rules))
    for name, models in runs.items():
        show(name, [model.result() for model in models])
    if runs:
        show("**All**", [model.result() for models in runs.values() for model in models])


def _run_model(name: str, model: int, options: argparse.Namespace) -> tuple[Noise, Counter[str]]:
    """Returns one model's scores, and the alarms of each of the common rules. Lists its alerts on stderr."""
    stream, began = (STREAMS | MORE_STREAMS)[name], time.process_time()
    seed, rules = zlib.crc32(f"{options.seed} {name} {model}".encode()), CommonRules(stream)
    with closing(Run(stream, seed, BUCKET)) as run:
        for rows in run.steps(round(options.months * MONTH), options.every):
            if options.common_rules:
                rules.observe(rows)
        report = build_report(run.engine)
    lines = [f"{name}, model {model}: {time.process_time() - began:.0f} s of CPU"]
    lines += [f"  {each['started']} {each['severity']} {each['name']}: {each['summary']}" for each in report["alerts"]]
    print("\n".join(lines), file=sys.stderr)
    return noise(report, Period(run.start, run.now), []), rules.alarms
