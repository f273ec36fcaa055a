"""Learns from a classifier's mature data who gets a label, and so decides how its metrics are corrected.

The decision is made for the whole model, and is stored. A window too thin to show that labels are selective is
therefore corrected like any other. The weights themselves come from each window (see tasks/selection.py).

Blocking is inferred only from the model's first mature data. Once that has shown positives among the flagged cases, a
later collapse of their positive rate is a fault, and raises MetricDrop.
"""

from collections.abc import Iterator
from math import sqrt

import msgspec

from monitor.aggregates.cells import Cells
from monitor.aggregates.statistics import count_labels_delayed
from monitor.config.model import ModelSettings
from monitor.core.times import MIN_TIME, floor
from monitor.stats.selection import COLLAPSE_RATIO, Dependence, deepest_collapse, dependence
from monitor.tasks.base import Adjustment, Task
from monitor.tasks.classifier import Classifier
from monitor.tasks.metric import GroupedStats
from monitor.tasks.selection import SelectionAdjustment, has_weights, make_up_for_sampling
from monitor.tasks.strata import POSITION
from monitor.windows.corrections import is_weighted_by_score
from monitor.windows.view import ModelView, Window

MAX_P_TO_ADJUST = 1e-6
"""The p-value under which the correction starts. It is so low because the tests are repeated many times."""
MAX_P_TO_HOLD = 1e-3
"""Under this p-value, a window raises no metric alert until the correction has started."""
KEPT_WEEKS = 5
"""The correction goes on for this long after the last evidence, so it outlasts the checks' recent past."""
MISSING_PER_SLOW_LABEL = 30
"""Each label that arrives in the last fifth of `wait` explains up to this many missing labels as merely late.

How long a label takes depends on its class, even at one score, so weights by score cannot make up for late labels.
"""
BLOCKED_Z, DOUBTFUL_Z = 4.5, 1.5
"""The standard errors of a collapse that show blocking, and those that keep the question open."""
FLAGGED_POSITIVES = 30
"""A model does not block once it has flagged this many positives, over at least a day, with no doubtful collapse."""
MAX_POSITIVES = 2000
"""The question is also closed once the mature data has this many positives."""


class SelectionState(msgspec.Struct):
    """What has been learned of who gets a label. This is a stored document."""

    by_score_until: int | None = None  # labels are weighted by score until this event time is mature
    by_class: bool = False  # whether the labels of all mature data depend on the true class alone
    are_labels_late: bool = False  # whether the labels that all mature data lacks seem to have missed `wait`
    blocked_from: int | None = None  # the `POSITION` from which cases are blocked
    is_unblocked: bool = False  # whether the first mature data has shown that no cases are blocked


