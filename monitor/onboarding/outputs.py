"""Telling a model's outputs and its label apart by how their values go together, where their names do not say."""

from itertools import product

import numpy as np

from monitor.core.arrays import Floats
from monitor.ingest import parse
from monitor.onboarding.profile import Field
from monitor.onboarding.roles import Roles

RELATED = 0.25
"""A correlation with the output under which a field is not taken for the label."""
FEW_REPORTED = 0.3


def _numbers(each: Field) -> Floats:
    """Of two words, the rarer is 1."""
    if each.is_numeric or len(each.counts) != 2:
        return each.by_row
    rarer = each.counts.most_common()[-1][0]
    return np.array([each.texts[row] == rarer if row in each.texts else np.nan for row in range(each.size)], float)


def _beside(each: Field, served: Roles, outcomes: Roles | None) -> Floats:
    """An entry for each prediction."""
    numbers = _numbers(each)
    if not outcomes or each not in outcomes.fields:
        return numbers
    by_key = {outcomes.key(row): number for row, number in enumerate(numbers)}
    return np.array([by_key.get(served.key(row), np.nan) for row in range(served.fields[0].size)])


def _correlation(a: Floats, b: Floats) -> float:
    both = ~np.isnan(a + b)
    return float(np.corrcoef(a[both], b[both])[0, 1]) if both.any() and np.ptp(a[both]) and np.ptp(b[both]) else 0.0


def _is_cut(score: Floats, flag: Floats) -> bool:
    """The flag is the score against a threshold, and so the model's own decision."""
    low, high = (score[(flag == value) & ~np.isnan(score)] for value in (0, 1))
    return bool(len(low) and len(high) and (low.max() <= high.min() or high.max() <= low.min()))


def _by_shared_words(served: Roles, outcomes: Roles) -> None:
    """A field of the prediction and one of its outcome that mostly, but not always, have the same word."""
    labels = [outcomes.found["label"]] if "label" in outcomes.found else outcomes.free
    for own, other in product(served.free, labels):
        if (
            not (own.is_numeric or own.is_id or own.is_time or own.is_structure)
            and own.counts.keys() & other.counts.keys()
        ):
            known = {outcomes.key(row): text for row, text in other.texts.items()}
            same = [text == known[key] for row, text in own.texts.items() if (key := served.key(row)) in known]
            if len(same) / 2 < sum(same) < len(same):
                served.give("prediction", [own])
                outcomes.give("label", [other])
                served.doubts["prediction"] = (
                    f"it mostly equals the outcome's {other.path}, which was taken as the label"
                )
                return


def find_label(served: Roles, outcomes: Roles | None) -> Field | None:
    """Failing a name, the field that goes best with the output. That is marked as a doubt."""
    roles = outcomes or served
    if outcomes and "prediction" not in served.found:
        _by_shared_words(served, outcomes)
    output = served.found.get("prediction") or served.found.get("score")
    if "label" in roles.found:
        named = [roles.found["label"], *roles.rivals["label"]]
        if output and len(named) > 1 and named[0].name != "label":
            named.sort(key=lambda each: -abs(_correlation(output.by_row, _beside(each, served, outcomes))))
            roles.found["label"], *roles.rivals["label"] = named
        return roles.found["label"]
    rest = [
        each
        for each in roles.free
        if not (each.is_id or each.is_time or each.is_structure or each.words[:1] == ["features"])
    ]
    if not output or not output.is_numeric:
        classes = output.counts.keys() if output else None
        fitting = [
            each for each in rest if (each.counts.keys() & classes if classes else outcomes and not each.is_numeric)
        ]
    else:
        is_score = "prediction" not in served.found or output.is_share
        outputs = [output, *served.rivals.get("score", [])]
        rest = [each for each in rest if len(each.counts) == 2 or (each.is_numeric and not is_score)]
        if decisions := [each for each in rest if not outcomes and is_score and _is_cut(output.by_row, _numbers(each))]:
            served.rivals.setdefault("prediction", []).extend(decisions)
        related = [
            (max(abs(_correlation(one.by_row, _beside(each, served, outcomes))) for one in outputs), each)
            for each in rest
            if each not in decisions
        ]
        fitting = [each for strength, each in sorted(related, key=lambda pair: -pair[0]) if strength > RELATED]
        # Where only a few predictions get an outcome, those are the positives, and a flag on them is something else.
        if outcomes and not fitting and outcomes.fields[0].size > FEW_REPORTED * output.size:
            fitting = rest[:1] if len(rest) == 1 else []
    roles.give("label", fitting[:1])
    if fitting:
        roles.doubts["label"] = "no field is named as the label, and this one fits best"
    return roles.found.get("label")


def settle_outputs(served: Roles, outcomes: Roles | None, label: Field | None) -> None:
    found = served.found
    output = found.get("prediction")
    is_binary = bool(label and len(label.counts) <= 2)
    if (
        output
        and "score" not in found
        and output.is_numeric
        and not output.is_whole
        and (is_binary or (output.is_share and not label))
    ):
        found["score"], output = found.pop("prediction"), None
    if output and "score" in found and label and not output.is_numeric and not _spellings(output) & _spellings(label):
        # A decision such as allow or block is no class.
        served.unseat("prediction")
        output = None
    if "score" not in found:
        return
    if output and "confidence" in found["score"].words:
        served.unseat("score")
        return
    guide = label or output
    truth = _beside(guide, served, outcomes) if guide else np.full(found["score"].size, np.nan)
    scores = [found["score"], *served.rivals["score"]] if "score" in served.rivals else [found["score"]]
    scores.sort(key=lambda each: (each.name != "score", -_correlation(each.by_row, truth), not each.is_share))
    found["score"], *served.rivals["score"] = scores
    if _correlation(scores[0].by_row, truth) < -RELATED:
        served.doubts["score"] = "it falls as the label rises, and a higher score must mean the positive class"
    elif len(scores) > 1 and not _correlation(scores[0].by_row, truth):
        served.doubts["score"] = "the model's score for the positive class"


def _spellings(each: Field) -> set[str | float]:
    return set(map(parse.normalize, each.counts))
