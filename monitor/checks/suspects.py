"""Finds where a metric's drop came from: the version, segments and feature values that a MetricDrop names.

In this file, a *field* is a segment field or a feature, and its *bins* are the segment's values or the feature's bins.
A suspect is a bin that holds more of the added loss than its usual share of the traffic would give it.

Say a bin has the share p and mean loss m in the window, and q and b in the baseline, whose overall mean loss is mu. The
bin adds e = p (m - mu) - q (b - mu) to the whole rise E, and its *excess* is e - q E. For example, a bin with 10% of
the traffic that causes the whole rise has an excess of 0.9 E.

A feature that merely drifts has an excess too, since its fuller bins carry their share of a loss that has risen
everywhere. So a suspect must also hold more of the rise than its present share, p E.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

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
from monitor.core.arrays import Floats, Ints, divide
from monitor.core.times import MIN_TIME
from monitor.join.features import FIRST_BIN, fold_tails
from monitor.stats.projection import RESIDUAL
from monitor.windows.view import ModelView

MAX_SUSPECTS = 5
MAX_SUSPECTS_IN_SUMMARY = 3
DISCOUNT_Z = 2
"""The standard errors that are taken off each bin's excess, so that noise adds nothing to a field's score."""
SUSPECT_Z = 3.2
"""The standard errors that some bin's excess must reach. Few of several hundred bins do so by chance."""
CONCENTRATED_Z = 2.5
"""The standard errors by which that bin must also hold more of the rise than its present share of the traffic."""
STUCK_SHARE = 0.9
"""A bin with this share of the traffic is exempt from CONCENTRATED_Z, since hardly any other traffic is left."""
MIN_SCORE = 0.05
"""A field that holds less of the added loss is no suspect, however many cases show it."""
CAUSE_SCORE, CAUSE_Z = 0.4, 5
"""A suspect is a likely cause if its field holds this share of the added loss, at this many standard errors."""
NO_SUSPECT = "No version, segment or feature stands out; look at what all traffic shares, and at the labels."
VERSION = "version"
"""The field under which a version is a suspect."""


@dataclass(frozen=True)
class _FieldScore:
    score: float  # the share of the whole rise in loss that is the bins' excess
    worst: int  # the index of the bin with the largest discounted excess
    excess: Floats  # by bin
    is_cause: bool


_Scored = Iterator[tuple[_FieldScore, Suspect]]


class Suspects(NamedTuple):
    ranked: tuple[Suspect, ...]  # the likeliest first, and one for each field
    causes: tuple[Suspect, ...]  # at most one segment and one feature value, which clearly hold the added loss

    def followed_by(self, others: "Suspects") -> "Suspects":
        return Suspects(_one_per_field([*self.ranked, *others.ranked]), self.causes or others.causes)


def find_suspects(view: ModelView, key: AlertKey, start: int, cells: Cells, baseline: Cells) -> Suspects:
    """Returns the suspects of a drop, from the `cells` of all segments since `start`.

    A version that was deployed shortly before `start` comes first, and then the alert's own segment.
    """
    version, _ = key_codes(view, key)
    current = cells.where(cells.versions == version)
    metric = view.metrics[key.metric or ""]
    value_code = view.codebook.value_codes.get(metric.name)
    kind = TASK_LOSS if value_code is None else value_loss(value_code)
    # A business value is summed as it is, so where more is better, its sign is flipped to make it a loss.
    sign = -1 if value_code is not None and metric.better == "higher" else 1
    segments = _best_first(_segment_suspects(view, current, baseline, kind, sign))
    features = _best_first(_feature_suspects(view, current, baseline, kind, sign))

    suspects = []
    if view.new_versions.get(version, MIN_TIME) >= start - view.timing.longest:
        suspects.append(Suspect(VERSION, key.version or ""))
    if key.segment:
        suspects.append(Suspect(key.segment, key.value or ""))
    suspects += [suspect for _, suspect in _best_first(iter(segments + features))]
    causes = tuple(suspect for scored, suspect in segments[:1] + features[:1] if scored.is_cause)
    return Suspects(_one_per_field(suspects), causes)


