"""The checks behind FeatureBroken, FeatureDrift, PredictionDrift and LabelDrift.

The features and the prediction need no labels, and are judged on provisional windows. Labels are judged on mature ones.
Each distribution is called a *field*. Field 0 is the prediction for input drift, and the label for label drift. A
feature's field is its code in the codebook. A binary model's last field is the class that it served.

Three rules give readings: broken.py, shifts.py for sudden drift, and baseline_distance.py for the features that
`checks.features` names. verdicts.py turns the readings into findings. An embedding has several fields, which
embeddings.py merges.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.cells import EMPTY
from monitor.aggregates.statistics import Stat
from monitor.baseline.bin_history import BinHistory, Distributions
from monitor.baseline.counts import count_features, count_features_and_served, count_labels
from monitor.baseline.distributions import DistributionModel
from monitor.baseline.fits import CheckFits
from monitor.baseline.period import Baseline, Exclusion
from monitor.baseline.placement import Baselines
from monitor.baseline.units import UnitHistory
from monitor.checks import embeddings
from monitor.checks.base import (
    SLOW_EVALS_PER_WINDOW,
    BaselineCheck,
    BaselineSource,
    CheckContext,
    CheckResult,
    mature_source,
)
from monitor.checks.baseline_distance import DriftResult, compare_distributions
from monitor.checks.blind_spots import blind_spot_notes
from monitor.checks.broken import read_broken
from monitor.checks.findings import AlertKey, Firing, alert_key, key_codes
from monitor.checks.readings import Reading, Sample, Watched
from monitor.checks.sampling import Sampler
from monitor.checks.shifts import read_shifts
from monitor.checks.verdicts import FEATURE_BROKEN, FEATURE_DRIFT, judge
from monitor.core.arrays import Bools, Floats, Ints, group_sum
from monitor.join.features import MAX_STORED_FEATURES, OUTPUT, Feature
from monitor.tasks.binary import Binary
from monitor.windows.view import ModelView, Window

OUTPUT_SCOPE = MAX_STORED_FEATURES
"""The `feature` of the exclusions of PredictionDrift and LabelDrift.

No feature has this code, so their periods stay apart from those of the drops, and never restart a metric's past.
"""


class DriftModel(DistributionModel):
    """The frozen baseline of some fields, together with the sampler that reads their recent history."""

    def __init__(
        self, view: ModelView, frozen: Distributions, sampler: Sampler, watched: Watched, stored: CheckFits
    ) -> None:
        baseline, lengths = sampler.history.baseline, view.timing.windows.values()
        super().__init__(baseline, lengths, frozen.fields, frozen.count, frozen.reads, stored)
        self.sampler = sampler
        self.watched = watched
        proxies = sampler.history.distributions.proxies
        self._units = UnitHistory(self.baseline, proxies, OUTPUT_SCOPE, is_frozen=False)

    def renew_stored(self) -> None:
        self.sampler.history.renew_stored()

    def design_effects(self, view: ModelView, sample: Sample) -> Floats:
        """Returns how much repeated units multiply the variance of each field's change. Features get 1."""
        distributions, effects = sample.past.history.distributions, np.ones(len(sample.cases))
        if distributions.proxies:
            cells, version = view.shared_between(sample.start, sample.end), np.array([sample.past.version])
            rows = sample.cases[distributions.outputs, None]
            by_output = self._units.design_effects(sample.start, sample.end, cells, version, lambda: rows)
            effects[distributions.outputs] = by_output[:, 0]
        return effects


