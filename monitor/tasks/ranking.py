"""Ranking metrics as trec_eval defines them: linear gain, and a list with nothing relevant counts 0."""

from collections.abc import Sequence

import numpy as np

from monitor.aggregates.cells import Stat
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.histogram import GroupedHistogram
from monitor.core.arrays import Array, Floats, Ints, group_sum, ratio
from monitor.stats.intervals import Estimate, bounded, mean_of
from monitor.tasks import losses

PRECISION, RECALL, NDCG, MAP, MRR, HIT_RATE = range(6)
RELEVANT_GRADE = 1


def tally(where: DeltaBuilder, served: Array, owner: Ints, item: Array, grade: Floats, cutoffs: Sequence[int]) -> None:
    found = by_list(served, owner, item, grade, cutoffs)
    for (k, metric), value in found.items():
        # Zeros have a cell of their own, so that a mean of zeros is exactly 0 after any correction.
        where.add(Stat.RANKING, (k << 3 | metric) << 1 | (value > 0), value, value**2)
    losses.tally(where, losses.OF_TASK, 1 - found[max(cutoffs), NDCG])


def by_list(
    served: Array, owner: Ints, item: Array, grade: Floats, cutoffs: Sequence[int]
) -> dict[tuple[int, int], Floats]:
    """Each list's metrics, by cut-off and metric.

    `served` has a row of item hashes per list. Judgement j gave `grade[j]` to `item[j]`, for list `owner[j]`.
    """
    size = len(served)
    best_first = np.lexsort((-grade, owner))
    best_first = best_first[grade[best_first] > 0]
    owner, item, grade = owner[best_first], item[best_first], grade[best_first]
    ideal_place = np.arange(len(owner)) - np.searchsorted(owner, owner)
    relevant = group_sum(owner, grade >= RELEVANT_GRADE, size)

    gains = np.zeros(served.shape)
    for place in range(served.shape[1]):
        gains[:, place] = group_sum(owner, grade * (served[owner, place] == item), size)

    found: dict[tuple[int, int], Floats] = {}
    for k in cutoffs:
        rank = np.arange(1, k + 1)
        hit = gains[:, :k] >= RELEVANT_GRADE
        ideal = group_sum(owner, grade * (ideal_place < k) / np.log2(ideal_place + 2), size)
        values = {
            PRECISION: hit.sum(axis=1) / k,
            RECALL: ratio(hit.sum(axis=1), relevant),
            NDCG: ratio((gains[:, :k] / np.log2(rank + 1)).sum(axis=1), ideal),
            MAP: ratio((hit * hit.cumsum(axis=1) / rank).sum(axis=1), relevant),
            MRR: (hit / rank).max(axis=1),
            HIT_RATE: hit.any(axis=1).astype(float),
        }
        found |= {(k, metric): np.nan_to_num(value) for metric, value in values.items()}
    return found


def at_k(rows: GroupedHistogram, metric: int, k: int) -> Estimate:
    mine = rows.where(rows.cell >> 1 == k << 3 | metric)
    return bounded(*mean_of(mine, mine.sums[1], mine.sums[2]))
