"""Finds the mistakes in `weight` and `labels.possible_where`, and labels that blocking has cut off, for `check`.

As in `mistakes.py`, each function yields sentences that name a cause and its remedy, or nothing if all is well.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from monitor.config.model import ModelSettings
from monitor.core.arrays import Bools, Floats, Ints
from monitor.ingest import parse
from monitor.ingest.batch import FIRST_ITEM_ID, LABEL
from monitor.ingest.task_fields import read_weights
from monitor.onboarding.diagnosis import DecodedSample, suggest_path

MAX_LISTED_VALUES = 10
MIN_COLLAPSE = 3
"""The highest scores lack positives if an equal number of rows just below them has this many times more.

The difference must also be at least this many standard deviations.
"""


def find_label_mistakes(model: ModelSettings, predictions: DecodedSample, outcomes: DecodedSample) -> Iterator[str]:
    if model.weight:
        yield from _bad_weights(model.weight, predictions, outcomes)
    if not len(predictions.columns):
        return
    if model.labels.possible_where:
        yield from list(_unmatched_filter(model, predictions)) or _impossible_labels(model, predictions, outcomes)
    elif model.task == "binary":
        yield from _flagged_without_positives(model, predictions, outcomes)


def _bad_weights(path: str, predictions: DecodedSample, outcomes: DecodedSample) -> Iterator[str]:
    """Finds a path that no event has, values that reject their events, and sampling rates in the place of weights."""
    samples = [sample for sample in (predictions, outcomes) if len(sample.columns)]
    if samples and not any(sample.present_at(path) for sample in samples):
        which = "event" if len(samples) > 1 else f"sample {samples[0].columns.mapping.kind}"
        yield f"No {which} has {path}, the path of `weight`, so each has the weight 1. {suggest_path(path, *samples)}"
    for sample in samples:
        kind = sample.columns.mapping.kind
        if bad := [reject for reject in sample.rejects if reject.reason == "bad_weight"]:
            yield (
                f"{len(bad):,} of {len(sample.columns):,} {kind}s are rejected for their `weight`, as with "
                f"{bad[0].detail}. A weight is the number of cases that a row represents. An empty weight means 1."
            )
        weights = read_weights(sample.columns, path)
        weights = weights[weights >= 0]
        if len(weights) and not weights.any():
            yield f"Every {kind}'s {path} is 0. As their `weight`, that leaves them out of every metric."
        elif len(weights) and weights.max() <= 1 and weights[weights > 0].min() < 1:
            yield (
                f"No {kind}'s {path} is above 1. If it is a sampling rate, `weight` needs its inverse: 50 for a row "
                "that was kept with a chance of 0.02."
            )


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{parse.short_repr(text)} ({n:,})" for text, n in counts.most_common(MAX_LISTED_VALUES))


def _unmatched_filter(model: ModelSettings, predictions: DecodedSample) -> Iterator[str]:
    """Finds a `possible_where` with a path or a value that no prediction has, or that passes none or all."""
    setting, seen, absent = "`labels.possible_where`", [], []
    for path, allowed in model.labels.possible_where.items():
        counts = Counter(map(parse.category, predictions.columns.at_path(path)))
        spellings = set(map(parse.normalize, counts))
        lacking = [value for value in allowed if parse.normalize(value) not in spellings]
        if lacking and not predictions.present_at(path):
            hint = suggest_path(path, predictions)
            yield f"No prediction has {path}, a path of {setting}, so no label would count. {hint}"
            return
        seen.append(f"{path} is {_listed(counts)}")
        absent += [f"{path} {parse.short_repr(value)}" for value in lacking]
    impossible, values = predictions.decoded("unlabellable"), "; ".join(seen)
    if not len(impossible):
        return
    if impossible.all():
        yield f"No prediction passes {setting}, so no label would count. In the sample, {values}."
    elif not impossible.any():
        yield (
            f"Every prediction passes {setting}, so it changes nothing. List only the values that can get a label. In "
            f"the sample, {values}."
        )
    elif absent:
        yield f"{setting} lists {' and '.join(absent)}, which no prediction has. In the sample, {values}."


def _impossible_labels(model: ModelSettings, predictions: DecodedSample, outcomes: DecodedSample) -> Iterator[str]:
    """Finds labels for predictions that fail `possible_where`."""
    impossible = predictions.decoded("unlabellable").astype(bool)
    # A table often has a 0 in the prediction's own row where no label could come.
    labelled = _has_label(model, predictions, [outcomes]) | _has_label(model, predictions, [predictions], above=0)
    if count := np.count_nonzero(labelled & impossible):
        yield (
            f"{count:,} of the {np.count_nonzero(impossible):,} predictions that fail `labels.possible_where` have a "
            "label, which is ignored. A few such labels are normal, as after an appeal. If these predictions were "
            "let through, as in a hold-out, add their value to `possible_where`."
        )


def _has_label(
    model: ModelSettings, predictions: DecodedSample, sources: Sequence[DecodedSample], above: float = -np.inf
) -> Bools:
    """Marks the decoded predictions for which some source has a label that is greater than `above`."""
    keys, times = predictions.decoded("id_lo"), predictions.decoded("ts")
    marked = np.zeros(len(keys), bool)
    for source in sources:
        field_id, value = (source.decoded(name, of_outcomes=True) for name in ("field_id", "value"))
        chosen = ((field_id == LABEL) | (field_id >= FIRST_ITEM_ID)) & (value > above)
        own_keys, own_times = (source.decoded(name, of_outcomes=True)[chosen] for name in ("id_lo", "ts"))
        if model.labels.join_on == "id":
            marked |= np.isin(keys, own_keys)
            continue
        by_unit: dict[int, list[int]] = {}
        for key, time in zip(own_keys.tolist(), own_times.tolist(), strict=True):
            by_unit.setdefault(key, []).append(time)
        for row in np.flatnonzero(np.isin(keys, own_keys)).tolist():
            start = int(times[row])
            marked[row] |= any(start <= time <= start + model.labels.wait for time in by_unit[int(keys[row])])
    return marked


def _flagged_without_positives(
    model: ModelSettings, predictions: DecodedSample, outcomes: DecodedSample
) -> Iterator[str]:
    """Finds that the positives stop where the model flags, or at some higher score."""
    positive = _has_label(model, predictions, [predictions, outcomes], above=0)
    if not positive.any():
        return
    flagged, keys = predictions.decoded("served") == 1, predictions.decoded("id_lo")
    scores = np.nan_to_num(np.stack(list(predictions.decoded("output")))[:, 0])
    cuts = [flagged & (scores > scores[positive & flagged].max(initial=-np.inf))]
    if model.labels.absent == "negative":
        # A hold-out leaves a few positives among the flagged. Under `unknown`, a sampled review would look the same.
        cuts.insert(0, flagged)
    for top in cuts:
        if top.any() and not top.all() and _collapses(top, scores, positive, keys):
            found, count = np.count_nonzero(top & positive), np.count_nonzero(top)
            which = "flagged" if (top == flagged).all() else "highest-scored"
            effect = "count as false positives" if model.labels.absent == "negative" else "are missing from the metrics"
            yield (
                f"{f'Only {found:,}' if found else 'None'} of the {count:,} {which} predictions got a positive label, "
                f"though lower scores did. If you block them, they {effect}. Log the action, and name the predictions "
                "that can get a label: `labels: {possible_where: {action: [allow, holdout]}}`."
            )
            return


def _collapses(top: Bools, scores: Floats, positive: Bools, keys: Ints) -> bool:
    """Whether the `top` rows have far fewer positives than as many rows just below. A unit's positives count once."""
    size, rest = np.count_nonzero(top), np.sort(scores[~top])
    below = ~top & (scores >= rest[-size:][0])
    found, found_below = (len(np.unique(keys[rows & positive])) for rows in (top, below))
    expected = found_below * size / np.count_nonzero(below)
    # Were both rates equal, this would be the variance of `expected - found`.
    variance = (found + found_below) * size / np.count_nonzero(below)
    return bool(expected > MIN_COLLAPSE * found and expected - found >= MIN_COLLAPSE * np.sqrt(variance))
