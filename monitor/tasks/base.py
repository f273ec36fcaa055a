"""The `Task` interface: everything that differs between binary, multiclass, regression and ranking models.

A task is one file with a subclass of `Task`. It says how a prediction's output is decoded and stored, which statistics
the predictions and labels add to, and which metrics are computed. Other packages call the task or read its
properties. Only the settings and `init` branch on its name.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from monitor.aggregates.bins import Scale
from monitor.aggregates.cells import Cells
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.statistics import Stat
from monitor.aggregates.units import Probe, add_by_unit
from monitor.core.arrays import Array, Bools, Floats, Ints
from monitor.stats.design_effects import Proxy
from monitor.stats.intervals import Estimate, proportion
from monitor.stats.linearization import Cases, Linearization
from monitor.tasks.custom import FAMILY as CUSTOM_FAMILY
from monitor.tasks.custom import custom_metric
from monitor.tasks.definitions import CustomMetric, Definition
from monitor.tasks.metric import GroupedStats, Metric

NO_CLASS = -1
"""The class served by a model that has no classes."""
AGREEMENT_TOLERANCE = 0.05
"""Two versions' numbers agree if they differ by at most this share of the larger one."""

LabelEstimator = Callable[[Cells], Cells]
"""Turns the cells of unlabelled predictions into the cells that their labels are expected to give."""
SUM_TOLERANCE = 0.02
"""How far from 1 the probabilities may sum. It allows for rounding, but not for a list of only the top few classes."""

Adjustment = Callable[[Cells], Cells]
"""Corrects the stored cells of one range of time before metrics read them, as by giving their rows weights.

An adjustment gets every version, and all traffic with any segments. What it makes of all traffic must not depend on the
segments. It must be hashable, and equal to another adjustment that does the same, since fits are cached under it.
"""
ReferenceGroups = tuple[tuple[int, int], ...]
"""Pairs the code of each segment that has fairness ratios with that of its reference group, or 0 if that has none."""


class OutputReader(Protocol):
    """Reads the fields of a batch of prediction events. The decoder implements it, and a task chooses the fields."""

    def __len__(self) -> int: ...

    def numbers(self, name: str) -> Floats:
        """Reads a numeric field. It is NaN where it is missing."""

    def classes(self, name: str) -> Floats:
        """Reads a field that names a class, as the class's index. It is NaN where it is missing."""

    def probabilities(self) -> Floats:
        """Reads the probabilities, with a column per class. A missing probability is NaN."""

    def quantiles(self, levels: Sequence[int]) -> tuple[Floats, Ints]:
        """Reads the quantiles, with a column per level and NaN where one is missing.

        The second array has the length of each event's list, or 0. A list of another length than `levels` is not read.
        """

    def item_lists(self, name: str, depth: int) -> list[list[int] | None]:
        """Reads the hashes of the first `depth` items of each list."""

    def thresholds(self) -> Floats:
        """Returns the configured threshold of each event's version, or NaN if it has none."""

    def place(self, name: str) -> str:
        """Returns the field's path in the events, for a message."""

    def require(self, present: Bools, *names: str) -> None:
        """Rejects the events that are not `present`, with a message that they have none of the fields `names`."""

    def reject(self, row: int, reason: str, detail: str) -> None: ...


@dataclass(frozen=True)
class Outputs:
    """What a batch of predictions served, with a row each."""

    served: Array  # the class's index, or NO_CLASS
    output: Array  # the score, the probabilities, the predicted value, or the hashes of the items
    data_warnings: dict[str, Bools] = field(default_factory=dict)  # marks the accepted rows that had each oddity


class Meaning(NamedTuple):
    """Names the field that a model server's unnamed answer fills. `entry` is the field's index in that answer."""

    field: str
    entry: int | None = None


def sole_value(answer: object) -> tuple[object, int | None]:
    """Unwraps a list of one value: [0.7] gives (0.7, 0), and 0.7 gives (0.7, None)."""
    return (answer[0], 0) if isinstance(answer, list) and len(answer) == 1 else (answer, None)


class Grades(NamedTuple):
    """Relevance judgements. Judgement j gave `grade[j]` to `item[j]`, in the list of prediction `row[j]`."""

    row: Ints
    item: Array
    grade: Floats


NO_GRADES = Grades(np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0))


