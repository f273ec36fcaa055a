"""Guesses a model's task for `init`, and writes the task's settings: classes, cut-offs, score range and threshold."""

import numpy as np

from monitor.config.outputs import MAX_CLASSES
from monitor.ingest import parse
from monitor.onboarding.draft import Draft
from monitor.onboarding.outputs import find_label, resolve_outputs
from monitor.onboarding.profile import FieldProfile
from monitor.onboarding.roles import FEW_VALUES, Roles
from monitor.tasks.catalogue import TaskName

MAX_NUMERIC_CLASSES = 10
"""Whole-number predictions with at most this many values are classes. With more, the task is a regression."""
MIN_BINARY_SHARE = 0.98
"""A model with a score is binary if its two commonest labels make up this share of all labels, or all but one."""


def guess_task(draft: Draft, predictions: Roles, outcomes: Roles | None) -> TaskName | None:
    """Writes the task's settings into `draft`, and returns the task, or None if no field looks like an output.

    It may assign the roles of outputs and labels, or remove them.
    """
    assigned = predictions.assigned
    has_clicks = bool(
        outcomes and {"item", "relevance"} & outcomes.assigned.keys() and "label" not in outcomes.assigned
    )
    if "items" in assigned and (has_clicks or not {"score", "prediction", "probabilities"} & assigned.keys()):
        return _draft_ranking(draft, predictions, outcomes)
    predictions.unassign("items")
    if not ({"score", "prediction", "probabilities"} & assigned.keys() or "proba_" in predictions.alternatives):
        draft.comment("No field looks like a model's output, so there is no `task`.")
        draft.comment("If one is, set `task`, and name the field as `score` or `prediction` under `fields`.")
        return None
    label = find_label(predictions, outcomes)
    if label and "score" in assigned and len(label.without_null_words().counts) == 2:
        label = label.without_null_words()
    if "probabilities" in assigned or "proba_" in predictions.alternatives:
        return _draft_multiclass_from_probabilities(draft, predictions, label)
    resolve_outputs(predictions, outcomes, label)
    output = assigned.get("prediction")
    # A prediction of 0 or 1 means the first or the second class, whatever the labels call the classes.
    is_flag = bool(label and output and output.is_probability and len(label.counts) == 2)
    given = [column for column in (label, None if is_flag else output) if column]
    seen = list({parse.normalize(text): text for column in given for text in sorted(column.counts)}.values())
    if "score" in assigned and label and _has_two_values_and_strays(label):
        # The few other labels are strays, such as a row of totals or units.
        label = label.only(dict(label.counts.most_common(2)))
        seen = sorted(label.counts) if len(label.counts) == 2 else seen
    if len(seen) <= 2:
        return _draft_binary(draft, predictions, label, seen)
    if all(column.is_numeric for column in given) and not (
        output and output.is_whole and len(seen) <= MAX_NUMERIC_CLASSES
    ):
        if not output:
            assigned["prediction"] = assigned.pop("score")
        predictions.unassign("score")
        draft.guess("task", "regression", f"{assigned['prediction'].path} is a number with many values")
        return "regression"
    if not output and label:
        return _draft_binary_with_mapped_labels(draft, predictions, label)
    predictions.unassign("score")
    if all(column.is_numeric for column in given):
        draft.ask("task", "multiclass", "or regression, without `classes`, if these numbers are amounts")
    else:
        draft.guess("task", "multiclass", f"there are {len(seen)} classes")
    draft.guess("classes", seen[:MAX_CLASSES], "the classes in the sample; a class that is not listed is rejected")
    return "multiclass"


def _has_two_values_and_strays(label: FieldProfile) -> bool:
    strays = len(label.values) - sum(n for _, n in label.counts.most_common(2))
    return strays <= (1 - MIN_BINARY_SHARE) * len(label.values) or (strays == 1 and len(label.values) > FEW_VALUES)


def guessed_cutoffs(predictions: Roles) -> list[int]:
    """Returns the cut-offs 5 and 10, each limited to the length of the longest list."""
    max_length = max(map(len, predictions.assigned["items"].lists), default=1)
    return sorted({min(k, max_length) or 1 for k in (5, 10)})


