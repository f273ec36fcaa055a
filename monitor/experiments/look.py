"""One look at an experiment's mature data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from monitor.arrays import Floats
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.experiments.allocation import MATCH_AT, MISMATCH_AT, Allocation, mismatch_evidence
from monitor.experiments.contrast import HALVES, Contrast, independent, paired
from monitor.experiments.ledger import samples_of
from monitor.experiments.sheet import code
from monitor.experiments.sides import Samples
from monitor.experiments.state import Evidence, ExperimentState
from monitor.experiments.verdict import Judged, Test, judge
from monitor.metrics.catalogue import Metric
from monitor.metrics.cells import Cells
from monitor.metrics.measures import Measure
from monitor.times import DAWN

NEARLY = 0.99
"""Of `min_duration`. The first and last predictions seldom fall on its very ends."""


@dataclass(frozen=True)
class Design:
    settings: ExperimentSettings
    model: ModelSettings
    metrics: Sequence[Metric]

    @property
    def measures(self) -> list[Measure]:
        return [metric.measure for metric in self.metrics if metric.measure]

    def contrast(self, samples: Samples, metric: int, arm: int) -> Contrast:
        if self.settings.paired:
            return paired(samples, metric, self.measures[metric], arm, bool(self.settings.min_effect and not metric))
        return independent(samples, metric, self.measures[metric], HALVES, [code(arm)])

    def tests(self, samples: Samples, arms: int) -> list[Test]:
        """Of each challenger on each metric, by arm."""
        return [
            Test(self.contrast(samples, metric, arm), None if metric else self.settings.min_effect)
            for arm in range(1, arms)
            for metric in range(len(self.metrics))
        ]


@dataclass(frozen=True)
class Split:
    """The sample-ratio check."""

    planned: Floats
    units: Floats
    log_evidence: float
    earlier: float  # units that were first seen before those

    @classmethod
    def of(cls, allocation: Allocation, strata: list[int], settings: ExperimentSettings) -> "Split | None":
        """With no `start`, the time before a second arm appeared is no part of the experiment."""
        if settings.paired or not settings.split:
            return None
        planned = np.array([settings.split[arm] for arm in settings.named_arms]) / sum(settings.split.values())
        joint = allocation.joint(strata) if settings.start is None else 0
        units = allocation.units[joint + (joint > 0) :].sum(axis=0)
        return cls(planned, units, mismatch_evidence(units, planned), allocation.units.sum() - units.sum())

    def is_off(self, was_off: bool) -> bool:
        return self.log_evidence >= float(np.log(MATCH_AT if was_off else MISMATCH_AT))


class Look:
    """`strata` has the allocation's first row of each stratum. `edges` has the start of each mature stratum and then
    the horizon, and `cells` what lies between them.

    It changes nothing in `state`.
    """

    def __init__(
        self,
        design: Design,
        state: ExperimentState,
        allocation: Allocation,
        strata: list[int],
        edges: list[int],
        cells: Sequence[Cells],
    ) -> None:
        self.design, self.allocation, self.edges = design, allocation, edges
        self.until = edges[-1] if edges else DAWN
        self.mature = allocation.before(self.until)
        self.arms = list(state.arms)
        self.samples = samples_of(cells)
        self._strata = strata
        self.split = Split.of(allocation, strata, design.settings)
        alpha, names = design.settings.alpha, design.settings.metrics
        higher = [metric.better == "higher" for metric in design.metrics]

        earlier = [state.evidence.get(arm, {}).get(name, Evidence()) for arm in self.arms[1:] for name in names]
        found = judge(
            design.tests(self.samples, len(self.arms)), earlier, higher * len(self.arms[1:]), alpha, self.until
        )
        self.judged: dict[str, list[Judged]] = {
            arm: found[at * len(names) : (at + 1) * len(names)] for at, arm in enumerate(self.arms[1:])
        }
        self.alpha_each = alpha / max(len(found), 1)

        halves = [
            independent(self.samples, at, each, HALVES[:1], HALVES[1:]) for at, each in enumerate(design.measures)
        ]
        self.halves = judge(
            [*map(Test, halves)], [state.halves.get(name, Evidence()) for name in names], higher, alpha, self.until
        )

    @property
    def has_ended(self) -> bool:
        return self.design.settings.end is not None and self.until >= self.design.settings.end

    @property
    def is_too_soon(self) -> bool:
        return self.span < NEARLY * self.design.settings.min_duration

    @property
    def is_testable(self) -> bool:
        return any(first.standing != "collecting" for first, *_ in self.judged.values())

    @property
    def span(self) -> int:
        """How long the arms have run side by side, in mature time."""
        starts = np.append(self.mature.starts, self.mature.starts[-1:] + self.design.model.timing.bucket)
        return int(sum(starts[end] - starts[start] for start, end in self.mature.shared(self._strata)))
