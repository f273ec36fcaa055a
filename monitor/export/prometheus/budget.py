"""Keeping a model's series within `max_series`."""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from monitor.config.model import ModelSettings
from monitor.export.prometheus.series import Series
from monitor.report.summaries import MAX_CONFUSED_PAIRS, MAX_SMALL_MATRIX_CLASSES

MAX_STATE_SERIES = 30
MAX_SCORE_CURVE_SERIES, MAX_ERROR_HISTOGRAM_SERIES = 429, 44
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
    task = settings.ml_task
    of_task, classes = settings.ml_task.metrics, len(settings.classes)
    metrics, windows = len(of_task) + len(settings.values), len(settings.timing.windows)
    trivial = sum(metric.better is not None for metric in of_task) if task.has_single_label else 0
    each = 4 + 3 * metrics + trivial
    each += MAX_SCORE_CURVE_SERIES if task.has_positive_class else 0
    each += MAX_ERROR_HISTOGRAM_SERIES if task.has_numeric_labels else 0
    each += classes**2 if classes <= MAX_SMALL_MATRIX_CLASSES else 0
    each += MAX_CONFUSED_PAIRS + (1 + len(task.class_metrics)) * classes if task.class_metrics else 0
    offline = metrics * (1 + 3 * windows) if settings.reference else 0
    by_value = sum(None in limit.segment.values() for limit in settings.alerts)
    own = MAX_STATE_SERIES + len(settings.alerts) - by_value + 2 * windows * each + offline
    own += windows * (2 * len(settings.watched) + sum(metric.estimable for metric in of_task))
    of_outputs = [USUAL_BINS if task.output_kind == "numeric" else classes, classes or USUAL_BINS]
    bins = [USUAL_BINS] * len(settings.features) + (of_outputs if task.has_single_label else [])
    own += sum(DISTANCES + 2 * count for count in bins)
    return own, 2 * windows * (2 + metrics) + by_value
