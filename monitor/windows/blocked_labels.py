"""Corrects the young labels of a model that blocks some cases, and says which metrics those labels can show.

EarlyDrop and the nowcasts use this. Mature windows are corrected more finely, in tasks/selection.py. The last axis of
each array is the bins of label_ages.py. A *side* is all bins that were flagged, or all that were not.
"""

import numpy as np

from monitor.aggregates.tally import Tally
from monitor.core.arrays import Bools, Floats, divide
from monitor.stats.selection import Bands, deepest_collapse
from monitor.tasks.metric import Metric
from monitor.windows.label_ages import BINS, IS_FLAGGED, AgeTable, by_side
from monitor.windows.selection import label_design_effect
from monitor.windows.view import ModelView

MAX_GAP = 0.01
"""A side of the threshold cannot be judged if more than this share of it is blocked with no hold-out."""
COLLAPSE_Z = 3
_BY_SIDE_AND_SCORE = np.argsort(IS_FLAGGED, kind="stable")


def standing_in(labels: Tally, predictions: Floats, labellable: Floats, is_blocked: Bools) -> Tally:
    """Weights labels, by class and bin, up to all predictions, those that fail `labels.possible_where` included.

    With a hold-out of 2%, each label in a blocked bin stands for 50 predictions. The blocked bins of one side share a
    factor, since a single bin may have no hold-out by chance.
    """
    if (labellable == predictions).all():
        return labels
    pooled = divide(by_side(predictions * is_blocked), by_side(labellable * is_blocked))
    factors = np.maximum(np.where(is_blocked, pooled, divide(predictions, labellable)), 1)[..., None, :]
    return Tally(labels.count, labels.weight * factors, labels.squares * factors**2)


def sides_with_gaps(predictions: Floats, labellable: Floats, is_blocked: Bools) -> Bools:
    """Says whether the unflagged side, and the flagged side, has blocked predictions with no hold-out."""
    has_gap = (by_side(labellable * is_blocked) == 0) & (
        by_side(predictions * is_blocked) > MAX_GAP * by_side(predictions)
    )
    gaps: Bools = has_gap[:2]
    return gaps


def is_knowable(metric: Metric, gaps: Bools) -> bool:
    """Says whether a metric can do without the sides that have `gaps`."""
    needs = metric.needs
    return not (needs.blocked and (gaps.any() if needs.served is None else gaps[needs.served]))


def knowable_metrics(view: ModelView, table: AgeTable) -> dict[str, Metric]:
    """Returns the metrics that neither the mature data nor the young labels show to be unknowable."""
    gaps = sides_with_gaps(table.predictions.weight.sum(axis=0), table.labellable.sum(axis=0), table.is_blocked)
    gaps[1] |= view.settings.labels.absent == "negative" and _has_collapse(view, table)
    metrics = {name: metric for name, metric in view.metrics.items() if is_knowable(metric, gaps)}
    if view.task.adjustments and view.mature_until is not None and (caveats := view.mature_total().stats.caveats):
        return {name: metric for name, metric in metrics.items() if not caveats.against(metric.needs).all()}
    return metrics


def _has_collapse(view: ModelView, table: AgeTable) -> bool:
    """Says whether the positive rate rises with the score and then collapses, as it does where cases are blocked."""
    predictions = table.predictions.count.sum(axis=0) * divide(
        table.labellable.sum(axis=0), table.predictions.weight.sum(axis=0)
    )
    bins = _BY_SIDE_AND_SCORE[predictions[_BY_SIDE_AND_SCORE] > 0]
    hits, predictions = table.labels_so_far.count[:, 1].sum(axis=0)[bins], predictions[bins]
    bands = Bands(bins % 2, bins // 2, bins / BINS, predictions, hits, predictions - hits)
    if not (collapse := deepest_collapse(bands, COLLAPSE_Z)):
        return False
    return collapse.z**2 >= COLLAPSE_Z**2 * label_design_effect(view.task, view.total().stored.overall().pooled())
