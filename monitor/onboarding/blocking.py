"""Finds the column that says which predictions were blocked, for `init`, and drafts `labels.possible_where`.

A blocked payment never gets a chargeback, and a declined loan never defaults. The column's name and words suggest which
values mean that, and the sample's labels confirm it. A *hold-out* is a random share of the flagged cases that is let
through all the same.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np

from monitor.config.spelling import MISSING
from monitor.core.arrays import Bools
from monitor.ingest import parse
from monitor.onboarding.draft import Draft
from monitor.onboarding.profile import FieldProfile, words_of
from monitor.onboarding.roles import FEW_VALUES, Roles

DECISION_NAMES = {"action", "decision", "verdict", "disposition"}
EARLIER_WORDS = {"last", "previous", "prev", "prior"}
"""With one of these words, as in `last_decision`, a field is about another case, and may be a feature."""
BLOCKED_WORDS = {
    *("block", "blocked", "decline", "declined", "deny", "denied"),
    *("reject", "rejected", "refuse", "refused", "stop", "stopped"),
}
ALLOWED_WORDS = {"allow", "allowed", "approve", "approved", "accept", "accepted"}
LET_THROUGH_WORDS = ALLOWED_WORDS | {"holdout", "holdback", "control", "bypass", "shadow", "would", "not", "no"}
"""With one of these words, as in `would_block`, a value does not mean blocked."""
MIN_EXPECTED_LABELS = 8
"""A value in unknown words means blocked if its rows have no label, where others would have had this many."""
MAX_SPLIT_ERRORS = 0.2
"""A threshold explains the blocking if it misplaces at most this many rows for each blocked row."""


class Blocking(NamedTuple):
    column: FieldProfile
    values: set[str]  # the values that mean blocked


def reserve_decisions(predictions: Roles, outcomes: Roles | None) -> None:
    """Keeps the columns that are named as a decision or as a hold-out from every other role.

    A decision in the same words as a label is left alone, since it is then a predicted class or a label itself.
    """
    fields = [*predictions.fields, *(outcomes.fields if outcomes else ())]

    def is_class(column: FieldProfile) -> bool:
        others = (other for other in fields if other.name != column.name and len(other.counts) <= FEW_VALUES)
        return not column.is_numeric and any(
            len(other.counts.keys() & column.counts.keys()) > 1 and not _is_named_decision(other) for other in others
        )

    candidates = list(filter(_could_be_decision, predictions.unassigned))
    predictions.reserved["decision"] = [
        column for column in candidates if _says_decision(column) and not is_class(column)
    ]
    predictions.reserved["hold-out"] = [column for column in candidates if _is_hold_out_flag(column)]


def rows_said_blocked(predictions: Roles) -> Bools:
    """Marks the predictions that a reserved decision calls blocked. The labels have not confirmed that yet."""
    marked = np.zeros(predictions.size, bool)
    for column in predictions.reserved.get("decision", []):
        marked |= _rows_with(column, _blocked_values(column))
    return marked


def find_blocking(predictions: Roles, outcomes: Roles | None, task: str | None) -> Blocking | None:
    """Returns the column that says what was blocked, unless the blocked rows get labels as the others do.

    The column is reserved, so that it becomes no feature.
    """
    if not task:
        return None
    labelled, reserved = _labelled_rows(predictions, outcomes, task), predictions.reserved["decision"]
    served = predictions.assigned.get("prediction")
    others = chain(predictions.unassigned, predictions.alternatives.get("prediction", []), filter(None, [served]))
    for column in [*reserved, *filter(_could_be_decision, others)]:
        blocked = _blocked_values(column) or _unlabelled_values(column, labelled)
        is_blocked = _rows_with(column, blocked)
        if not is_blocked.any() or is_blocked.all():
            continue
        stopped = is_blocked & ~_held_out_rows(predictions)
        expected = labelled[~is_blocked].mean() * stopped.sum()
        if 2 * labelled[stopped].sum() > expected or (column not in reserved and expected < MIN_EXPECTED_LABELS):
            continue
        if column not in (*reserved, served):
            reserved.append(column)
        return Blocking(column, blocked)
    return None


def draft_blocking(draft: Draft, blocking: Blocking, predictions: Roles, task: str | None) -> None:
    """Writes `labels.possible_where`, and as the `threshold` the score from which predictions are blocked."""
    column, blocked = blocking
    allowed = {parse.normalize(text): text for text, _ in column.counts.most_common() if text not in blocked}
    values = list(allowed.values())
    if len(column.values) < column.size:
        values.append(MISSING)
    why = f"{' or '.join(sorted(blocked))} seems to prevent a label. List every value that can get one"
    draft.ask("labels.possible_where", {column.path: values}, why)
    is_blocked = _rows_with(column, blocked)
    if (is_blocked & _held_out_rows(predictions)).any():
        flag = predictions.reserved["hold-out"][0].path
        draft.ask_in_comment(
            f"{column.path} says blocked even where {flag} is true, so the hold-out's labels would not count. Log "
            "those predictions with a value of their own, such as holdout, and add it to `possible_where`."
        )
    if task == "binary" and "prediction" not in predictions.assigned:
        _draft_threshold(draft, predictions.assigned.get("score"), is_blocked)


def ask_about_blocking(draft: Draft) -> None:
    """Asks what no sample shows: whether acting on a prediction prevents some of the positives."""
    draft.ask_in_comment(
        "do you act on what the model flags, as by blocking or reviewing it? An outcome that you prevent would count "
        "as a negative. Log the action, and set `labels: {possible_where: {action: [allow, holdout]}}`."
    )


def _draft_threshold(draft: Draft, score: FieldProfile | None, is_blocked: Bools) -> None:
    """Writes the roundest score that separates the blocked rows from the rest, if one nearly does."""
    if not score:
        return
    known = ~np.isnan(score.numbers_by_row)
    scores, place = np.unique(score.numbers_by_row[known], return_inverse=True)
    # Entry i is the number of rows that a threshold just above scores[i] would misplace.
    errors = np.bincount(place, np.where(is_blocked[known], 1, -1)).cumsum() + np.count_nonzero(~is_blocked[known])
    if len(scores) < 2 or errors[:-1].min() > MAX_SPLIT_ERRORS * is_blocked.sum():
        return
    below, above = scores[(best := int(errors[:-1].argmin())) : best + 2].tolist()
    # The rows next to the threshold may be hold-outs, or have a rounded score.
    slack = 0.002 * float(np.ptp(scores))
    rounded = (float(f"{(below + above) / 2:.{digits}g}") for digits in range(1, 7))
    threshold = next((value for value in rounded if below - slack < value <= above), above)
    draft.guess(
        "threshold", int(threshold) if threshold.is_integer() else threshold, "you seem to block at or above this score"
    )


def _words(text: str) -> set[str]:
    words = words_of(text)
    return {*words, "".join(words)}


def _could_be_decision(column: FieldProfile) -> bool:
    is_input = column.is_input or EARLIER_WORDS & {*column.words}
    return len(column.counts) <= FEW_VALUES and not (is_input or column.is_structure or column.is_time)


def _is_named_decision(column: FieldProfile) -> bool:
    return bool(DECISION_NAMES & {*column.words})


def _is_flag(column: FieldProfile) -> bool:
    return {*map(parse.normalize, column.counts)} <= {0, 1}


def _is_hold_out_flag(column: FieldProfile) -> bool:
    return _is_flag(column) and any(word in "".join(column.words) for word in ("holdout", "heldout", "holdback"))


def _says_decision(column: FieldProfile) -> bool:
    """Whether the name and the values leave no doubt. An `action` may also be a click, and `declined` a label."""
    if _is_flag(column):
        return column.words[-1:] == ["blocked"] and _is_own_flag(column)
    said = set().union(*map(_words, column.counts))
    return _is_named_decision(column) and bool(said & (BLOCKED_WORDS | ALLOWED_WORDS))


def _is_own_flag(column: FieldProfile) -> bool:
    """Whether a flag's name is one word, as `blocked` or `is_blocked` is. `cookies_blocked` is about something else."""
    return len({*column.name.split("_")} - {"is", "was", "auto"}) == 1


