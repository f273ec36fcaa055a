"""One look at an experiment's mature data.

From the contrasts of one look, and the evidence of the earlier ones, to verdicts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.core.arrays import Floats
from monitor.core.times import MIN_TIME
from monitor.experiments.allocation import MATCH_AT, MISMATCH_AT, Allocation, mismatch_evidence
from monitor.experiments.arm_cells import code
from monitor.experiments.buckets import samples_of
from monitor.experiments.contrast import HALVES, Contrast, InsufficientData, independent, paired
from monitor.experiments.estimates import Strata
from monitor.experiments.results import TestStatus
from monitor.experiments.state import Evidence, ExperimentState, Verdict
from monitor.stats.linearization import Linearization
from monitor.stats.sequential import ConfidenceSequence, holm, p_value
from monitor.tasks.metric import Metric

NEARLY = 0.99
"""Of `min_duration`. The first and last predictions seldom fall on its very ends."""


@dataclass(frozen=True)
class Test:
    """`min_effect` is given for the metric that decides."""

    contrast: Contrast
    min_effect: float | None = None

    @property
    def precision(self) -> ConfidenceSequence:
        """Undefined until the guards hold."""
        c = self.contrast
        return ConfidenceSequence(
            np.where(c.lack == InsufficientData.NOTHING, c.variance, np.nan), c.n, self.min_effect
        )

    @property
    def p(self) -> Floats:
        """Of this look alone."""
        return p_value(self.precision.log_evidence(self.contrast.difference))

    def after(self, earlier: Evidence, alpha: float, until: int) -> Evidence:
        """What was once shown stands, unless this look shows the opposite. For one sample."""
        p, d, margin = float(self.p[0]), float(self.contrast.difference[0]), float(self.precision.margin(alpha)[0])
        sign = int(np.sign(d)) if p < max(earlier.p, alpha) else earlier.sign
        effect = self.min_effect or 0
        equivalent = abs(d) + margin < effect or (earlier.equivalent and not abs(d) - margin > effect)
        found = Evidence(min(p, earlier.p), sign, equivalent, earlier.until)
        return earlier if found == earlier else replace(found, until=until)


@dataclass(frozen=True)
class TestResult:
    test: Test
    evidence: Evidence
    p: float  # corrected
    standing: TestStatus
    gain: float  # the difference, signed so that more is better


def judge(
    tests: Sequence[Test], earlier: Sequence[Evidence], higher: Sequence[bool], alpha: float, until: int
) -> list[TestResult]:
    """The tests are one family: where nothing differs, any of them ever decides with a probability of at most alpha."""
    evidence = [test.after(each, alpha / len(tests), until) for test, each in zip(tests, earlier, strict=True)]
    found = []
    for test, each, p, up in zip(tests, evidence, holm(np.array([e.p for e in evidence])), higher, strict=True):
        standing: TestStatus = "collecting" if test.contrast.lack[0] else "undecided"
        if p <= alpha:
            standing = "better" if (each.sign > 0) == up else "worse"
        found.append(TestResult(test, each, float(p), standing, float(test.contrast.difference[0]) * (1 if up else -1)))
    return found


def decide(
    arms: Mapping[str, Sequence[TestResult]], control: str, winner: str | None
) -> tuple[Verdict, str | None] | None:
    """An arm's first metric decides, and the rest guard. The `winner` so far stays while it qualifies."""
    first = {arm: judged[0] for arm, judged in arms.items()}
    safe = [arm for arm, judged in arms.items() if all(each.standing != "worse" for each in judged[1:])]
    same = {arm for arm, each in first.items() if each.evidence.equivalent}
    worse = {arm for arm, each in first.items() if each.standing == "worse"} - same
    if better := [arm for arm in safe if first[arm].standing == "better" and arm not in same]:
        return "winner", winner if winner in better else max(better, key=lambda arm: first[arm].gain)
    if first and worse == first.keys():
        return "winner", control
    if same | worse == first.keys() and same.intersection(safe):
        return "equivalent", None
    return None


@dataclass(frozen=True)
class Design:
    settings: ExperimentSettings
    model: ModelSettings
    metrics: Sequence[Metric]

    @property
    def measures(self) -> list[Linearization]:
        return [metric.linearization for metric in self.metrics if metric.linearization]

    def contrast(self, samples: Strata, metric: int, arm: int) -> Contrast:
        if self.settings.paired:
            return paired(samples, metric, self.measures[metric], arm, bool(self.settings.min_effect and not metric))
        return independent(samples, metric, self.measures[metric], HALVES, [code(arm)])

    def tests(self, samples: Strata, arms: int) -> list[Test]:
        """Of each challenger on each metric, by arm."""
        return [
            Test(self.contrast(samples, metric, arm), None if metric else self.settings.min_effect)
            for arm in range(1, arms)
            for metric in range(len(self.metrics))
        ]


@dataclass(frozen=True)
class SampleRatioTest:
    """The sample-ratio check."""

    planned: Floats
    units: Floats
    log_evidence: float
    earlier: float  # units that were first seen before those

    @classmethod
    def of(cls, allocation: Allocation, strata: list[int], settings: ExperimentSettings) -> "SampleRatioTest | None":
        """With no `start`, the time before a second arm appeared is no part of the experiment."""
        if settings.paired or not settings.split:
            return None
        planned = np.array([settings.split[arm] for arm in settings.named_arms]) / sum(settings.split.values())
        joint = allocation.joint(strata) if settings.start is None else 0
        units = allocation.units[joint + (joint > 0) :].sum(axis=0)
        return cls(planned, units, mismatch_evidence(units, planned), allocation.units.sum() - units.sum())

    def is_off(self, was_off: bool) -> bool:
        return self.log_evidence >= float(np.log(MATCH_AT if was_off else MISMATCH_AT))


class InterimAnalysis:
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
        self.until = edges[-1] if edges else MIN_TIME
        self.mature = allocation.before(self.until)
        self.arms = list(state.arms)
        self.samples = samples_of(cells)
        self._strata = strata
        self.split = SampleRatioTest.of(allocation, strata, design.settings)
        alpha, names = design.settings.alpha, design.settings.metrics
        higher = [metric.better == "higher" for metric in design.metrics]

        earlier = [state.evidence.get(arm, {}).get(name, Evidence()) for arm in self.arms[1:] for name in names]
        found = judge(
            design.tests(self.samples, len(self.arms)), earlier, higher * len(self.arms[1:]), alpha, self.until
        )
        self.judged: dict[str, list[TestResult]] = {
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
