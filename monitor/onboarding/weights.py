"""Finds a column of sampling weights for `init`, and drafts the setting `weight`.

A wrong weight would bias every metric, and most columns called `weight` hold kilograms. So a column is drafted only if
its name speaks of sampling, as `sample_weight` does, or if its values are plainly those of a sampling plan.
"""

import numpy as np

from monitor.core.arrays import Floats
from monitor.onboarding.draft import Draft, to_yaml
from monitor.onboarding.outputs import numbers_by_prediction
from monitor.onboarding.profile import NEARLY_ALL, FieldProfile
from monitor.onboarding.roles import FEW_VALUES, Roles

WEIGHT_WORDS = {"weight", "weights", "wt", "wgt"}
RATE_WORDS = {"rate", "probability", "prob", "proba", "p", "fraction", "chance", "ratio"}
INVERSE_WORDS = {"inverse", "inv"}
LABELLING_WORDS = {"review", "audit", "label", "labelling", "labeling", "annotation"}
"""These words speak of the choice of the cases to label."""
SAMPLING_WORDS = {"sample", "sampling", "sampled", "downsampling", "subsample", "inclusion", "selection", "logging"}
KINDS_OF_WEIGHT = {"survey", "design", "importance", "ipw", "ips", "propensity", "row", "instance", "example"}
"""Before `weight`, these words also make it a statistical weight."""
MAX_STRATA = 5
"""A sampling plan has at most this many weights."""


def reserve_weights(roles: Roles) -> None:
    """Keeps the columns that are named as sampling weights or sampling rates from every other role."""
    numbers = [column for column in roles.unassigned if _could_be_weight(column)]
    roles.reserved["weight"] = [column for column in numbers if _is_named_weight(column)]
    roles.reserved["rate"] = [column for column in numbers if _is_sampling_rate(column)]


def reserve_weight_by_score(predictions: Roles, outcomes: Roles | None) -> None:
    """Reserves a column that is only called `weight`, if it has a few values that each belong to ranges of the score.

    For example, the weight may be 2 for scores from 0.3 to 0.7, and 50 for the rest.
    """
    found = [(roles, column) for roles in filter(None, (predictions, outcomes)) for column in _doubtful(roles)]
    if (score := predictions.assigned.get("score")) and all(
        _follows_score(numbers_by_prediction(column, predictions, outcomes), score) for _, column in found
    ):
        for roles, column in found:
            roles.reserved["weight"].append(column)


def draft_weight(draft: Draft, predictions: Roles, outcomes: Roles | None) -> None:
    """Writes `weight`, or says what to set about a column that may be a weight or that is a sampling rate."""
    sides = [predictions, outcomes] if outcomes else [predictions]
    weights = [column for roles in sides for column in roles.reserved["weight"]]
    # On a prediction, the weight of its review would also count in drift, and for predictions that nobody reviewed.
    if misplaced := [
        column for column in predictions.reserved["weight"] if outcomes and LABELLING_WORDS & _last_words(column)
    ]:
        weights = [column for column in weights if column not in misplaced]
        draft.comment(f"{misplaced[0].path} is left out: send the weight of a label on its outcome, and set `weight`.")
    if weights:
        _draft_setting(draft, weights)
    for column in (column for roles in sides for column in roles.reserved["rate"]):
        rate = f"{column.path} is left out: it is a sampling rate"
        if weights or len(column.counts) == 1:
            draft.comment(f"{rate}.")
        else:
            draft.ask_in_comment(f"{rate}, and `weight` needs its inverse. Send 50 for 0.02, and name that field.")
    doubtful = [] if weights else [column for roles in sides for column in _doubtful(roles)]
    for path in dict.fromkeys(column.path for column in doubtful):
        draft.comment(
            f"If {path} is the number of cases that a row represents, set `weight: {to_yaml(path)}`, and remove it "
            "from `features` or `values`."
        )


def _draft_setting(draft: Draft, weights: list[FieldProfile]) -> None:
    column, meaning = weights[0], "the number of cases that a row represents"
    if others := sorted({other.path for other in weights} - {column.path}):
        draft.ask("weight", column.path, f"{meaning}; or {', '.join(others)}. Both kinds of event use this one path")
    elif not _is_named_weight(column):
        draft.ask("weight", column.path, f"its values follow the score, so it was taken as {meaning}")
    elif column.is_probability and len(column.counts) > 1:
        draft.ask("weight", column.path, f"{meaning}. None is above 1; if these are sampling rates, send their inverse")
    else:
        draft.guess("weight", column.path, meaning)


def _last_words(column: FieldProfile) -> set[str]:
    """Returns the words of a field's name. A name of one word takes the word before it too, as in `sampling.weight`."""
    return set(column.words[-max(len(column.name.split("_")), 2) :])


def _could_be_weight(column: FieldProfile) -> bool:
    return column.is_numeric and not column.is_input and bool(np.mean(column.numbers >= 0) >= NEARLY_ALL)


def _is_named_weight(column: FieldProfile) -> bool:
    """Whether the name says only that this is a sampling weight. `sample_weight_mg` says more."""
    if column.name == "ipw":
        return True
    words, qualifiers = _last_words(column), SAMPLING_WORDS | LABELLING_WORDS | KINDS_OF_WEIGHT | INVERSE_WORDS
    if not words <= qualifiers | WEIGHT_WORDS | RATE_WORDS:
        return False
    is_inverse_rate = bool(words & INVERSE_WORDS and words & (RATE_WORDS | {"propensity"}))
    return bool(words & WEIGHT_WORDS and words & qualifiers) or is_inverse_rate


def _is_sampling_rate(column: FieldProfile) -> bool:
    """Whether the field is a row's chance of being sampled. An audio file's `sample_rate` of 44,100 is not."""
    words = _last_words(column)
    # `label_probability` is a model's output.
    qualifiers = SAMPLING_WORDS | (LABELLING_WORDS - {"label"})
    is_named = bool(words & RATE_WORDS and words & qualifiers) and words <= RATE_WORDS | qualifiers
    return is_named and column.is_probability


def _doubtful(roles: Roles) -> list[FieldProfile]:
    """Returns the numbers that are called `weight`, with nothing in their path to say of what."""
    taken = [*roles.assigned.values(), *roles.reserved["weight"]]
    return [
        column
        for column in roles.fields
        if column.name in (*WEIGHT_WORDS, "case_weight", "class_weight")
        and (column.path == column.leaf or column.words[0] in ("meta", "metadata"))
        and _could_be_weight(column)
        and column not in taken
    ]


def _follows_score(weights: Floats, score: FieldProfile) -> bool:
    """Whether a few weights of 1 or more each cover one or two ranges of many scores. Both are given by prediction."""
    known = ~np.isnan(weights + score.numbers_by_row)
    weights, scores = weights[known], score.numbers_by_row[known]
    strata = np.unique(weights)
    if not 1 < len(strata) <= MAX_STRATA or strata[0] < 1 or len(np.unique(scores)) < FEW_VALUES * len(strata):
        return False
    # A rounded score at the edge of a range may have either weight, so each score counts once.
    in_order = weights[np.unique(scores, return_index=True)[1]]
    runs = np.diff(np.flatnonzero(np.diff(in_order, prepend=0, append=0)))
    return len(runs) < 2 * len(strata) and runs.min() > 1
