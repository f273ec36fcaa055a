"""Injects incidents into simulated streams, and measures how soon they alert and what their notifications name.

Each stream's history is learned once. A trial runs on a copy of that state, and the model then lives on for a while,
so that the trials begin at different hours, weekdays and phases of the wobble.
"""

import argparse
import re
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.streams import Run
from benchmarks.tables import heading, row
from benchmarks.traffic import Incident, Rows, Stream
from monitor.alerting import templates
from monitor.checks.findings import AlertKey
from monitor.core.times import DAY, HOUR, MINUTE

TRIAL_SPACING = 41 * HOUR
TIMEOUT = 7 * DAY
"""How long an incident may go on without an alert before it counts as missed."""
TOLD_WITHIN = 6 * HOUR
"""The notifications of this long after a feature broke are searched for its name."""
SEGMENT_SHARES = (0.1, 0.3, 0.3, 0.3)
"""The traffic shares of the countries c0 to c3."""
SMALL_COUNTRY, LARGE_COUNTRY = 0, 1
STRONGEST, WEAK, HARMLESS = 0, 3, 4
"""The indexes of three features, named after their weight in the model."""
TRAFFIC = {
    "Steady": Stream(segments=SEGMENT_SHARES),
    "Cycles": Stream(segments=SEGMENT_SHARES, cycles=True),
    "Wobble": Stream(segments=SEGMENT_SHARES, wobble=True),
}
LESSER_TRIALS = 3
"""Incidents other than the drop in accuracy are injected in one trial of this many."""


def lose_accuracy(rows: Rows, stream: Stream, points: float = 0.05) -> None:
    """Lowers a binary model's accuracy by `points`, by inverting the labels of some right answers at random."""
    right = np.flatnonzero(rows.label == stream.served(stream.output(rows.ts, rows.features)))
    rows.label[right[rows.random.random(len(right)) < points * len(rows.ts) / max(len(right), 1)]] ^= True


def shift(rows: Rows, by: float = 0.5) -> None:
    rows.features[:, HARMLESS] += by


def kill_segment(rows: Rows) -> None:
    """Makes the model answer "no" throughout the small country, so that recall there falls to 0."""
    rows.muted = rows.segment == SMALL_COUNTRY


class Break(NamedTuple):
    """Rescales a feature in a share of the rows, of one country or of all."""

    feature: int
    share: float
    scale: float
    offset: float
    country: int | None = None

    def __call__(self, rows: Rows) -> None:
        hit = rows.random.random(len(rows.ts)) < self.share
        if self.country is not None:
            hit &= rows.segment == self.country
        rows.features[hit, self.feature] = rows.features[hit, self.feature] * self.scale + self.offset

    def with_decoy(self, rows: Rows) -> None:
        """Breaks the feature, while one that the model ignores drifts by a standard deviation everywhere."""
        self(rows)
        shift(rows, 1)


BREAKS = {
    "The strongest is missing in half the rows": Break(STRONGEST, 0.5, 1, np.nan),
    "The strongest is stuck": Break(STRONGEST, 1, 0, 0),
    "A weak one is -999 in a fifth of the rows": Break(WEAK, 0.2, 0, -999),
    "A weak one is ten times too large": Break(WEAK, 1, 10, 0),
    "The strongest is missing in 30% of the traffic": Break(STRONGEST, 1, 1, np.nan, LARGE_COUNTRY),
    "The strongest is stuck in 10% of the traffic": Break(STRONGEST, 1, 0, 0, SMALL_COUNTRY),
    "A weak one is ten times too large in 30% of the traffic": Break(WEAK, 1, 10, 0, LARGE_COUNTRY),
    "A weak one is -999 in 10% of the traffic": Break(WEAK, 1, 0, -999, SMALL_COUNTRY),
}


def is_drop(key: AlertKey) -> bool:
    return key.name == "MetricDrop"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the parts detection and causes")
    group.add_argument("--age", type=int, default=21, help="the model's age at its first trial, in days")
    group.add_argument("--trials", type=int, default=9, help="for a drop in accuracy; other incidents get a third")


