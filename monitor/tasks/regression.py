"""The regression task: the prediction and the label are numbers, and the error is the prediction minus the label.

Errors are summed in bins that are at most 1% wide. Means such as RMSE are therefore exact, and quantiles are within 1%.
A model that forecasts `quantiles` has the metrics of quantile_metrics.py too.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from monitor.aggregates.bins import magnitude_bin, relative_error, signed_bin, unsigned
from monitor.aggregates.cells import Cells
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import TASK_LOSS, add_losses
from monitor.aggregates.units import Probe, add_by_unit
from monitor.core.arrays import Array, Floats, Ints, group_sum, ratio
from monitor.stats import curves, intervals
from monitor.stats.curves import Histogram
from monitor.stats.design_effects import Mean, Proxy, Share
from monitor.stats.intervals import Estimate, mean_of, positive, quantile, weighted_proportion, widened
from monitor.stats.linearization import Cases, indicator, mean, root_of_mean
from monitor.stats.moments import LABEL_REMAINDER, LABEL_STEPS, LabelMoments, add_label_moments
from monitor.tasks import dummy_predictors
from monitor.tasks.base import NO_CLASS, Meaning, OutputReader, Outputs, Task
from monitor.tasks.metric import GroupedStats, Metric, Predictor, with_proxies
from monitor.tasks.quantile_metrics import add_quantile_labels, add_widths, level_metrics, overall_metrics
from monitor.tasks.quantiles import MEDIAN, LevelSets, Quantiles, as_output, decode_forecasts, level_sets, quantile_name

ERROR = Statistic(code=9, bits={"bin": 16}, columns=("value", "squared"))
"""The errors, by signed bin."""
RELATIVE_ERROR = Statistic(code=10, bits={"bin": 16}, columns=("value",))
"""|error / label| by magnitude bin, for the labels other than zero."""
SIGNED, ABSOLUTE, SQUARED, RELATIVE = range(Probe.FIRST_OF_TASK, Probe.FIRST_OF_TASK + 4)
"""The probes of the errors. The strata of RELATIVE end at 10% and at 20%. Probe.LABEL has the label's bin."""

_ROUND_DOWN = 1 - 1e-12
"""In floating point, 1.1 against a label of 1.0 is just over 10% off. This factor keeps it within 10%."""


class RegressionStats(GroupedStats):
    @property
    def labelled_histogram(self) -> GroupedHistogram:
        return self.errors

    @property
    def errors(self) -> GroupedHistogram:
        return self.histogram(ERROR)

    @cached_property
    def absolute_errors(self) -> GroupedHistogram:
        errors = self.errors
        absolute = errors.with_columns(value=np.abs(errors["value"]), squared=errors["squared"])
        return absolute.rebinned(unsigned(errors.cell))

    @property
    def relative_errors(self) -> GroupedHistogram:
        return self.histogram(RELATIVE_ERROR)

    @cached_property
    def labels(self) -> LabelMoments:
        return LabelMoments(self.histogram(LABEL_STEPS), self.histogram(LABEL_REMAINDER))

    @cached_property
    def mse(self) -> Estimate:
        errors, absolute = self.errors, self.absolute_errors
        return intervals.positive_mean(mean_of(errors, errors["squared"]), absolute, absolute["squared"])

    def label_distribution(self) -> tuple[GroupedHistogram, Array]:
        return self.labels.histogram, self.labels.cell_means

    def label_size(self) -> Estimate:
        by_label = self.labels.histogram
        size = ratio(by_label.total(by_label.weight * np.abs(self.labels.cell_means)), by_label.group_cases.weight)
        return Estimate(size, size, size, by_label.group_cases, np.zeros(len(size)))

    def error_histograms(self, group: int) -> dict[str, Histogram]:
        histograms = {}
        if self.labelled_weight[group]:
            histograms["error"] = curves.signed_histogram(self.errors.for_group(group))
            histograms["absolute_error"] = curves.magnitude_histogram(self.absolute_errors.for_group(group))
        if self.relative_errors.group_cases.weight[group]:
            histograms["relative_error"] = curves.magnitude_histogram(self.relative_errors.for_group(group))
        return histograms

    def dummy_predictors(self, group: int) -> list[Predictor]:
        return dummy_predictors.for_regression(self.labels, group)


