"""Keeps a binary model's predictions and labels by day and by age, for EarlyDrop and nowcasts.

`LabelAges` follows the model's deltas, so that months of buckets are read only once. It holds nothing until it is first
asked, which never happens while labels come promptly. An `AgeTable` is one version's part of it, as plain arrays.

A *day* here is `Timing.day`, or a part of it if `labels.wait` is under a week. A *bin* is a range of scores together
with the class served, so that the threshold is an edge. Days are in event time, and ages are on the model's clock.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.cells import Cells, CellTable
from monitor.aggregates.deltas import NO_DELTAS, CellDeltas, combine
from monitor.aggregates.statistics import Stat
from monitor.aggregates.tally import Tally
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Bools, Floats, Ints, divide, group_sum
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME, ceil, floor
from monitor.stats.poststratification import weights_include_hold_out
from monitor.tasks.binary import PREDICTIONS, SCORE
from monitor.tasks.classifier import OUTPUT
from monitor.tasks.label_ages import COARSE_BIN, LABEL_AGE, UNKNOWN_BAND, UNSCORED, band_edges
from monitor.windows.buckets import Buckets, Pin
from monitor.windows.maturity import max_maturity_lag

BINS = 2 * (UNSCORED + 1)
IS_FLAGGED: Bools = np.arange(BINS) % 2 == 1
"""Marks the bins of the predictions that were served as positive."""
SIDES = np.array([~IS_FLAGGED, IS_FLAGGED], np.float64)
MIN_DAYS_PER_WAIT = 7
MIN_IMMATURE_DAYS = 3
"""Labels are *slow* if predictions take at least this many days to mature."""
MATURE_DAYS_KEPT = 35
MAX_UNKNOWN_AGES = 0.05
"""A day is left out if more than this share of its labels have no age."""
MAX_PENDING_CELLS = 200_000
MAX_PENDING_BLOCKS = 200
PIN = "label ages"

_UNLABELLABLE, _ALL_LABELS, _SCORED = 28, 29, 30
_AS_BANDS = {Stat.UNLABELLABLE: _UNLABELLABLE, SCORE: _ALL_LABELS, OUTPUT: _SCORED}
"""In memory, these statistics take the layout of LABEL_AGE, each under a band that no age has."""
_IS_READ = np.isin(np.arange(128), [each.code for each in (PREDICTIONS, LABEL_AGE, *_AS_BANDS)])


@dataclass
class LabelAgeState:
    """Says which predictions have their labels in the bands of the present `wait`. This is a stored document."""

    wait: int = 0
    since: int = MIN_TIME  # in event time

    def rewind(self, now: int) -> None:
        self.since = min(self.since, now)


@dataclass(frozen=True)
class AgeTable:
    """The predictions and labels of one version, or of all versions, on consecutive days."""

    starts: Ints  # of the days
    day: int
    edges: Ints  # of the bands
    predictions: Tally  # by day and bin
    labellable: Floats  # the weights of those that can get a label
    labels: Tally  # by band, day, class and bin
    has_ages: Bools  # by day

    @cached_property
    def labels_so_far(self) -> Tally:
        """The labels by day, class and bin."""
        return self.labels.map(lambda each: each.sum(axis=0))

    @cached_property
    def traffic(self) -> Floats:
        """The summed weights of each day's predictions."""
        traffic: Floats = self.predictions.weight.sum(axis=1)
        return traffic

    @cached_property
    def displaced(self) -> Floats:
        """By bin, the predictions' weight that a positive label of weight 1 takes away from the negatives.

        It is below 1 only where outcomes bring heavier weights of their own.
        """
        predictions = self.predictions.map(lambda each: each.sum(axis=0))
        positives = self.labels_so_far.map(lambda each: each[:, 1].sum(axis=0))
        share = divide(predictions.weight * positives.count, predictions.count * positives.weight)
        return np.where(share > 0, np.minimum(share, 1), 1)

    @cached_property
    def is_blocked(self) -> Bools:
        """Marks the bins in which most predictions fail `labels.possible_where`."""
        blocked: Bools = 2 * self.labellable.sum(axis=0) < self.predictions.weight.sum(axis=0)
        return blocked

    def replacing(self, days: Bools, other: "AgeTable") -> "AgeTable":
        """Returns the table with the chosen days taken from another."""
        return AgeTable(
            self.starts,
            self.day,
            self.edges,
            self.predictions * ~days[:, None] + other.predictions * days[:, None],
            np.where(days[:, None], other.labellable, self.labellable),
            self.labels * ~days[:, None, None] + other.labels * days[:, None, None],
            np.where(days, other.has_ages, self.has_ages),
        )


