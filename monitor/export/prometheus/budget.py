"""Keeping a model's series within `max_series`."""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from monitor.config.model import ModelSettings
from monitor.export.prometheus.series import Series
from monitor.report.summaries import FEW_CLASSES, PAIRS_LISTED
from monitor.tasks.calibration import can_estimate
from monitor.tasks.catalogue import task_metrics

MAX_STATE_SERIES = 30
MAX_CURVE_SERIES = {"binary": 429, "regression": 44}
SERIES_PER_CLASS = 5
DISTANCES, USUAL_BINS = 9, 13
"""Of a field's drift. A categorical feature may have more bins."""


class Detail(IntEnum):
    """In the order of keeping: the last is the first to go."""

    METRICS = 0
    EXPERIMENTS = 1
    COMPARISONS = 2
    DRIFT = 3
    CONFUSION = 4
    CURVES = 5
    CLASSES = 6
    SEGMENTS = 7
    DRIFT_BINS = 8
    SEGMENT_EXTRAS = 9
    PROVISIONAL_DETAIL = 10


class Block(NamedTuple):
    """Series that are kept or dropped together, so that no matrix or curve is ever half there."""

    detail: Detail
    window: int  # the longer is kept first
    size: int  # and then the one with more predictions
    series: list[Series]


def within(blocks: Iterable[Block], room: int) -> tuple[list[Series], Counter[Detail]]:
    """The series that fit, and how many of each detail do not."""
    kept: list[Series] = []
    dropped: Counter[Detail] = Counter()
    for block in sorted(blocks, key=lambda block: (block.detail, -block.window, -block.size)):
        defined = [series for series in block.series if series.value is not None]
        if dropped or len(kept) + len(defined) > room:
            dropped[block.detail] += len(defined)
        else:
            kept += defined
    return kept, dropped


def expected_series(settings: ModelSettings) -> tuple[int, int]:
    """The most that one version needs without its segments, and that each value of a segment field adds."""
    of_task, classes = task_metrics(settings.task, settings.k), len(settings.classes)
    metrics, windows = len(of_task) + len(settings.values), len(settings.timing.windows)
    trivial = 0 if settings.task == "ranking" else sum(metric.better is not None for metric in of_task)
    each = 4 + 3 * metrics + trivial + MAX_CURVE_SERIES.get(settings.task or "", 0)
    each += classes**2 if classes <= FEW_CLASSES else 0
    each += PAIRS_LISTED + SERIES_PER_CLASS * classes if settings.task == "multiclass" else 0
    offline = metrics * (1 + 3 * windows) if settings.reference else 0
    by_value = sum(None in limit.segment.values() for limit in settings.alerts)
    own = MAX_STATE_SERIES + len(settings.alerts) - by_value + 2 * windows * each + offline
    own += windows * (2 * len(settings.watched) + sum(can_estimate(metric, settings.task) for metric in of_task))
    of_outputs = {"binary": [USUAL_BINS, 2], "multiclass": [classes] * 2, "regression": [USUAL_BINS] * 2}
    bins = [USUAL_BINS] * len(settings.features) + of_outputs.get(settings.task or "", [])
    own += sum(DISTANCES + 2 * count for count in bins)
    return own, 2 * windows * (2 + metrics) + by_value
