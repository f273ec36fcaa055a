"""Accepting a period as the new normal."""

from monitor.arrays import totals
from monitor.checks.alerts import Firing, Subject
from monitor.checks.book import OF_INPUTS, OF_OUTCOMES
from monitor.checks.drift import count_features
from monitor.errors import UserError
from monitor.join.features import MOST_STORED_FEATURES, Feature
from monitor.times import DAWN, ceil, iso
from monitor.windows.baselines import INPUTS, OUTCOMES, Baselines
from monitor.windows.view import View


def outgrown_features(view: View) -> list[Feature]:
    """Those that need new bins, as far as there is room for them."""
    counted = count_features(view.window(view.timing.shortest, "provisional").sample.cells)
    if not len(counted.counts):
        counted = count_features(view.window(view.timing.longest, "provisional").sample.cells)
    outgrown = []
    for name in view.settings.features:
        code = view.codebook.feature_codes[name]
        feature, mine = view.codebook.features[code], counted.fields == code
        if feature.has_outgrown(totals(counted.bins[mine], counted.counts[mine], feature.width)):
            outgrown.append(feature)
    return outgrown[: MOST_STORED_FEATURES - len(view.codebook.features)]


def reset(
    view: View, baselines: Baselines, firing: Firing, start: int | None, end: int | None, new_bins: bool
) -> list[Subject]:
    """Returns the subjects of the alerts that rested on the old baselines. Raises UserError, having changed nothing."""
    if baselines.inputs is None:
        raise UserError("The model has had no prediction yet, so there is nothing to accept.")
    length, grain = view.timing.baseline, baselines.inputs.period.grain
    if start is None and end is None:
        # The days before an alert began are the old normal, so the new one starts after them and has yet to grow.
        ranges = {}
        for name, names, latest in ((INPUTS, OF_INPUTS, view.clock), (OUTCOMES, OF_OUTCOMES, view.end("mature"))):
            began = max((alert.until for subject, alert in firing.items() if subject.name in names), default=DAWN)
            began = latest if new_bins and name == INPUTS else began
            first = max(latest - length, ceil(began, grain), baselines.inputs.period.start)
            ranges[name] = first, first + length
    else:
        start = (end or 0) - length if start is None else start
        end = start + length if end is None else end
        if start >= end:
            raise UserError("`from` must be before `to`.")
        if start > view.clock:
            raise UserError(f"`from` is ahead of the model's clock, which is at {iso(view.clock)}.")
        if end <= view.clock and not len(view.buckets.read(start, end, pinned=True)):
            raise UserError(f"No prediction from {iso(start)} to {iso(end)} is stored. Choose another period.")
        ranges = dict.fromkeys((INPUTS, OUTCOMES), (start, end))
    baselines.reset(ranges)
    return [subject for subject in firing if subject.name in OF_INPUTS + OF_OUTCOMES]