@dataclass(frozen=True)
class AgeCells:
    """The coarse cells of all versions by day, from `start` to `end`."""

    cells: CellDeltas
    start: int
    end: int
    day: int
    wait: int

    @cached_property
    def starts(self) -> Ints:
        return np.arange(self.start, self.end, self.day)

    @cached_property
    def days_served(self) -> dict[int, Bools]:
        """For each version, the days on which it made predictions."""
        counted = self.cells.where(self.cells.holds(PREDICTIONS))
        versions = counted.versions
        return {code: np.isin(self.starts, counted.starts[versions == code]) for code in np.unique(versions).tolist()}

    def table(self, chosen: Bools | None = None) -> AgeTable:
        """Adds up the chosen cells, by default all of them, over their versions."""
        cells = self.cells if chosen is None else self.cells.where(chosen)
        edges, days = band_edges(self.wait), len(self.starts)
        day = (cells.starts - self.start) // self.day
        predictions, labellable, all_labels = totals_by_bin(cells, day, days)
        band, is_age = cells.read(LABEL_AGE, "band"), cells.holds(LABEL_AGE)
        is_aged, bands = is_age & (band < len(edges) - 1), len(edges) - 1
        place = ((band * days + day) * 2 + cells.read(LABEL_AGE, "label")) * BINS + _bins(cells)
        labels = _sum_at(cells.cases, is_aged, place, (bands, days, 2, BINS))
        first = all_labels - labels.map(lambda each: each.sum(axis=0))
        labels.count[0], labels.weight[0], labels.squares[0] = first.count, first.weight, first.squares
        unknown = _sum_at(cells.cases, is_age & (band == UNKNOWN_BAND), day, (days,)).count
        has_ages = unknown <= MAX_UNKNOWN_AGES * all_labels.count.sum(axis=(1, 2))
        return AgeTable(self.starts, self.day, edges, predictions, labellable, labels, has_ages)


