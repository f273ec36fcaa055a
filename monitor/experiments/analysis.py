"""Runs one interim analysis of an experiment's mature data, and decides the verdict.

Every check analyses all mature data again. A classical test that is read so often would sooner or later find a winner
between equal arms, so each contrast gets a sequential test (see stats/sequential.py). Its smallest p-value so far stays
valid, and is carried from one analysis to the next as `Evidence`.

The first of an experiment's metrics is the *deciding* metric. The others are *guardrails*, which can only block a
challenger. Nothing here changes any state: `Experiment` chooses which analyses to record.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from dataclasses import replace as with_fields
from typing import Literal

import numpy as np
from msgspec.structs import replace

from monitor.aggregates.cells import Cells
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.core.arrays import Floats
from monitor.core.times import MIN_TIME
from monitor.experiments.allocation import Allocation
from monitor.experiments.cells import CONTROL, version_codes_of_arm
from monitor.experiments.contrast import Adjustment, Contrast, InsufficientData, independent_contrast, paired_contrast
from monitor.experiments.covariates import adjusted_contrast
from monitor.experiments.estimates import Strata
from monitor.experiments.sample_ratio import check_sample_ratio
from monitor.experiments.state import Evidence, ExperimentState, Verdict
from monitor.stats.linearization import Linearization
from monitor.stats.sequential import ConfidenceSequence, holm, p_value
from monitor.tasks.metric import Metric

MIN_DURATION_SHARE = 0.99
"""This share of `min_duration` is enough, since a file of exactly two weeks seldom has predictions at its very ends."""

IMBALANCE_SHARE_OF_ALPHA, BALANCED_P = 0.02, 0.1
"""A covariate is flagged as unbalanced at a corrected p-value of `alpha` / 50, and cleared once its p is over 0.1."""

DOUBTFUL_Z, DOUBTFUL_Z_FOR_EQUIVALENCE = 1.0, 2.0
"""A *doubtful* adjustment counts only as far as the unadjusted test agrees.