def _blocked_values(column: FieldProfile) -> set[str]:
    """Returns the values that say that the case was blocked."""
    if _is_flag(column):
        words = {*column.name.split("_")} if _is_own_flag(column) else set()
        meanings = {1: words & BLOCKED_WORDS, 0: words & ALLOWED_WORDS}
        return {text for text in column.counts if meanings[int(parse.normalize(text))]}
    return {text for text in column.counts if _words(text) & BLOCKED_WORDS and not _words(text) & LET_THROUGH_WORDS}


def _unlabelled_values(column: FieldProfile, labelled: Bools) -> set[str]:
    """Returns the values of a column named `decision` whose many rows never get a label, for words that are unknown."""
    if "decision" not in column.words:
        return set()
    return {
        text
        for text, count in column.counts.items()
        if count * labelled.mean() >= MIN_EXPECTED_LABELS
        and not labelled[_rows_with(column, {text})].any()
        and not _words(text) & ALLOWED_WORDS
    }


def _rows_with(column: FieldProfile, values: set[str]) -> Bools:
    return np.array([column.texts.get(row) in values for row in range(column.size)], bool)


def _held_out_rows(predictions: Roles) -> Bools:
    held_out = np.zeros(predictions.size, bool)
    for flag in predictions.reserved["hold-out"]:
        held_out |= flag.numbers_by_row == 1
    return held_out


def _labelled_rows(predictions: Roles, outcomes: Roles | None, task: str) -> Bools:
    """Marks the predictions that have a label.

    For a binary model only the rarer class counts, since a table often has a 0 where no label could come.
    """
    roles = outcomes or predictions
    rows = list(range(roles.size)) if outcomes else []
    if label := roles.assigned.get("label"):
        usual = label.counts.most_common(1)[0][0] if task == "binary" and len(label.counts) > 1 else None
        rows = [row for row, text in label.texts.items() if text != usual]
    keys = set(map(roles.key, rows))
    return np.array([predictions.key(row) in keys for row in range(predictions.size)], bool)
