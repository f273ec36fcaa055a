"""Explains one metric's drop from the rows since its onset and those of the normal past.

This file turns rows into losses and conditions for `search`. It then measures each slice that was found as `/v1/slice`
would: on the rows that the slice's filters match, with the task's own code.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import isfinite
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import logit

from monitor.config.spelling import CROSS
from monitor.core.arrays import Bools, Floats, Ints, divide, group_sum
from monitor.core.errors import UserError
from monitor.rows.conditions import Conditions, of_categories, of_numbers
from monitor.rows.custom_metrics import evaluate_rows
from monitor.rows.fields import Field, NumberField, TextField, fields_of
from monitor.rows.filters import parse_condition
from monitor.rows.reader import Rows
from monitor.rows.scan import Deadline
from monitor.rows.search import MIN_ROWS, MIN_SHARE, FoundSlice, find_slices
from monitor.rows.slices import SliceCounter
from monitor.stats.concentration import NOW, PAST, LossChange
from monitor.stats.linearization import Cases
from monitor.tasks.custom import with_row_values
from monitor.tasks.metric import GroupedStats, Metric
from monitor.tasks.row_losses import RowLosses, row_losses
from monitor.windows.view import ModelView

MAX_EXAMPLES = 5
MIN_PAST_ROWS = 50
MAX_SEARCHED_ROWS = 20_000
"""A period with more rows is thinned to about this many. Rows with an unusual loss are the likeliest to stay."""
MIN_GROWTH = 1.25
"""A slice has grown if its share of the predictions is this many times the usual one."""
_MAX_CLASSES_APART = 32
"""Adjusted weights are computed for each class served, up to this many. Later classes share one set of weights."""


class MeasuredSlice(NamedTuple):
    where: dict[str, str]
    value: float
    usual: float
    share: float
    traffic: float
    usual_traffic: float


class Explanation(NamedTuple):
    slices: list[MeasuredSlice] | None  # None if either period has too few rows to search
    examples: list[str]


@dataclass(frozen=True)
class Explainer:
    """Explains a drop of `metric`. `segment` is the filter of an alert on one segment, and is otherwise empty."""

    view: ModelView
    metric: Metric
    segment: Mapping[str, str]

    def explain(self, past: Rows, now: Rows) -> Explanation:
        """Searches all the rows, and keeps the slices that concern the segment. `now` must have its ids."""
        periods = past, now
        losses = [self._losses(rows) for rows in periods]
        chosen = [_thinned(rows, each) for rows, each in zip(periods, losses, strict=True)]
        slices = None
        if len(chosen[PAST][0]) >= MIN_PAST_ROWS and len(chosen[NOW][0]) >= MIN_ROWS:
            slices = [*self._slices(periods, losses, chosen)]
        worst = self._matches(now, slices[0].where if slices else {}) & self._matches(now, self.segment)
        return Explanation(slices, self._examples(now, losses[NOW], worst))

    def _slices(
        self, periods: tuple[Rows, Rows], losses: list[RowLosses], chosen: list[tuple[Ints, Floats]]
    ) -> Iterator[MeasuredSlice]:
        positions = [at for at, _ in chosen]
        past, now = (rows.take(at) for rows, at in zip(periods, positions, strict=True))
        units = np.concatenate([np.where(rows.unit == 0, rows.key, rows.unit) for rows in (past, now)])
        change = LossChange(
            loss=np.concatenate([each.loss[at] for each, at in zip(losses, positions, strict=True)]),
            weight=np.concatenate([weight for _, weight in chosen]),
            period=np.repeat([PAST, NOW], [len(past), len(now)]),
            unit=np.unique(units, return_inverse=True)[1] if now.unit.any() else None,
            bounds=losses[NOW].bounds,
        )
        fields = [_conditions(field, past, now) for field in self._searched_fields(past, now)]
        segment = np.concatenate([self._matches(rows, self.segment) for rows in (past, now)])
        for found in find_slices(change, fields, losses[NOW].spill):
            in_segment = change.contrast(change.sums(found.rows & segment), change.sums(segment))
            if self.segment and in_segment.added[0] <= max(MIN_SHARE * in_segment.whole[0], 0):
                continue
            # No filter can name a category that is blank or very long.
            with suppress(UserError):
                if measured := self._measured(found, *periods, int(found.rows[: len(past)].sum())):
                    yield measured

    def _searched_fields(self, past: Rows, now: Rows) -> list[Field]:
        """Returns the segments' fields and the features. One that was configured after some of the rows is left out."""
        settings, fields = self.view.settings, fields_of(self.view.settings)
        names = dict.fromkeys([*(part for name in settings.segments for part in name.split(CROSS)), *settings.features])
        return [
            field
            for field in (fields[name] for name in names if name in fields)
            if not any((marks := field.unrecorded(rows)) is not None and marks.any() for rows in (past, now))
        ]

    def _measured(self, found: FoundSlice, past: Rows, now: Rows, past_rows: int) -> MeasuredSlice | None:
        """Returns a slice's figures, unless the metric itself is undefined there or is no worse.

        A slice that the past hardly had, such as a newly missing value, is compared with all past rows. A slice
        must have fallen half as far as all traffic, or have grown. Otherwise labels that are wrong everywhere would be
        blamed on the cases that the model always missed.
        """
        was, is_in = (self._matches(rows, found.where) for rows in (past, now))
        value, overall = self._value(now, is_in), self._value(past, np.ones(len(past), bool))
        usual = self._value(past, was) if past_rows >= MIN_ROWS else np.nan
        usual = usual if isfinite(usual) else overall
        is_worse = value > min(usual, overall) if self.metric.better == "lower" else value < max(usual, overall)
        if not (is_worse and isfinite(value + usual)):
            return None
        traffic, usual_traffic = _traffic(now, is_in), _traffic(past, was)
        whole_change = self._value(now, np.ones(len(now), bool)) - overall
        has_fallen = (value - usual) * np.sign(whole_change) >= abs(whole_change) / 2
        if not has_fallen and traffic < MIN_GROWTH * usual_traffic:
            return None
        return MeasuredSlice(found.where, value, usual, found.share, traffic, usual_traffic)

    def _examples(self, rows: Rows, losses: RowLosses, among: Bools) -> list[str]:
        """Returns the ids of the rows with the largest loss. Of equal losses, the surest mistake comes first."""
        assert rows.id is not None
        counts = np.isfinite(losses.loss) & (losses.weight > 0)
        if not counts.any():
            return []
        least = losses.loss[counts].min()
        at = np.flatnonzero(counts & among & (losses.loss > least) & np.asarray(rows.id.is_valid()))
        task_loss = self.view.task.row_loss(self._cases(rows.take(at))) if self.view.task.has_labels else at * 0
        harm = losses.loss[at]
        if (definition := self.view.settings.definitions.get(self.metric.name)) and definition.weight:
            harm = (harm - least) * losses.weight[at]  # The largest missed payments come first.
        worst = at[np.lexsort((rows.key[at], -task_loss, -harm))[:MAX_EXAMPLES]]
        return [*dict.fromkeys(rows.id.take(worst).to_pylist())]

    def _matches(self, rows: Rows, where: Mapping[str, str]) -> Bools:
        fields, chosen = fields_of(self.view.settings), np.ones(len(rows), bool)
        for name, value in where.items():
            chosen &= parse_condition(f"{name}={value}", {name: fields[name]}).matches(rows)
        return chosen

    def _cases(self, rows: Rows) -> Cases:
        task, codes = self.view.task, self.view.codebook.value_codes
        cases = task.cases(rows.served, rows.output, rows.label, rows.grades, task.cutoffs)
        return replace(cases, values={code: rows.values[name] for name, code in codes.items()})

    def _losses(self, rows: Rows) -> RowLosses:
        if not len(rows):
            return RowLosses(np.empty(0), np.empty(0))
        is_value = self.metric.family == "value"
        weight = (rows.value_weights[self.metric.name] if is_value else rows.label_weight) * rows.inverse_rate
        if self.view.task.adjustments and not is_value:
            weight = self._adjusted(rows, weight)
        task, cases = self.view.task, self._cases(rows)
        if custom := next((each for each in task.custom if each.name == self.metric.name), None):
            evaluated = evaluate_rows(custom.definition, task, rows, rows.inverse_rate)
            adjustment = divide(weight, rows.label_weight * rows.inverse_rate) if task.adjustments else 1
            cases, weight = with_row_values(cases, {custom.code: evaluated}), evaluated.whole_weights * adjustment
        return row_losses(task, self.metric, cases, weight)

    def _adjusted(self, rows: Rows, weight: Floats) -> Floats:
        """Gives a classifier's labelled rows the weights that its adjustments give to rows like them."""
        confidence = rows.output[np.arange(len(rows)), np.minimum(rows.served, rows.output.shape[1] - 1)]
        chance = np.nan_to_num(self.view.task.scale.to_unit(confidence), nan=0.5)
        band = np.floor(2 * logit(np.clip(chance, 0.001, 0.999)))
        kinds = (band * _MAX_CLASSES_APART + np.minimum(rows.served, _MAX_CLASSES_APART - 1)) * 2
        _, groups = np.unique(kinds + (rows.served == rows.label), return_inverse=True)
        stats, size = self._stats(rows, np.ones(len(rows), bool), groups), int(groups.max()) + 1
        wanted = group_sum(stats.segments - 1, stats.labelled_weight, size)
        return weight * divide(wanted, group_sum(groups, weight * ~np.isnan(rows.label), size))[groups]

    def _value(self, rows: Rows, chosen: Bools) -> float:
        stats = self._stats(rows, chosen)
        return float(self.metric.estimate(stats).value[0]) if len(stats) else np.nan

    def _stats(self, rows: Rows, chosen: Bools, groups: Ints | None = None) -> GroupedStats:
        counter = SliceCounter(self.view.task, self.view.codebook.value_codes, Deadline())
        counted = counter.count([(rows, chosen)], groups, 1 if groups is None else int(groups.max()) + 1)
        return self.view.task.stats_by_group(counted.cells)