def _rmse(stats: RegressionStats) -> Estimate:
    mse = stats.mse
    variance = ratio(mse.variance, 4 * mse.value)
    return Estimate.deferred(np.sqrt(mse.value), mse.cases, variance, lambda: (np.sqrt(mse.low), np.sqrt(mse.high)))


def _mae(stats: RegressionStats) -> Estimate:
    errors, absolute = stats.errors, stats.absolute_errors
    moments = mean_of(errors, np.abs(errors["value"]), errors["squared"])
    return intervals.positive_mean(moments, absolute, absolute["value"])


def _mape(stats: RegressionStats) -> Estimate:
    relative = stats.relative_errors
    return intervals.positive_mean(mean_of(relative, relative["value"]), relative, relative["value"])


def _wape(stats: RegressionStats) -> Estimate:
    """Estimates Σ|error| / Σ|label|. The interval is the delta method's, with room for one more very large error."""
    absolute, labels, by_label = stats.absolute_errors, stats.labels, stats.labels.histogram
    size = np.abs(labels.cell_means)
    errors, total = absolute.total(absolute["value"]), by_label.total(by_label.weight * size)
    value, cases = ratio(errors, total), absolute.group_cases
    # The variance needs Σ|error|·|label|, but the cells by label hold only Σ error². So the known Σ|error| is shared
    # among those cells, in proportion to each cell's weight times its root mean squared error.
    shares, typical = np.sqrt(np.maximum(by_label["squared_error"], 0) * by_label.weight), by_label.cases.typical_weight
    products = errors * np.nan_to_num(ratio(by_label.total(typical * shares * size), by_label.total(shares)))
    squared_errors = by_label.total(typical * by_label["squared_error"])
    residuals = squared_errors - 2 * value * products + value**2 * by_label.total(by_label.cases.squares * size**2)
    variance = ratio(np.maximum(residuals, 0), total**2)
    extra = ratio(cases.typical_weight * intervals.next_record(absolute, absolute["value"]), total)
    plain = positive(value, variance, cases)
    return widened(plain, plain, positive(value + extra, variance + extra**2, cases.effective + 1))


def _bias(stats: RegressionStats) -> Estimate:
    errors = stats.errors
    return intervals.signed_mean(mean_of(errors, errors["value"], errors["squared"]), errors)


def _r2(stats: RegressionStats) -> Estimate:
    """Estimates 1 - SSE / SST. The interval is the delta method's, on the logarithm of that ratio.

    To allow for heavy tails, the low end allows for one more very large error, and the high end for a distant label.
    """
    errors, absolute, labels, by_label = stats.errors, stats.absolute_errors, stats.labels, stats.labels.histogram
    total = by_label.total(labels.squares)
    unexplained = ratio(errors.total(errors["squared"]), total)
    cases, typical = errors.group_cases, by_label.cases.typical_weight
    fourths = errors.total(errors.cases.typical_weight * errors.per_weight(errors["squared"] ** 2))
    share = ratio(labels.squares, total[by_label.group])
    cross = ratio(by_label.total(typical * by_label.per_weight(by_label["squared_error"] * share)), total)
    of_labels = by_label.total(typical * by_label.per_weight(share**2))
    variance = np.maximum(ratio(fourths, total**2) - 2 * unexplained * cross + unexplained**2 * of_labels, 0)
    # The extra error and the extra label are both in units of SST.
    error = ratio(cases.typical_weight * intervals.next_record(absolute, absolute["squared"]), total)
    distance = ratio(cases.typical_weight * labels.next_record, total)
    diluted = unexplained / (1 + distance)
    sse_ratio = widened(
        positive(unexplained, variance, cases),
        positive(diluted, (variance + (diluted * distance) ** 2) / (1 + distance) ** 2, cases.effective + 1),
        positive(unexplained + error, variance + error**2, cases.effective + 1),
    )
    return Estimate(1 - sse_ratio.value, 1 - sse_ratio.high, 1 - sse_ratio.low, cases, sse_ratio.variance)


