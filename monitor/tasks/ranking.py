"""The ranking task: a prediction is an ordered list of items, and its label grades some items by relevance.

Each metric is computed per list and then averaged, as trec_eval does it. The gain of an item is its grade, and a list
with no relevant item counts 0. A ranking has no dummy predictor, since chance depends on what could have been served.
"""

from collections.abc import Sequence

import numpy as np

from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import TASK_LOSS, add_losses
from monitor.aggregates.units import Probe, add_by_unit
from monitor.core.arrays import Array, Floats, Ints, group_sum, ratio
from monitor.stats.design_effects import Mean
from monitor.stats.intervals import Estimate, bounded, mean_of
from monitor.stats.linearization import Cases, mean
from monitor.tasks.base import NO_CLASS, Grades, Meaning, OutputReader, Outputs, Task
from monitor.tasks.metric import GroupedStats, Metric

RANKING = Statistic(code=13, bits={"k": 10, "metric": 3, "is_positive": 1}, columns=("value", "squared"))
"""Each list's metrics. Zeros have a cell of their own, so that a mean of zeros is exactly 0 after any correction."""
PRECISION, RECALL, NDCG, MAP, MRR, HIT_RATE = range(6)
"""The values of the field `metric`."""
PROBES = {NDCG: Probe.LABEL, PRECISION: Probe.FIRST_OF_TASK, RECALL: Probe.FIRST_OF_TASK + 1}
"""These metrics are summed by unit, at the largest cut-off. NDCG is the proxy of the others."""
RELEVANT_GRADE = 1
"""An item with this grade or a higher one is relevant."""
NO_ITEM = 0
"""Pads a list that is shorter than the largest cut-off, and replaces a repeated item."""


def score_lists(lists: Array, grades: Grades, cutoffs: Sequence[int]) -> dict[tuple[int, int], Floats]:
    """Returns each list's metrics, by (cut-off, metric). `lists` has a row of item hashes for each prediction."""
    size = len(lists)
    best_first = np.lexsort((-grades.grade, grades.row))
    best_first = best_first[grades.grade[best_first] > 0]
    row, item, grade = grades.row[best_first], grades.item[best_first], grades.grade[best_first]
    ideal_index = np.arange(len(row)) - np.searchsorted(row, row)
    relevant = group_sum(row, grade >= RELEVANT_GRADE, size)

    gains = np.zeros(lists.shape)
    for index in range(lists.shape[1]):
        gains[:, index] = group_sum(row, grade * (lists[row, index] == item), size)

    by_metric: dict[tuple[int, int], Floats] = {}
    for k in cutoffs:
        rank = np.arange(1, k + 1)
        hit = gains[:, :k] >= RELEVANT_GRADE
        ideal = group_sum(row, grade * (ideal_index < k) / np.log2(ideal_index + 2), size)
        values = {
            PRECISION: hit.sum(axis=1) / k,
            RECALL: ratio(hit.sum(axis=1), relevant),
            NDCG: ratio((gains[:, :k] / np.log2(rank + 1)).sum(axis=1), ideal),
            MAP: ratio((hit * hit.cumsum(axis=1) / rank).sum(axis=1), relevant),
            MRR: (hit / rank).max(axis=1),
            HIT_RATE: hit.any(axis=1).astype(float),
        }
        by_metric |= {(k, metric): np.nan_to_num(value) for metric, value in values.items()}
    return by_metric


def _mean_over_lists(name: str, metric: int, text: str) -> Metric:
    def estimate(stats: GroupedStats, k: int) -> Estimate:
        every = stats.histogram(RANKING)
        chosen = every.where((every["k"] == k) & (every["metric"] == metric))
        return bounded(*mean_of(chosen, chosen["value"], chosen["squared"]))

    linearization, proxy = mean(lambda cases, k: cases.derived[k, metric]), Mean(PROBES.get(metric, PROBES[NDCG]))
    return Metric(name, "higher", "share", text, estimate, linearization=linearization, proxy=proxy)