If the treatment moves the covariate, the adjustment invents a difference, and may do so before the imbalance is proven.
So it is doubtful if it adds over 1 of its own standard errors in the direction of the difference, as chance does at 16%
of looks. A lower limit would leave less than 40% of the cases saved at a correlation of 0.7. For equivalence, it is
doubtful beyond 2 standard errors in either direction.
"""

TestStatus = Literal["collecting", "undecided", "better", "worse"]
"""How a challenger compares with the control on one metric. It is `collecting` until the contrast passes its guards."""


@dataclass(frozen=True)
class SequentialTest:
    """The sequential test of one contrast. Only the deciding metric has a `min_effect`."""

    contrast: Contrast
    min_effect: float | None = None

    @property
    def sequence(self) -> ConfidenceSequence:
        """The confidence sequence. Until the guards pass, it gives no evidence and its margin is NaN."""
        contrast = self.contrast
        variance = np.where(contrast.insufficient == InsufficientData.NONE, contrast.variance, np.nan)
        return ConfidenceSequence(variance, contrast.n, self.min_effect)

    @property
    def p(self) -> Floats:
        """The p-value of this analysis alone, before the correction for multiple tests."""
        p = p_value(self.sequence.log_evidence(self.contrast.difference))
        if not (adjustment := self.contrast.adjustment):
            return p
        is_doubtful = adjustment.z * np.sign(self.contrast.difference) > DOUBTFUL_Z
        unadjusted = SequentialTest(adjustment.unadjusted, self.min_effect)
        unadjusted_p = np.where(unadjusted.contrast.difference * self.contrast.difference > 0, unadjusted.p, 1)
        return np.where(is_doubtful, np.maximum(p, unadjusted_p), p)

    def shows_equivalence(self, alpha: float) -> bool:
        """Says whether this analysis has its interval inside ± `min_effect`. The contrast must have one sample."""
        adjustment, min_effect = self.contrast.adjustment, self.min_effect or 0
        is_inside = bool(abs(self.contrast.difference[0]) + self.sequence.margin(alpha)[0] < min_effect)
        if is_inside and adjustment and abs(adjustment.z[0]) > DOUBTFUL_Z_FOR_EQUIVALENCE:
            return SequentialTest(adjustment.unadjusted, min_effect).shows_equivalence(alpha)
        return is_inside

    def updated_evidence(self, earlier: Evidence, alpha: float, mature_until: int) -> Evidence:
        """Adds this analysis to the earlier evidence. The contrast must have exactly one sample (see estimates.py).

        A significant result is kept until an analysis shows the opposite, so that a borderline verdict does not flap.
        After a gain with p = 0.001, a loss with p = 0.3 changes nothing, and a loss with p < alpha turns the sign. With
        a `min_effect` of 0.02, an interval of -0.01 to 0.015 shows equivalence. Only an interval that lies wholly
        beyond 0.02 or -0.02 revokes the equivalence.
        """
        p, difference = float(self.p[0]), float(self.contrast.difference[0])
        margin, min_effect = float(self.sequence.margin(alpha)[0]), self.min_effect or 0
        sign = int(np.sign(difference)) if p < max(earlier.p, alpha) else earlier.sign
        is_beyond = abs(difference) - margin > min_effect
        equivalent = self.shows_equivalence(alpha) or (earlier.equivalent and not is_beyond)
        evidence = Evidence(min(p, earlier.p), sign, equivalent, earlier.mature_until)
        return earlier if evidence == earlier else replace(evidence, mature_until=mature_until)


@dataclass(frozen=True)
class TestResult:
    """Where one metric of one challenger stands after an analysis."""

    test: SequentialTest
    evidence: Evidence
    p: float  # the smallest p-value so far, corrected for multiple tests
    status: TestStatus
    gain: float  # the difference, with its sign chosen so that more is better

    @property
    def is_significant(self) -> bool:
        return self.status in ("better", "worse")


def run_tests(
    tests: Sequence[SequentialTest],
    earlier: Sequence[Evidence],
    higher_is_better: Sequence[bool],
    alpha: float,
    mature_until: int,
) -> list[TestResult]:
    """Runs a family of tests. If no arms differ, the chance that any test is ever significant is at most `alpha`.

    Without a correction, 20 tests at 0.05 would give one false result on average. The p-values get Holm's correction,
    and each interval uses `alpha` divided by the number of tests.
    """
    evidence = [
        test.updated_evidence(before, alpha / len(tests), mature_until)
        for test, before in zip(tests, earlier, strict=True)
    ]
    corrected = holm(np.array([shown.p for shown in evidence]))
    results = []
    for test, shown, p, wants_higher in zip(tests, evidence, corrected, higher_is_better, strict=True):
        status: TestStatus = "collecting" if test.contrast.insufficient[0] else "undecided"
        if p <= alpha:
            status = "better" if (shown.sign > 0) == wants_higher else "worse"
        difference = float(test.contrast.difference[0])
        results.append(TestResult(test, shown, float(p), status, difference if wants_higher else -difference))
    return results


def decide(
    results: Mapping[str, Sequence[TestResult]], control: str, current_winner: str | None
) -> tuple[Verdict, str | None] | None:
    """Returns the verdict and the winner from each challenger's results, or None if there is no verdict yet.

    1. A challenger wins if it is better on the deciding metric and worse on no guardrail. Of several, the one with the
       largest gain wins. The current winner stays while it qualifies, so that two close challengers do not take turns.
    2. The control wins if every challenger is worse on the deciding metric.
    3. The arms are equivalent if every challenger is worse or equivalent, and an equivalent one fails no guardrail.

    Equivalence takes precedence over better and worse: with a `min_effect` of 0.02, a gain of 0.01 ± 0.005 is real, but
    too small to matter.
    """
    deciding = {arm: by_metric[0] for arm, by_metric in results.items()}
    safe = [arm for arm, by_metric in results.items() if all(result.status != "worse" for result in by_metric[1:])]
    equivalent = {arm for arm, result in deciding.items() if result.evidence.equivalent}
    worse = {arm for arm, result in deciding.items() if result.status == "worse"} - equivalent
    if better := [arm for arm in safe if deciding[arm].status == "better" and arm not in equivalent]:
        return "winner", current_winner if current_winner in better else max(better, key=lambda arm: deciding[arm].gain)
    if deciding and worse == deciding.keys():
        return "winner", control
    if equivalent | worse == deciding.keys() and equivalent.intersection(safe):
        return "equivalent", None
    return None


@dataclass(frozen=True)
class Design:
    """What an experiment tests. A metric is named by its index in `metrics`, and an arm by its number."""

    settings: ExperimentSettings
    model: ModelSettings
    metrics: Sequence[Metric]
    incomparable: Sequence[str] = ()  # the metrics that get no value and no test
    unbalanced: Sequence[str] = ()  # the metrics that are not adjusted, since their covariate differs between arms

    @property
    def linearizations(self) -> list[Linearization]:
        """One for each metric. The settings refuse a metric that has none."""
        return [metric.linearization for metric in self.metrics if metric.linearization]

    def contrast(self, strata: Strata, metric: int, arm: int) -> Contrast:
        contrast = self._contrast(strata, metric, arm)
        if self.settings.metrics[metric] not in self.incomparable:
            return contrast
        unknown, why = np.full(len(contrast.n), np.nan), np.full(len(contrast.n), InsufficientData.LABELS)
        contrast = with_fields(contrast, control=unknown, challenger=unknown, variance=unknown)
        return with_fields(contrast, fixed_p=unknown, insufficient=why, adjustment=None)

    def _contrast(self, strata: Strata, metric: int, arm: int) -> Contrast:
        if self.settings.paired:
            for_equivalence = self._min_effect(metric) is not None
            return paired_contrast(strata, metric, self.linearizations[metric], arm, for_equivalence)
        return self._independent(strata, metric, version_codes_of_arm(CONTROL), version_codes_of_arm(arm))

    def _independent(self, strata: Strata, metric: int, control: Sequence[int], challenger: Sequence[int]) -> Contrast:
        name, linearization = self.settings.metrics[metric], self.linearizations[metric]
        plain = independent_contrast(strata, metric, linearization, control, challenger)
        if name not in self.settings.covariates:
            return plain
        covariate, is_applied = self.settings.adjusted_metrics.index(name), name not in self.unbalanced
        return adjusted_contrast(plain, strata, covariate, linearization, (control, challenger), is_applied)

    def imbalance_p(self, arm_count: int) -> float:
        """Returns the `balance_p` at or below which a covariate is flagged."""
        return IMBALANCE_SHARE_OF_ALPHA * self.settings.alpha / max((arm_count - 1) * len(self.settings.covariates), 1)

    def tests(self, strata: Strata, arm_count: int) -> list[SequentialTest]:
        """Returns the test of each challenger on each metric, with one challenger's tests next to each other."""
        return [
            SequentialTest(self.contrast(strata, metric, arm), self._min_effect(metric))
            for arm in range(1, arm_count)
            for metric in range(len(self.metrics))
        ]

    def aa_tests(self, strata: Strata) -> list[SequentialTest]:
        """Returns a test of each metric between two random halves of the control.

        The halves cannot truly differ, so a significant result suggests that the test does not suit this data.
        """
        first_half, second_half = version_codes_of_arm(CONTROL)
        return [
            SequentialTest(self._independent(strata, metric, [first_half], [second_half]))
            for metric in range(len(self.metrics))
        ]

    def _min_effect(self, metric: int) -> float | None:
        return self.settings.min_effect if metric == 0 else None


