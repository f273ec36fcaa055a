"""Where a drop came from: the bins that hold more of the added loss than their usual share of the traffic.

Bin k has share p and mean loss m now, and q and b in the baseline, whose mean loss is mu. It adds
e = p (m - mu) - q (b - mu) to the whole rise E. A feature that merely drifts leaves each e near q E.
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
SUSPECTS_IN_A_SUMMARY = 3
DISCOUNT = 2
"""Standard errors taken off each bin's excess."""
STANDS_OUT_AT = 3.2
"""The standard errors that some bin of a field must reach, which few of several hundred do by chance."""
VERSION = "version"


@dataclass(frozen=True)
class _Field:
    score: float
    worst: int  # the position of a bin
    excess: Floats


def suspects_of(view: ModelView, key: AlertKey, window: Window, usual: Cells, own: bool) -> tuple[Suspect, ...]:
    """Likeliest first. Without a part of its `own` in the baseline, the version is held against all."""
    version, _ = key_codes(view, key)
    now = window.sample.cells.where(window.sample.cells.versions == version)
    usual = usual.where(usual.versions == version) if own else usual
    metric = view.metrics[key.metric or ""]
    code = view.codebook.value_codes.get(metric.name)
    kind = TASK_LOSS if code is None else value_loss(code)
    sign = -1 if code is not None and metric.better == "higher" else 1
    ranked = [*_of_segments(view, now, usual, kind, sign), *_of_features(view, now, usual, kind, sign)]

    first = [Suspect(key.segment, key.value or "")] if key.segment else []
    if view.newcomers.get(version, MIN_TIME) >= window.start - view.timing.longest:
        first.insert(0, Suspect(VERSION, key.version or ""))
    by_field: dict[str, Suspect] = {}
    for suspect in [*first, *(suspect for _, suspect in sorted(ranked, key=lambda each: -each[0]))]:
        by_field.setdefault(suspect.field, suspect)
    return tuple(by_field.values())[:MAX_SUSPECTS]


def dropped_segments(key: AlertKey, peers: list[AlertKey]) -> tuple[Suspect, ...]:
    """Those of its version that have a drop of their own, which a few cases of a rare class can show."""
    found = (Suspect(each.segment, each.value or "") for each in peers if each.segment and each.version == key.version)
    return tuple(dict.fromkeys(found))[:MAX_SUSPECTS]


def advice(suspects: tuple[Suspect, ...]) -> str:
    if not suspects:
        return "No version, segment or feature stands out; look at what all traffic shares, and at the labels."
    places = [
        f"the new version {each.value}"
        if each.field == VERSION
        else f"the cases where {each.field} is {'missing' if each.value == MISSING else each.value}"
        for each in suspects[:SUSPECTS_IN_A_SUMMARY]
    ]
    return f"Look at {'; then '.join(places)}."


def _of_segments(view: ModelView, now: Cells, usual: Cells, kind: int, sign: int) -> Iterator[tuple[float, Suspect]]:
    codes, sums = _side_by_side(losses_by_segment(now, kind), losses_by_segment(usual, kind))
    words = [view.codebook.segments[code] for code in codes.tolist()]
    for name in view.settings.segments:
        mine = np.flatnonzero([word.field == name for word in words])
        if found := _judge(sums[..., mine], sign):
            yield found.score, Suspect(name, words[mine[found.worst]].text)


def _of_features(view: ModelView, now: Cells, usual: Cells, kind: int, sign: int) -> Iterator[tuple[float, Suspect]]:
    places, sums = _side_by_side(losses_by_feature(now, kind), losses_by_feature(usual, kind))
    for name in view.settings.features:
        code = view.codebook.feature_codes[name]
        feature, mine = view.codebook.features[code], FEATURE_BIN.unpack(places, "feature") == code
        if found := _judge(sums[..., mine], sign):
            bins = FEATURE_BIN.unpack(places[mine], "bin")
            first = last = int(bins[found.worst])
            if feature.kind == "numeric" and first >= FIRST_BIN:
                alike = set(bins[(found.excess > found.excess.max() / 3) & (bins >= FIRST_BIN)].tolist())
                while first - 1 in alike:
                    first -= 1
                while last + 1 in alike:
                    last += 1
            yield found.score, Suspect(name, feature.describe(first, last))


def _side_by_side(now: Losses, usual: Losses) -> tuple[Ints, Floats]:
    places = np.union1d(now.slices, usual.slices)
    return places, np.array([now.totals(places), usual.totals(places)])


def _judge(sums: Floats, sign: int) -> _Field | None:
    """`sums` has the count, sum and sum of squares of each bin, now and in the baseline."""
    count, total, squares = sums.swapaxes(0, 1)
    n = count.sum(axis=1, keepdims=True)
    if not n.all():
        return None
    mu, usual_share = total[1].sum() / n[1], count[1] / n[1]
    means, seconds = (total - mu * count) / n, (squares - 2 * mu * total + mu**2 * count) / n
    added = sign * (means[0] - means[1])
    error = np.sqrt(np.maximum((seconds - means**2) / n, 0).sum(axis=0))
    excess = added - usual_share * added.sum()
    if not added.sum() or not (excess > STANDS_OUT_AT * error).any():
        return None
    believed = np.maximum(excess - DISCOUNT * error, 0)
    return _Field(float(believed.sum() / abs(added.sum())), int(believed.argmax()), excess)