class _DriftCheck(BaselineCheck[DriftModel, DriftResult]):
    alert_names: ClassVar[tuple[str, ...]]
    """The check's alerts. The first is raised for the fields that are not features."""

    def windows(self, view: ModelView) -> Mapping[str, int]:
        return view.timing.judged_windows

    def compare(self, view: ModelView, baseline: DriftModel, firing: Firing, length: int) -> list[DriftResult]:
        window, checks = view.window(length, self.basis), view.settings.checks
        return [
            compare_distributions(window, baseline.fields, expected, checks, len(view.timing.windows))
            for expected in baseline.expect(window, baseline.observe(window))
        ]

    def evaluate(
        self, view: ModelView, baseline: DriftModel, context: CheckContext[DriftResult]
    ) -> CheckResult[DriftResult]:
        watched, sampler = baseline.watched, baseline.sampler
        firing = {key: alert for key, alert in context.firing.items() if key.name in self.alert_names}
        samples = sampler.samples(view)
        readings: dict[AlertKey, list[Reading]] = defaultdict(list)
        for sample in samples:
            alerting = self._alerting(view, baseline, firing, sample.past.version)
            read = partial(self._read, view, baseline, sample, alerting)
            # What a window showed stays true until the window moves.
            slot = "readings", sample.end - sample.start, sample.is_live
            for name, reading in sample.past.remember(slot, (sample, *map(tuple, alerting.values())), read):
                readings[self._key(view, baseline, name, sample.past.version, reading.field)].append(reading)

        figures = {}
        if watched.named.any():
            figures = self.compare_all(view, baseline, context)
            for result in (result for results in figures.values() for result in results):
                for field in np.flatnonzero(watched.named[: len(result.limit)] & np.isfinite(result.limit)).tolist():
                    key = self._key(view, baseline, FEATURE_DRIFT, result.version, field)
                    if key in firing or result.still_breached[field]:
                        readings[key].append(result.reading(field))

        for key in readings:
            if key.feature in view.codebook.embedding_codes:
                readings[key] = embeddings.one_per_window(readings[key])

        def is_inhibited(key: AlertKey, reading: Reading) -> bool:
            if self.basis != "mature":
                return False
            # Coverage is judged only in the configured windows. A longer window is affected for longer.
            lost = (gap for gap in baseline.baseline.period.excluded if gap.scope == (0, 0, None))
            if reading.end - reading.start > view.timing.longest and any(gap.end > reading.start for gap in lost):
                return True
            window = Window(reading.start, reading.end, self.basis, view.stats_by_group(EMPTY))
            return bool(context.inhibition.covers(window, np.array(key_codes(view, key)[0])))

        usable = {key: [each for each in of_key if not is_inhibited(key, each)] for key, of_key in readings.items()}
        findings, exclusions = judge(view, self.basis, sampler, usable, firing)
        exclusions += [*embeddings.for_components(view.codebook, exclusions)]
        return CheckResult(findings, [*exclusions, *self._from_frozen(baseline.baseline, exclusions)], figures)

    def notes(self, view: ModelView, baseline: DriftModel) -> list[str]:
        """Returns a note for each of the check's alerts that cannot fire."""
        watched = baseline.watched
        if not baseline.baseline.is_complete:
            return []
        lengths = [*self.windows(view).values()] if watched.named.any() else []
        frozen = [result for length in lengths for result in self.compare(view, baseline, {}, length)]
        return [*blind_spot_notes(view, self.basis, baseline.sampler, watched, frozen, self.alert_names[0])]

    def _read(
        self, view: ModelView, baseline: DriftModel, sample: Sample, alerting: Mapping[str, list[int]]
    ) -> list[tuple[str, Reading]]:
        """Returns one sample's readings, each with the name of a feature's alert."""
        checks, sampler, watched, readings = view.settings.checks, baseline.sampler, baseline.watched, []
        if watched.broken.any():
            broken = read_broken(sample, checks, watched.broken, alerting[FEATURE_BROKEN])
            readings += [(FEATURE_BROKEN, reading) for reading in broken]
        sudden = watched.sudden
        if sample.end - sample.start not in sampler.drift_lengths:
            # Such a window watches the classes. For other fields it only shows whether an alert is over.
            is_judged = sampler.history.distributions.is_class.copy()
            is_judged[alerting[FEATURE_DRIFT]] = True
            sudden = sudden & is_judged
        if sudden.any():
            tests, effects = len(sudden) * len(view.timing.windows), partial(baseline.design_effects, view, sample)
            shifts = read_shifts(sample, checks, sudden, alerting[FEATURE_DRIFT], tests, effects)
            readings += [(FEATURE_DRIFT, reading) for reading in shifts]
        return readings

    def _alerting(self, view: ModelView, baseline: DriftModel, firing: Firing, version: int) -> dict[str, list[int]]:
        """Returns the fields of a version that have a FeatureBroken, and those that have any kind of drift alert."""
        alerting: dict[str, list[int]] = {FEATURE_BROKEN: [], FEATURE_DRIFT: []}
        for key in firing:
            if key_codes(view, key)[0] == version:
                outputs = baseline.sampler.history.distributions.outputs
                fields = view.codebook.codes_of(key.feature) if key.feature else outputs
                alerting[FEATURE_BROKEN if key.name == FEATURE_BROKEN else FEATURE_DRIFT] += fields
        return alerting

    def _model(
        self, view: ModelView, source: BaselineSource, frozen: Distributions, recent: Distributions
    ) -> DriftModel:
        history = BinHistory(source.baseline, view.buckets, view.timing, recent, source.stored)
        sampler = Sampler(history, view.timing, self.basis, self.evals_per_window)
        return DriftModel(view, frozen, sampler, self._watched(view, recent), source.stored)

    def _watched(self, view: ModelView, distributions: Distributions) -> Watched:
        checks = view.settings.checks
        broken, sudden, named = np.zeros((3, len(distributions.fields)), bool)
        sudden[distributions.outputs] = self.alert_names[0] not in checks.disable
        if FEATURE_DRIFT in self.alert_names:
            # A score or a number that is stuck or far out raises PredictionDrift, however much it usually wanders.
            broken[0] = sudden[0] and not distributions.is_class[0]
            codes_of = view.codebook.codes_of
            broken[[code for name in view.settings.features for code in codes_of(name)]] = (
                FEATURE_BROKEN not in checks.disable
            )
            drifting = view.settings.features if checks.features is None else checks.features
            rule = sudden if checks.features is None else named
            rule[[code for name in drifting for code in codes_of(name)]] = FEATURE_DRIFT not in checks.disable
        return Watched(broken, sudden, named)

    def _key(self, view: ModelView, baseline: DriftModel, name: str, version: int, field: int) -> AlertKey:
        feature = baseline.sampler.history.distributions.fields[field].name
        if feature == OUTPUT:
            return alert_key(view, self.alert_names[0], version)
        return alert_key(view, name, version, feature=feature)

    def _from_frozen(self, baseline: Baseline, exclusions: list[Exclusion]) -> Iterator[Exclusion]:
        """Yields the exclusions that keep changed outputs or labels out of a baseline that is still being learned."""
        period, feature = baseline.period, None if self.basis == "mature" else 0
        for gap in exclusions:
            if gap.feature == OUTPUT_SCOPE and gap.start < period.end and gap.end <= period.end + period.stage:
                yield Exclusion(gap.start, min(gap.end, period.end), gap.version, feature=feature)


