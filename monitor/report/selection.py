"""Writes the report's notes on who gets a label: what was corrected, what cannot be known, and the remedy."""

from collections.abc import Iterator

import numpy as np

from monitor.aggregates.bins import NO_SCORE, SCORE_EDGES
from monitor.aggregates.statistics import Stat
from monitor.report.schema import ModelReport, Summary
from monitor.tasks.caveats import REASONS, Caveat
from monitor.tasks.strata import POSITION
from monitor.windows.selection import SelectionState
from monitor.windows.view import ModelView

_HOLD_OUT = "let a small random share of the blocked cases through, such as 2%"
BY_CLASS_NOTE = (
    "the labelled share seems to depend on the true class, and is not corrected. Metrics that mix the classes, "
    "such as precision and accuracy, describe only the labelled predictions. Give the outcomes a `weight`: "
    "1 over the chance that a case of their class gets a label."
)


def selection_notes(model: ModelReport, view: ModelView, state: SelectionState) -> Iterator[str]:
    settings = view.settings
    summaries = [version["mature"] or version["total"] for version in model["versions"].values()]
    windows = [each for version in model["versions"].values() for each in version["windows"].values()]
    reasons = {figure.get("reason") for summary in summaries for figure in summary["metrics"].values()}
    if any(summary.get("adjusted") for summary in [*summaries, *windows]):
        yield _adjusted_note(summaries, by_score=state.by_score_until is not None)
    elif state.by_class:
        yield BY_CLASS_NOTE
    if REASONS[Caveat.BLOCKED] in reasons and state.blocked_from is not None:
        yield (
            f"{_blocked_cases(view, state.blocked_from)} hardly ever turn out positive, while predictions with "
            "slightly lower scores often do. They seem to be blocked, so the metrics that need their labels are "
            "undefined. `false_omission_rate` is the share of positives among the cases let through. To measure "
            f"recall and precision, say what is blocked with `labels.possible_where`, and {_HOLD_OUT}."
        )
    if REASONS[Caveat.UNLABELLABLE] in reasons:
        yield (
            "in some range of scores no prediction passes `labels.possible_where`, so the metrics that need those "
            f"labels are undefined. To measure those metrics, {_HOLD_OUT}, and make sure that these cases pass "
            "`possible_where`."
        )
    if REASONS[Caveat.UNSAMPLED] in reasons:
        yield (
            "in some range of scores no prediction has a label, so the metrics that need those labels are undefined. "
            "Label a few predictions at every score, however sure the model is."
        )
    if settings.labels.possible_where and not settings.classes and any("unlabellable" in each for each in summaries):
        yield f"the {settings.task} metrics describe only the predictions that pass `labels.possible_where`."
    if summaries and all(each.get("unlabellable") == each["predictions"] for each in summaries):
        yield "no prediction passes `labels.possible_where`. Compare its paths and values with the events."


def ignored_labels(view: ModelView) -> dict[str, int]:
    """Counts the labels of predictions that fail `labels.possible_where`, as a data warning."""
    if not view.codebook.marks_unlabellable:
        return {}
    cells = view.total().stored.select(Stat.UNLABELLABLE)
    count = round(float(cells.count @ cells.read(Stat.UNLABELLABLE, "is_label")))
    return {"labels_not_possible": count} if count else {}


def _adjusted_note(summaries: list[Summary], by_score: bool) -> str:
    share = sum(each["labelled"] for each in summaries) / sum(each["predictions"] for each in summaries)
    cause = "some predictions can never get a label"
    if by_score:
        cause = f"{100 * share:.3g}% of the predictions have a label, at some scores more than at others"
    return (
        f"{cause}. The metrics are adjusted: each label is weighted by the number of predictions with a similar score "
        "that it stands for. This assumes that, among predictions with similar scores, chance alone decides which "
        "get a label."
    )


def _blocked_cases(view: ModelView, position: int) -> str:
    first_bin = POSITION.unpack(position, "bin")
    if first_bin in (0, NO_SCORE):
        return "flagged predictions"
    (score,) = view.settings.scale.from_unit(SCORE_EDGES[np.array([first_bin])])
    return f"predictions with a score above about {score:.2g}"
