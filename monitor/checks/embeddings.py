"""Makes the fields of an embedding read as one feature in the drift checks, and says in plain words what moved.

The rules judge each field by itself, so each counts among the tests that share the chance of a false alert, and each
has its own ups and downs. The fields share their alerts, and the periods that those alerts exclude from the past.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from monitor.baseline.counts import count_features
from monitor.baseline.model import MIN_CASES
from monitor.baseline.period import Exclusion
from monitor.checks.readings import Reading, Symptom, describe_shift
from monitor.core.arrays import Floats, Ints, group_sum
from monitor.join.codebook import Codebook
from monitor.join.features import FIRST_BIN, MISSING_BIN, OTHER_BIN, USABLE_BIN, WRONG_LENGTH_BIN, ZEROS_BIN, Feature
from monitor.stats.projection import NORM, RESIDUAL, SPREAD
from monitor.windows.view import ModelView

FAULTS = {
    MISSING_BIN: "is missing",
    OTHER_BIN: "is not a list of finite numbers",
    WRONG_LENGTH_BIN: "has the wrong length",
    ZEROS_BIN: "is all zeros",
}
UNLIKE = "is unlike the baseline's vectors"
_ACCEPT = "If the encoder was changed on purpose, `baseline reset` learns the new one."
OTHER_ENCODER = f"Another encoder, or other preprocessing, would do that. {_ACCEPT}"
_MOVES = {
    RESIDUAL: ("is closer than usual to the baseline's commonest inputs", UNLIKE),
    SPREAD: ("is unusually close to the baseline's average", "is unusually far from the baseline's average"),
}
"""What it means that a component is low, and that it is high."""
_OTHER_MIX = "The mix of familiar inputs has probably changed."


def advice(feature: Feature, fault: int) -> str:
    """Returns the sentences that follow one of FAULTS in an alert."""
    if fault != WRONG_LENGTH_BIN or not feature.projections:
        return ""
    lengths = " or ".join(f"{length:,}" for length in sorted({each.length for each in feature.projections}))
    return f"The baseline's vectors have {lengths} numbers. {_ACCEPT}"


def describe_any_shift(feature: Feature, bins: Ints, observed: Floats, expected: Floats, detail: str) -> Symptom:
    """Does what `describe_shift` does, for a field of any kind."""
    if feature.kind == "embedding":
        change = np.abs(np.sqrt(observed) - np.sqrt(expected)) * (bins != USABLE_BIN)
        at = int(change.argmax())
        fault, name = int(bins[at]), feature.describe(int(bins[at]))
        detail = f"{advice(feature, fault)} {detail}".lstrip()
        return Symptom(FAULTS[fault], bins[at : at + 1], float(expected[at]), float(observed[at]), name, detail)
    if not feature.component:
        return describe_shift(feature, bins, observed, expected, detail)
    # The choices are all that is under a low edge, all that is over a high edge, and the ranges between two edges.
    edges = np.array([-np.inf, *(feature.edges or ()), np.inf])
    first, last = np.triu_indices(len(edges) - 1)
    ranges = feature.fold(bins) - FIRST_BIN
    choices = (ranges >= first[:, None]) & (ranges <= last[:, None])
    p, q = choices @ observed, choices @ expected
    is_tail = (first == 0) | (last == len(edges) - 2)
    # A tail is easier to read, so a range in the middle must have grown by half as much again.
    at = int(np.where(q <= 0.5, (np.sqrt(p) - np.sqrt(q)) * np.where(is_tail, 1.5, 1), -np.inf).argmax())
    where = feature.describe(FIRST_BIN + int(first[at]), FIRST_BIN + int(last[at]))
    phrase, cause = _in_words(feature.component, is_low=first[at] == 0, is_high=last[at] == len(edges) - 2)
    unit = "as a multiple of the baseline's median" if feature.component == NORM else "in standard deviations"
    detail = f"{cause} In those cases its {feature.component}, {unit}, is {where}. {detail}"
    return Symptom(phrase, bins[choices[at]], float(q[at]), float(p[at]), f"at {feature.component} {where}", detail)


def _in_words(component: str, is_low: bool, is_high: bool) -> tuple[str, str]:
    """Returns what a move of a component says about a vector, and its likely cause."""
    if component == NORM:
        size = "a small" if is_low else "a large" if is_high else "a middling"
        return f"has {size} norm", "The vectors may be scaled or normalized in another way."
    if not (is_low or is_high):
        return "is bunched with similar vectors", "Many inputs may be the same, or nearly so."
    if component not in _MOVES:
        return "lies towards one side of the baseline's vectors", _OTHER_MIX
    is_new = component == RESIDUAL and is_high
    return _MOVES[component][int(is_high)], "Look for a new topic, language or encoder." if is_new else _OTHER_MIX


def one_per_window(readings: Sequence[Reading]) -> list[Reading]:
    """Merges the readings of an embedding's fields. An alert is over in a window only if every field shows that."""
    by_window: dict[tuple[int, int], list[Reading]] = {}
    for reading in readings:
        by_window.setdefault((reading.start, reading.end), []).append(reading)

    def urgency(reading: Reading) -> tuple[bool, bool, float]:
        # Of equally urgent symptoms the first field's is told, since the fields begin with the most telling.
        return reading.fires, bool(reading.symptom), -reading.field if reading.symptom else reading.detectable

    return [max(alike, key=urgency) for alike in by_window.values()]


def for_components(codebook: Codebook, exclusions: Sequence[Exclusion]) -> Iterator[Exclusion]:
    """Yields a copy of each exclusion of an embedding's field for each of its other fields."""
    for gap in exclusions:
        for codes in codebook.embedding_codes.values():
            if gap.feature in codes:
                yield from (replace(gap, feature=code) for code in codes if code != gap.feature)


def has_outgrown(view: ModelView, name: str) -> bool:
    """Says whether some version's latest vectors do not suit the embedding's projections, as with a new encoder."""
    features, codes, judged = view.codebook.features, view.codebook.embedding_codes[name], set[int]()
    for length in sorted(view.timing.judged_windows.values()):
        counted = count_features(view.window(length, "provisional").stats.stored).folded(features)
        for version in {*counted.versions.tolist()} - judged:
            owns = {code: (counted.versions == version) & (counted.fields == code) for code in codes}
            counts = {
                code: group_sum(counted.bins[own], counted.counts[own], features[code].width)
                for code, own in owns.items()
            }
            if counts[codes[0]].sum() >= MIN_CASES:
                judged.add(version)
                if any(features[code].has_outgrown(counts[code]) for code in codes):
                    return True
    return False
