"""A model at one moment, as checks and reports see it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import get_args

from monitor.aggregates.cells import Cells
from monitor.config.limits import Basis
from monitor.config.model import ModelSettings
from monitor.config.sections import Timing
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.join.codebook import Codebook
from monitor.tasks.metric import GroupedStats, Metric
from monitor.windows.buckets import Buckets
from monitor.windows.reference import Reference, reference_of


@dataclass(frozen=True)
class Window:
    start: int
    end: int
    basis: Basis
    sample: GroupedStats


@dataclass(frozen=True)
class ModelView:
    """Valid until the model next takes events."""

    settings: ModelSettings
    timing: Timing
    metrics: dict[str, Metric]
    codebook: Codebook
    buckets: Buckets
    clock: int
    confirmed: int  # the clock, without a leap that no input has confirmed yet
    now: int  # where provisional windows end
    mature_until: int | None
    retired: dict[int, int]  # since when, by version
    newcomers: dict[int, int]  # since when each version but the first has been serving
    references: dict[str, Reference]  # by version
    revised: float  # a running count of the predictions and outcomes that came for time that was already mature
    is_final: bool = False  # a replay has ended
    _windows: dict[Hashable, Window] = field(default_factory=dict, init=False)

    def end(self, basis: Basis) -> int:
        return self.mature_until if basis == "mature" and self.mature_until is not None else self.now

    def window(self, length: int, basis: Basis, segments: bool = False) -> Window:
        """While nothing is mature, the provisional window stands in, and says so in its basis."""
        basis = "provisional" if self.mature_until is None else basis
        end = self.end(basis)
        key = length, basis, segments
        if key not in self._windows:
            cells = self._cells(key, end - length, end, segments)
            self._windows[key] = Window(end - length, end, basis, self.sample(cells))
        return self._windows[key]

    def total(self, segments: bool = False) -> GroupedStats:
        return self.sample(self._cells("total", MIN_TIME, MAX_TIME, segments))

    def mature_total(self, segments: bool = False) -> Window:
        """Everything that is mature. While nothing is, everything stands in."""
        cells = self._cells("total", MIN_TIME, MAX_TIME, segments)
        if self.mature_until is not None:
            young = self.buckets.follow(("total", "young"), self.mature_until, MAX_TIME, segments)
            if len(mature := (cells - young.where(~young.is_imputed)).without_empty()):
                return Window(MIN_TIME, self.mature_until, "mature", self.sample(mature))
        return Window(MIN_TIME, self.now, "provisional", self.sample(cells))

    def segment_is_gone(self, version: int, segment: int, length: int = 0) -> bool:
        """Whether the segment has had no traffic for `length` and the longest window, while the version goes on."""
        length = max(length, *self.timing.windows.values())
        groups = [self.window(length, basis, segments=True).sample.groups for basis in get_args(Basis)]
        return all((version, 0) in found and (version, segment) not in found for found in groups)

    def reference(self, version: str) -> Reference | None:
        return reference_of(self.references, version)

    def between(self, start: int, end: int, segments: bool = False) -> Cells:
        return self._cells(None, start, end, segments)

    def sample(self, cells: Cells) -> GroupedStats:
        return self.settings.ml_task.group(cells)

    def _cells(self, name: Hashable, start: int, end: int, segments: bool) -> Cells:
        """An absent outcome counts as negative, or as zero, only where it is mature."""

        def read(part: str, start: int) -> Cells:
            if name is None:
                return self.buckets.read(start, end, segments)
            return self.buckets.follow((name, part), start, end, segments)

        cells = read("whole", start)
        if self.mature_until is None or self.mature_until <= start or not cells.is_imputed.any():
            return cells
        if self.mature_until < end:
            young = read("young", self.mature_until)
            cells = (cells - young.where(young.is_imputed)).without_empty()
        return cells.with_imputed()
