"""Finds where a metric's drop came from: the version, segments and feature values that a MetricDrop names.

In this file, a *field* is a segment field or a feature, and its *bins* are the segment's values or the feature's bins.
A suspect is a bin that holds more of the added loss than its usual share of the traffic would give it.

Say a bin has the share p and mean loss m in the window, and q and b in the baseline, whose overall mean loss is mu. The
bin adds e = p (m - mu) - q (b - mu) to the whole rise E, and its *excess* is e - q E. For example, a bin with 10% of
the traffic that causes the whole rise has an excess of 0.9 E. A feature that merely drifts leaves every excess near 0,
so it ranks low.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.aggregates.statistics import (
    FEATURE_BIN,
    TASK_LOSS,
    Losses,
    losses_by_feature,
    losses_by_segment,
    value_loss,
)
from monitor.checks.findings import AlertKey, Suspect, key_codes
from monitor.config.spelling import MISSING
from monitor.core.arrays import Floats, Ints
from monitor.core.times import MIN_TIME
from monitor.join.features import FIRST_BIN
from monitor.windows.view import ModelView, Window

MAX_SUSPECTS = 5
MAX_SUSPECTS_IN_SUMMARY = 3
DISCOUNT_Z = 2
"""The standard errors that are taken off each bin's excess, so that noise adds nothing to a field's score."""
SUSPECT_Z = 3.2
"""The standard errors that some bin's excess must reach. Few of several hundred bins do so by chance."""
VERSION = "version"
"""The field under which a version is a suspect."""

_Scored = Iterator[tuple[float, Suspect]]


@dataclass(frozen=True)
class _FieldScore:
    score: float  # the share of the whole rise in loss that is the bins' excess
    worst: int  # the index of the bin with the largest discounted excess
    excess: Floats  # by bin


def find_suspects(view: ModelView, key: AlertKey, window: Window, baseline: Cells) -> tuple[Suspect, ...]:
    """Returns the suspects of a drop, the likeliest first and one for each field.

    A version that was deployed shortly before the window comes first, and then the alert's own segment.
    """
    version, _ = key_codes(view, key)
    current = window.stats.cells.where(window.stats.cells.versions == version)
    metric = view.metrics[key.metric or ""]
    value_code = view.codebook.value_codes.get(metric.name)
    kind = TASK_LOSS if value_code is None else value_loss(value_code)
    # A business value is summed as it is, so where more is better, its sign is flipped to make it a loss.
    sign = -1 if value_code is not None and metric.better == "higher" else 1
    scored = [
        *_segment_suspects(view, current, baseline, kind, sign),
        *_feature_suspects(view, current, baseline, kind, sign),
    ]

    suspects = []
    if view.new_versions.get(version, MIN_TIME) >= window.start - view.timing.longest:
        suspects.append(Suspect(VERSION, key.version or ""))
    if key.segment:
        suspects.append(Suspect(key.segment, key.value or ""))
    suspects += [suspect for _, suspect in sorted(scored, key=lambda pair: -pair[0])]
    by_field: dict[str, Suspect] = {}
    for suspect in suspects:
        by_field.setdefault(suspect.field, suspect)
    return tuple(by_field.values())[:MAX_SUSPECTS]


def dropped_segments(key: AlertKey, drops: list[AlertKey]) -> tuple[Suspect, ...]:
    """Returns the segments of the key's version that are among the `drops`.

    A few cases of a rare class can make a segment's recall drop, and yet add too little loss for `find_suspects`.
    """
    suspects = (
        Suspect(drop.segment, drop.value or "") for drop in drops if drop.segment and drop.version == key.version
    )
    return tuple(dict.fromkeys(suspects))[:MAX_SUSPECTS]


def advice(suspects: tuple[Suspect, ...]) -> str:
    """Returns the last sentence of a drop's summary, which says where to look."""
    if not suspects:
        return "No version, segment or feature stands out; look at what all traffic shares, and at the labels."
    phrases = [
        f"the new version {suspect.value}"
        if suspect.field == VERSION
        else f"the cases where {suspect.field} is {'missing' if suspect.value == MISSING else suspect.value}"
        for suspect in suspects[:MAX_SUSPECTS_IN_SUMMARY]
    ]
    return f"Look at {'; then '.join(phrases)}."


def _segment_suspects(view: ModelView, current: Cells, baseline: Cells, kind: int, sign: int) -> _Scored:
    codes, sums = _side_by_side(losses_by_segment(current, kind), losses_by_segment(baseline, kind))
    entries = [view.codebook.segments[code] for code in codes.tolist()]
    for name in view.settings.segments:
        positions = np.flatnonzero([entry.field == name for entry in entries])
        if scored := _score_field(sums[..., positions], sign):
            yield scored.score, Suspect(name, entries[positions[scored.worst]].text)


def _feature_suspects(view: ModelView, current: Cells, baseline: Cells, kind: int, sign: int) -> _Scored:
    slices, sums = _side_by_side(losses_by_feature(current, kind), losses_by_feature(baseline, kind))
    for name in view.settings.features:
        code = view.codebook.feature_codes[name]
        feature, of_feature = view.codebook.features[code], FEATURE_BIN.unpack(slices, "feature") == code
        if scored := _score_field(sums[..., of_feature], sign):
            bins = FEATURE_BIN.unpack(slices[of_feature], "bin")
            first = last = int(bins[scored.worst])
            if feature.kind == "numeric" and first >= FIRST_BIN:
                # The range takes in the adjacent bins that have over a third of the largest excess.
                affected = set(bins[(scored.excess > scored.excess.max() / 3) & (bins >= FIRST_BIN)].tolist())
                while first - 1 in affected:
                    first -= 1
                while last + 1 in affected:
                    last += 1
            yield scored.score, Suspect(name, feature.describe(first, last))


def _side_by_side(current: Losses, baseline: Losses) -> tuple[Ints, Floats]:
    """Returns the slices that either side has, and both sides' totals in the shape (2, 3, slices)."""
    slices = np.union1d(current.slices, baseline.slices)
    return slices, np.array([current.totals(slices), baseline.totals(slices)])


def _score_field(sums: Floats, sign: int) -> _FieldScore | None:
    """Scores one field, unless none of its bins stands out.

    `sums` has each bin's count, sum of losses and sum of squared losses, first for the window, then for the baseline.
    """
    count, total, squares = sums.swapaxes(0, 1)
    n = count.sum(axis=1, keepdims=True)
    if not n.all():
        return None
    mu, baseline_share = total[1].sum() / n[1], count[1] / n[1]
    means, second_moments = (total - mu * count) / n, (squares - 2 * mu * total + mu**2 * count) / n
    added = sign * (means[0] - means[1])
    error = np.sqrt(np.maximum((second_moments - means**2) / n, 0).sum(axis=0))
    excess = added - baseline_share * added.sum()
    if not added.sum() or not (excess > SUSPECT_Z * error).any():
        return None
    discounted = np.maximum(excess - DISCOUNT_Z * error, 0)
    return _FieldScore(float(discounted.sum() / abs(added.sum())), int(discounted.argmax()), excess)
