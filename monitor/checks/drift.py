"""The checks behind FeatureDrift, PredictionDrift and LabelDrift: a distribution has moved more than it usually does.

The features and the prediction need no labels, and are judged on provisional windows. Labels are judged on mature ones.
Each distribution is called a *field*, as in baseline/distributions.py. Field 0 is the prediction for input drift, and
the label for label drift. A feature's field is its code in the codebook.
"""

from abc import abstractmethod
from functools import partial
from typing import ClassVar

import numpy as np

from monitor.baseline.distributions import DistributionModel, count_features, count_labels
from monitor.baseline.period import Exclusion
from monitor.baseline.placement import Baselines
from monitor.checks.base import (
    SLOW_EVALS_PER_WINDOW,
    BaselineCheck,
    BaselineSource,
    CheckContext,
    CheckResult,
    mature_source,
)
from monitor.checks.comparison import DriftResult, compare_distributions
from monitor.checks.findings import (
    AlertKey,
    Breach,
    Finding,
    Firing,
    Recovered,
    StillBreached,
    Suspect,
    alert_key,
    evidence_phrase,
    key_codes,
)
from monitor.config.spelling import MISSING
from monitor.core.arrays import Floats, group_sum
from monitor.join.features import FIRST_BIN, MAX_STORED_FEATURES, MISSING_BIN, OUTPUT, Feature
from monitor.windows.view import ModelView

FEATURE_DRIFT = "FeatureDrift"
MAX_DETECTABLE_RATIO = 1.5
"""A window can end an alert only if it has enough data to detect this many times the drift that fired."""


class _DriftCheck(BaselineCheck[DistributionModel, DriftResult]):
    alert_names: ClassVar[tuple[str, ...]]
    """The check's alerts. The first is raised for field 0."""
    subject: ClassVar[str]
    """What a summary calls field 0."""

    def compare(self, view: ModelView, baseline: DistributionModel, firing: Firing, length: int) -> list[DriftResult]:
        window, checks = view.window(length, self.basis), view.settings.checks
        return [
            compare_distributions(window, baseline.fields, expected, checks, len(view.timing.windows))
            for expected in baseline.expect(window, baseline.observe(window))
        ]

    def evaluate(
        self, view: ModelView, baseline: DistributionModel, context: CheckContext[DriftResult]
    ) -> CheckResult[DriftResult]:
        figures, window_end = self.compare_all(view, baseline, context), view.end(self.basis)
        results = [result for of_window in figures.values() for result in of_window]
        firing = {key: alert for key, alert in context.firing.items() if key.name in self.alert_names}
        if not firing and not any(result.is_near for result in results):
            return CheckResult(figures=figures)

        results = [each for each in results if not context.inhibition.covers(each.window, np.array(each.version))]
        watched = self._watched_fields(view)
        findings: list[Finding] = []
        exclusions: list[Exclusion] = []
        for key, alert in firing.items():
            version, field = key_codes(view, key)[0], watched[key.feature or OUTPUT]
            judged = [result for result in results if result.version == version and np.isfinite(result.limit[field])]
            detectable = (result.beyond_noise(result.chance_limit)[field] for result in judged)
            if any(result.still_breached[field] for result in judged):
                findings.append(StillBreached(key, window_end))
                exclusions.append(self._exclusion(alert.window_end, window_end, version, field))
            elif any(distance < MAX_DETECTABLE_RATIO * alert.size for distance in detectable):
                findings.append(Recovered(key, window_end, view.timing.resolve_after))

        raised = set(firing)
        for result, field in _drifted_fields(results):
            key = self._key(view, result, field)
            if watched.get(result.fields[field].name) == field and key not in raised:
                raised.add(key)
                findings.append(self._breach(view, key, result, field))
                exclusions.append(self._exclusion(result.window.start, window_end, result.version, field))
        return CheckResult(findings, exclusions, figures)

    @abstractmethod
    def _exclusion(self, start: int, end: int, version: int, field: int) -> Exclusion: ...

    def _watched_fields(self, view: ModelView) -> dict[str, int]:
        """Returns the fields whose drift raises an alert, by name. The other fields are only reported."""
        checks, names = view.settings.checks, []
        if FEATURE_DRIFT in self.alert_names and FEATURE_DRIFT not in checks.disable:
            names += [name for name in view.settings.features if checks.features is None or name in checks.features]
        if self.alert_names[0] not in checks.disable:
            names.append(OUTPUT)
        return {name: view.codebook.feature_codes[name] for name in names}

    def _key(self, view: ModelView, result: DriftResult, field: int) -> AlertKey:
        if field:
            return alert_key(view, FEATURE_DRIFT, result.version, feature=result.fields[field].name)
        return alert_key(view, self.alert_names[0], result.version)

    def _breach(self, view: ModelView, key: AlertKey, result: DriftResult, field: int) -> Breach:
        feature, window, (observed, expected) = result.fields[field], result.window, result.shares(field)
        first, last = _most_changed_bins(feature, observed, expected)
        value, bins = feature.describe(first, last), slice(first, last + 1)
        summary = (
            f"{key.feature or self.subject} has drifted: it is {'missing' if value == MISSING else value} in "
            f"{observed[bins].sum():.1%} of cases, against the usual {expected[bins].sum():.1%}. "
            f"The distance is {result.distance[field]:.3g} and its limit {result.limit[field]:.3g}, "
            f"{evidence_phrase(view, result.version, result.cases[field], window.start, window.end)}"
        )
        suspects = (Suspect(key.feature, value),) if key.feature else ()
        size = float(result.beyond_noise(result.distance)[field])
        return Breach(key, view.end(self.basis), "warning", summary, suspects, size=size)