class InterimAnalysis:
    """One analysis of all mature data, on top of the evidence in `state`.

    `allocation` has all traffic, mature or not. `stratum_rows` has the row of `allocation` at which each stratum
    begins. `edges` has, in event time, the start of each mature stratum and then the exclusive end of the mature data.
    It is empty if nothing is mature. `cells` has the cells of each mature stratum.
    """

    def __init__(
        self,
        design: Design,
        state: ExperimentState,
        allocation: Allocation,
        stratum_rows: list[int],
        edges: list[int],
        cells: Sequence[Cells],
    ) -> None:
        self.design = design
        self.settings = settings = design.settings
        self.arms = list(state.arms)
        self.edges = edges
        self.mature_until = edges[-1] if edges else MIN_TIME
        self.allocation = allocation
        self.mature_allocation = allocation.before(self.mature_until)
        self.strata = Strata.one_sample(cells)
        self.sample_ratio = check_sample_ratio(allocation, stratum_rows, settings)
        self._stratum_rows = stratum_rows

        names, challengers = settings.metrics, self.arms[1:]
        higher_is_better = [metric.better == "higher" for metric in design.metrics]
        tests = design.tests(self.strata, len(self.arms))
        earlier = [state.evidence.get(arm, {}).get(name, Evidence()) for arm in challengers for name in names]
        results = run_tests(tests, earlier, higher_is_better * len(challengers), settings.alpha, self.mature_until)
        # By challenger, a result for each metric.
        self.results = {arm: results[at * len(names) : (at + 1) * len(names)] for at, arm in enumerate(challengers)}
        self.alpha_per_test = settings.alpha / max(len(results), 1)

        aa_tests, earlier = design.aa_tests(self.strata), [state.aa_evidence.get(name, Evidence()) for name in names]
        self.aa_results = run_tests(aa_tests, earlier, higher_is_better, settings.alpha, self.mature_until)

    def adjustments(self, name: str) -> dict[str, Adjustment]:
        """Returns what a metric's covariate did in each challenger's comparison."""
        metric = self.settings.metrics.index(name)
        by_arm = {arm: by_metric[metric].test.contrast.adjustment for arm, by_metric in self.results.items()}
        return {arm: adjustment for arm, adjustment in by_arm.items() if adjustment}

    @property
    def unbalanced(self) -> list[str]:
        """The metrics whose covariate differs between the control and any challenger, as of this analysis."""
        flagged = []
        for name in self.settings.adjusted_metrics:
            limit = BALANCED_P if name in self.design.unbalanced else self.design.imbalance_p(len(self.arms))
            if any(adjustment.balance_p[0] <= limit for adjustment in self.adjustments(name).values()):
                flagged.append(name)
        return flagged

    @property
    def has_ended(self) -> bool:
        """Whether all time up to the setting `end` is mature."""
        return self.settings.end is not None and self.mature_until >= self.settings.end

    @property
    def is_before_min_duration(self) -> bool:
        return self.shared_duration < MIN_DURATION_SHARE * self.settings.min_duration

    @property
    def is_testable(self) -> bool:
        """Whether the deciding metric is past `collecting` for any challenger."""
        return any(by_metric[0].status != "collecting" for by_metric in self.results.values())

    @property
    def shared_duration(self) -> int:
        """How much mature time the arms have had side by side. Time in which one arm ran alone does not count."""
        mature = self.mature_allocation
        edges = np.append(mature.starts, mature.starts[-1:] + self.design.model.timing.bucket)
        return int(sum(edges[end] - edges[start] for start, end in mature.shared_ranges(self._stratum_rows)))
