"""Builds the Classification dashboard, which shows one version of a binary or multiclass model."""

from grafana_foundation_sdk.builders import barchart, table, timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import fairness, history, quality, status, variables
from dashboards.layout import PanelLine, build_dashboard
from dashboards.panels import EARLY, MEASURED, fixed_colour, time_series
from dashboards.promql import BASIS, VERSION, WINDOW, max_by
from dashboards.tables import COUNT, DECIMAL, PERCENT, Column, bar_chart, curve_panel, matrix_panel, table_panel
from monitor.report.summaries import MAX_SMALL_MATRIX_CLASSES, TABLE_RATES
from monitor.tasks.metric import Metric
from monitor.tasks.operating_points import FAMILIES

NO_SCORES = "Needs a binary model with scores, and labels in this window: 500 if the daemon has over 50 models"
NO_CLASSES = "Needs a multiclass model, and labels in this window"
OUTCOMES = {"tp": "True positives", "fp": "False positives", "fn": "False negatives", "tn": "True negatives"}
_PLAIN = {"unit": "none"}


def classification() -> Dashboard:
    selectors = [variables.models("binary", "multiclass"), variables.versions(), variables.windows(), variables.basis()]
    graphs = [("auc", "accuracy", "log_loss"), ("precision", "recall", "f1")]
    rows = {
        "Is anything wrong?": status.model_summary(),
        "Metrics": [[quality.with_interval(_metric(name)) for name in line] for line in graphs],
        "The window in figures": [
            [_confusion(), quality.every_metric(["binary", "multiclass"], FAMILIES)],
            [quality.worst_segments(_metric(name)) for name in ("auc", "accuracy")],
        ],
        "Operating points: for binary models that set them": [[_operating_point(family) for family in FAMILIES]],
        "Curves and thresholds: for binary models with scores": [_curves(), [_thresholds()], [_scores()]],
        "Fairness: for binary models that set it": [[fairness.selection_ratios(), fairness.ratios()]],
        "Classes: for multiclass models": [[_classes(), _mistakes()]],
    }
    return build_dashboard("classification", "How well a classifier does, and where it errs.", selectors, rows)


def _metric(name: str) -> Metric:
    return quality.find_metric("binary", name)


def _operating_point(family: str) -> timeseries.Panel:
    """Graphs one version's metrics of a family, such as recall at each configured false-positive rate."""
    label, named = family.rpartition("_")[2], f'metric=~"{family}_.+"'
    scraped = f'label_replace({max_by(f"{label}, basis", family, WINDOW)}, "metric", "{family}_$1", "{label}", "(.+)")'
    legend = "{{metric}} {{basis}}"
    panel = time_series(
        family.replace("_", " ").capitalize().replace("fpr", "FPR"),
        f"{FAMILIES[family]}. {history.LINES} {history.FALLBACK}",
        {legend: history.without_history(scraped)},
        unit="percentunit",
        empty=f"Needs `{label}` under `operating_points`, and labels in this time range",
        styles=quality.BY_VERSION,
    )
    return history.with_history(panel, {legend: history.values(VERSION, named)})


def _confusion() -> table.Panel:
    return matrix_panel(
        "Confusion matrix",
        "Labelled predictions in the window. Rows are the actual class, and columns the predicted class. The "
        "diagonal has the right predictions, and all other cells are mistakes.",
        max_by("actual, predicted", "confusion", BASIS),
        rows="actual",
        columns="predicted",
        empty=f"No labels in this window, or more than {MAX_SMALL_MATRIX_CLASSES} classes: see Commonest mistakes",
    )


def _curves() -> PanelLine:
    def on_curve(heading: str) -> Column:
        return Column(heading, max_by("point", f"curve_{heading.lower().replace(' ', '_')}", BASIS), _PLAIN)

    def per_score_bin(heading: str, name: str, style: dict = _PLAIN) -> Column:
        return Column(heading, max_by("start", f"calibration_{name}", BASIS), style)

    return [
        curve_panel(
            "ROC curve",
            "Each point is a threshold. The closer the curve is to the top left corner, the better. The diagonal is "
            "chance.",
            "point",
            on_curve("False positive rate"),
            on_curve("Recall"),
            diagonal="Chance",
            extra=on_curve("Threshold"),
            empty=NO_SCORES,
        ),
        curve_panel(
            "Precision-recall curve",
            "Each point is a threshold. The curve shows how much precision you lose by finding more positives. Top "
            "right is best.",
            "point",
            on_curve("Recall"),
            on_curve("Precision"),
            diagonal=None,
            extra=on_curve("Threshold"),
            empty=NO_SCORES,
        ),
        curve_panel(
            "Calibration curve",
            "Each point is a tenth of the score's range. Points below the diagonal mean that the scores are too "
            "high, and points above it that they are too low. A point with few cases is noisy: its tooltip has the "
            "count.",
            "start",
            per_score_bin("Mean score", "mean_score"),
            per_score_bin("Positive rate", "positive_rate"),
            diagonal="Calibrated",
            extra=per_score_bin("Cases", "cases", COUNT),
            empty=NO_SCORES,
        ),
    ]


def _thresholds() -> table.Panel:
    counts = [
        Column(heading, max_by("threshold", "threshold_cases", BASIS, f'outcome="{name}"'), COUNT)
        for name, heading in OUTCOMES.items()
    ]
    rates = [
        Column(
            quality.metric_title(metric),
            max_by("threshold", f"threshold_{metric.name}", BASIS),
            quality.metric_style(metric),
        )
        for metric in map(_metric, TABLE_RATES)
    ]
    return table_panel(
        "Thresholds",
        "The window's results at each threshold. A score at or above the threshold counts as positive. A dash means "
        "undefined, such as precision when nothing is predicted positive.",
        {"threshold": "Threshold"},
        [*counts, *rates],
        empty=NO_SCORES,
    ).height(12)


def _scores() -> barchart.Panel:
    columns = [
        Column(
            name.capitalize(),
            max_by("bin, range", "distribution", BASIS, f'of="score_of_{name}"'),
            COUNT | fixed_colour(colour),
        )
        for name, colour in {"negatives": MEASURED, "positives": EARLY}.items()
    ]
    text = "Labelled predictions by score. The less the two classes overlap, the better a threshold can separate them."
    return bar_chart("Scores by class", text, "range", columns, order="bin", empty=NO_SCORES)


def _classes() -> table.Panel:
    styles = {"precision": PERCENT, "recall": PERCENT, "f1": DECIMAL, "auc": DECIMAL}
    rates = [
        Column(quality.metric_title(_metric(name)), max_by("class", f"class_{name}", BASIS), style)
        for name, style in styles.items()
    ]
    return table_panel(
        "Classes",
        "Each class against all others, with the lowest F1 first. Labelled is the number of labels of that class.",
        {"class": "Class"},
        [Column("Labelled", max_by("class", "class_labelled", BASIS), COUNT), *rates],
        order=["F1", "Class"],
        empty=NO_CLASSES,
    )


def _mistakes() -> table.Panel:
    return table_panel(
        "Commonest mistakes",
        "The pairs of classes that are confused most often in the window.",
        {"actual": "Actual", "predicted": "Predicted"},
        [Column("Cases", max_by("actual, predicted", "most_confused", BASIS), COUNT)],
        order=["-Cases", "Actual", "Predicted"],
        empty="Needs a multiclass model that has made a mistake in this window",
    )
