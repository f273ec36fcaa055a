"""Guessing a model's task, and what goes with it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from monitor.config.model import MAX_CLASSES
from monitor.ingest import parse
from monitor.onboarding.draft import Draft
from monitor.onboarding.outputs import find_label, settle_outputs
from monitor.onboarding.profile import Field
from monitor.onboarding.roles import FEW_VALUES, Roles
from monitor.tasks.catalogue import TaskName

FEW_CLASS_NUMBERS = 10
ALL_BUT_STRAYS = 0.98


def guess_task(draft: Draft, served: Roles, outcomes: Roles | None) -> TaskName | None:
    """Writes the task's settings, and may hand out or take back the roles of outputs and labels."""
    found = served.found
    has_clicks = bool(outcomes and {"item", "relevance"} & outcomes.found.keys() and "label" not in outcomes.found)
    if "items" in found and (has_clicks or not {"score", "prediction", "probabilities"} & found.keys()):
        return _ranking(draft, served, outcomes)
    served.unseat("items")
    if not ({"score", "prediction", "probabilities"} & found.keys() or "proba_" in served.rivals):
        draft.remark("No field looks like a model's output, so there is no `task`. If one is, name it under `fields`.")
        return None
    label = find_label(served, outcomes)
    if label and "score" in found and len(label.known().counts) == 2:
        label = label.known()
    if "probabilities" in found or "proba_" in served.rivals:
        return _with_probabilities(draft, served, label)
    settle_outputs(served, outcomes, label)
    output = found.get("prediction")
    # A yes or no is read as the second class or the first, whatever the labels call them.
    is_flag = bool(label and output and output.is_share and len(label.counts) == 2)
    given = [each for each in (label, None if is_flag else output) if each]
    seen = list({parse.normalize(text): text for each in given for text in sorted(each.counts)}.values())
    if (
        "score" in found
        and label
        and sum(n for _, n in label.counts.most_common(2)) >= ALL_BUT_STRAYS * len(label.values)
    ):
        # Such as a row of totals or units.
        label = label.only(dict(label.counts.most_common(2)))
        seen = sorted(label.counts) if len(label.counts) == 2 else seen
    if len(seen) <= 2:
        return _binary(draft, served, label, seen)
    if all(each.is_numeric for each in given) and not (output and output.is_whole and len(seen) <= FEW_CLASS_NUMBERS):
        if not output:
            found["prediction"] = found.pop("score")
        served.unseat("score")
        draft.guess("task", "regression", f"{found['prediction'].path} is a number with many values")
        return "regression"
    if not output and label:
        return _mapped(draft, served, label)
    served.unseat("score")
    if all(each.is_numeric for each in given):
        draft.ask("task", "multiclass", "or regression, without `classes`, if these numbers are amounts")
    else:
        draft.guess("task", "multiclass", f"there are {len(seen)} classes")
    draft.guess("classes", seen[:MAX_CLASSES], "those in the sample; a class that is not listed is rejected")
    return "multiclass"


def guessed_cutoffs(served: Roles) -> list[int]:
    longest = max(map(len, served.found["items"].lists), default=1)
    return sorted({min(k, longest) or 1 for k in (5, 10)})


def _ranking(draft: Draft, served: Roles, outcomes: Roles | None) -> TaskName:
    for role in ("score", "prediction", "probabilities"):
        served.unseat(role)
    shown = served.found["items"].entries
    draft.guess("task", "ranking", f"{served.found['items'].path} is a list")
    draft.guess("k", guessed_cutoffs(served), "no more than the longest list has")
    if any(isinstance(item, dict) for items in served.found["items"].lists for item in items):
        served.doubts["items"] = "its entries are objects, so add [*] and the key of their ids, as in slate[*].sku"
    if outcomes and "relevance" not in outcomes.found:
        outcomes.give(
            "item", [each for each in outcomes.free if 2 * len(each.counts.keys() & shown) > len(each.counts)][:1]
        )
    return "ranking"


def _structures(each: Field) -> Iterator[Any]:
    for value in each.values.values():
        with suppress(ValueError):
            yield parse.structure(value) or ()


def _with_probabilities(draft: Draft, served: Roles, label: Field | None) -> TaskName:
    served.found.pop("score", None)
    given = list(_structures(served.found["probabilities"])) if "probabilities" in served.found else []
    named = [each.path.removeprefix("proba_") for each in served.rivals.get("proba_", [])]
    named = named or list(dict.fromkeys(str(key) for each in given if isinstance(each, dict) for key in each))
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


def _binary(draft: Draft, served: Roles, label: Field | None, seen: list[str]) -> TaskName:
    draft.guess(
        "task",
        "binary",
        "the labels have two values" if label and len(label.counts) == 2 else "there is one score or answer",
    )
    classes = [each for each in (label, served.found.get("prediction")) if each and not each.is_share]
    if classes and len(seen) == 2:
        counts = classes[0].counts
        draft.ask(
            "classes",
            sorted(seen, key=lambda text: -counts[text]),
            "[negative, positive]; the rarer was taken as positive",
        )
    elif classes and label:
        draft.ask("outcomes.label", {seen[0]: 1}, "the only label seen was taken as positive")
    _scale(draft, served)
    return "binary"


def _mapped(draft: Draft, served: Roles, label: Field) -> TaskName:
    """One score, and labels in several words."""
    draft.guess("task", "binary", "there is one score")
    words = [text for text, _ in label.counts.most_common(FEW_VALUES)]
    draft.ask(
        "outcomes.label",
        {text: int(at > 0) for at, text in enumerate(words)},
        "1 is positive, 0 negative, and null unknown",
    )
    _scale(draft, served)
    return "binary"


def _scale(draft: Draft, served: Roles) -> None:
    score = served.found.get("score")
    if score and not score.is_share:
        low, high = score.numbers.min(), score.numbers.max()
        top = next((top for top in (10, 100, 1000) if low >= 0 and top / 2 < high <= top), None)
        draft.guess(
            "scores",
            [0, top] if top else "unbounded",
            f"they run from {low:.4g} to {high:.4g}, so they are no probabilities",
        )
        if "prediction" not in served.found:
            draft.ask(
                "threshold",
                top // 2 if top else float(f"{np.median(score.numbers):.3g}"),
                "the score from which you act",
            )
    elif score and "prediction" not in served.found:
        draft.guess("threshold", 0.5, "the score from which you act")