@dataclass(frozen=True)
class Task:
    """One model's task. The base class itself serves a model with no `task`, which has drift and business values."""

    classes: tuple[str, ...] = ()
    cutoffs: tuple[int, ...] = ()  # the values of k
    false_positive_rates: tuple[float, ...] = ()  # with `top_shares`, a binary model's operating points
    top_shares: tuple[float, ...] = ()
    scale: Scale = field(default_factory=Scale)
    levels: tuple[int, ...] = ()  # a forecast's quantiles in thousandths, in the configured order
    level_history: tuple[tuple[int, ...], ...] = ()  # all the `levels` so far; only the task of a `Codebook` has any
    value_names: tuple[str, ...] = ()  # the model's business values
    custom: tuple[CustomMetric, ...] = ()  # the model's `metrics`
    adjustments: tuple[Adjustment, ...] = ()  # only the task of a `ModelView` has any
    reference_groups: ReferenceGroups = ()  # only the task of a `ModelView` with `fairness` has any

    catalogue: ClassVar[Sequence[Metric]] = ()
    """The task's metrics. A name that ends in `_at_k` expands to one metric per cut-off."""
    key_families: ClassVar[tuple[str, ...]] = ()
    """The names of the featured metrics in `catalogue`, which are shown where there is no room for all metrics."""
    leading_families: ClassVar[tuple[str, ...]] = ()
    """Metrics that sum up a model's quality in one number, in order of preference. The first with a value is used."""
    class_metrics: ClassVar[tuple[str, ...]] = ()
    """The metrics that are also reported for each class."""

    answer_fields: ClassVar[tuple[str, ...]] = ("score",)
    """The fields of a prediction that may hold the model's answer, with the most telling first."""
    label_fields: ClassVar[tuple[str, ...]] = ()
    """The fields of an outcome that may hold its label. The first field may also be inline in the prediction."""
    has_graded_items: ClassVar[bool] = False
    """Whether a label is a set of grades for items. More grades, such as clicks, can then always follow."""
    has_positive_class: ClassVar[bool] = False
    """Whether the labels are yes or no. One class may be rare or slow, so arrivals are tracked by class."""
    has_numeric_labels: ClassVar[bool] = False
    """Whether the labels are numbers on the scale of the output, so that the report has histograms of the errors."""
    label_proxy: ClassVar[Proxy | None] = None
    """Shows how alike the labels of one unit are, for label drift."""
    output_kind: ClassVar[Literal["numeric", "categorical"]] = "numeric"
    """How the output is binned for prediction drift."""
    has_output_drift: ClassVar[bool] = True
    sampling_stratum_count: ClassVar[int] = 1
    """How many values `sampling_strata` can give."""

    @property
    def has_labels(self) -> bool:
        return bool(self.label_fields)

    @property
    def has_single_label(self) -> bool:
        """Whether a label is one class or number. Dummy predictors, label drift and a consensus need that."""
        return self.has_labels and not self.has_graded_items

    @classmethod
    def is_key_family(cls, family: str) -> bool:
        """Says whether a metric family is featured. For a model without a task, every business value is featured."""
        return family in (*cls.key_families, CUSTOM_FAMILY) or not cls.key_families

    @classmethod
    def is_key_metric(cls, name: str) -> bool:
        """Like `is_key_family`, for a reader that has only a metric's name, such as `ndcg_at_5` in a JSON report."""
        stem, _, cutoff = name.rpartition("_at_")
        return cls.is_key_family(f"{stem}_at_k" if stem and cutoff.isdecimal() else name)

    # Decoding and storing.

    def decode(self, reader: OutputReader) -> Outputs:
        """Reads what each prediction served, and rejects the predictions whose output is missing or invalid."""
        return Outputs(np.full(len(reader), NO_CLASS), reader.numbers("score")[:, None])

    def meaning_of(self, answer: object) -> Meaning | None:
        """Says which field a model server's unnamed answer is, or None if that is not clear."""
        value, index = sole_value(answer)
        return Meaning(self.answer_fields[0], index) if type(value) in (int, float) else None

    def output_dtype(self, max_cutoff: int) -> tuple[str, tuple[int]]:
        """Returns the type and shape of `output` in the join's records, which are part of the stored format."""
        return "<f8", (1,)

    @property
    def named_outputs(self) -> dict[str, Callable[[Array], Floats]]:
        """The numbers that the settings add to the output, such as `p10`, each with how to read it from outputs."""
        return {}

    @property
    def output_fields(self) -> list[str]:
        """The fields of a prediction that the settings add to the usual ones."""
        return []

    def drift_values(self, served: Array, output: Array) -> Array:
        """Returns the value that prediction drift compares, for each prediction.

        If `output_kind` is numeric, the value is a number. If it is categorical, the value is a class's index.
        """
        return output[:, 0]

    def sampling_strata(self, served: Array, output: Array) -> Array:
        """Returns each prediction's stratum. If rows are sampled, a rare stratum other than 0 keeps a larger share."""
        return np.zeros(len(served), np.int64)

    # Aggregating.

    def cases(self, served: Ints, output: Array, label: Floats, grades: Grades, cutoffs: Sequence[int]) -> Cases:
        """Joins predictions with their labels. `cutoffs` are the values of k from when the predictions were read."""
        return Cases(served, output, label)

    def add_predictions(self, builder: DeltaBuilder, served: Ints, output: Array) -> None:
        """Adds the predictions to the statistics that need no label."""
        builder.add(Stat.PREDICTIONS)
        add_by_unit(builder, Probe.PREDICTION)

    def add_labels(self, builder: DeltaBuilder, cases: Cases) -> None:
        """Adds predictions, all of which have a label, to the statistics behind the metrics."""
        builder.add(Stat.LABELLED)

    def add_labels_by_output(self, builder: DeltaBuilder, cases: Cases) -> None:
        """Adds the cells that are needed to weight these labels by score later, if `add_labels` has none."""

    def custom_strata(self, served: Array, output: Array) -> Ints:
        """Returns each prediction's stratum in a custom metric's cells, by which selective labels are corrected."""
        return np.zeros(len(served), np.int64)

    def add_unlabellable(self, builder: DeltaBuilder, served: Ints, output: Array) -> None:
        """Adds predictions that can never get a label."""
        builder.add(Stat.UNLABELLABLE)

    # Reading.

    def row_loss(self, cases: Cases) -> Floats:
        """Returns how wrong each labelled prediction was, so that the worst rows can be listed first."""
        raise TypeError(f"{type(self).__name__} has no labels")

    def adjusted(self, cells: Cells) -> Cells:
        """Applies the adjustments to the stored cells of a whole window.

        Call it once, after the window's parts are added up, and before its groups are filtered, pooled or renumbered.
        """
        for adjustment in self.adjustments:
            cells = adjustment(cells)
        return self.with_references(cells)

    def with_references(self, cells: Cells) -> Cells:
        """Copies to each segment of `reference_groups` the reference group's cells that its ratios need."""
        return cells

    def adjusted_stats(self, cells: Cells) -> GroupedStats:
        """Adjusts the stored cells of a whole window, and prepares them for computing metrics."""
        stats = self.stats_by_group(self.adjusted(cells))
        stats.stored = cells
        return stats

    def stats_by_group(self, cells: Cells) -> GroupedStats:
        """Prepares some cells for computing metrics, as they are."""
        return GroupedStats(cells)

    @property
    def built_in_metrics(self) -> list[Metric]:
        """The catalogue, with the metrics that this model's settings add to it."""
        return [*self.catalogue]

    @cached_property
    def metrics(self) -> list[Metric]:
        """The catalogue, adapted to this model's cut-offs and scale of scores.

        A metric that is not `reserved` is left out if a business value has the same name.
        """
        metrics = []
        for metric in self.built_in_metrics:
            if metric.needs_probabilities and not self.scale.is_probability:
                metric = replace(metric, estimate=_undefined)
            elif metric.needs_labels:
                metric = replace(metric, estimate=partial(_where_known, metric))
            if metric.name.endswith("_at_k"):
                metrics += [_at_cutoff(metric, k) for k in self.cutoffs]
            elif metric.reserved or metric.name not in self.value_names:
                metrics.append(replace(metric, family=metric.family or metric.name))
        custom = (custom_metric(each, self.has_positive_class) for each in self.custom)
        return metrics + [replace(metric, estimate=partial(_where_known, metric)) for metric in custom]

    @property
    def defined_metrics(self) -> list[Metric]:
        """The metrics that can have a value. If the scores are not probabilities, some metrics never have one."""
        return [metric for metric in self.metrics if metric.estimate is not _undefined]

    @property
    def label_free_metrics(self) -> set[str]:
        """The metrics that have a value before any label has come."""
        return {metric.name for metric in self.metrics if not metric.needs_labels}

    @cached_property
    def ratio_metrics(self) -> set[str]:
        """The metrics that compare a segment with its reference group. All traffic does not have them."""
        return {metric.name for metric in self.metrics if metric.compares_groups}

    @property
    def meanings(self) -> dict[str, Definition | str]:
        """What each metric measures, by its name, if the settings can change that."""
        built_in = {metric.name: metric.meaning for metric in self.metrics if metric.meaning}
        return {**built_in, **{metric.name: metric.definition for metric in self.custom}}

    @property
    def nominal_levels(self) -> dict[str, float]:
        """What each coverage of a forecast should be, by the metric's name."""
        return {metric.name: metric.nominal for metric in self.metrics if metric.nominal is not None}

    @property
    def watched_metrics(self) -> list[str]:
        """The metrics whose drops raise an alert, unless the user chooses others."""
        by_name = {metric.name: metric for metric in self.catalogue}
        return self._at_largest_cutoff([name for name in self.key_families if by_name[name].watched])

    @property
    def leading_metrics(self) -> list[str]:
        return self._at_largest_cutoff(self.leading_families)

    def _at_largest_cutoff(self, families: Sequence[str]) -> list[str]:
        return [f"{name[:-1]}{max(self.cutoffs)}" if name.endswith("_at_k") else name for name in families]

    def label_estimator(self, baseline: Cells) -> LabelEstimator:
        """Learns from a labelled baseline how to estimate the `estimable` metrics without labels."""
        raise TypeError(f"{type(self).__name__} has no estimable metric")

    # Shadow deployments, where several versions score the same id.

    def agreement(self, cases: Cases, a: Ints, b: Ints) -> Floats:
        """Returns how far the predictions at rows `a` agree with those at rows `b`: from 0 to 1, or NaN if unknown."""
        one, other = cases.output[a, 0], cases.output[b, 0]
        gap = np.abs(one - other)
        return np.where(np.isnan(gap), np.nan, gap <= AGREEMENT_TOLERANCE * np.maximum(np.abs(one), np.abs(other)))

    def consensus(self, cases: Cases, id_index: Ints, control: Ints, threshold: float) -> Cases:
        """Combines the predictions of each id into one, by averaging their outputs.

        `id_index` numbers the id of each row, and `control` has the row of the control's prediction for each id.
        `threshold` is the versions' mean threshold, which breaks a binary model's tied vote.
        """
        output = np.zeros((len(control), cases.output.shape[1]))
        np.add.at(output, id_index, cases.output)
        output /= np.bincount(id_index)[:, None]
        values = {code: value[control] for code, value in cases.values.items()}
        return Cases(cases.served[control], output, cases.label[control], values=values)


@lru_cache(maxsize=1024)
def with_adjustments(task: Task, adjustments: tuple[Adjustment, ...], reference_groups: ReferenceGroups = ()) -> Task:
    """Returns a task that reads cells through these adjustments. The result is shared, with its cached properties."""
    return replace(task, adjustments=adjustments, reference_groups=reference_groups)


def _undefined(stats: GroupedStats) -> Estimate:
    return proportion(np.zeros(len(stats)), np.zeros(len(stats)))


def _where_known(metric: Metric, stats: GroupedStats, **cutoff: int) -> Estimate:
    """Estimates a metric, which is undefined in the groups that lack labels that it needs."""
    estimate = metric.estimate(stats, **cutoff)
    return estimate.undefined_where(stats.caveats.against(metric.needs) > 0) if stats.caveats else estimate


def _at_cutoff(metric: Metric, k: int) -> Metric:
    linearization: Linearization | None = None
    if metric.linearization:
        linearization = replace(metric.linearization, per_row=partial(metric.linearization.per_row, k=k))
    name, estimate = f"{metric.name[:-1]}{k}", partial(metric.estimate, k=k)
    return replace(
        metric, name=name, estimate=estimate, linearization=linearization, family=metric.name, labels={"k": str(k)}
    )