def _draft_ranking(draft: Draft, predictions: Roles, outcomes: Roles | None) -> TaskName:
    for role in ("score", "prediction", "probabilities"):
        predictions.unassign(role)
    items_seen = predictions.assigned["items"].entries
    draft.guess("task", "ranking", f"{predictions.assigned['items'].path} is a list")
    draft.guess("k", guessed_cutoffs(predictions), "at most the length of the longest list")
    if any(isinstance(item, dict) for items in predictions.assigned["items"].lists for item in items):
        predictions.questions["items"] = (
            "its entries are objects, so add [*] and the key of their ids, as in slate[*].sku"
        )
    if outcomes and "relevance" not in outcomes.assigned:
        outcomes.assign(
            "item",
            [
                column
                for column in outcomes.unassigned
                if 2 * len(column.counts.keys() & items_seen) > len(column.counts)
            ][:1],
        )
    return "ranking"


def _draft_multiclass_from_probabilities(draft: Draft, predictions: Roles, label: FieldProfile | None) -> TaskName:
    predictions.assigned.pop("score", None)
    probabilities = predictions.assigned.get("probabilities")
    given = [value or () for _, value in probabilities.structures()] if probabilities else []
    named = [column.path.removeprefix("proba_") for column in predictions.alternatives.get("proba_", [])]
    named = named or list(dict.fromkeys(str(key) for column in given if isinstance(column, dict) for key in column))
    draft.guess("task", "multiclass", "each class has a probability")
    if named:
        draft.guess(
            "classes",
            named + sorted((label.counts.keys() if label else set()) - {*named})[: 2 - len(named)],
            "from the probabilities",
        )
        return "multiclass"
    size, seen = max(map(len, given), default=2), sorted(label.counts if label else ())
    classes = seen if len(seen) == size and not (label and label.is_whole) else list(range(max(size, 2)))
    draft.ask("classes", classes, "name the classes as the labels do, in the order of the probabilities")
    return "multiclass"


def _draft_binary(draft: Draft, predictions: Roles, label: FieldProfile | None, seen: list[str]) -> TaskName:
    draft.guess(
        "task",
        "binary",
        "the labels have two values"
        if label and len(label.counts) == 2
        else "each prediction has a single score or class",
    )
    classes = [
        column for column in (label, predictions.assigned.get("prediction")) if column and not column.is_probability
    ]
    if classes and len(seen) == 2:
        counts = classes[0].counts
        draft.ask(
            "classes",
            sorted(seen, key=lambda text: -counts[text]),
            "[negative, positive]; the rarer class was taken as positive",
        )
    elif classes and label:
        draft.ask("outcomes.label", {seen[0]: 1}, "the only label seen was taken as positive")
    _guess_score_scale(draft, predictions)
    return "binary"


def _draft_binary_with_mapped_labels(draft: Draft, predictions: Roles, label: FieldProfile) -> TaskName:
    """Writes a binary task for a score whose labels have over two values. The commonest is taken as negative."""
    draft.guess("task", "binary", "each prediction has a single score")
    words = [text for text, _ in label.counts.most_common(FEW_VALUES)]
    draft.ask(
        "outcomes.label",
        {text: int(at > 0) for at, text in enumerate(words)},
        "1 is positive, 0 negative, and null unknown",
    )
    _guess_score_scale(draft, predictions)
    return "binary"


def _guess_score_scale(draft: Draft, predictions: Roles) -> None:
    """Writes the range of a score that is no probability, and a threshold unless the events carry the decision."""
    score = predictions.assigned.get("score")
    if score and not score.is_probability:
        low, high = score.numbers.min(), score.numbers.max()
        # Scores that reach the upper half of a round range, such as 0 to 100, are taken to have that range.
        top = next((top for top in (10, 100, 1000) if low >= 0 and top / 2 < high <= top), None)
        draft.guess(
            "scores",
            [0, top] if top else "unbounded",
            f"they run from {low:.4g} to {high:.4g}, so they are not probabilities",
        )
        if "prediction" not in predictions.assigned:
            draft.ask(
                "threshold",
                top // 2 if top else float(f"{np.median(score.numbers):.3g}"),
                "you act on scores at or above this",
            )
    elif score and "prediction" not in predictions.assigned:
        draft.guess("threshold", 0.5, "you act on scores at or above this")