def _thinned(rows: Rows, losses: RowLosses) -> tuple[Ints, Floats]:
    """Returns the positions of the rows to search, and weights that make up for the rows that are left out."""
    at = np.flatnonzero(np.isfinite(losses.loss) & (losses.weight > 0))
    loss, weight = losses.loss[at], losses.weight[at]
    if len(at) <= MAX_SEARCHED_ROWS:
        return at, weight
    pull = weight * np.abs(loss - np.average(loss, weights=weight))
    chance = np.minimum(MAX_SEARCHED_ROWS * (divide(pull, pull.sum()) + weight / weight.sum()) / 2, 1)
    stays = rows.key[at] / 2.0**64 < chance
    return at[stays], weight[stays] / chance[stays]


def _conditions(field: Field, past: Rows, now: Rows) -> Conditions:
    is_now = np.repeat([False, True], [len(past), len(now)])
    if isinstance(field, NumberField):
        return of_numbers(field.name, np.concatenate([field.read(past), field.read(now)]), is_now)
    assert isinstance(field, TextField)
    texts = pa.concat_arrays([field.read(rows).cast(pa.large_string()) for rows in (past, now)]).dictionary_encode()
    return of_categories(field.name, texts.indices.to_numpy(), texts.dictionary.to_pylist(), is_now)


def _traffic(rows: Rows, chosen: Bools) -> float:
    weight = rows.weight * rows.inverse_rate
    return float(divide(weight @ chosen, weight.sum()))
