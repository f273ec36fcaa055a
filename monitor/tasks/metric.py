"""What a metric is: a function from the aggregates of some groups to an estimate for each group.

`GroupedStats` holds those aggregates, and `Metric` describes one such function. The report, Prometheus, the checks, the
experiments and the manual all read a task's list of `Metric`s, so a new entry appears in all of them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.cells import Cells
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import Stat
from monitor.aggregates.tally import Tally
from monitor.aggregates.units import UNIT_SUMS, UnitTable
from monitor.core.arrays import Array, Floats, Ints, run_starts
from monitor.stats.confusion import Confusion
from monitor.stats.curves import Histogram
from monitor.stats.design_effects import Proxy, diluted
from monitor.stats.intervals import Estimate
from monitor.stats.linearization import Linearization
from monitor.stats.scores import Scores
from monitor.tasks.caveats import CAVEAT, Caveats, Needs

Better = Literal["higher", "lower"]
Unit = Literal["share", "number", "label"]
"""A share runs from 0 to 1, a number has no unit, and `label` means the unit of the label."""


@dataclass(frozen=True)
class Metric:
    """One metric. A drop can be detected only if its estimate has a variance."""

    name: str
    better: Better | None  # None if neither direction is good in itself
    unit: Unit
    help: str
    # Takes the task's GroupedStats, and also k if the name ends in `_at_k`. It takes the rows to be independent.
    estimate: Callable[..., Estimate]
    family: str = ""  # the Prometheus family, such as `ndcg_at_k` for `ndcg_at_5`
    labels: dict[str, str] = field(default_factory=dict)  # the Prometheus labels, such as k
    binomial: bool = False  # the metric is hits divided by n
    support: Callable[[Any], Tally] | None = None  # the rows that decide the precision, if not all: the rarer class's
    error_bound: Callable[[Any], Floats] | None = None  # the most by which binning can have moved the value
    linearization: Linearization | None = None  # an experiment can test only a metric that has one
    unbounded_mean: bool = False  # the metric is a mean with no upper bound, so an experiment may cap each row's value
    needs_probabilities: bool = False  # the metric is undefined if a binary model's scores are not probabilities
    needs_labels: bool = True  # False if the metric is computed from the predictions alone
    needs: Needs = field(default_factory=Needs)  # the metric is undefined where these labels cannot be had
    estimable: bool = False  # the metric can be estimated without labels, from calibrated probabilities
    watched: bool = True  # if it is among the task's featured metrics, a drop raises an alert by default
    label_power: int = 0  # an error grows with this power of the labels' size: 1 for RMSE, and 2 for MSE
    chance: float | None = None  # the score of a model that guesses, if that is the same for any mix of cases
    nominal: float | None = None  # the target, such as a coverage of 0.8. A move towards the target is not a drop
    traded_for: str = ""  # for a width, the name of its coverage. The drop check judges the two together
    meaning: str = ""  # the settings that say what the name measures. Experiments and alerts end if they change
    proxy: Proxy | None = None  # shows how much repeated units widen the metric's intervals and checks
    compares_groups: bool = False  # a fairness ratio: only a segment that has a reference group has this metric
    own_design_effects: Callable[[Any], Floats] | None = None  # by group, if it keeps its own counts by unit
    reserved: bool = True  # no business value may have this name. Set False on a new metric, as a value may have it
    is_amount: bool = False  # the metric is a mean of the user's numbers, which may have any size and either sign
    left_out: Callable[[Any], dict[str, Floats]] | None = None  # the rows that it could not use, by a `Figure`'s key

    @property
    def is_loss(self) -> bool:
        """Whether the metric is an error such as RMSE, which varies in proportion to its size."""
        return self.better == "lower" and not self.is_amount and not self.binomial


def with_proxies(metrics: Iterable[Metric], default: Proxy, **by_name: Proxy) -> tuple[Metric, ...]:
    """Gives each metric the proxy that has its name, or else the default one."""
    return tuple(replace(metric, proxy=by_name.get(metric.name, default)) for metric in metrics)


def signs(metrics: Sequence[Metric]) -> Floats:
    """Returns a column with 1 for each metric where higher is better, and -1 where lower is."""
    return np.array([[-1.0 if metric.better == "lower" else 1.0] for metric in metrics])


@dataclass(frozen=True)
class Predictor:
    """A dummy predictor, such as "always predict the mean", and what it would score on some labels."""

    name: str
    description: str  # completes the sentence "the model does not beat ..."
    metrics: dict[str, float]  # NaN is undefined
    skilled: bool = False  # the predictor is shown for comparison, and the model need not beat it


class GroupedStats:
    """Some cells, arranged for computing metrics. Each array has one entry per group.

    A group is one version in one segment, where segment 0 is all traffic. A task's subclass caches what several of its
    metrics share, and overrides the methods that apply to the task, such as `error_histograms` for regression.
    """

    def __init__(self, cells: Cells, classes: tuple[str, ...] = (), cutoffs: tuple[int, ...] = ()) -> None:
        self.cells = cells
        self.stored = cells
        """The cells before the task's adjustments. Drift is measured on these."""
        self.classes = classes
        self.cutoffs = cutoffs
        groups = keys.group_of(cells.keys)
        first = run_starts(groups)
        self.group_codes: Ints = groups[first]
        self.segments = keys.group_segment(self.group_codes)
        self.versions = keys.group_version(self.group_codes)
        self._group = np.cumsum(first) - 1
        self._statistic_codes = cells.statistic_codes.astype(np.uint8)
        self._histograms: dict[Statistic, GroupedHistogram] = {}
        self._unit_effects: dict[Proxy, tuple[Floats, Floats]] = {}
        self._widened: dict[bytes, Self] = {}
        self._design_effects: Floats | None = None  # by group; given only by `widened`

    def __len__(self) -> int:
        return len(self.versions)

    def histogram(self, statistic: Statistic) -> GroupedHistogram:
        if statistic not in self._histograms:
            at = np.flatnonzero(self._statistic_codes == statistic.code)
            cells = Cells(self.cells.keys[at], self.cells.sums.take(at, axis=1))
            if self._design_effects is not None:
                cells = cells.reweighted(np.ones(len(at)), self._design_effects[self._group[at]])
            cell, sums = cells.cell, cells.sums
            self._histograms[statistic] = GroupedHistogram.of_cells(len(self), self._group[at], cell, sums, statistic)
        return self._histograms[statistic]

    @cached_property
    def groups(self) -> dict[tuple[int, int], int]:
        """The index of each (version, segment) in the arrays."""
        return {key: at for at, key in enumerate(zip(self.versions.tolist(), self.segments.tolist(), strict=True))}

    @property
    def predictions(self) -> Floats:
        return self.histogram(Stat.PREDICTIONS).n

    @cached_property
    def labellable(self) -> Floats:
        """The number of predictions that can get a label."""
        if Stat.UNLABELLABLE.code not in self._statistic_codes:
            return self.predictions
        histogram = self.histogram(Stat.UNLABELLABLE)
        return self.predictions - histogram.total(histogram.count * (histogram["is_label"] == 0))

    @cached_property
    def caveats(self) -> Caveats | None:
        """The caveats that the adjustments wrote, or None if they wrote none."""
        return Caveats(self.histogram(CAVEAT), self.labelled_top) if CAVEAT.code in self._statistic_codes else None

    @property
    def labelled_top(self) -> Floats:
        """The share of the predictions that is known to score above every gap in the labels."""
        return np.zeros(len(self))

    @property
    def labelled_histogram(self) -> GroupedHistogram:
        """A histogram that counts each labelled prediction once."""
        return self.histogram(Stat.LABELLED)

    @property
    def labelled(self) -> Floats:
        return self.labelled_histogram.n

    @property
    def labelled_weight(self) -> Floats:
        """The summed weights of the labelled predictions."""
        return self.labelled_histogram.group_cases.weight

    def estimates(self, metrics: Mapping[str, "Metric"]) -> dict[str, Estimate]:
        return {name: self.estimate(metric) for name, metric in metrics.items()}

    def estimate(self, metric: "Metric") -> Estimate:
        """Estimates a metric to be shown. Its interval and its variance allow for repeated units."""
        plain = metric.estimate(self)
        if not (metric.proxy and self.has_units):
            return plain
        # An interval needs one effective row for a proportion, and otherwise two.
        most = (metric.support(self) if metric.support else plain.cases).effective / (1 if metric.binomial else 2)
        effects = self.design_effects(metric.proxy, plain.n)
        if metric.own_design_effects:
            effects = np.maximum(effects, metric.own_design_effects(self))
        effects = np.fmax(np.fmin(effects, most), 1)
        wide = self.widened(effects)
        if wide is self:
            return plain
        widened = metric.estimate(wide)
        if metric.compares_groups:  # Many rows of a few units are a small group too.
            plain = plain.undefined_where(np.isnan(widened.value))
        return plain.with_spread_of(widened, effects)

    @cached_property
    def has_units(self) -> bool:
        """Whether any prediction has a unit."""
        return bool((self._statistic_codes == UNIT_SUMS.code).any())

    def design_effects(self, proxy: Proxy, rows: Floats) -> Floats:
        """Returns each group's design effect, given its `rows` with or without a unit.

        Segments have no sums by unit. A segment gets the design effect of its version's rows that have a unit, and is
        taken to hold as many of those rows as it can.
        """
        if not self.has_units:
            return np.ones(len(self))
        if proxy not in self._unit_effects:
            residuals = proxy(self._unit_table)
            by_group = np.array([np.ones(len(self)), np.zeros(len(self))])
            by_group[:, self._unit_table.groups] = residuals.design_effect_or_bound(), residuals.rows
            effects, with_unit = by_group[:, self._unit_sources]
            self._unit_effects[proxy] = effects, with_unit
        return diluted(*self._unit_effects[proxy], rows)

    def widened(self, design_effects: Floats) -> Self:
        """Returns the same aggregates, with every variance of each group multiplied by its design effect."""
        if (design_effects == 1).all():
            return self
        if (key := design_effects.tobytes()) not in self._widened:
            wide = self._widened[key] = type(self)(self.cells, self.classes, self.cutoffs)
            wide._design_effects = design_effects
        return self._widened[key]

    @cached_property
    def _unit_table(self) -> UnitTable:
        return UnitTable(self.histogram(UNIT_SUMS))

    @cached_property
    def _unit_sources(self) -> Ints:
        """For each group, the group whose sums by unit it uses: its own, or else those of its version's traffic."""
        own, whole = np.arange(len(self)), np.minimum(self.group_codes.searchsorted(self.versions), len(self) - 1)
        return np.where(np.isin(own, self._unit_table.groups) | (self.group_codes[whole] != self.versions), own, whole)

    @property
    def confusion(self) -> Confusion | None:
        return None

    def label_distribution(self) -> tuple[GroupedHistogram, Array]:
        """Returns a histogram of the labels, and each cell's label.

        For a classifier, the label is a class's index. For a regression, it is the mean of the cell's labels.
        """
        raise TypeError(f"{type(self).__name__} has no single label")

    def label_size(self) -> Estimate:
        """Estimates the mean absolute label, which tells more volume from a worse model."""
        raise TypeError(f"{type(self).__name__} has no numeric label")

    def score_histogram(self, group: int) -> Scores | None:
        """Returns one group's labelled scores, for curves and thresholds, if it has any."""
        return None

    def error_histograms(self, group: int) -> dict[str, Histogram]:
        """Returns histograms of one group's errors, under their keys in the report."""
        return {}

    def class_estimates(self, group: int) -> dict[str, tuple[Estimate, Floats | None]]:
        """Returns each of the task's `class_metrics` with an entry per class, and its error bound if it has one."""
        return {}

    def dummy_predictors(self, group: int) -> list[Predictor]:
        """Returns what predictors that ignore their input would score on one group, which must have labels."""
        return []
