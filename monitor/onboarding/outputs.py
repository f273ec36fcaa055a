"""Distinguishes a model's outputs from its label by how their values correlate, where the names do not settle it.

`init` calls these functions after `roles.py` has guessed by name. They change the `Roles` that they are given.
"""

from itertools import product

import numpy as np

from monitor.core.arrays import Floats
from monitor.ingest import parse
from monitor.onboarding.blocking import rows_said_blocked
from monitor.onboarding.profile import FieldProfile
from monitor.onboarding.roles import Roles

MIN_CORRELATION = 0.25
"""A field whose correlation with the output is weaker than this is not taken for the label."""
MAX_REPORTED_SHARE = 0.3
"""If at most this share of the predictions gets an outcome, only the positives seem to be reported."""


def _numbers(column: FieldProfile) -> Floats:
    """Returns a number for each row. In a field with two words, the rarer word is 1."""
    if column.is_numeric or len(column.counts) != 2:
        return column.numbers_by_row
    rarer = column.counts.most_common()[-1][0]
    return np.array(
        [column.texts[row] == rarer if row in column.texts else np.nan for row in range(column.size)], float
    )


def numbers_by_prediction(column: FieldProfile, predictions: Roles, outcomes: Roles | None) -> Floats:
    """Returns a field's number for each prediction. A field of the outcomes is joined by id, or by unit.

    If every blocked prediction has a 0, that stands for no label, and is returned as NaN.
    """
    numbers = _numbers(column)
    if outcomes and column in outcomes.fields:
        by_key = {outcomes.key(row): number for row, number in enumerate(numbers)}
        numbers = np.array([by_key.get(predictions.key(row), np.nan) for row in range(predictions.size)])
    blocked = rows_said_blocked(predictions)
    return numbers if np.nan_to_num(numbers[blocked]).any() else np.where(blocked, np.nan, numbers)


def _correlation(a: Floats, b: Floats) -> float:
    both = ~np.isnan(a + b)
    return float(np.corrcoef(a[both], b[both])[0, 1]) if both.any() and np.ptp(a[both]) and np.ptp(b[both]) else 0.0


def _is_thresholded(score: Floats, flag: Floats) -> bool:
    """Whether the flag is the score compared with a threshold, and so is the model's decision rather than a label."""
    low, high = (score[(flag == value) & ~np.isnan(score)] for value in (0, 1))
    return bool(len(low) and len(high) and (low.max() <= high.min() or high.max() <= low.min()))


def _match_by_shared_classes(predictions: Roles, outcomes: Roles) -> None:
    """Assigns the roles `prediction` and `label` to a prediction field and an outcome field that share class names.

    The two fields must agree on more than half of the joined rows, but not on all.
    """
    labels = [outcomes.assigned["label"]] if "label" in outcomes.assigned else outcomes.unassigned
    for own, other in product(predictions.unassigned, labels):
        if (
            not (own.is_numeric or own.is_id or own.is_time or own.is_structure)
            and own.counts.keys() & other.counts.keys()
        ):
            outcome_texts = {outcomes.key(row): text for row, text in other.texts.items()}
            same = [
                text == outcome_texts[key]
                for row, text in own.texts.items()
                if (key := predictions.key(row)) in outcome_texts
            ]
            if len(same) / 2 < sum(same) < len(same):
                predictions.assign("prediction", [own])
                outcomes.assign("label", [other])
                predictions.questions["prediction"] = (
                    f"it mostly equals the outcome's {other.path}, which was taken as the label"
                )
                return


def find_label(predictions: Roles, outcomes: Roles | None, is_amount: bool = False) -> FieldProfile | None:
    """Assigns the label and returns its field.

    If no field has a label's name, the field that fits the output best is taken, with a question for the user.
    With `is_amount`, an output from 0 to 1 is known not to be a score.
    """
    roles = outcomes or predictions
    if outcomes and "prediction" not in predictions.assigned:
        _match_by_shared_classes(predictions, outcomes)
    output = predictions.assigned.get("prediction") or predictions.assigned.get("score")
    if "label" in roles.assigned:
        named = [roles.assigned["label"], *roles.alternatives["label"]]
        if output and len(named) > 1 and named[0].name != "label":
            named.sort(key=lambda column: -_strength(column, [output], predictions, outcomes))
            roles.assigned["label"], *roles.alternatives["label"] = named
        return roles.assigned["label"]

    candidates = [
        column
        for column in roles.unassigned
        if not (column.is_id or column.is_time or column.is_structure or column.is_input)
    ]
    if output and output.is_numeric:
        fitting = _correlated_fields(candidates, output, predictions, outcomes, is_amount)
    elif output and output.counts:
        fitting = [column for column in candidates if column.counts.keys() & output.counts.keys()]
    else:
        fitting = [column for column in candidates if outcomes and not column.is_numeric]
    roles.assign("label", fitting[:1])
    if fitting:
        roles.questions["label"] = "no field is named as the label, and this one fits best"
    return roles.assigned.get("label")


