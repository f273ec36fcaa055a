"""Measures the quality of alerts on real and on simulated streams, and prints Markdown tables.

On real streams:
- healthy: the incidents of each stream as it is, and the dates of bike's and Census's pages.
- faults: how many injected severe faults page within their week.
- features: how many injected broken features alert within their week.

On simulated streams:
- quiet: the false notifications on healthy streams, beside those of two common rules.
- detection: how soon an injected incident raises an alert.
- causes: how often the alert names the broken feature first.
"""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import numpy as np
from scipy.stats import ks_2samp

from benchmarks.incidents import BREAKS, STRONGEST, causes_named, detection_times
from benchmarks.real import run as real
from benchmarks.streams import Rows, Run, Stream
from benchmarks.tables import heading, row
from monitor.core.times import DAY, HOUR, iso

MONTH = 30 * DAY
BASELINE_HOURS = 7 * 24
ROWS_PER_HOUR_FOR_KS = 2000
RULES = "sigma", "ks"
_ZIPF = 1 / np.arange(1, 301)

HEALTHY = {
    "200,000 rows an hour": (Stream(200_000), 1),
    "300 uneven segments": (Stream(segments=tuple(_ZIPF / _ZIPF.sum())), 3),
    "Daily and weekly cycles, 20,000 rows an hour": (Stream(20_000, cycles=True), 2),
    "Daily and weekly cycles": (Stream(cycles=True), 3),
    "20 features": (Stream(features=20), 3),
    "Rows repeated five times": (Stream(repeats=5), 3),
    "0.2% positives": (Stream(intercept=-12), 3),
    "Labels whose delay depends on the class": (Stream(delays="by class"), 3),
    "Labels in a nightly batch": (Stream(delays="nightly"), 3),
    "2,000 rows an hour": (Stream(), 3),
    "200 rows an hour": (Stream(200), 3),
}
"""Each healthy stream, with the number of months to run. Each month starts a new model that has no baseline yet."""
WOBBLE = {"A slow, harmless wobble in accuracy": (Stream(wobble=True), 2)}


class CommonRules:
    """Counts the alarms of two common rules: accuracy outside its mean ± 3 SD, and a KS test of each feature at 5%.

    Each hour is compared with the first week, with every label known at once. An alarm that goes on counts once.
    """

    def __init__(self) -> None:
        self.alarms: Counter[str] = Counter()
        self._accuracies: list[float] = []
        self._features: list[np.ndarray] = []
        self._alarming: set[tuple[str, int]] = set()

    def observe(self, rows: Rows) -> None:
        accuracy = np.mean(rows.label == (rows.score >= 0.5))
        features = rows.features[:: len(rows.ts) // (2 * ROWS_PER_HOUR_FOR_KS) + 1]
        if len(self._accuracies) < BASELINE_HOURS:
            self._accuracies.append(accuracy)
            self._features.append(features[:60])
            return
        off = abs(accuracy - np.mean(self._accuracies)) > 3 * np.std(self._accuracies)
        p_values = ks_2samp(features, np.concatenate(self._features), method="asymp").pvalue
        alarming = {("ks", at) for at in np.flatnonzero(p_values < 0.05)} | ({("sigma", 0)} if off else set())
        self.alarms.update(rule for rule, _ in alarming - self._alarming)
        self._alarming = alarming


def healthy_month(name: str, seed: int, every: str) -> Counter[str]:
    """Returns the number of false alarms of each rule in one month. The product's count has the key "ours"."""
    stream, rules = (HEALTHY | WOBBLE)[name][0], CommonRules()
    with closing(Run(stream, seed, every)) as run:
        for rows in run.steps(MONTH, HOUR):
            rules.observe(rows)
        for alert in run.notified:
            print(f"{name}, seed {seed}, from {iso(run.start)}: {alert.key.name}: {alert.summary}", file=sys.stderr)
        return rules.alarms + Counter(ours=len(run.notified))


def quiet(pool: ProcessPoolExecutor, seeds: list[int], every: str, only: str) -> None:
    """Prints the false notifications on each healthy stream whose name contains `only`."""
    streams = {name: months for name, (_, months) in (HEALTHY | WOBBLE).items() if only in name}
    runs = {
        name: [pool.submit(healthy_month, name, seeds.pop(), every) for _ in range(n)] for name, n in streams.items()
    }
    heading("Stream", "Months", "Notifications", "A month", "Mean ± 3 SD, a month", "KS at 5%, a month")
    totals = {name: sum((run.result() for run in months), Counter[str]()) for name, months in runs.items()}

    def show(name: str, alarms: Counter[str], months: int) -> None:
        row(
            name,
            months,
            alarms["ours"],
            f"{alarms['ours'] / months:.2f}",
            *(f"{alarms[r] / months:.1f}" for r in RULES),
        )

    healthy = [name for name in reversed(streams) if name in HEALTHY]
    for name in healthy:
        show(name, totals[name], streams[name])
    if healthy:
        show("**All**", sum((totals[name] for name in healthy), Counter[str]()), sum(streams[name] for name in healthy))
    for name in streams.keys() & WOBBLE:
        show(name, totals[name], streams[name])


def detection(pool: ProcessPoolExecutor, seeds: list[int], models: int = 4, rounds: int = 5) -> None:
    """Prints how many minutes each incident takes to raise an alert, with and without seasonality."""
    runs = [[pool.submit(detection_times, cycles, seeds.pop(), rounds) for _ in range(models)] for cycles in (0, 1)]
    heading("Incident", "No cycles: median minutes", "Slowest", "With cycles: median minutes", "Slowest")
    for name in runs[0][0].result():
        times = [[time for run in some for time in run.result()[name]] for some in runs]
        row(name, *(f"{figure(each):.0f}" for each in times for figure in (np.median, max)))


def causes(pool: ProcessPoolExecutor, seeds: list[int], models: int = 2, rounds: int = 5) -> None:
    """Prints how often the first alert ranks the broken feature first, for each way of breaking a feature."""
    runs = [pool.submit(causes_named, seeds.pop(), rounds) for _ in range(models)]
    heading("Feature", "How it breaks", "Ranked first")
    for name, (feature, *_) in BREAKS.items():
        named = [is_first for run in runs for is_first in run.result()[name]]
        row("Strongest" if feature == STRONGEST else "Weak", name.strip(), f"{sum(named)} of {len(named)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", default="15m", help="the bucket and the time between checks, in the part quiet")
    parser.add_argument("--only", default="", help="in the part quiet, the streams whose name has this")
    parser.add_argument("--processes", type=int, default=2)
    real.add_arguments(parser)
    options = parser.parse_args()
    parts = {
        "quiet": lambda *given: quiet(*given, options.every, options.only),
        "detection": detection,
        "causes": causes,
    }
    if unknown := set(options.parts) - {*real.PARTS, *parts}:
        parser.error(f"there is no part named {min(unknown)}; choose from {', '.join([*real.PARTS, *parts])}")
    with ProcessPoolExecutor(options.processes) as pool:
        if real_parts := [name for name in real.PARTS if name in (options.parts or real.PARTS)]:
            real.run(pool, real_parts, options)
        for at, (name, part) in enumerate(parts.items()):
            if name in (options.parts or parts):
                part(pool, np.random.default_rng([options.seed, at]).integers(10**6, size=100).tolist())


if __name__ == "__main__":
    main()
