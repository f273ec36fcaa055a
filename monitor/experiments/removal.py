"""Removes the predictions that `forget` names from one experiment.

While the join remembers a prediction, its cells are subtracted exactly. The cells of older predictions can be told
apart only by their bucket and their arm. That is enough for a period, and for a version that has arms of its own. Any
other removal of a version is refused.
"""

from collections.abc import Iterable

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.aggregates.deltas import combine
from monitor.aggregates.statistics import Stat
from monitor.core.arrays import Array, Bools
from monitor.core.errors import UserError
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.experiments.cells import CONSENSUS, CONTROL, UNITS, arm_of
from monitor.experiments.experiment import Experiment
from monitor.experiments.state import ANY_VERSION
from monitor.join.removal import Removal
from monitor.join.scope import Scope
from monitor.windows.removal import CellFilter, RemovedTraffic, read_unexpired, remove_from_buckets

_OF_ONE_PREDICTION = [each.code for each in (Stat.PREDICTIONS, Stat.LABELLED, Stat.DELAY, Stat.UNLABELLABLE, UNITS)]
"""In a paired experiment, a challenger's other statistics count its pairs with the control."""


class ExperimentRemoval:
    """One experiment's part in a removal. Creating it changes nothing, and raises UserError if it cannot be done.

    `all_remembered` says whether the join still has every prediction in the scope.
    """

    def __init__(
        self, name: str, experiment: Experiment, scope: Scope, traffic: RemovedTraffic, all_remembered: bool
    ) -> None:
        self.name = name
        self._experiment, self._state, self._scope = experiment, experiment.state, scope
        allocation = experiment.buckets.allocation(len(self._state.arms))
        rows = (allocation.starts >= experiment.buckets.edge(traffic.first)) & (allocation.starts < traffic.end)
        self._running = np.flatnonzero(allocation.predictions[rows].sum(axis=0)).tolist()
        self._arms = [
            arm
            for arm in self._running
            if scope.version is None or {scope.version_hash, ANY_VERSION} & {*self._state.versions_of(arm)}
        ]
        self.is_affected = bool(self._arms)
        mature_until = self._state.mature_until
        self.loses_evidence = self.is_affected and mature_until is not None and traffic.first < mature_until
        self._removes_cells = self.is_affected and (scope.version is None or not all_remembered)
        self._filter = self._version_filter() if self._removes_cells and scope.version is not None else None

    def subtract(self, removal: Removal) -> None:
        """Takes out the rows of some ids or units that the join has removed."""
        aggregator = self._experiment.aggregator
        parts = aggregator.count_removal(removal.undone)
        parts += [part for change in removal.changes for part in aggregator.count_change(change)]
        self._experiment.buckets.add(combine(parts))

    def finish(self, remembered: Iterable[Array], may_drop_arms: bool) -> None:
        """Removes the evidence, and the predictions that the join had forgotten. `remembered` yields those that stay.

        `may_drop_arms` says that no other process holds records with the arms' numbers.
        """
        if not self.is_affected:
            return
        experiment, state, scope = self._experiment, self._state, self._scope
        buckets = experiment.buckets.stored
        buckets.add(combine(experiment.aggregator.recount_units(scope, remembered)))
        total = buckets.read(MIN_TIME, MAX_TIME, segments=True)
        if self._removes_cells:
            total = (total - read_unexpired(buckets, scope.start, scope.end, self._filter)).without_empty()
            remove_from_buckets(buckets, scope.start, scope.end, self._filter)
            buckets.replace_total(total)

        left = set(arm_of(total.select(Stat.PREDICTIONS)).tolist())
        for arm in state.maturity.keys() - left:
            del state.maturity[arm]
            state.versions_by_arm.pop(arm, None)
        if not scope.has_period:
            for versions in state.versions_by_arm.values():
                versions[:] = [each for each in versions if each != scope.version_hash]
        if may_drop_arms and not experiment.settings.named_arms:
            del state.arms[max(left, default=CONTROL) + 1 :]
        state.mismatch, state.before_edits = False, []
        if self.loses_evidence:
            state.evidence, state.aa_evidence, state.decision = {}, {}, None

    def _version_filter(self) -> CellFilter:
        """Returns the filter for the version's cells. Raises UserError if they include other versions too."""
        settings, arms = self._experiment.settings, self._arms
        loses_all_pairs = settings.paired and (CONTROL in arms or len(settings.named_arms) > 2)
        # A pair lies in the bucket of its later prediction, and the consensus is a vote of all the versions.
        has_mixed_pairs = settings.paired and (
            self._scope.has_period or (not loses_all_pairs and bool(set(self._running) - {CONTROL, *arms}))
        )
        if has_mixed_pairs or any(self._state.versions_of(arm) != [self._scope.version_hash] for arm in arms):
            raise UserError(
                f"The experiment {self.name} has summed the version {self._scope.version} together with other "
                "versions. Some of the version's predictions are older than `labels.wait` + `labels.grace`, so they "
                "cannot be removed individually. Forget a period for all versions, or only the version's newer "
                "predictions."
            )

        def removed(cells: Cells) -> Bools:
            arm = arm_of(cells)
            of_pairs = (arm != CONTROL) & ~np.isin(cells.statistic_codes, _OF_ONE_PREDICTION)
            chosen: Bools = np.isin(arm, [*arms, CONSENSUS]) | (of_pairs & loses_all_pairs)
            return chosen

        return removed