class Selection:
    """Keeps one model's `SelectionState` up to date. A model whose predictions all get a label costs it no reads."""

    def __init__(self, state: SelectionState, settings: ModelSettings) -> None:
        self.state = state
        self._labels, self._timing = settings.labels, settings.timing
        task = settings.ml_task
        self._task = task if isinstance(task, Classifier) else None
        self._tested: dict[int, int] = {}  # by a window's length, which of its lengths the last test ended in
        self._is_incomplete = False  # whether a window has lacked labels since all mature data was last tested
        self._has_marks = False  # whether some mature predictions fail `labels.possible_where`
        self._next_total = MIN_TIME  # when all mature data is tested next, in event time

    @property
    def blocks(self) -> bool:
        """Whether the model's only labels are the positives that it lets through, so that fewer may be good news."""
        marks = bool(self._task and self._labels.possible_where)
        return self._labels.absent == "negative" and (marks or self.state.blocked_from is not None)

    def adjustments(self, has_unlabellable: bool) -> list[Adjustment]:
        """Returns any correction. `has_unlabellable` says that some stored predictions may fail `possible_where`."""
        by_score, blocked_from = self.state.by_score_until is not None, self.state.blocked_from
        if self._task and (has_unlabellable or by_score or blocked_from is not None):
            return [SelectionAdjustment(self._task, by_score, blocked_from)]
        return []

    def update(self, view: ModelView, first_prediction: int) -> None:
        """Tests whatever has become mature. Each window is tested once in its own length."""
        if not self._task or (end := view.mature_until) is None or end <= first_prediction:
            return
        state = self.state
        if self._labels.absent == "negative":
            is_wanted = state.blocked_from is None and not (state.is_unblocked or self._has_marks)
        else:
            for cells in self._due_windows(view, end):
                self.learn_from_window(cells, end)
            is_wanted = self._is_incomplete or view.is_final
        has_expired = state.by_score_until is not None and end >= state.by_score_until
        if has_expired:
            state.by_score_until = None  # It is renewed at once, if all mature data still needs it.
        if has_expired or (is_wanted and self._is_total_due(view, end, first_prediction)):
            self._is_incomplete, total = False, view.mature_total()
            if total.basis == "mature":
                self.learn_from_total(total.stats.stored, first_prediction, end)

    def forget(self, takes_first_data: bool) -> None:
        """Has the next `update` decide afresh, after some mature predictions were removed.

        Only the model's first data can show that it blocks nothing, so that finding stays unless it loses that data.
        """
        old = self.state
        by_score_until = None if old.by_score_until is None else MIN_TIME  # An expired correction is tested at once.
        self.state = SelectionState(by_score_until, is_unblocked=old.is_unblocked and not takes_first_data)

    def learn_from_window(self, cells: Cells, end: int) -> Dependence:
        """Tests the stored cells of some mature predictions, and starts or renews the correction if they need it."""
        assert self._task
        if self.state.are_labels_late:
            return "nothing"
        found = _dependence(self._task, cells, self._labels.wait, MAX_P_TO_ADJUST)
        if found == "score":
            self.state.by_score_until = floor(end, self._timing.day) + KEPT_WEEKS * self._timing.week
        return found

    def learn_from_total(self, cells: Cells, start: int, end: int) -> None:
        """Tests the stored cells of all mature predictions, which lie between two event times."""
        assert self._task
        if self._labels.absent == "unknown":
            overall = self._task.stats_by_group(cells.overall())
            self.state.are_labels_late = _are_missing_labels_late(overall, self._labels.wait)
            self.state.by_class = self.learn_from_window(cells, end) == "class"
        else:
            self._look_for_blocking(self._task, cells.overall().pooled(), has_a_day=end - start >= self._timing.day)

    def _due_windows(self, view: ModelView, end: int) -> Iterator[Cells]:
        """Yields the cells of each window that is due, and that lacks some labels."""
        timing = view.timing
        for length in timing.judged_windows.values():
            turn = end // min(length, timing.day)
            if self._tested.get(length) == turn:
                continue
            self._tested[length] = turn
            if length in timing.windows.values():
                if _lacks_labels(stats := view.window(length, "mature").stats):
                    self._is_incomplete = True
                    yield stats.stored
            elif self._is_incomplete:
                yield view.shared_between(floor(end, timing.day) - length, floor(end, timing.day))

    def _is_total_due(self, view: ModelView, end: int, first_prediction: int) -> bool:
        """Says whether the mature data has grown by a quarter or by a day, or a replay has reached its end."""
        if end < self._next_total and not (view.is_final and end == view.now):
            return False
        self._next_total = end + min((end - first_prediction) // 4, view.timing.day)
        return True

    def _look_for_blocking(self, task: Classifier, cells: Cells, has_a_day: bool) -> None:
        """Searches pooled cells for signs of blocking, unless `possible_where` has already marked some predictions."""
        table = task.bin_table(cells)
        if table.unlabellable.any():
            self._has_marks = True
            return
        bands = table.bands()
        if collapse := deepest_collapse(bands, BLOCKED_Z * sqrt(label_design_effect(task, cells))):
            at = collapse.band
            # Blocking that starts with a class covers all of it, also the lower scores that it may get later.
            first_bin = bands.first_bin[at] if bands.served[at] == bands.served[at - 1] else 0
            edge = int(POSITION.pack(served=bands.served[at], bin=first_bin))
            if has_weights(cells) and task.weight_table(cells, table).fall_at(edge).ratio >= COLLAPSE_RATIO:
                self.state.is_unblocked = True  # The weights of the hold-out already cover the blocked cases.
            else:
                self.state.blocked_from = edge
        elif has_a_day:
            has_flagged = bands.hits[bands.served == 1].sum() >= FLAGGED_POSITIVES
            is_clear = has_flagged and not deepest_collapse(bands, DOUBTFUL_Z)
            self.state.is_unblocked = bool(is_clear or bands.hits.sum() >= MAX_POSITIVES)


def label_design_effect(task: Task, cells: Cells) -> float:
    """Returns how much repeated units multiply the variance of the positive rate, given pooled cells of all traffic.

    The ten customers with the highest scores may all stay, and their 300 rows would then pass for blocked cases.
    """
    stats = task.stats_by_group(cells)
    return float(stats.design_effects(task.label_proxy, stats.labelled).max(initial=1)) if task.label_proxy else 1


def awaits_correction(view: ModelView, window: Window) -> bool:
    """Says whether a window's labels seem to depend on the score, while its metrics are not yet corrected for that."""
    task = view.settings.ml_task
    if not isinstance(task, Classifier) or not _lacks_labels(window.stats) or is_weighted_by_score(view):
        return False
    return (
        view.settings.labels.absent == "unknown"
        and _dependence(task, window.stats.stored, view.settings.labels.wait, MAX_P_TO_HOLD) == "score"
    )


def _lacks_labels(stats: GroupedStats) -> bool:
    return bool((stats.labelled < stats.labellable).any())


def _are_missing_labels_late(stats: GroupedStats, wait: int) -> bool:
    slow = count_labels_delayed(stats.stored, wait * 4 // 5, wait)
    return bool(0 < (stats.labellable - stats.labelled).sum() <= MISSING_PER_SLOW_LABEL * slow)


def _dependence(task: Classifier, cells: Cells, wait: int, max_p: float) -> Dependence:
    """Returns what the labels of any version depend on. A version whose weights make up for it is left out."""
    cells = cells.overall()
    table, stats, found = task.bin_table(cells), task.stats_by_group(cells), set()
    if table.labelled.sum() < stats.labelled.sum():
        return "nothing"  # An earlier release stored some of the labels without their scores.
    if _are_missing_labels_late(stats, wait):
        return "nothing"
    summed = task.weight_table(cells, table) if has_weights(cells) else None
    for group, version in enumerate(stats.versions.tolist()):
        own = (table.versions == version) & (table.labellable > 0)
        if not (summed and make_up_for_sampling(table.where(own), summed.where(own))):
            confusion = None if task.has_positive_class else stats.confusion.for_group(group)
            found.add(dependence(table.where(own).bands(), max_p, confusion))
    return "score" if "score" in found else "class" if "class" in found else "nothing"