class InputDriftCheck(_DriftCheck):
    """Raises FeatureBroken, FeatureDrift and PredictionDrift."""

    name = "drift"
    basis = "provisional"
    alert_names = "PredictionDrift", FEATURE_DRIFT, FEATURE_BROKEN

    def source(self, view: ModelView, baselines: Baselines) -> BaselineSource | None:
        return BaselineSource(baselines.inputs) if baselines.inputs and baselines.inputs.is_usable else None

    def new_model(self, view: ModelView, source: BaselineSource) -> DriftModel:
        features = view.codebook.features
        scopes = [OUTPUT_SCOPE, *range(1, len(features))]
        frozen = recent = Distributions(features, scopes, count_features, _is_input, Stat.FEATURE)
        if isinstance(view.settings.ml_task, Binary):
            count = partial(count_features_and_served, served_field=len(features))
            recent = replace(frozen, fields=[*features, _classes(view)], scopes=[*scopes, OUTPUT_SCOPE], count=count)
        return self._model(view, source, frozen, recent)


class LabelDriftCheck(_DriftCheck):
    """Raises LabelDrift."""

    name = "label drift"
    basis = "mature"
    evals_per_window = SLOW_EVALS_PER_WINDOW
    alert_names = ("LabelDrift",)

    def source(self, view: ModelView, baselines: Baselines) -> BaselineSource | None:
        return mature_source(view, baselines.outcomes) if _label_binning(view) else None

    def new_model(self, view: ModelView, source: BaselineSource) -> DriftModel:
        binning = _label_binning(view)
        assert binning, "`source` has made sure of it"
        count = partial(count_labels, task=view.settings.ml_task, binning=binning)
        proxies = [*filter(None, [view.settings.ml_task.label_proxy])]
        labels = Distributions([binning], [OUTPUT_SCOPE], count, _is_outcome, Stat.DELAY, proxies)
        return self._model(view, source, labels, labels)


def outgrown_features(view: ModelView) -> list[Feature]:
    """Returns the features whose recent values lie beyond their bins, as far as the codebook has room for new bins."""
    counted = count_features(view.window(view.timing.shortest, "provisional").stats.stored)
    if not len(counted.counts):
        counted = count_features(view.window(view.timing.longest, "provisional").stats.stored)
    counted, outgrown = counted.folded(view.codebook.features), []
    room = MAX_STORED_FEATURES - len(view.codebook.features)
    for name in view.settings.features:
        code, needed = view.codebook.feature_codes[name], len(view.codebook.codes_of(name))
        feature, of_feature = view.codebook.features[code], counted.fields == code
        if feature.kind == "embedding":
            has_outgrown = embeddings.has_outgrown(view, name)
        else:
            has_outgrown = feature.has_outgrown(
                group_sum(counted.bins[of_feature], counted.counts[of_feature], feature.width)
            )
        if has_outgrown and needed <= room:
            outgrown.append(feature)
            room -= needed
    return outgrown


def _label_binning(view: ModelView) -> Feature | None:
    """Returns the bins of the labels, if they have any. Numeric labels take the bins of the predictions."""
    if view.settings.ml_task.has_numeric_labels:
        output = view.codebook.features[0]  # Feature 0 is the model's output.
        return output if output.is_ready else None
    return _classes(view) if view.settings.classes else None


def _classes(view: ModelView) -> Feature:
    return Feature(OUTPUT, "categorical", categories=[*view.settings.classes])


def _is_input(cell_keys: Ints) -> Bools:
    statistics = keys.statistic_of(cell_keys)
    chosen: Bools = (statistics == Stat.FEATURE.code) | (statistics == Stat.PREDICTIONS.code)
    return chosen


def _is_outcome(cell_keys: Ints) -> Bools:
    """Marks a task's own statistics, whose codes come before those of the features and the losses."""
    return keys.statistic_of(keys.as_observed(cell_keys)) < Stat.FEATURE.code
