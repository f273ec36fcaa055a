"""Reads the bin counts of features, outputs and labels from cells.

A *field* is one binned distribution: a feature, the model's output, the class served or the label.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.aggregates.keys import ALL_VERSIONS
from monitor.aggregates.statistics import Stat, feature_weights
from monitor.core.arrays import Floats, Ints, divide, run_starts
from monitor.join.features import FIRST_BIN, Feature, fold_tails
from monitor.tasks.base import Task
from monitor.tasks.binary import PREDICTIONS


@dataclass(frozen=True)
class BinCounts:
    """The counts of some fields' bins. Each array has an entry for each occupied bin of each group."""

    segments: Ints
    versions: Ints
    fields: Ints
    bins: Ints
    counts: Floats

    @classmethod
    def stacked(cls, parts: Sequence["BinCounts"]) -> "BinCounts":
        """Puts several counts of all traffic into one. The number of each part takes the place of the segment."""
        numbers = np.repeat(np.arange(len(parts)), [len(part.counts) for part in parts])
        versions, fields, bins, counts = (
            np.concatenate([np.empty(0, np.int64), *(getattr(part, name) for part in parts)])
            for name in ("versions", "fields", "bins", "counts")
        )
        return cls(numbers, versions, fields, bins, counts)

    def of_version(self, version: int) -> "BinCounts":
        """Returns the entries of one version, or all entries for ALL_VERSIONS. It does not scan the other versions."""
        if version == ALL_VERSIONS:
            return self
        order, versions = self._by_version
        low, high = versions.searchsorted((version, version + 1))
        if high - low == len(order):
            return self
        at = order[low:high]
        return BinCounts(self.segments[at], self.versions[at], self.fields[at], self.bins[at], self.counts[at])

    @cached_property
    def _by_version(self) -> tuple[Ints, Ints]:
        order = self.versions.argsort(kind="stable")
        return order, self.versions[order]

    def folded(self, fields: Sequence[Feature]) -> "BinCounts":
        """Moves the counts of the tail bins to the outer ranges. A bin may then have several entries."""
        return replace(self, bins=fold_tails(fields, self.fields, self.bins))


def binning_of(fields: Sequence[Feature]) -> list[tuple[str, list[float] | None]]:
    """Returns all that counting and folding read of some fields, for the key of a stored fit."""
    return [(field.kind, field.edges) for field in fields]


def count_features(cells: Cells) -> BinCounts:
    """Counts the bins of the features. A field's number is the feature's code, and field 0 is the model's output.

    Where rows have weights, the counts are in proportion to the weights, and sum to the effective size (Kish, 1965).
    """
    cells = cells.select(Stat.FEATURE)
    segments, versions, feature = cells.segments, cells.versions, cells.read(Stat.FEATURE, "feature")
    weights, squares = feature_weights(cells)
    if (weights != squares).any():
        histogram = np.cumsum(run_starts(segments, versions, feature)) - 1
        weights = weights * divide(np.bincount(histogram, weights), np.bincount(histogram, squares))[histogram]
    return BinCounts(segments, versions, feature, cells.read(Stat.FEATURE, "bin"), weights)


def count_features_and_served(cells: Cells, served_field: int) -> BinCounts:
    """Counts the features, and also the classes that a binary model served, as the field `served_field`."""
    features, cells = count_features(cells), cells.select(PREDICTIONS)
    scale, size = divide(cells.cases.weight, cells.cases.squares), len(cells)
    with_class, positive = (cells.read(PREDICTIONS, name) * scale for name in ("with_class", "positive"))
    return BinCounts(
        np.concatenate([features.segments, cells.segments, cells.segments]),
        np.concatenate([features.versions, cells.versions, cells.versions]),
        np.concatenate([features.fields, np.full(2 * size, served_field)]),
        np.concatenate([features.bins, np.full(size, FIRST_BIN), np.full(size, FIRST_BIN + 1)]),
        np.concatenate([features.counts, np.maximum(with_class - positive, 0), positive]),
    )


def count_labels(cells: Cells, task: Task, binning: Feature) -> BinCounts:
    """Counts the labels as a single field, in the bins of `binning`."""
    stats = task.stats_by_group(cells)
    histogram, labels = stats.label_distribution()
    bins = binning.bins_of_numbers(labels).astype(np.int64) if binning.kind == "numeric" else labels + FIRST_BIN
    groups, cases = histogram.group, histogram.group_cases
    counts = histogram.weight * divide(cases.weight, cases.squares)[groups]
    return BinCounts(stats.segments[groups], stats.versions[groups], np.zeros_like(bins), bins, counts)


def unseen_share(now: Floats, past: Floats) -> tuple[Floats, Floats]:
    """Returns the share of a categorical feature's values that its past never had, and the cases behind that share.

    Along the last axis are the count of OTHER_BIN, and then the counts of the categories that have bins.

    Once the bins are full, OTHER_BIN holds rare old values as well as new ones. The share is then inferred from how far
    the known categories have shrunk. If they had 25% of the cases and now have 5%, about 80% of the values are unseen.
    """
    cases, is_known = now.sum(axis=-1), past[..., 1:] > 0
    known, in_new_bins = (now[..., 1:] * is_known).sum(axis=-1), (now[..., 1:] * ~is_known).sum(axis=-1)
    # A category got its bin because it occurred, so its first case says nothing about how common it is.
    expected = cases * np.maximum(past[..., 1:] - 1, 0).sum(axis=-1) / np.maximum(past.sum(axis=-1), 1)
    # The count of known values is raised by two standard errors, so that sampling alone leaves a share of 0.
    inferred = np.maximum(1 - (np.sqrt(known) + 1) ** 2 / np.maximum(expected, 1), in_new_bins / np.maximum(cases, 1))
    has_overflowed = past[..., 0] > 0
    counted = (cases - known) / np.maximum(cases, 1)
    return np.where(has_overflowed, inferred, counted), np.where(has_overflowed, expected, cases)