class InputDriftCheck(_DriftCheck):
    """Raises PredictionDrift and FeatureDrift."""

    name = "drift"
    basis = "provisional"
    alert_names = "PredictionDrift", FEATURE_DRIFT
    subject = "The prediction"

    def source(self, view: ModelView, baselines: Baselines) -> BaselineSource | None:
        return BaselineSource(baselines.inputs) if baselines.inputs and baselines.inputs.is_usable else None

    def new_model(self, view: ModelView, source: BaselineSource) -> DistributionModel:
        return DistributionModel(source.baseline, view.timing.windows.values(), view.codebook.features, count_features)

    def _exclusion(self, start: int, end: int, version: int, field: int) -> Exclusion:
        return Exclusion(start, end, version, feature=field)


class LabelDriftCheck(_DriftCheck):
    """Raises LabelDrift."""

    name = "label drift"
    basis = "mature"
    evals_per_window = SLOW_EVALS_PER_WINDOW
    alert_names = ("LabelDrift",)
    subject = "The label"

    def source(self, view: ModelView, baselines: Baselines) -> BaselineSource | None:
        return mature_source(view, baselines.outcomes) if _label_binning(view) else None

    def new_model(self, view: ModelView, source: BaselineSource) -> DistributionModel:
        binning = _label_binning(view)
        assert binning, "`source` has made sure of it"
        count = partial(count_labels, task=view.settings.ml_task, binning=binning)
        return DistributionModel(source.baseline, view.timing.windows.values(), [binning], count)

    def _exclusion(self, start: int, end: int, version: int, field: int) -> Exclusion:
        return Exclusion(start, end, version)


def outgrown_features(view: ModelView) -> list[Feature]:
    """Returns the features whose recent values lie beyond their bins, as far as the codebook has room for new bins."""
    counted = count_features(view.window(view.timing.shortest, "provisional").stats.cells)
    if not len(counted.counts):
        counted = count_features(view.window(view.timing.longest, "provisional").stats.cells)
    outgrown = []
    for name in view.settings.features:
        code = view.codebook.feature_codes[name]
        feature, of_feature = view.codebook.features[code], counted.fields == code
        if feature.has_outgrown(group_sum(counted.bins[of_feature], counted.counts[of_feature], feature.width)):
            outgrown.append(feature)
    return outgrown[: MAX_STORED_FEATURES - len(view.codebook.features)]


def _label_binning(view: ModelView) -> Feature | None:
    """Returns the bins of the labels, if they have any. Numeric labels take the bins of the predictions."""
    if view.settings.ml_task.has_numeric_labels:
        output = view.codebook.features[0]  # Feature 0 is the model's output.
        return output if output.is_ready else None
    return Feature(OUTPUT, "categorical", categories=[*view.settings.classes]) if view.settings.classes else None


def _drifted_fields(results: list[DriftResult]) -> list[tuple[DriftResult, int]]:
    """Returns each result with each field that is past its limit, those that are furthest past it first."""
    drifted = [
        (result, field) for result in results for field in np.flatnonzero(result.distance > result.limit).tolist()
    ]
    return sorted(drifted, key=lambda pair: pair[0].limit[pair[1]] / pair[0].distance[pair[1]])


def _most_changed_bins(feature: Feature, observed: Floats, expected: Floats) -> tuple[int, int]:
    """Returns the first and last of the bins that show the drift best: one bin, or a tail of a numeric feature.

    Only a choice that holds at most half of the cases, in either the window or the baseline, is considered.
    """
    choices = []
    if feature.kind == "numeric":
        ranges = range(FIRST_BIN, len(observed))
        choices += [(FIRST_BIN, at) for at in ranges] + [(at, len(observed) - 1) for at in reversed(ranges)]
    choices += [(at, at) for at in range(MISSING_BIN, len(observed))]
    p, q = np.array([[shares[first : last + 1].sum() for first, last in choices] for shares in (observed, expected)])
    change = np.where(np.minimum(p, q) <= 0.5, np.abs(np.sqrt(p) - np.sqrt(q)), 0)
    return choices[int(change.argmax())]
