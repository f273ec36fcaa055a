"""Chooses the days that EarlyDrop judges, and those that it compares them with, for each version.

A version's reference is its own earlier days and, before those, the days of all versions. An alert's period is in no
reference, unless it has persisted. The reference then restarts where that period began.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from monitor.aggregates.keys import ALL_VERSIONS
from monitor.baseline.period import Exclusion
from monitor.baseline.young_units import young_design_effects
from monitor.checks.comparison import PAST_TOLERANCE_Z
from monitor.checks.early_comparison import EARLY_METRICS, EarlyComparer, EarlyFigure
from monitor.core.arrays import Bools
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.windows.blocked_labels import knowable_metrics
from monitor.windows.label_ages import AgeCells, AgeTable
from monitor.windows.view import ModelView


@dataclass(frozen=True)
class _Group:
    comparer: EarlyComparer
    figures: dict[int, dict[str, EarlyFigure]] = field(default_factory=dict)  # by the window's number of days


class EarlyGroups:
    """The versions of one model at one moment. The code ALL_VERSIONS is all versions together.

    `onsets` has the earliest onset of each version that has a firing alert.
    """

    def __init__(
        self, view: ModelView, cells: AgeCells, excluded: Sequence[Exclusion], onsets: Mapping[int, int]
    ) -> None:
        self._view = view
        self._cells = cells
        self._gaps = [gap for gap in excluded if not gap.persisted]
        self._restarts = [gap for gap in excluded if gap.persisted]
        self._onsets = onsets
        self._groups: dict[int, _Group] = {}

    @cached_property
    def metrics(self) -> list[str]:
        """The watched metrics that can be judged early, and that can be known at all."""
        knowable = knowable_metrics(self._view, self._pooled_past)
        return [name for name in EARLY_METRICS if name in self._view.settings.watched and name in knowable]

    def since(self, version: int, start: int, metric: str) -> EarlyFigure | None:
        """Judges a version's days from `start` until now."""
        if version not in self._groups:
            self._groups[version] = _Group(self._comparer(version))
        comparer, figures = self._groups[version].comparer, self._groups[version].figures
        days = comparer.is_normal & (comparer.own.starts >= start) & (comparer.own.traffic > 0)
        if (count := int(days.sum())) not in figures:
            figures[count] = self._compare(version, comparer, days)
        return figures[count].get(metric)

    def _compare(self, version: int, comparer: EarlyComparer, days: Bools) -> dict[str, EarlyFigure]:
        figures = comparer.compare(days, self.metrics, {})
        # Repeated units only weaken the evidence, so their sums are read only where there is some.
        matters = any(version in self._onsets or figure.z > PAST_TOLERANCE_Z for figure in figures.values())
        if not (matters and self._has_units):
            return figures
        effects = young_design_effects(
            self._view, version, int(comparer.own.starts[days][0]), self._view.now, self.metrics
        )
        return comparer.compare(days, self.metrics, effects) if effects else figures

    @cached_property
    def _has_units(self) -> bool:
        return self._view.total().has_units

    @cached_property
    def _pooled_past(self) -> AgeTable:
        return self._table_without(self._gaps, ALL_VERSIONS)

    def _table_without(self, gaps: Collection[Exclusion], version: int) -> AgeTable:
        cells = self._cells.cells
        versions = cells.versions
        chosen = (versions == version) | (version == ALL_VERSIONS)
        for gap in gaps:
            is_within = (cells.starts + self._cells.day > gap.start) & (cells.starts < gap.end)
            chosen &= ~(is_within & ((versions == gap.version) | (gap.version == ALL_VERSIONS)))
        return self._cells.table(chosen)

    def _comparer(self, version: int) -> EarlyComparer:
        view, starts, served = self._view, self._cells.starts, self._cells.days_served
        # A window leaves out the periods of other alerts, so that a drop is raised only once. A firing alert of all
        # versions hides nothing, so that the version behind it can still be named.
        others = [
            gap
            for gap in self._gaps
            if gap.version not in (version, ALL_VERSIONS) or gap.end <= self._onsets.get(gap.version, MAX_TIME)
        ]
        is_all = version == ALL_VERSIONS or served.keys() == {version}
        past = self._pooled_past if is_all else self._table_without(self._gaps, version)
        own = past if others == self._gaps else self._table_without(others, version)
        began = MIN_TIME if is_all or version not in served else int(starts[served[version].argmax()])
        if (starts < began).any():
            past = past.replacing(starts < began, self._pooled_past)
        restarts = (
            gap.start
            for gap in self._restarts
            if is_all or gap.version in (ALL_VERSIONS, version) or began >= gap.start
        )
        return EarlyComparer(
            own,
            past,
            is_normal=starts + self._cells.day > max(restarts, default=MIN_TIME),
            view=view,
        )
