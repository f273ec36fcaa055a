"""Gives roles to the fields that are known to be a model's answer, for `init`.

A serving platform's log says which values the model gave, but often not what they are: a SageMaker container answers
`0.91`, and a tensor may be called `output-0`. The roles come from the values here, and `outputs.py` refines them by
the labels. No part of an answer becomes a feature or the label, even one that is called `label`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from monitor.config.source import EACH
from monitor.ingest import parse
from monitor.onboarding.profile import NEARLY_ALL, FieldProfile
from monitor.onboarding.roles import USUAL_NAMES, Roles
from monitor.tasks.base import SUM_TOLERANCE

MAX_ENTRIES = 5
"""How many entries of an unclear list are offered as the answer."""
_NOT_OUTPUTS = {"version", "model", "latency", "duration", "status"}


class _Meaning(NamedTuple):
    role: str  # empty for a single value, whose role depends on the other parts of the answer
    column: FieldProfile
    doubt: str = ""


def assign_answers(roles: Roles, paths: Collection[str]) -> None:
    """Assigns the outputs' roles to the fields at or under `paths`, and sets the rest of those fields aside."""
    inner = tuple(path + step for path in paths for step in ".[")
    parts = [
        column
        for column in roles.unassigned
        if (column.path in paths or column.path.startswith(inner)) and not _is_found_by_name(column)
    ]
    roles.reserved["answer"] = parts
    if any(EACH in column.path for column in parts):
        # The profile also has the first of the list's objects, which is only a part of the answer.
        parts = [column for column in parts if EACH in column.path or "[0]." not in column.path]
    parts = [column for column in parts if column.words[-1:] != ["labels"] and not _NOT_OUTPUTS & {*column.words}]
    meanings = _by_class(parts) or [meaning for column in parts for meaning in _meanings(column)]
    has_class = any(not role and not _is_fractional(column) for role, column, _ in meanings)
    by_role = defaultdict[str, list[_Meaning]](list)
    for meaning in meanings:
        is_score = _is_fractional(meaning.column) and (meaning.column.is_probability or has_class)
        by_role[meaning.role or ("score" if is_score else "prediction")].append(meaning)
    for role, found in by_role.items():
        names = USUAL_NAMES[role]
        found.sort(key=lambda each: (each.column.name not in names, -len(each.column.values), -len(each.column.counts)))
        roles.assign(role, [each.column for each in found])
        if doubt := _doubt(role, found, roles.size):
            roles.questions[role] = doubt
    if _is_confidence(roles.assigned.get("score"), roles.assigned.get("prediction")):
        roles.unassign("score")


def _is_found_by_name(column: FieldProfile) -> bool:
    """Whether a field is left to the usual guesses: a class's probability, or the call's id, time or version."""
    is_id = column.name in USUAL_NAMES["id"] and "[" not in column.path
    return is_id or column.path.startswith("proba_") or column.name in ("ts", *USUAL_NAMES["version"])


def _is_fractional(column: FieldProfile) -> bool:
    return column.is_numeric and not column.is_whole


def _meanings(column: FieldProfile) -> Iterator[_Meaning]:
    """Yields what one field of an answer, or each of its entries, may be."""
    if not column.is_structure:
        yield _Meaning("", column)
        return
    if not column.lists:
        if column.name in USUAL_NAMES["probabilities"]:
            yield _Meaning("probabilities", column)
        return
    lengths = {*map(len, column.lists)}
    entries = [entry for at in range(min(max(lengths), MAX_ENTRIES)) if (entry := _entry(column, at)).values]
    if lengths == {1}:
        yield from (_Meaning("", entry) for entry in entries if not entry.is_structure)
    elif len(lengths) == 1 and _sum_to_1(column.lists):
        yield _Meaning("score", entries[1]) if lengths == {2} else _Meaning("probabilities", column)
    elif not any(map(_is_fractional, entries)):
        yield _Meaning("items", column)
    elif len(lengths) > 1:
        doubt = "the answers are lists of different lengths; is each value a row?"
        yield _Meaning("", FieldProfile(column.path, column.size, entries[0].values), doubt)
    else:
        doubt = f"the answer is a list such as {parse.short_repr(column.lists[0])}; is this the right entry?"
        yield from (_Meaning("", entry, doubt) for entry in entries if not entry.is_structure)


def _entry(column: FieldProfile, at: int) -> FieldProfile:
    lists = ((row, value) for row, value in column.structures() if isinstance(value, list) and len(value) > at)
    values = {row: value[at] for row, value in lists if not parse.is_missing(value[at])}
    return FieldProfile(f"{column.path}[{at}]", column.size, values)


def _sum_to_1(lists: list[list[object]]) -> bool:
    """Whether lists of one length are the classes' probabilities."""
    try:
        table = np.array(lists, float)
    except (ValueError, TypeError, OverflowError):
        return False
    if table.ndim != 2 or not ((table >= 0) & (table <= 1)).all():
        return False
    return bool(np.mean(np.abs(table.sum(axis=1) - 1) <= SUM_TOLERANCE) >= NEARLY_ALL)


def _by_class(parts: list[FieldProfile]) -> list[_Meaning]:
    """Returns the object whose keys are three classes or more, each with its probability, if the answer is one."""
    parent = parts[0].path.rpartition(".")[0] if len(parts) > 2 else ""
    if not parent or any(column.path != f"{parent}.{column.leaf}" or not column.is_probability for column in parts):
        return []
    rows = sorted(set.intersection(*(set(column.values) for column in parts)))
    by_row = {row: {column.leaf: column.values[row] for column in parts} for row in rows}
    if not rows or not _sum_to_1([[*value.values()] for value in by_row.values()]):
        return []
    return [_Meaning("probabilities", FieldProfile(parent, parts[0].size, by_row))]


def _doubt(role: str, found: list[_Meaning], size: int) -> str:
    _, column, doubt = found[0]
    if len(column.values) < NEARLY_ALL * size:
        share = len(column.values) / size
        return f"only {share:.0%} of the answers have this; remove this line to accept all the usual forms"
    if len(found) > 1 and column.name not in USUAL_NAMES[role]:
        return doubt or f"several parts of the answer could be the {role}"
    return doubt


def _is_confidence(score: FieldProfile | None, served: FieldProfile | None) -> bool:
    """Whether a score is the probability of whichever class was served. The positive class's would fall below 0.5."""
    if not (score and served and score.is_probability):
        return False
    return len(served.counts) > 1 and bool(score.numbers.min() >= 0.5)