def _strength(column: FieldProfile, outputs: list[FieldProfile], predictions: Roles, outcomes: Roles | None) -> float:
    """Returns a field's largest absolute correlation with any of the outputs."""
    numbers = numbers_by_prediction(column, predictions, outcomes)
    return max(abs(_correlation(output.numbers_by_row, numbers)) for output in outputs)


def _correlated_fields(
    candidates: list[FieldProfile], output: FieldProfile, predictions: Roles, outcomes: Roles | None, is_amount: bool
) -> list[FieldProfile]:
    """Returns the candidates that may be the label of a numeric output, the most strongly correlated first.

    A flag that is only the score compared with a threshold is no label. It becomes an alternative for `prediction`.
    """
    is_score = "prediction" not in predictions.assigned or (output.is_probability and not is_amount)
    candidates = [column for column in candidates if len(column.counts) == 2 or (column.is_numeric and not is_score)]
    decisions = []
    if is_score and not outcomes:
        decisions = [column for column in candidates if _is_thresholded(output.numbers_by_row, _numbers(column))]
    if decisions:
        predictions.alternatives.setdefault("prediction", []).extend(decisions)
    outputs = [output, *predictions.alternatives.get("score", [])]
    strengths = {
        column: _strength(column, outputs, predictions, outcomes) for column in candidates if column not in decisions
    }
    if strong := [column for column, strength in strengths.items() if strength > MIN_CORRELATION]:
        return sorted(strong, key=lambda column: -strengths[column])
    # Where only a few predictions get an outcome, they are the positives, and a flag on them is not the label.
    has_many_outcomes = outcomes and outcomes.size > MAX_REPORTED_SHARE * output.size
    return candidates if has_many_outcomes and len(candidates) == 1 else []


def resolve_outputs(predictions: Roles, outcomes: Roles | None, label: FieldProfile | None) -> None:
    """Decides which field is the score and which is the predicted class, now that the label is known."""
    assigned = predictions.assigned
    output = assigned.get("prediction")
    is_binary = bool(label and len(label.counts) <= 2)
    if (
        output
        and "score" not in assigned
        and output.is_numeric
        and not output.is_whole
        and (is_binary or (output.is_probability and not label))
    ):
        assigned["score"], output = assigned.pop("prediction"), None
    if (
        output
        and "score" in assigned
        and label
        and not output.is_numeric
        and not _spellings(output) & _spellings(label)
    ):
        # A decision such as allow or block is not a predicted class.
        predictions.unassign("prediction")
        output = None
    if "score" not in assigned:
        return
    if output and "confidence" in assigned["score"].words:
        predictions.unassign("score")
        return
    truth_field = label or output
    truth = (
        numbers_by_prediction(truth_field, predictions, outcomes)
        if truth_field
        else np.full(assigned["score"].size, np.nan)
    )
    scores = [assigned["score"], *predictions.alternatives.get("score", [])]
    scores.sort(
        key=lambda column: (
            column.name != "score",
            -_correlation(column.numbers_by_row, truth),
            not column.is_probability,
        )
    )
    assigned["score"], *predictions.alternatives["score"] = scores
    if _correlation(scores[0].numbers_by_row, truth) < -MIN_CORRELATION:
        predictions.questions["score"] = "this score falls as the label rises, but a higher score must mean positive"
    elif len(scores) > 1 and not _correlation(scores[0].numbers_by_row, truth):
        predictions.questions["score"] = "this must be the model's score for the positive class"


def _spellings(column: FieldProfile) -> set[str | float]:
    return set(map(parse.normalize, column.counts))
