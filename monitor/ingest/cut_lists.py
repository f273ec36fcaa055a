"""Finds the events in which a path such as `predictions[0]` takes one row of a batch, and drops the other rows.

A fixed index is often right, as in `probabilities[1]` or `outputs[0].data[0]`. Each event is judged alone, by the
list that the index enters, so a replay and a daemon agree however their batches fall. `judge` has the rule.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from monitor.core.arrays import Bools
from monitor.ingest.columns import Columns
from monitor.ingest.paths import Cut

REASON = "several_rows"
WARNINGS = {"prediction": "lists_cut_to_first", "outcome": "outcome_lists_cut_to_first"}
_SUM_TOLERANCE = 0.001
_KSERVE_TYPE = "org.kubeflow.serving.inference"
_NAME_KEYS = ("name", "label", "class", "className")
"""The keys that tell apart the entries of one answer, such as its tensors or its likeliest classes."""


def find_cut_lists(columns: Columns) -> Bools:
    """Reject the events that are certainly batches. Return which events may be batches."""
    may_be_batch = np.zeros(len(columns), bool)
    for cut, row, size, is_certain in judge(columns):
        if is_certain:
            columns.reject(row, REASON, f"{cut.path} reads one of {size:,} rows; {remedy(cut, columns)}")
        may_be_batch[row] = True
    return may_be_batch


def remedy(cut: Cut, columns: Columns) -> str:
    if columns.mapping.source.has_rows:
        return "every row of the message would get that value, so read it from the row itself"
    setting = f"{columns.mapping.kind}s"
    each = "" if cut.key == "data" else f"`{setting}: {{each: {cut.list_path}}}`, or "
    return f"to read them all, set {each}`format: kserve` for KServe's logger; to read only one, set `each: false`"


def judge(columns: Columns) -> Iterator[tuple[Cut, int, int, bool]]:
    """Yield each cut of a possible batch: the cut, the event, the number of rows, and whether the batch is certain.

    A batch is certain if:

    - the list is the `data` of a tensor whose `shape` has several axes, and the first is longer than 1; or
    - it is `predictions` or `instances`, and both are there with one length, or it comes from KServe's logger; or
    - it is `predictions`, gives a score or probabilities, and holds numbers or lists that `_is_one_answer` rules out.

    Any other list is a possible batch if only its first entry is read, unless `_is_one_answer`.
    """
    for cut in columns.mapping.cuts:
        lists = columns.at_path(cut.list_path)
        rows = [row for row, entries in enumerate(lists) if type(entries) is list and len(entries) > 1]
        if not rows:
            continue
        siblings = columns.at_path(cut.sibling_path) if cut.sibling_path else [None] * len(lists)
        is_protocol = cut.key in ("predictions", "instances")
        types = columns.at_path("$envelope.type") if is_protocol and columns.mapping.source.format != "plain" else ()
        judged, is_one = None, False
        for row in rows:
            entries, sibling = lists[row], siblings[row]
            if cut.key == "data" and (size := _batch_size(sibling)):
                if size > 1:
                    yield cut, row, size, True
            elif is_protocol and (
                (type(sibling) is list and len(sibling) == len(entries))
                or (types and isinstance(types[row], str) and types[row].startswith(_KSERVE_TYPE))
            ):
                yield cut, row, len(entries), True
            elif cut.is_suspect:
                # The rows of a call share a list, which is judged once.
                if entries is not judged:
                    judged, is_one = entries, _is_one_answer(entries, cut)
                if not is_one:
                    is_scores = cut.key == "predictions" and cut.field in ("score", "probabilities")
                    yield cut, row, len(entries), is_scores and not isinstance(entries[0], dict)


def _batch_size(shape: Any) -> int | None:
    """Return the number of rows in a tensor. A single axis may be that of the rows or that of the classes."""
    return shape[0] if type(shape) is list and len(shape) > 1 and type(shape[0]) is int else None


def _is_one_answer(entries: list[Any], cut: Cut) -> bool:
    """Return whether a list is evidently the parts of one answer, and not the rows of a batch.

    That is so for probabilities that sum to 1, for distinct classes, for objects with distinct names, and for entries
    that are unlike each other.
    """
    first, second = entries[:2]
    if isinstance(first, dict) and isinstance(second, dict):
        if first.keys() != second.keys():
            return True
        names = ([entry.get(key) for entry in entries if isinstance(entry, dict)] for key in _NAME_KEYS if key in first)
        return cut.key != "instances" and any(map(_are_distinct_names, names))
    if type(first) is list and type(second) is list:
        return len(first) != len(second) and cut.field != "items"
    if type(first) is str and type(second) is str:
        return cut.field == "prediction" and _are_distinct_names(entries)
    if not {type(first), type(second)} <= {int, float, bool}:
        return None not in (first, second)
    is_fractions = all(type(entry) in (int, float) and 0 <= entry <= 1 for entry in entries)
    return cut.field == "score" and is_fractions and math.isclose(sum(entries), 1, abs_tol=_SUM_TOLERANCE)


def _are_distinct_names(values: list[Any]) -> bool:
    return all(type(value) is str for value in values) and len(set(values)) == len(values)
