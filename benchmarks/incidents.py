"""Defines the incidents that the alert benchmarks inject into a stream, and the trials that inject them."""

from contextlib import closing
from functools import partial

import numpy as np

from benchmarks.streams import Incident, Rows, Run, Stream
from monitor.checks.findings import AlertKey
from monitor.core.times import DAY, HOUR, MINUTE

TIMEOUT = 12 * HOUR
"""How long an incident may go on without an alert before it counts as missed."""
SEGMENT_SHARES = (0.1, 0.3, 0.3, 0.3)
"""The traffic shares of four segments. The first segment is the one that breaks."""
STRONGEST, WEAK, HARMLESS = 0, 3, 4
"""The indexes of three features, named after their weight in the model."""


def lose_accuracy(rows: Rows, stream: Stream, points: float = 0.05) -> None:
    """Lowers accuracy by `points`, by inverting the labels of some right answers at random."""
    right = np.flatnonzero(rows.label == (stream.score(rows.features) >= 0.5))
    rows.label[right[rows.random.random(len(right)) < points * len(rows.ts) / max(len(right), 1)]] ^= True


def shift(rows: Rows, by: float = 0.5) -> None:
    rows.features[:, HARMLESS] += by


def kill_segment(rows: Rows) -> None:
    """Makes the model answer "no" throughout the first segment, so that recall there falls to 0."""
    rows.muted = rows.segment == 0


def break_feature(rows: Rows, feature: int, share: float, scale: float, offset: float) -> None:
    """Rescales a feature in a share of the rows. As a decoy, a feature that the model ignores drifts by 1 SD."""
    hit = rows.random.random(len(rows.ts)) < share
    rows.features[hit, feature] = rows.features[hit, feature] * scale + offset
    shift(rows, 1)


BREAKS = {
    "missing in half the rows": (STRONGEST, 0.5, 1, np.nan),
    "stuck at one value": (STRONGEST, 1, 0, 0),
    "ten times too large": (STRONGEST, 1, 10, 0),
    "-999 in a fifth of the rows": (WEAK, 0.2, 0, -999),
    "five deviations too high": (WEAK, 1, 1, 5),
    "ten times too large ": (WEAK, 1, 10, 0),
}
"""The arguments of `break_feature` for each way of breaking: feature, share, scale and offset."""


def is_drop(key: AlertKey) -> bool:
    return key.name == "MetricDrop"


def detection_times(cycles: bool, seed: int, rounds: int) -> dict[str, list[float]]:
    """Returns the minutes of mature data that each incident needed to raise its alert, or infinity if it did not."""
    stream = Stream(cycles=cycles, segments=SEGMENT_SHARES)
    trials: dict[str, tuple[Incident, object]] = {
        "Accuracy falls by 5 points": (partial(lose_accuracy, stream=stream), is_drop),
        "A feature shifts by half a deviation": (shift, lambda key: key.feature == f"x{HARMLESS}"),
        "Recall falls to 0 in a tenth of the traffic": (kill_segment, lambda key: is_drop(key) and key.value == "c0"),
    }
    times: dict[str, list[float]] = {name: [] for name in trials}
    with closing(Run(stream, seed, "1m")) as run:
        run.hurry(9 * DAY)
        for _ in range(rounds):
            for name, (incident, wanted) in trials.items():
                began = run.now
                alert = run.first_alert(incident, wanted, TIMEOUT)
                times[name].append((alert.window_end - began) / MINUTE if alert else np.inf)
    return times


def causes_named(seed: int, rounds: int) -> dict[str, list[bool]]:
    """Returns, for each trial of each break, whether the first MetricDrop had the broken feature as first suspect."""
    named: dict[str, list[bool]] = {name: [] for name in BREAKS}
    with closing(Run(Stream(features=20, segments=SEGMENT_SHARES), seed, "1m")) as run:
        run.hurry(9 * DAY)
        for _ in range(rounds):
            for name, (feature, share, scale, offset) in BREAKS.items():
                incident = partial(break_feature, feature=feature, share=share, scale=scale, offset=offset)
                alert = run.first_alert(incident, is_drop, TIMEOUT)
                named[name].append(bool(alert and alert.suspects and alert.suspects[0].field == f"x{feature}"))
    return named
