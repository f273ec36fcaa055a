"""Builds the Regression dashboard, which shows one version of a model that predicts a number."""

from grafana_foundation_sdk.builders import barchart, table, timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import history, quality, status, variables
from dashboards.history import with_history, without_history
from dashboards.layout import build_dashboard
from dashboards.panels import MEASURED, fixed_colour, time_series, with_line_at
from dashboards.promql import BASIS, MODEL, VERSION, WINDOW, max_by
from dashboards.tables import COUNT, PERCENT, Column, bar_chart, table_panel
from monitor.export.prometheus.series import PREFIX
from monitor.tasks.catalogue import TASKS
from monitor.tasks.metric import Metric
from monitor.tasks.quantile_metrics import overall_metrics

QUANTILE = "abs_error_"
OF_QUANTILES = ("pinball", "interval_(?:coverage|width)", "(?:pinball|coverage)_p[0-9_]+")
NO_HISTOGRAM = "Needs labels in this window: 500 if the daemon has over 50 models"
NO_QUANTILES = "The model has no `quantiles`, or no labels in this window"


def regression() -> Dashboard:
    selectors = [variables.models("regression"), variables.versions(), variables.windows(), variables.basis()]
    rmse, mae, bias, median = (quality.with_interval(_metric(name)) for name in ("rmse", "mae", "bias", "median_ape"))
    errors = _histogram(
        "Error histogram",
        "error",
        "Labelled predictions by their error, which is the prediction minus the label. A peak to the right of zero "
        "means that the model predicts too high. The two outer bars include all larger errors.",
    )
    relative = _histogram(
        "Relative error histogram",
        "relative_error",
        "Labelled predictions by absolute error as a fraction of the label: 0.1 is 10%. Zero labels are left out.",
    )
    # The levels only stand in for a model's own, which no name or query here depends on.
    pinball, coverage, width = (
        quality.with_interval(metric).no_value(NO_QUANTILES) for metric in overall_metrics((100, 900), ((100, 900),))
    )
    rows = {
        "Is anything wrong?": status.model_summary(),
        "Metrics": [[rmse, mae], [with_line_at(bias, 0), median]],
        "Errors": [[errors.height(10), relative], [_quantiles(), quality.every_metric(["regression"], OF_QUANTILES)]],
        "Segments": [[quality.worst_segments(_metric(name)) for name in ("rmse", "mae")]],
        "Forecasts with quantiles": [[coverage, _coverages()], [pinball, width]],
    }
    return build_dashboard("regression", "How far a regression model is off, and where.", selectors, rows)


def _metric(name: str) -> Metric:
    return quality.find_metric("regression", name)


def _histogram(title: str, subject: str, description: str) -> barchart.Panel:
    cases = Column(
        "Cases", max_by("bin, range", "distribution", BASIS, f'of="{subject}"'), COUNT | fixed_colour(MEASURED)
    )
    return bar_chart(title, description, "range", [cases], order="bin", empty=NO_HISTOGRAM)


def _coverages() -> table.Panel:
    selector = f'{{__name__=~"{PREFIX}(interval_coverage|coverage_p[0-9_]+)", {BASIS}}}'
    measured = f'max by (metric) (label_replace({selector}, "metric", "$1", "__name__", "{PREFIX}(.+)"))'
    nominal = Column("Nominal", max_by("metric", "nominal", MODEL))
    columns = [nominal, Column("Measured", measured), *quality.interval_columns("metric")]
    return table_panel(
        "Coverage against its nominal level",
        "The share of labels at or below each quantile, and between the lowest and the highest quantile. Low to High "
        "is the 95% confidence interval. The forecast is calibrated if each interval includes the nominal level.",
        {"metric": "Metric"},
        [Column(column.heading, f"{column.expr} and {measured}", PERCENT) for column in columns],
        empty=NO_QUANTILES,
        order=["Nominal"],
    )


def _quantiles() -> timeseries.Panel:
    names = [metric.name for metric in TASKS["regression"].catalogue if metric.name.startswith(QUANTILE)]
    scraped = {f"{name} {{{{basis}}}}": without_history(max_by("basis", name, WINDOW)) for name in names}
    panel = time_series(
        "Error quantiles",
        "Percentiles of the absolute error, in the unit of the label. For example, 90% of the errors are at or below "
        f"p90. If only the top line rises, a few cases have got much worse. {history.LINES} {history.FALLBACK}",
        scraped,
        unit="short",
        empty=quality.NO_LABELS,
        styles=quality.BY_VERSION,
    ).min(0)
    return with_history(panel, {"{{metric}} {{basis}}": history.values(VERSION, f'metric=~"{"|".join(names)}"')})