def _best_first(scored: _Scored) -> list[tuple[_FieldScore, Suspect]]:
    return sorted(scored, key=lambda pair: -pair[0].score)


def _one_per_field(suspects: list[Suspect]) -> tuple[Suspect, ...]:
    by_field: dict[str, Suspect] = {}
    for suspect in suspects:
        by_field.setdefault(suspect.field, suspect)
    return tuple(by_field.values())[:MAX_SUSPECTS]


def dropped_segments(key: AlertKey, drops: Sequence[AlertKey]) -> tuple[Suspect, ...]:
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
        return NO_SUSPECT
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
            yield scored, Suspect(name, entries[positions[scored.worst]].text)


def _feature_suspects(view: ModelView, current: Cells, baseline: Cells, kind: int, sign: int) -> _Scored:
    slices, sums = _side_by_side(*(_folded(view, losses_by_feature(cells, kind)) for cells in (current, baseline)))
    for code in (code for name in view.settings.features for code in view.codebook.codes_of(name)):
        feature, of_feature = view.codebook.features[code], FEATURE_BIN.unpack(slices, "feature") == code
        # Of an embedding's components, only the residual tells a reader which cases are meant.
        if feature.component not in ("", RESIDUAL):
            continue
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
            value = feature.describe(first, last)
            yield scored, Suspect(feature.name, f"at {feature.component} {value}" if feature.component else value)


def _folded(view: ModelView, losses: Losses) -> Losses:
    """Counts the tail bins of each numeric feature with its outer ranges."""
    codes, bins = (FEATURE_BIN.unpack(losses.slices, name) for name in ("feature", "bin"))
    return replace(losses, slices=FEATURE_BIN.pack(feature=codes, bin=fold_tails(view.codebook.features, codes, bins)))


def _side_by_side(current: Losses, baseline: Losses) -> tuple[Ints, Floats]:
    """Returns the slices that either side has, and both sides' totals in the shape (2, 4, slices)."""
    slices = np.union1d(current.slices, baseline.slices)
    return slices, np.array([current.totals(slices), baseline.totals(slices)])


def _score_field(sums: Floats, sign: int) -> _FieldScore | None:
    """Scores one field, unless none of its bins stands out.

    `sums` has the rows of `Losses.totals`, first for the window, then for the baseline.
    """
    weight, squared_weight, total, squares = sums.swapaxes(0, 1)
    n = weight.sum(axis=1, keepdims=True)
    if not n.all():
        return None
    mu, baseline_share = total[1].sum() / n[1], weight[1] / n[1]
    means, second_moments = (total - mu * weight) / n, (squares - 2 * mu * total + mu**2 * weight) / n
    added = sign * (means[0] - means[1])
    error = np.sqrt(np.maximum((second_moments - means**2) * divide(squared_weight, weight) / n, 0).sum(axis=0))
    excess = added - baseline_share * added.sum()
    share = weight[0] / n[0]
    error_of_contrast = np.sqrt((1 - share) ** 2 * error**2 + share**2 * np.maximum((error**2).sum() - error**2, 0))
    is_concentrated = (added - share * added.sum() > CONCENTRATED_Z * error_of_contrast) | (share >= STUCK_SHARE)
    if not added.sum() or not (is_concentrated & (excess > SUSPECT_Z * error)).any():
        return None
    discounted = np.maximum(excess - DISCOUNT_Z * error, 0)
    score, worst = float(discounted.sum() / abs(added.sum())), int(np.where(is_concentrated, discounted, 0).argmax())
    is_cause = score >= CAUSE_SCORE and added.sum() > 0 and excess[worst] > CAUSE_Z * error[worst]
    return _FieldScore(score, worst, excess, bool(is_cause)) if score >= MIN_SCORE else None
