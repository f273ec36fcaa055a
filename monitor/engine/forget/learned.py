"""Decides which alerts and exclusions rest on removed predictions, and drops what a model has learned from those."""

from collections.abc import Sequence

from monitor.aggregates.cells import Cells, merge
from monitor.alerting.alert import Alert
from monitor.baseline.period import RECENT_DAYS, Exclusion
from monitor.checks.findings import INPUT_ALERTS, METRIC_DECAY, OUTCOME_ALERTS, key_codes
from monitor.config.base import period
from monitor.core.times import MAX_TIME, MIN_TIME, floor
from monitor.engine.pipeline import ModelPipeline
from monitor.join.features import Feature
from monitor.windows.removal import RemovedTraffic, read_unexpired

_ON_WINDOWS = (*INPUT_ALERTS, *OUTCOME_ALERTS, "MetricThreshold")
"""The alerts that judge a window's predictions. The others are about the input's health, or an experiment."""
_AGAINST_BASELINE = (METRIC_DECAY, "LabelCoverageDrop")
"""The alerts that compare with the baseline period. The others in _ON_WINDOWS compare with the recent past, if any."""


def alerts_resting_on(traffic: RemovedTraffic, model: ModelPipeline) -> list[Alert]:
    """Returns the firing alerts that lose some of the data that they fired on, or half of what it was compared with."""
    view, outcomes, resting = model.view(), model.aggregator.baselines.outcomes, []
    for key, alert in model.alerts.firing_alerts.items():
        if key.name not in _ON_WINDOWS:
            continue
        start, end = _fired_on(alert, model)
        if key.name in _AGAINST_BASELINE:
            past = (outcomes.period.start, outcomes.period.end) if outcomes and not outcomes.is_reference else None
        else:
            past = None if key.name == "MetricThreshold" else (start - RECENT_DAYS * model.timing.day, start)
        version = key_codes(view, key)[0]
        is_gone = version > 0 and traffic.count(MIN_TIME, MAX_TIME, version) and not len(traffic.left(version=version))
        if is_gone or traffic.count(start, end, version) or (past and traffic.takes_half_of(*past)):
            resting.append(alert)
    return resting


def unlearn(model: ModelPipeline, traffic: RemovedTraffic, total: Cells, ended: Sequence[Alert]) -> None:
    """Brings what the model has learned in line with its buckets, whose new total is `total`.

    The recent past and the labels' ages need nothing here, since they are read from the buckets again.
    """
    aggregator, timing = model.aggregator, model.timing
    fired_on = [_fired_on(alert, model) for alert in ended]

    def is_stale(exclusion: Exclusion) -> bool:
        """Says whether the removed data explains an exclusion. The period of a longer incident stays excluded."""
        if traffic.takes_half_of(exclusion.start, exclusion.end, exclusion.version):
            return True
        has_ended = any(start < exclusion.end and exclusion.start < end for start, end in fired_on)
        # An alert goes on after its cause has ended, for as long as the cause is still inside a window.
        is_brief = exclusion.start >= traffic.first - timing.longest and exclusion.end <= traffic.end + timing.longest
        return has_ended and is_brief and traffic.count(exclusion.start, exclusion.end, exclusion.version) > 0

    inputs, mature_until = aggregator.baselines.inputs, aggregator.maturity.state.until
    if mature_until is not None and traffic.first < mature_until:
        first_days = (inputs.period.start, inputs.period.end) if inputs else (MIN_TIME, MAX_TIME)
        aggregator.selection.forget(traffic.takes_half_of(*first_days))
    aggregator.activity.forget(traffic, total.distinct_versions)
    aggregator.baselines.forget(traffic, is_stale, model.clock.time)
    model.checks.forget(traffic, is_stale)
    model.resets.clear()


def release_codes(model: ModelPipeline, before: Cells, after: Cells) -> None:
    """Frees the places of the versions and segment values that only the removed predictions had.

    `before` and `after` are the totals. If no prediction is left, the features get new bins too.
    """
    codebook, buckets = model.codebook, model.view().buckets
    pinned = [buckets.read(pin.start, pin.end, segments=True, pinned=True) for pin in buckets.pins.values()]
    left = merge([after, read_unexpired(buckets, MIN_TIME, MAX_TIME), *pinned])
    for dictionary, had, has in (
        (codebook.versions, before.versions, left.versions),
        (codebook.segments, before.segments, left.segments),
    ):
        in_use = {0, *has.tolist()}
        # The totals of a merged value belong to its `__other__`, which must then keep its code.
        pools = {dictionary[code].field for code in in_use - {0} if dictionary[code].is_merged}
        for code in sorted(set(had.tolist()) - in_use, reverse=True):
            if not (dictionary[code].is_special and dictionary[code].field in pools):
                dictionary.release(code)
    if not len(after):
        for feature in codebook.features:
            unfitted = Feature(feature.name, feature.kind, replaced=feature.replaced, component=feature.component)
            vars(feature).update(vars(unfitted))


def _fired_on(alert: Alert, model: ModelPipeline) -> tuple[int, int]:
    """Returns the range of event time that an alert fired on. An onset is an estimate, so it gets a margin."""
    timing, end = model.timing, alert.window_end
    if alert.values:
        start = min(alert.values.first.onset, alert.values.latest.onset, end) - timing.shortest
    else:
        start = end - (period(alert.key.window) if alert.key.window else timing.longest)
    return floor(start, timing.bucket), end
