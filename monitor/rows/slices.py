"""Turns the matching rows of a scan into cells, by group, so that a slice's metrics come from the task's own code.

A row counts with its own weight times the inverse of its sampling rate. In the result, group g is segment g + 1, and
all versions are added up.

If the model's metrics are adjusted for who gets a label, each version's factors come from all its rows of the period,
whatever the filter. Those rows are counted without the sampling rate, which differs by score and would pass for a
weight that makes up for selective labels.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from monitor.aggregates import keys
from monitor.aggregates.cells import EMPTY, Cells, merge, sums_of
from monitor.aggregates.deltas import CellDeltas, DeltaBuilder
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import Stat
from monitor.aggregates.tally import Tally
from monitor.aggregates.units import UNIT_SUMS, Probe, add_by_unit
from monitor.core.arrays import Array, Bools, Floats, Ints, divide, group_sum
from monitor.core.errors import UserError
from monitor.rows.custom_metrics import evaluate_rows, input_names
from monitor.rows.reader import Rows
from monitor.rows.scan import Deadline
from monitor.tasks.base import Task, with_adjustments
from monitor.tasks.caveats import CAVEAT, Caveat, caveat_cells
from monitor.tasks.custom import add_custom
from monitor.tasks.values import add_values

BATCH_SIZE = 100_000
NUMBER_BATCH_SIZE = 1_000_000
"""The most output numbers in one batch. A model with 500 classes gets batches of 2,000 rows."""
MAX_CELLS = 2_000_000
MIN_RATE_RATIO = 2
"""Rows are heavy if they stand for over this many times as many predictions as the lightest rows do."""


@dataclass(frozen=True)
class _SummingBuilder(DeltaBuilder):
    """Adds up the rows of each statistic at once, by hashing. That is several times quicker than sorting them later.

    Each row is counted once, under the segment in `starts`.
    """

    is_whole: bool = True  # whether to keep the bulky statistics, which a segment does without

    def subset(self, chosen: Array, imputed: bool = False) -> "_SummingBuilder":
        if chosen.dtype == bool and chosen.all():
            return self
        starts, versions = self.starts[chosen], self.versions[chosen]
        weights, units = (None if each is None else each[chosen] for each in (self.weights, self.units))
        return replace(self, starts=starts, versions=versions, weights=weights, units=units)

    def add(self, statistic: Statistic, *, by_segment: bool = True, **values: Array | int) -> None:
        if not len(self.starts) or not (by_segment or self.is_whole or statistic is UNIT_SUMS):
            return
        cell, columns = self._cell_and_columns(statistic, values)
        encoded = pa.array(keys.in_segment(keys.pack(self.versions, statistic, cell), self.starts)).dictionary_encode()
        at, distinct = encoded.indices.to_numpy().astype(np.intp), encoded.dictionary.to_numpy()
        count, weights = np.bincount(at).astype(np.float64), self.weights

        def total(column: Array) -> Floats:
            return group_sum(at, column, 0) if column.ndim else count * column

        cases = Tally.unweighted(count) if weights is None else Tally(count, total(weights), total(weights**2))
        sums = sums_of(statistic, cases, {name: total(column) for name, column in columns.items()})
        self.parts.append(CellDeltas(np.zeros(len(distinct), np.int64), distinct, sums))

    def add_to_segments(self, statistic: Statistic, **values: Array | int) -> None:
        if not self.is_whole:
            self.add(statistic, by_segment=True, **values)


@dataclass(frozen=True)
class SliceCells:
    cells: Cells  # adjusted, and with every version under ALL_VERSIONS
    traffic: Floats  # for each group, how many predictions its rows stand for in the sample
    versions: list[str]  # those that have a matching row


class SliceCounter:
    """Counts the rows of one scan. `task` has the model's adjustments, and `value_codes` its business values."""

    def __init__(self, task: Task, value_codes: Mapping[str, int], deadline: Deadline) -> None:
        # The groups of a slice take the place of the segments, so the codes of the reference groups do not apply.
        self._task = with_adjustments(task, task.adjustments) if task.reference_groups else task
        self._value_codes, self._deadline = value_codes, deadline
        self._parts: list[CellDeltas] = []
        self._cells = EMPTY
        self._versions: dict[str, int] = {}
        self._rates = _Rates(len(task.classes))

    def count(self, scan: Iterable[tuple[Rows, Bools]], groups: Array | None, size: int) -> SliceCells:
        """`groups` has the group of each matching row, from 0 to `size - 1`. None puts them all into one."""
        traffic, done, versions = np.zeros(size), 0, set[str]()
        inputs = input_names(self._task)
        for rows, chosen in scan:
            batch_size = min(BATCH_SIZE, NUMBER_BATCH_SIZE // rows.output.shape[1])
            features, segments = ({name: of[name] for name in inputs & {*of}} for of in (rows.features, rows.segments))
            rows = replace(rows, features=features, segments=segments, id=None, arm=None, outcome_ts=None)
            matching = np.flatnonzero(chosen)
            for start in range(0, len(matching), batch_size):
                batch = rows.take(matching[start : start + batch_size])
                group = np.zeros(len(batch), np.int64) if groups is None else groups[done : done + len(batch)]
                self._add(batch, group.astype(np.int64) + 1, batch.inverse_rate, is_whole=groups is None)
                traffic += group_sum(group, batch.inverse_rate, size)
                if not versions.issuperset(names := batch.version.dictionary.to_pylist()):
                    versions.update(names[at] for at in batch.version.indices.unique().to_pylist())
                done += len(batch)
            if self._task.adjustments:
                for start in range(0, len(rows), batch_size):
                    batch = rows.take(np.arange(start, min(start + batch_size, len(rows))))
                    self._add(batch, np.zeros(len(batch), np.int64), np.ones(len(batch)), is_whole=True)
            if rows.sampled and self._task.classes:
                self._rates.add(rows)
        self._merge()
        _, cells = self._task.adjusted(self._cells).split()
        return SliceCells(self._rates.with_unseen_rows(cells.pooled()), traffic, sorted(versions))

    def _add(self, rows: Rows, segments: Ints, rate: Floats, is_whole: bool) -> None:
        self._deadline.check()
        task, nothing = self._task, np.empty((0, 0), np.int64)
        builder = _SummingBuilder(
            segments,
            self._version_codes(rows),
            nothing,
            nothing,
            is_whole,
            weights=_unless_ones(rows.weight * rate),
            units=rows.unit if rows.unit.any() else None,
            parts=self._parts,
        )
        task.add_predictions(builder, rows.served, rows.output)
        if (marked := ~rows.labellable).any():
            task.add_unlabellable(builder.subset(marked), rows.served[marked], rows.output[marked])
        labelled = replace(builder, weights=_unless_ones(rows.label_weight * rate))
        if task.has_labels:
            self._add_labels(labelled, rows)
        has_any_value = np.zeros(len(rows), bool)
        for name, code in self._value_codes.items():
            present = ~np.isnan(rows.values[name])
            weighted = replace(builder, weights=_unless_ones(rows.value_weights[name] * rate))
            add_values(weighted.subset(present), code, rows.values[name][present])
            has_any_value |= present
        if not task.has_labels:
            labelled.subset(has_any_value).add(Stat.LABELLED)
            add_by_unit(labelled.subset(has_any_value), Probe.LABEL)
        for code, definition in {metric.code: metric.definition for metric in task.custom}.items():
            evaluated = evaluate_rows(definition, task, rows, rate)
            add_custom(builder, code, definition, evaluated, task.custom_strata(rows.served, rows.output))
        if sum(map(len, self._parts)) > MAX_CELLS:
            self._merge()

    def _add_labels(self, builder: _SummingBuilder, rows: Rows) -> None:
        """Counts the labels. A ranked list adds nothing to a cut-off beyond the items that were kept of it."""
        task, is_labelled = self._task, ~np.isnan(rows.label)
        for depth in np.unique(rows.depth).tolist() if task.has_graded_items else [None]:
            chosen: Bools = is_labelled if depth is None else is_labelled & (rows.depth == depth)
            if not chosen.any():
                continue
            own = rows if chosen.all() else rows.take(chosen)
            cutoffs = task.cutoffs if depth is None else [k for k in task.cutoffs if k <= depth] or [depth]
            cases = task.cases(own.served, own.output, own.label, own.grades, cutoffs)
            task.add_labels(builder.subset(chosen), cases)
            if task.adjustments:
                task.add_labels_by_output(builder.subset(chosen), cases)

    def _version_codes(self, rows: Rows) -> Ints:
        """Numbers the versions, if each is adjusted by itself."""
        if not self._task.adjustments:
            return np.zeros(len(rows), np.int64)
        names = rows.version.dictionary.to_pylist()
        codes = [self._versions.setdefault(name, min(len(self._versions) + 1, keys.MAX_CODE)) for name in names]
        of_rows: Ints = np.array(codes)[rows.version.indices.to_numpy()]
        return of_rows

    def _merge(self) -> None:
        self._cells = merge([self._cells, *self._parts])
        self._parts.clear()
        if len(self._cells) > MAX_CELLS:
            raise UserError("The groups' metrics take too much memory. Ask for fewer groups with `limit`.")


class _Rates:
    """The inverse sampling rates of a classifier's rows, by class served."""

    def __init__(self, classes: int) -> None:
        self._sums = np.zeros((4, classes))  # the number of rows, Σw, Σr and Σr²
        self._lowest = np.inf

    def add(self, rows: Rows) -> None:
        columns = np.ones(len(rows)), rows.label_weight, rows.inverse_rate, rows.inverse_rate**2
        self._sums += [group_sum(rows.served, column, self._sums.shape[1]) for column in columns]
        self._lowest = min(self._lowest, rows.inverse_rate.min())

    def with_unseen_rows(self, cells: Cells) -> Cells:
        """Makes each group's intervals allow for one more mistake among the rows that are sampled least.

        A slice often lacks the rare positives with a low score by chance, and its AUC would then seem both high and
        precise. The row that an adjustment allows for has a sampling weight too.
        """
        count, weight, rates, squares = self._sums
        if not count.any() or not len(cells):
            return cells
        typical, is_caveat, sums = np.maximum(divide(squares, rates), 1), cells.holds(CAVEAT), cells.sums.copy()
        sums[1, is_caveat] *= typical[cells.read(CAVEAT, "served")[is_caveat]] ** 2
        unseen = (typical**2 - self._lowest**2) * divide(weight, count) ** 2
        served, groups = np.flatnonzero(typical > MIN_RATE_RATIO * self._lowest), np.unique(keys.group_of(cells.keys))
        if not len(served):
            return Cells(cells.keys, sums)
        groups, served = groups.repeat(len(served)), np.tile(served, len(groups))
        return Cells(cells.keys, sums) + caveat_cells(groups, Caveat.NONE, served, unseen[served])


def _unless_ones(weights: Floats) -> Floats | None:
    return None if (weights == 1).all() else weights