def _error_quantile(q: float) -> Callable[[RegressionStats], Estimate]:
    return lambda stats: quantile(stats.absolute_errors, q)


def _share_within(stats: RegressionStats, limit: float) -> Estimate:
    relative = stats.relative_errors
    return weighted_proportion(relative.cases_where(relative.cell <= magnitude_bin(limit)), relative.group_cases)


def _quantile_at(level: int, output: Array) -> Floats:
    return Quantiles.from_output(output).at(level)


def _row_error(cases: Cases) -> Floats:
    error: Floats = cases.output[:, 0] - cases.label
    return error


def _row_relative_error(cases: Cases) -> Floats:
    return relative_error(_row_error(cases), np.where(cases.label == 0, np.nan, cases.label))


def _row_within(cases: Cases, limit: float) -> Floats:
    relative = _row_relative_error(cases)
    return indicator(relative * _ROUND_DOWN <= limit, ~np.isnan(relative))


# fmt: off
_METRICS = (
    Metric("mse", "lower", "number", "Mean squared error", lambda stats: stats.mse,
           linearization=mean(lambda cases: _row_error(cases) ** 2), unbounded_mean=True, label_power=2),
    Metric("rmse", "lower", "label", "Root of the mean squared error", _rmse,
           linearization=root_of_mean(lambda cases: _row_error(cases) ** 2), label_power=1),
    Metric("mae", "lower", "label", "Mean absolute error", _mae,
           linearization=mean(lambda cases: np.abs(_row_error(cases))), unbounded_mean=True, label_power=1),
    Metric("bias", None, "label", "Mean of prediction minus label", _bias, watched=False),
    Metric("r2", "higher", "number", "Share of the variance of the labels that the predictions explain", _r2,
           watched=False),
    Metric("mape", "lower", "number", "Mean absolute error relative to the label. Labels of zero are left out",
           _mape, linearization=mean(_row_relative_error), unbounded_mean=True),
    Metric("wape", "lower", "number", "Sum of the absolute errors as a fraction of the sum of the absolute labels",
           _wape, reserved=False),
    Metric("median_ape", "lower", "number",
           "Median absolute error relative to the label. Labels of zero are left out",
           lambda stats: quantile(stats.relative_errors, 0.5)),
    *(Metric(f"abs_error_p{p}", "lower", "label", f"The absolute error that {p}% of predictions stay within",
             _error_quantile(p / 100), label_power=1)
      for p in (50, 90, 99)),
    *(Metric(f"within_{p}pct", "higher", "share", f"Share of predictions within {p}% of a nonzero label",
             partial(_share_within, limit=p / 100), linearization=mean(partial(_row_within, limit=p / 100)))
      for p in (10, 20)),
)
# fmt: on

_PROXIES: dict[str, Proxy] = {
    **dict.fromkeys(("mse", "rmse", "r2", "abs_error_p99"), Mean(SQUARED, is_relative=True)),
    "within_10pct": Share((0,), probe=RELATIVE),
    "within_20pct": Share((0, 1), probe=RELATIVE),
    "mape": Mean(RELATIVE, is_relative=True),
    "bias": Mean(SIGNED),
}


