"""Puts the matching rows of a slice into groups, by the values of one or two fields.

Numbers are put into ranges that hold about equally many rows, and times into equal steps. Every group's value can be
used in a condition again. Past a limit, the smallest groups are pooled as `__other__`, so every row is in some group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monitor.config.spelling import MISSING, OTHER
from monitor.core.arrays import Array, Bools, Floats
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, MINUTE, SECOND, ceil
from monitor.rows.conditions import roundest
from monitor.rows.fields import UNRECORDED, NumberField, TextField
from monitor.rows.filters import range_text
from monitor.rows.reader import Rows
from monitor.rows.scan import Scan

RANGES = 10
"""The number of ranges of a numeric field. With two fields, each has half as many."""
STEPS = 48
"""Without a `step`, time is divided into at most about this many."""
MAX_STEPS = 100_000
SAMPLE_SIZE = 200_000
_STEPS = (SECOND, 10 * SECOND, MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 6 * HOUR, DAY)

GroupField = NumberField | TextField


@dataclass(frozen=True)
class Groups:
    values: list[tuple[str, ...]]  # for each group, the value of each field
    of_rows: list[Array]  # for each scan, the group of each matching row, in the scan's order
    pooled: int = 0  # how many groups the last one pools, or 0 if it is an ordinary group


@dataclass(frozen=True)
class _Bins:
    names: Sequence[str] | pa.Array
    of_rows: Array


def find_groups(scans: Sequence[Scan], by: Sequence[GroupField], limit: int, step: int | None = None) -> Groups:
    """Groups the rows of several scans alike. Ranges are in their own order, and texts have the commonest first."""
    parts: list[list[Array | pa.Array]] = [[] for _ in by]
    for scan in scans:
        for rows, chosen in scan:
            for field, own in zip(by, parts, strict=True):
                own.append(_read(field, rows, chosen))
    sizes = [scan.matched for scan in scans]
    if not sum(sizes):
        return Groups([], [np.empty(0, np.int64) for _ in scans])
    bins = [
        _text_bins(own) if isinstance(field, TextField) else _number_bins(field, own, RANGES // len(by), step)
        for field, own in zip(by, parts, strict=True)
    ]
    shape = [len(each.names) for each in bins]
    combined = pa.array(np.ravel_multi_index([each.of_rows for each in bins], shape)).dictionary_encode()
    codes, of_rows = combined.dictionary.to_numpy(), combined.indices.to_numpy()
    # The groups that are largest in the first scan stay, and then those that are largest in the others.
    counts = [np.bincount(part, minlength=len(codes)) for part in np.split(of_rows, np.cumsum(sizes)[:-1])]
    kept = np.lexsort((codes, *(-count for count in reversed(counts))))[:limit]
    kept = kept[np.argsort(codes[kept])]
    positions = np.transpose(np.unravel_index(codes[kept], shape)).tolist()
    values = [tuple(str(each.names[at]) for each, at in zip(bins, row, strict=True)) for row in positions]
    other = (OTHER,) * len(by)
    if len(kept) < len(codes):
        kept = kept[[value != other for value in values]]
        values = [*(value for value in values if value != other), other]
    group = np.full(len(codes), len(kept), np.int16)
    group[kept] = np.arange(len(kept))
    return Groups(values, np.split(group[of_rows], np.cumsum(sizes)[:-1]), len(codes) - len(kept))


def _read(field: GroupField, rows: Rows, chosen: Bools) -> Array | pa.Array:
    """Returns the chosen rows' values. An unrecorded number is minus infinity, and a missing one is NaN."""
    unrecorded = field.unrecorded(rows)
    if isinstance(field, NumberField):
        numbers = field.read(rows)
        numbers = np.where(np.isfinite(numbers), numbers, np.nan)
        return (numbers if unrecorded is None else np.where(unrecorded, -np.inf, numbers))[chosen]
    column = field.read(rows)
    codes = column.indices.to_numpy().astype(np.int32, copy=False)
    codes = codes if unrecorded is None else np.where(unrecorded, np.int32(len(column.dictionary)), codes)
    return pa.DictionaryArray.from_arrays(codes[chosen], pa.concat_arrays([column.dictionary, pa.array([UNRECORDED])]))


def _text_bins(parts: Sequence[pa.DictionaryArray]) -> _Bins:
    texts = pa.concat_arrays([part.dictionary for part in parts]).dictionary_encode()
    renumbered = np.split(texts.indices.to_numpy(), np.cumsum([len(part.dictionary) for part in parts])[:-1])
    codes = np.concatenate([new[part.indices.to_numpy()] for new, part in zip(renumbered, parts, strict=True)])
    names = pa.table({"count": np.bincount(codes, minlength=len(texts.dictionary)), "name": texts.dictionary})
    order = pc.sort_indices(names, [("count", "descending"), ("name", "ascending")]).to_numpy()
    return _Bins(texts.dictionary.take(order), np.argsort(order).astype(np.int32)[codes])


def _number_bins(field: NumberField, parts: Sequence[Floats], ranges: int, step: int | None) -> _Bins:
    numbers = np.concatenate(parts)
    is_known = np.isfinite(numbers)
    known = numbers if is_known.all() else numbers[is_known]
    # The rows are not in order, but they may repeat a pattern, which an even stride could follow.
    sample = known if len(known) <= SAMPLE_SIZE else np.random.default_rng(0).choice(known, SAMPLE_SIZE)
    distinct = np.unique(sample)
    if len(distinct) <= RANGES:
        distinct = np.unique(pc.unique(known + 0.0).to_numpy())
    if field.is_time:
        edges = _time_edges(int(known.min()), int(known.max()), step)
        names = [range_text(field.format(low), field.format(high)) for low, high in pairwise(edges)]
        edges = edges[1:-1]
    elif len(distinct) <= RANGES:
        names, edges = [*map(field.format, distinct)], distinct[1:]
    else:
        edges = _round_edges(sample, distinct, ranges)
        names = [range_text(low, high) for low, high in pairwise([None, *map(field.format, edges), None])]
    of_rows = np.searchsorted(edges, numbers, side="right").astype(np.int32)
    of_rows[~is_known] = len(names) + np.isinf(numbers[~is_known])
    return _Bins([*names, MISSING, UNRECORDED], of_rows)


def _time_edges(first: int, last: int, step: int | None) -> Floats:
    least = (last - first) // STEPS
    step = step or next((each for each in _STEPS if each >= least), ceil(least, DAY))
    if (count := last // step - first // step + 1) > MAX_STEPS:
        raise UserError(f"step: it divides the rows' time into {count:,} steps; the maximum is {MAX_STEPS:,}.")
    return ((first // step + np.arange(count + 1)) * step).astype(np.float64)


def _round_edges(sample: Floats, distinct: Floats, ranges: int) -> Floats:
    """Returns round numbers near the quantiles. A value that fills a whole range, as 0 often does, gets its own."""
    quantiles = np.quantile(sample, np.arange(ranges + 1) / ranges, method="lower")
    points, counts = np.unique(quantiles, return_counts=True)
    edges = []
    for at, point in enumerate(points.tolist()):
        if counts[at] > 1:
            position = int(distinct.searchsorted(point))
            edges += [roundest(*pair) for pair in pairwise(distinct[max(position - 1, 0) : position + 2].tolist())]
        elif 0 < at < len(points) - 1:
            slack = float(min(point - points[at - 1], points[at + 1] - point)) / 4
            edges.append(roundest(point - slack, point + slack))
    return np.unique(edges)
