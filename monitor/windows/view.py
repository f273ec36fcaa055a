"""Gives the checks, the experiments and the report a read-only view of one model at one moment.

A view reads windows from the model's buckets. A window has one of two bases. A *provisional* window ends now, and some
of its labels are still to come. A *mature* window ends where the labels can be taken as complete (see maturity.py).

A window's times are event times. It includes its start and excludes its end.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.config.limits import Basis
from monitor.config.model import ModelSettings, for_version
from monitor.config.sections import Timing
from monitor.core.arrays import Bools
from monitor.core.times import DAY, MAX_TIME, MIN_TIME, floor
from monitor.join.codebook import Codebook
from monitor.stats.intervals import Estimate
from monitor.tasks.base import Task
from monitor.tasks.metric import GroupedStats, Metric
from monitor.windows.buckets import Buckets
from monitor.windows.health import IngestHealth
from monitor.windows.label_ages import LabelAges
from monitor.windows.reference import Reference


@dataclass(frozen=True)
class Window:
    """The aggregates of the predictions in a range of time."""

    start: int
    end: int
    basis: Basis
    stats: GroupedStats


@dataclass(frozen=True)
class ModelView:
    """One model at one moment. A view is valid until the model next takes events."""

    settings: ModelSettings
    task: Task  # the model's task, with the adjustments through which its metrics are read
    timing: Timing
    metrics: dict[str, Metric]
    codebook: Codebook
    buckets: Buckets
    health: IngestHealth
    clock: int  # the model's clock: all events that arrived before this have been taken
    confirmed: int  # the clock, without a leap that no input has confirmed yet
    now: int  # where provisional windows end
    mature_until: int | None  # where mature windows end; None while nothing is mature
    retired: dict[int, int]  # by version code, when each version that has stopped serving was retired
    new_versions: dict[int, int]  # by version code, since when each version but the first has been serving
    references: dict[str, Reference]  # by version name
    revised: float  # a running count of the predictions and outcomes that changed buckets which were already mature
    blocks: bool  # whether the only labels are positives that the model let through, so a better model gets fewer
    is_final: bool = False  # whether a replay has ended
    label_ages: LabelAges | None = None  # only a binary model has them
    _windows: dict[Hashable, Window] = field(default_factory=dict, init=False)
    _ranges: dict[tuple[int, int, bool], Cells] = field(default_factory=dict, init=False)

    def end(self, basis: Basis) -> int:
        """Returns where the windows of a basis end."""
        return self.mature_until if basis == "mature" and self.mature_until is not None else self.now

    def window(self, length: int, basis: Basis, segments: bool = False, whole_days: bool = False) -> Window:
        """Returns the latest window. While nothing is mature, the result is provisional, whatever `basis` asks for.

        With `whole_days` the window ends at midnight UTC, so its edges stay exact after buckets are rolled up.
        """
        if self.mature_until is None:
            basis = "provisional"
        end = floor(self.end(basis), DAY) if whole_days else self.end(basis)
        if (key := (length, basis, whole_days, segments)) not in self._windows:
            by_segment = self._windows.get((length, basis, whole_days, True))
            cells = by_segment.stats.stored.overall() if by_segment else self._cells(key, end - length, end, segments)
            self._windows[key] = Window(end - length, end, basis, self.stats_by_group(cells))
        return self._windows[key]

    def total(self, segments: bool = False) -> GroupedStats:
        """Returns the aggregates of every prediction so far."""
        return self.stats_by_group(self._cells("total", MIN_TIME, MAX_TIME, segments))

    def mature_total(self, segments: bool = False) -> Window:
        """Returns the aggregates of every mature prediction. While none is mature, returns the provisional total."""
        cells = self._cells("total", MIN_TIME, MAX_TIME, segments)
        if self.mature_until is not None:
            immature = self.buckets.sliding_sum(("total", "immature"), self.mature_until, MAX_TIME, segments)
            if len(mature := (cells - immature.where(~immature.is_imputed)).without_empty()):
                return Window(MIN_TIME, self.mature_until, "mature", self.stats_by_group(mature))
        return Window(MIN_TIME, self.now, "provisional", self.stats_by_group(cells))

    def between(self, start: int, end: int, segments: bool = False) -> Cells:
        """Reads the stored cells of any range of time once, without keeping a sliding sum for it."""
        return self._cells(None, start, end, segments)

    def shared_between(self, start: int, end: int, segments: bool = False) -> Cells:
        """Reads as `between` does, and keeps the cells for the other alerts that ask this view for the same range."""
        if (start, end, segments) not in self._ranges:
            self._ranges[start, end, segments] = self.between(start, end, segments)
        return self._ranges[start, end, segments]

    def stats_by_group(self, cells: Cells) -> GroupedStats:
        """Adjusts the stored cells of a whole window, and prepares them for computing metrics."""
        return self.task.adjusted_stats(cells)

    def awaits_negatives(self, stats: GroupedStats) -> Bools:
        """Marks the groups whose negative labels are all still to come.

        Under `absent: negative`, a young prediction has a positive label or none, so any precision would be 1.
        """
        if self.settings.labels.absent != "negative" or self.settings.task != "binary" or not stats.confusion:
            return np.zeros(len(stats), bool)
        has_only_positives = (stats.confusion.actual[:, 0] == 0) & (stats.labelled > 0)
        is_waiting: Bools = has_only_positives & (stats.labelled < stats.labellable)
        return is_waiting

    def needs_negatives(self, metric: Metric) -> bool:
        """Says whether a metric is meaningless without negative labels. Only the task's own metrics are known to be."""
        is_users = metric.name in self.settings.metrics or metric.name in self.settings.values
        return metric.needs_labels and metric.needs.negatives and not is_users

    def estimate(self, stats: GroupedStats, metric: Metric) -> Estimate:
        """Estimates a metric on data that may be provisional. It is undefined while it lacks its negatives."""
        estimate = stats.estimate(metric)
        if self.needs_negatives(metric) and (is_waiting := self.awaits_negatives(stats)).any():
            return estimate.undefined_where(is_waiting)
        return estimate

    def segment_is_gone(self, version: int, segment: int, length: int = 0) -> bool:
        """Says whether a segment has had no predictions lately, while its version still has some.

        "Lately" is `length` or the longest window, whichever is longer, on both bases.
        """
        length = max(length, *self.timing.windows.values())
        windows = [self.window(length, basis, segments=True).stats.groups for basis in get_args(Basis)]
        return all((version, 0) in groups and (version, segment) not in groups for groups in windows)

    def reference(self, version: str) -> Reference | None:
        return for_version(self.references, version)

    def _cells(self, name: Hashable, start: int, end: int, segments: bool) -> Cells:
        """Reads a range, as a sliding sum if `name` is not None.

        An absent outcome counts as negative, or as zero, only in the mature part of the range.
        """

        def read(part: str, start: int) -> Cells:
            if name is None:
                return self.buckets.read(start, end, segments)
            return self.buckets.sliding_sum((name, part), start, end, segments)

        cells = read("whole", start)
        if self.mature_until is None or self.mature_until <= start or not cells.is_imputed.any():
            return cells
        if self.mature_until < end:
            immature = read("immature", self.mature_until)
            cells = (cells - immature.where(immature.is_imputed)).without_empty()
        return cells.with_imputed()