# fmt: off
_METRICS = (
    _mean_over_lists("precision_at_k", PRECISION, "Share of the top k positions that have a relevant item"),
    _mean_over_lists("recall_at_k", RECALL, "Share of the relevant items that are in the top k"),
    _mean_over_lists("ndcg_at_k", NDCG, "Discounted cumulative gain of the top k, divided by that of the ideal order"),
    _mean_over_lists("map_at_k", MAP, "Mean average precision. A relevant item outside the top k counts as 0"),
    _mean_over_lists("mrr_at_k", MRR,
                     "Mean of 1 / the rank of the first relevant item. A list with none in the top k counts as 0"),
    _mean_over_lists("hit_rate_at_k", HIT_RATE,
                     "Share of lists with a relevant item in the top k. For clicks, this is the click-through rate"),
)
# fmt: on


class Ranking(Task):
    answer_fields = ("items",)
    catalogue = _METRICS
    key_families = ("ndcg_at_k", "recall_at_k")
    leading_families = ("ndcg_at_k",)
    label_fields = ("relevance", "item")
    has_graded_items = True
    has_output_drift = False

    def meaning_of(self, answer: object) -> Meaning | None:
        """A list of ids is the items. Fractions would be their scores."""
        return Meaning("items") if isinstance(answer, list) and set(map(type, answer)) <= {int, str} else None

    def decode(self, reader: OutputReader) -> Outputs:
        """Reads each list, up to the largest cut-off. A repeated item still takes up a rank, but has no gain."""
        depth = max(self.cutoffs)
        lists = reader.item_lists("items", depth)
        reader.require(np.array([items is not None for items in lists], bool), "items")
        output, has_repeats = np.zeros((len(lists), depth), np.uint64), np.zeros(len(lists), bool)
        for row, items in enumerate(lists):
            if items and len(set(items)) < len(items):
                has_repeats[row] = True
                items = [NO_ITEM if item in items[:at] else item for at, item in enumerate(items)]
            output[row, : len(items or ())] = items or ()
        return Outputs(np.full(len(lists), NO_CLASS), output, {"lists_with_repeated_items": has_repeats})

    def output_dtype(self, max_cutoff: int) -> tuple[str, tuple[int]]:
        return "<u8", (max_cutoff,)

    def cases(self, served: Ints, output: Array, label: Floats, grades: Grades, cutoffs: Sequence[int]) -> Cases:
        """Scores each list. `label` is NaN for a list that nobody has judged, and so are that list's metrics."""
        scored, unjudged = score_lists(output, grades, cutoffs), np.isnan(label)
        return Cases(served, output, label, {key: np.where(unjudged, np.nan, value) for key, value in scored.items()})

    def add_labels(self, builder: DeltaBuilder, cases: Cases) -> None:
        super().add_labels(builder, cases)
        for (k, metric), value in cases.derived.items():
            builder.add(RANKING, k=k, metric=metric, is_positive=value > 0, value=value, squared=value**2)
        largest = max(k for k, _ in cases.derived)
        add_losses(builder, TASK_LOSS, 1 - cases.derived[largest, NDCG])
        for metric, probe in PROBES.items():
            add_by_unit(builder, probe, cases.derived[largest, metric])

    def row_loss(self, cases: Cases) -> Floats:
        """Returns 1 less the NDCG at the largest cut-off."""
        return 1 - cases.derived[max(self.cutoffs), NDCG]

    def agreement(self, cases: Cases, a: Ints, b: Ints) -> Floats:
        """Returns the share of the longer list's items that are in both lists, in whatever order."""
        one, other = cases.output[a], cases.output[b]
        items = np.sort(np.hstack([one, other]), axis=1)
        common = ((items[:, 1:] == items[:, :-1]) & (items[:, 1:] != NO_ITEM)).sum(axis=1)
        return ratio(common, np.maximum(np.count_nonzero(one, axis=1), np.count_nonzero(other, axis=1)))
