"""Counts the cells that compare versions on the same ids, in a paired experiment (a shadow deployment)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from monitor.aggregates.deltas import CellDeltas
from monitor.core.arrays import Array, Floats, Ints, group_max
from monitor.core.times import MIN_TIME
from monitor.experiments.cells import (
    AGREEMENT,
    CONSENSUS,
    CONTROL,
    PAIRS,
    Role,
    add_with_excess,
    arm_builder,
    count_joint,
    count_metric,
    unit_groups,
    version_code,
)
from monitor.stats.linearization import Binning, Cases
from monitor.tasks.base import Task


@dataclass(frozen=True)
class ArmRows:
    """Predictions of an experiment's arms with their outcomes. Each array has one entry per prediction."""

    key_index: Ints  # numbers the ids; an id has at most one row in each arm
    arm: Ints
    starts: Ints  # the start of the prediction's bucket
    unit: Array  # the unit's hash, or 0 if there is no unit
    unit_or_id: Array  # the unit's hash, or the id's if there is no unit
    cases: Cases
    y: Sequence[Floats]  # for each metric, the row's value; NaN if the row is no case of that metric
    weights: Sequence[Floats | None]  # for each metric, the outcome's weight or else the prediction's; None if all 1
    own_weights: Floats | None = None  # the prediction's weight, for what needs no outcome
    factors: Mapping[int, Floats] = field(default_factory=dict)  # by metric, the results of a custom metric's `weight`


@dataclass(frozen=True)
class PairCounter:
    """Counts the cells of a paired experiment, in which each challenger meets the control on the ids that both scored.

    An id counts in the bucket of its last prediction. If v1 scores it at 10:00 and v2 at 11:30, the pair belongs to
    11:30, so that it is mature only once both predictions have had their time for a label.

    An id has one weight for all versions, the largest of theirs. If the control logs every id and the challenger one in
    ten, a pair is as rare as the challenger's prediction, and stands for ten ids.
    """

    task: Task
    binnings: Sequence[Binning]  # for each metric
    row_values: Callable[[Cases], list[Floats]]  # gives each metric's y
    min_arms: int  # an id counts once this many arms, including the control, have scored it
    tie_threshold: float  # if a binary consensus vote is tied, the mean score is compared with this

    def count(self, rows: ArmRows) -> list[CellDeltas]:
        """Returns the paired cells. `rows` must have every prediction of each of its ids."""
        ids, id_of_row = np.unique(rows.key_index, return_inverse=True)
        is_control = rows.arm == CONTROL
        # For each id, the control's row, or -1 if the control has not scored it.
        control_row = group_max(id_of_row[is_control], np.flatnonzero(is_control), len(ids), -1)
        is_complete = (np.bincount(id_of_row) >= self.min_arms) & (control_row >= 0)
        if not is_complete.any():
            return []
        starts = group_max(id_of_row, rows.starts, len(ids), MIN_TIME)
        id_weights = [_largest_by_id(each, id_of_row) for each in rows.weights]
        if self.min_arms > 2:
            # A pair then counts only if the other versions logged its id too.
            own = weights_at(_largest_by_id(rows.own_weights, id_of_row), id_of_row)
            rows = replace(rows, weights=[weights_at(each, id_of_row) for each in id_weights], own_weights=own)
        parts = []
        for arm in np.unique(rows.arm[~is_control]).tolist():
            challenger = np.flatnonzero((rows.arm == arm) & is_complete[id_of_row])
            paired_ids = id_of_row[challenger]
            parts += self._count_pairs(rows, arm, control_row[paired_ids], challenger, starts[paired_ids])
        if self.task.has_single_label:
            consensus = self.row_values(self.task.consensus(rows.cases, id_of_row, control_row, self.tie_threshold))
            for metric, (binning, y) in enumerate(zip(self.binnings, consensus, strict=True)):
                builder = arm_builder(starts, version_code(CONSENSUS), weights=id_weights[metric])
                count_metric(metric, binning, np.where(is_complete, y, np.nan), builder)
                parts += builder.parts
        return parts

    def _count_pairs(self, rows: ArmRows, arm: int, control: Ints, challenger: Ints, starts: Ints) -> list[CellDeltas]:
        """Counts one challenger's pairs. `control` and `challenger` give the two rows of each pair."""
        own, *by_metric = (
            None if each is None else np.maximum(each[control], each[challenger])
            for each in (rows.own_weights, *rows.weights)
        )
        builder = arm_builder(starts, version_code(arm), weights=own)
        builder.add(PAIRS)
        agreement = self.task.agreement(rows.cases, control, challenger)
        known = ~np.isnan(agreement)
        add_with_excess(builder.subset(known), AGREEMENT, value=agreement[known], squared=agreement[known] ** 2)
        parts = list(builder.parts)
        # A label can be late for the earlier prediction and in time for the later one. Such a pair counts for neither
        # version, or the two would be measured on different ids.
        is_comparable = np.isnan(rows.cases.label[control]) == np.isnan(rows.cases.label[challenger])
        for metric, (binning, y, weights) in enumerate(zip(self.binnings, rows.y, by_metric, strict=True)):
            a, b = np.where(is_comparable, y[control], np.nan), np.where(is_comparable, y[challenger], np.nan)
            # Only a mean's covariance follows from the joint cells. For a metric such as AUC it comes from the unit
            # groups, so a row without a unit is hashed into a unit group by its id.
            groups = unit_groups(rows.unit[control] if binning.is_mean else rows.unit_or_id[control])
            weights_a = weights_b = weights
            if (factor := rows.factors.get(metric)) is not None:
                # A metric's own weight may depend on the version's output. The covariance needs the product of the two.
                weights_a, weights_b = (
                    weights_times(weights, factor[control]),
                    weights_times(weights, factor[challenger]),
                )
                weights = np.sqrt(weights_a * weights_b)
            of_control = arm_builder(starts, version_code(arm, Role.PAIRED_CONTROL), groups, weights_a)
            of_challenger = arm_builder(starts, version_code(arm), groups, weights_b)
            joint = arm_builder(starts, version_code(arm, Role.JOINT), weights=weights)
            count_metric(metric, binning, a, of_control)
            count_metric(metric, binning, b, of_challenger)
            count_joint(metric, binning, a, b, joint)
            parts += [*of_control.parts, *of_challenger.parts, *joint.parts]
        return parts


def _largest_by_id(weights: Floats | None, id_of_row: Ints) -> Floats | None:
    if weights is None:
        return None
    largest = np.zeros(id_of_row.max() + 1)
    np.maximum.at(largest, id_of_row, weights)
    return largest


def weights_times(weights: Floats | None, factors: Floats) -> Floats:
    """Multiplies weights by factors. None means that every weight is 1."""
    return factors if weights is None else weights * factors


def weights_at(weights: Floats | None, rows: Array) -> Floats | None:
    return None if weights is None else weights[rows]