def _histories(name: str, stream: Stream, bucket: str, trials: int, options: argparse.Namespace) -> Iterator[Run]:
    """Yields one healthy run at the time of each trial."""
    began = time.process_time()
    with closing(Run(stream, zlib.crc32(f"{options.seed} {name}".encode()), bucket)) as run:
        for at in range(trials):
            run.hurry(TRIAL_SPACING if at else options.age * DAY)
            yield run
    print(f"{name}: {time.process_time() - began:.0f} s of CPU", file=sys.stderr)


class Delay(NamedTuple):
    """The minutes from an incident's start to its alert. Both are infinite if it was missed."""

    clock: float
    data: float  # to the end of the mature data that the alert was based on, which leaves out the labels' delay


def _delays(traffic: str, options: argparse.Namespace) -> dict[str, list[Delay]]:
    stream = TRAFFIC[traffic]
    incidents: dict[str, tuple[Incident, object]] = {
        "Accuracy falls by 5 points": (partial(lose_accuracy, stream=stream), is_drop),
        "Recall falls to 0 in a tenth of the traffic": (kill_segment, is_drop),
        "A feature is missing in half the rows": (Break(HARMLESS, 0.5, 1, np.nan), lambda key: key.feature == "x4"),
    }
    delays = defaultdict(list)
    for at, run in enumerate(_histories(traffic, stream, "1m", options.trials, options)):
        for name in [*incidents][: 1 if at % LESSER_TRIALS else None]:
            alert = run.first_alert(*incidents[name], TIMEOUT)
            times = (alert.started, alert.window_end) if alert else (np.inf, np.inf)
            delays[name].append(Delay(*((each - run.now) / MINUTE for each in times)))
    return delays


def detection(pool: Executor, options: argparse.Namespace) -> None:
    """Prints how many minutes each incident takes to raise its alert, under each kind of traffic."""
    runs = {traffic: pool.submit(_delays, traffic, options) for traffic in TRAFFIC}
    heading("Traffic", "Incident", "Caught", "Median minutes", "Slowest", "Median minutes of mature data")
    for traffic, future in runs.items():
        for name, delays in future.result().items():
            clock, data = np.array(delays).T
            minutes = (np.median(clock), clock.max(), np.median(data))
            cells = (f"{each:,.0f}" if np.isfinite(each) else "Missed" for each in minutes)
            row(traffic, name, f"{np.isfinite(clock).sum()} of {len(clock)}", *cells)


class Told(NamedTuple):
    """What a receiver was sent about a broken feature."""

    page: bool
    feature: bool  # the text of some notification names the feature
    country: bool | None  # None for a break in all countries
    both: bool | None
    first_suspect: bool  # in the last notification with a drop, no other feature is suspected before it
    notifications: int


def _told(run: Run, broken: Break) -> Told:
    *_, twin = run.trial(broken.with_decoy, TOLD_WITHIN)
    sent = [notification for notification in twin.notifications if notification.is_firing]
    words = {word for notification in sent for word in re.findall(r"\w+", templates.text(notification))}
    drops = [[alert for alert in notification.ranked_alerts if is_drop(alert.key)] for notification in sent]
    last_drop = next((alerts[0] for alerts in reversed(drops) if alerts), None)
    suspects = [each.field for each in last_drop.suspects if each.field != "country"] if last_drop else []
    feature = f"x{broken.feature}"
    country = None if broken.country is None else f"c{broken.country}" in words
    both = country and feature in words
    return Told(bool(last_drop), feature in words, country, both, suspects[:1] == [feature], len(sent))


def _tell_all(options: argparse.Namespace) -> dict[str, list[Told]]:
    told, trials = defaultdict(list), len(range(0, options.trials, LESSER_TRIALS))
    for run in _histories("Causes", Stream(features=10, segments=SEGMENT_SHARES), "15m", trials, options):
        for name, broken in BREAKS.items():
            told[name].append(_told(run, broken))
    return told


def causes(pool: Executor, options: argparse.Namespace) -> None:
    """Prints how often a receiver is told which feature broke, and where, while a decoy drifts."""
    columns = "Paged", "Feature named", "Country named", "Both named", "First feature suspected"
    results = pool.submit(_tell_all, options).result()
    heading("Broken feature", *columns, "Most notifications")
    for name, trials in results.items():
        *answers, notifications = zip(*trials, strict=True)
        row(name, *("" if None in each else f"{sum(each)} of {len(each)}" for each in answers), max(notifications))
