"""Defines what the rules for drift and for broken features look at, and what they return.

A rule is given a `Sample`, which is one version's bin counts in one window. For each field that matters, it returns a
`Reading`. verdicts.py turns the readings of all windows into findings.
"""

from dataclasses import dataclass

import numpy as np

from monitor.baseline.past import Past
from monitor.checks.findings import Change
from monitor.config.spelling import MISSING
from monitor.core.arrays import Bools, Floats, Ints
from monitor.core.times import floor
from monitor.join.features import FIRST_BIN, OUTPUT, Feature


@dataclass(frozen=True, eq=False)
class Sample:
    """One version's counts in one window, in the columns of its history."""

    past: Past
    start: int
    end: int
    counts: Floats
    cases: Floats  # by field
    is_live: bool  # the window ends now, and not at an edge of the history


@dataclass(frozen=True)
class Watched:
    """Marks the fields that each rule watches."""

    broken: Bools
    sudden: Bools
    named: Bools  # compared with the frozen baseline, because `checks.features` names them


@dataclass(frozen=True)
class Symptom:
    """What is wrong with a field, told as the share of its cases that are in some bins."""

    phrase: str  # such as "is missing"
    bins: Ints
    usual: float
    now: float
    suspect: str  # a value that has become more common
    detail: str = ""  # a sentence to add to the summary
    is_folded: bool = False  # an outer range among the `bins` stands for its tail bins too


@dataclass(frozen=True)
class Reading:
    """What one window shows about one field."""

    field: int
    start: int
    end: int
    cases: float
    symptom: Symptom | None = None  # given if the field is far enough from normal to keep a firing alert going
    fires: bool = False  # the field is far enough from normal to raise an alert
    size: float = 0
    detectable: float = np.inf  # with no symptom, the window shows that an alert larger than this size is over
    may_persist: bool = True  # the change may become the new normal
    wait: int = 0  # how long the reading must fire before it raises an alert


def describe_shift(feature: Feature, bins: Ints, observed: Floats, expected: Floats, detail: str) -> Symptom:
    """Names those of a field's `bins` that show a shift best, given their shares in the window and in the past.

    The choices are each bin, and all numbers under or over an edge. Only a choice that holds at most half of the cases,
    in either the window or the past, is considered.
    """
    names, choices = [feature.describe(each) for each in bins.tolist()], np.eye(len(bins), dtype=bool)
    if feature.edges and (is_number := bins >= FIRST_BIN).any():
        low, _, high = feature.extents(np.maximum(bins, FIRST_BIN))
        under, over = np.unique(high[is_number])[:-1], np.unique(low[is_number])[:0:-1]
        is_inner = (bins != FIRST_BIN) & (bins != feature.width - 1)
        tails = [f"under {edge:.6g}" for edge in under] + [f"{edge:.6g} or more" for edge in over]
        names = [*tails, *np.array(names)[is_inner].tolist()]
        in_tails = is_number & np.concatenate([high <= under[:, None], low >= over[:, None]])
        choices = np.concatenate([in_tails, choices[is_inner]])
    p, q = choices @ observed, choices @ expected
    growth = np.round(np.sqrt(p) - np.sqrt(q), 9)
    change = np.where(np.minimum(p, q) <= 0.5, growth, 0)
    clearest, grown = int(np.abs(change).argmax()), int((change if change.max() > 0 else growth).argmax())
    phrase = f"is {'missing' if names[clearest] == MISSING else names[clearest]}"
    if feature.name == OUTPUT and feature.kind == "categorical" and names[clearest] != MISSING:
        phrase = f"is the class {names[clearest]}"
    return Symptom(phrase, bins[choices[clearest]], float(q[clearest]), float(p[clearest]), names[grown], detail)


def date_change(past: Past, reading: Reading, symptom: Symptom, onset: int | None) -> tuple[Change, int, float]:
    """Returns the change that a reading shows, with the start and the cases of the part of its window after the onset.

    Unless `onset` is known, it is taken to be the edge from which the symptom's share has been furthest on the far
    side of the midpoint between its usual share and the window's.
    """
    history, columns = past.history, past.history.layout.bins(reading.field)
    earliest = floor(2 * reading.start - reading.end, history.unit)
    edges = history.edges[(history.edges >= earliest) & (history.edges < min(reading.end, history.end))]
    counts = history.counts(past.version, edges, reading.end, columns)
    bins = history.bins[columns]
    if symptom.is_folded:
        bins = history.distributions.fields[reading.field].fold(bins)
    affected, cases = counts[:, np.isin(bins, symptom.bins)].sum(axis=1), counts.sum(axis=1)
    start, now, in_window = reading.start, symptom.now, reading.cases
    if onset is None:
        evidence = np.sign(now - symptom.usual) * (affected - cases * (now + symptom.usual) / 2)
        # Of equally good edges the last is taken, so that the onset is not put into a time without traffic.
        onset = int(edges[::-1][evidence[::-1].argmax()]) if (evidence > 0).any() else start
        if reading.end > history.end:
            onset = min(onset, start)
    at = int(edges.searchsorted(onset))
    if onset > start and reading.end <= history.end and at < len(edges) and cases[at]:
        start, now, in_window = int(edges[at]), float(affected[at] / cases[at]), float(cases[at])
    return Change(onset, symptom.usual, now, abs(now - symptom.usual), symptom.phrase), start, in_window