class Regression(Task):
    answer_fields = ("prediction",)
    catalogue = with_proxies(_METRICS, Mean(ABSOLUTE, is_relative=True), **_PROXIES)
    label_proxy = Mean(Probe.LABEL)
    key_families = ("rmse", "mae", "bias", "r2", "pinball", "interval_coverage", "interval_width")
    label_fields = ("label",)
    has_numeric_labels = True

    @cached_property
    def _level_sets(self) -> LevelSets:
        return level_sets([*self.level_history, self.levels])

    def meaning_of(self, answer: object) -> Meaning | None:
        """A number is the prediction, and a list as long as the setting `quantiles` is the quantiles."""
        if self.levels and isinstance(answer, list) and len(answer) == len(self.levels):
            return Meaning("quantiles")
        return super().meaning_of(answer)

    def decode(self, reader: OutputReader) -> Outputs:
        if self.levels:
            return decode_forecasts(reader, self.levels)
        value = reader.numbers("prediction")
        reader.require(~np.isnan(value), "prediction")
        return Outputs(np.full(len(reader), NO_CLASS), value[:, None])

    def output_dtype(self, max_cutoff: int) -> tuple[str, tuple[int]]:
        return "<f8", (1 + 2 * len(self.levels),)

    @property
    def named_outputs(self) -> dict[str, Callable[[Array], Floats]]:
        return {quantile_name(level): partial(_quantile_at, level) for level in sorted(self.levels)}

    @property
    def output_fields(self) -> list[str]:
        return ["quantiles", *self.named_outputs] if self.levels else []

    def add_predictions(self, builder: DeltaBuilder, served: Ints, output: Array) -> None:
        super().add_predictions(builder, served, output)
        if output.shape[1] > 1:
            add_widths(builder, output, self._level_sets)

    def add_labels(self, builder: DeltaBuilder, cases: Cases) -> None:
        # The output decides, and not the settings, since a correction must take out what its prediction once added.
        if cases.output.shape[1] > 1:
            add_quantile_labels(builder, cases, self._level_sets)
        error, label = _row_error(cases), cases.label
        error_bin = signed_bin(error)
        builder.add(ERROR, bin=error_bin, value=error, squared=error**2)
        add_losses(builder, TASK_LOSS, np.abs(error))
        nonzero = label != 0
        relative = relative_error(error[nonzero], label[nonzero])
        builder.subset(nonzero).add(RELATIVE_ERROR, bin=magnitude_bin(relative * _ROUND_DOWN), value=relative)
        add_label_moments(builder, label, error, error_bin)
        if builder.units is not None:
            add_by_unit(builder, Probe.LABEL, signed_bin(label))
            for probe, y in {SIGNED: error, ABSOLUTE: np.abs(error), SQUARED: error**2}.items():
                add_by_unit(builder, probe, y, is_bounded=False)
            band = np.searchsorted([0.1, 0.2], relative * _ROUND_DOWN)
            add_by_unit(builder.subset(nonzero), RELATIVE, relative, stratum=band, is_bounded=False)

    def row_loss(self, cases: Cases) -> Floats:
        return np.abs(_row_error(cases))

    def stats_by_group(self, cells: Cells) -> RegressionStats:
        return RegressionStats(cells)

    @property
    def built_in_metrics(self) -> list[Metric]:
        if not self.levels:
            return [*self.catalogue]
        return [*overall_metrics(self.levels, self._level_sets), *self.catalogue, *level_metrics(self.levels)]

    @property
    def watched_metrics(self) -> list[str]:
        """A forecast also has its pinball loss watched, and its interval or else the coverage of its only quantile."""
        names = ["pinball"] if self.levels else []
        if len(self.levels) > 1:
            names += ["interval_coverage", "interval_width"]
        else:
            names += [f"coverage_{quantile_name(level)}" for level in self.levels if level != MEDIAN]
        return [*(name for name in names if name not in self.value_names), "rmse", "mae"]

    @property
    def leading_metrics(self) -> list[str]:
        return ["pinball", "rmse"] if "pinball" in self.watched_metrics else ["rmse"]

    def consensus(self, cases: Cases, id_index: Ints, control: Ints, threshold: float) -> Cases:
        """Averages the quantiles level by level. The consensus lacks a level that any version lacks."""
        points = super().consensus(replace(cases, output=cases.output[:, :1]), id_index, control, threshold)
        if not self.levels:
            return points
        quantiles = Quantiles.from_output(cases.output)
        sums = np.column_stack([group_sum(id_index, quantiles.at(level), len(control)) for level in self.levels])
        means = sums / np.bincount(id_index)[:, None]
        return replace(points, output=as_output(points.output[:, 0], self.levels, means))