class LabelAges:
    """One model's labels by age. `last_prediction` is the latest timestamp so far, or MIN_TIME."""

    def __init__(self, state: LabelAgeState, settings: ModelSettings, buckets: Buckets, last_prediction: int) -> None:
        if state.wait != settings.labels.wait:
            # The earlier predictions were read under other bands, or by a release that counted no ages.
            state.wait, state.since = (
                settings.labels.wait,
                MIN_TIME if last_prediction == MIN_TIME else last_prediction + 1,
            )
        self.state = state
        self.day = day_length(settings)
        self._buckets = buckets
        self._kept = ceil(max_maturity_lag(settings), self.day) + MATURE_DAYS_KEPT * self.day
        bucket = settings.timing.bucket
        self._resolution = max(each for each in (bucket, HOUR, DAY) if self.day % each == 0 and each % bucket == 0)
        self._cells: CellDeltas | None = None
        self._start = MIN_TIME  # of `_cells`
        self._pending: list[CellDeltas] = []

    def are_slow(self, now: int, mature_until: int | None) -> bool:
        """Says whether labels are slow enough for EarlyDrop and nowcasts to be useful."""
        lag = self.state.wait if mature_until is None else min(now - mature_until, self.state.wait)
        return lag >= MIN_IMMATURE_DAYS * self.day

    def keep_buckets(self, now: int, mature_until: int | None) -> None:
        """Keeps enough mature days from expiring while labels are slow, and otherwise frees all memory."""
        if self.are_slow(now, mature_until):
            self._buckets.pins[PIN] = Pin(floor(now, self.day) - self._kept, MAX_TIME, self._resolution)
        else:
            self._buckets.pins.pop(PIN, None)
            self._cells, self._pending = None, []

    def add(self, deltas: CellDeltas) -> None:
        """Takes the deltas that are being added to the buckets."""
        if self._cells is not None and len(deltas):
            self._pending.append(deltas)
            if len(self._pending) >= MAX_PENDING_BLOCKS or sum(map(len, self._pending)) >= MAX_PENDING_CELLS:
                self._fold(self._cells)

    def read(self, now: int, not_before: int = MIN_TIME) -> AgeCells:
        """Returns the days up to the one that holds `now`, without any that starts before `not_before`."""
        start, end = floor(now, self.day) - self._kept, ceil(now, self.day)
        if self._cells is None or start < self._start:
            stored = self._buckets.by_step(start, MAX_TIME, self.day, lambda each: _IS_READ[keys.statistic_of(each)])
            self._cells, self._pending = NO_DELTAS, [stored]
        self._start = start
        cells = self._fold(self._cells)
        start = min(max(start, ceil(max(self.state.since, not_before), self.day)), end)
        cells = cells.between(start, end)
        return AgeCells(cells, cells.first if len(cells) else end, end, self.day, self.state.wait)

    def _fold(self, cells: CellDeltas) -> CellDeltas:
        if self._pending:
            parts = [block.where(block.is_overall & _IS_READ[block.statistic_codes]) for block in self._pending]
            parts = [CellDeltas(part.starts // self.day * self.day, _coarse_keys(part), part.sums) for part in parts]
            cells = combine([cells, *parts])
            cells = cells.where(cells.count != 0)
        self._cells, self._pending = cells.between(self._start, MAX_TIME), []
        return self._cells


def by_side(by_bin: Floats) -> Floats:
    """Returns, for each bin, the sum over its side of the threshold. The bins are the last axis."""
    sums: Floats = by_bin @ SIDES.T @ SIDES
    return sums


def day_length(settings: ModelSettings) -> int:
    """Returns `Timing.day`, or its longest part that fits seven times into `wait`. With a `wait` of 2d, that is 6h."""
    day, unit = settings.timing.day, settings.timing.unit
    parts = [day // count for count in range(1, 25) if day % (count * unit) == 0] or [day]
    return next((part for part in parts if MIN_DAYS_PER_WAIT * part <= settings.labels.wait), parts[-1])


class Totals(NamedTuple):
    """Predictions and labels of any age. Each array ends in the bins."""

    predictions: Tally
    labellable: Floats
    labels: Tally  # by class too


def window_totals(cells: Cells) -> dict[int, Totals]:
    """Returns each version's totals, from the ordinary cells of a window."""
    cells = cells.where(cells.is_overall & _IS_READ[cells.statistic_codes])
    versions, position = np.unique(cells.versions, return_inverse=True)
    totals = totals_by_bin(CellDeltas(position, _coarse_keys(cells), cells.sums), position, len(versions))
    return {
        version: Totals(totals.predictions[at], totals.labellable[at], totals.labels[at])
        for at, version in enumerate(versions.tolist())
    }


def totals_by_bin(cells: CellDeltas, row: Ints, rows: int) -> Totals:
    """Adds up coarse cells by `row`, which becomes the first axis."""
    cases, bins = cells.cases, _bins(cells)
    band = np.where(cells.holds(LABEL_AGE), cells.read(LABEL_AGE, "band"), -1)
    predictions = _sum_at(cases, band == _SCORED, row * BINS + bins, (rows, BINS))
    place = (row * 2 + cells.read(LABEL_AGE, "label")) * BINS + bins
    labels = _sum_at(cases, band == _ALL_LABELS, place, (rows, 2, BINS))
    # OUTPUT lacks the predictions that have no score, so they are what is left of all predictions.
    is_total = cells.holds(PREDICTIONS)
    unscored = _sum_at(cases, is_total, row, (rows,)) - predictions.map(lambda each: each.sum(axis=1))
    if unscored.count.any():
        flagged = group_sum(row[is_total], cells.read(PREDICTIONS, "positive")[is_total], rows)
        share = np.clip(divide(flagged - predictions.weight[:, IS_FLAGGED].sum(axis=1), unscored.weight), 0, 1)
        shares = np.zeros((rows, BINS))
        shares[:, -2], shares[:, -1] = 1 - share, share
        predictions += unscored.map(lambda each: each[:, None]) * shares
    is_unlabellable = (band == _UNLABELLABLE) & (cells.read(LABEL_AGE, "label") == 0)
    if not is_unlabellable.any():
        return Totals(predictions, predictions.weight, labels)
    blocked = _sum_at(cases, is_unlabellable, row * BINS + bins, (rows, BINS))
    labellable = predictions - blocked
    is_made_up_for = cases.is_weighted and _weights_stand_in(labellable, blocked, labels)
    return Totals(labellable if is_made_up_for else predictions, labellable.weight, labels)


def _weights_stand_in(passed: Tally, blocked: Tally, labels: Tally) -> bool:
    """Says whether the user's weights already stand for the blocked predictions, as tasks/selection.py decides it."""
    passed, blocked = (each.map(lambda by_row: by_row.sum(axis=0)) for each in (passed, blocked))
    if all(np.allclose(each.weight, each.count) for each in (passed, blocked)):
        return not np.allclose(labels.weight, labels.count)
    rows = np.where(np.arange(BINS) // 2 == UNSCORED, labels.count.sum(axis=(0, 1)), passed.count)
    blocked_share = divide(blocked.count, passed.count + blocked.count)
    return weights_include_hold_out(Tally(rows, passed.weight, passed.squares), blocked, blocked_share)


def _coarse_keys(cells: CellTable) -> Ints:
    """Returns the keys with those of `_AS_BANDS` moved into the layout of LABEL_AGE."""
    moved = cells.keys.copy()
    for statistic, band in _AS_BANDS.items():
        chosen = cells.holds(statistic)
        old = cells.keys[chosen]
        label = next((statistic.unpack(old, name) for name in ("label", "is_label") if name in statistic.fields), 0)
        bins, served = COARSE_BIN[statistic.unpack(old, "bin")], statistic.unpack(old, "served")
        cell = LABEL_AGE.pack(band=band, label=label, bin=bins, served=served)
        moved[chosen] = keys.pack(keys.version_of(old), LABEL_AGE, cell)
    return moved


def _bins(cells: CellTable) -> Ints:
    bins: Ints = 2 * cells.read(LABEL_AGE, "bin") + cells.read(LABEL_AGE, "served")
    return bins


def _sum_at(cases: Tally, chosen: Bools, place: Array, shape: tuple[int, ...]) -> Tally:
    at = place[chosen]
    return cases.map(lambda each: group_sum(at, each[chosen], int(np.prod(shape))).reshape(shape)).cleaned()
