"""The Classification dashboard: one version of a binary or multiclass model."""

from grafana_foundation_sdk.builders import barchart, table
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import quality, status, variables
from dashboards.layout import Line, board
from dashboards.panels import EARLY, MEASURED, coloured
from dashboards.promql import BASIS, by
from dashboards.tables import COUNT, FIGURE, PERCENT, Column, bars, curve, listing, matrix
from monitor.report.details import TABLE_RATES
from monitor.report.summaries import FEW_CLASSES
from monitor.tasks.catalogue import Metric

NO_SCORES = "Needs a binary model with scores, and labels in this window"
NO_CLASSES = "Needs a multiclass model, and labels in this window"
OUTCOMES = {"tp": "True positives", "fp": "False positives", "fn": "False negatives", "tn": "True negatives"}
_PLAIN = {"unit": "none"}


def classification() -> Dashboard:
    selectors = [variables.models("binary", "multiclass"), variables.versions(), variables.windows(), variables.basis()]
    graphs = [("auc", "accuracy", "log_loss"), ("precision", "recall", "f1")]
    rows = {
        "Is anything wrong?": status.of_one_model(),
        "Metrics": [[quality.with_interval(_metric(name)) for name in line] for line in graphs],
        "The window in figures": [
            [_confusion(), quality.every_metric(["binary", "multiclass"])],
            [quality.worst_segments(_metric(name)) for name in ("auc", "accuracy")],
        ],
        "Curves and thresholds: for binary models with scores": [_curves(), [_thresholds()], [_scores()]],
        "Classes: for multiclass models": [[_classes(), _mistakes()]],
    }
    return board("classification", "How well a classifier does, and where it errs.", selectors, rows)


def _metric(name: str) -> Metric:
    return quality.metric_of("binary", name)


def _confusion() -> table.Panel:
    return matrix(
        "Confusion matrix",
        "Labelled predictions in the window. Rows are the actual class and columns the predicted one, so the "
        "diagonal is right and the rest are mistakes.",
        by("actual, predicted", "confusion", BASIS),
        rows="actual",
        columns="predicted",
        empty=f"No labels in this window, or more than {FEW_CLASSES} classes: see Commonest mistakes",
    )


def _curves() -> Line:
    def on_curve(heading: str) -> Column:
        return Column(heading, by("point", f"curve_{heading.lower().replace(' ', '_')}", BASIS), _PLAIN)

    def in_tenth(heading: str, name: str, style: dict = _PLAIN) -> Column:
        return Column(heading, by("start", f"calibration_{name}", BASIS), style)

    return [
        curve(
            "ROC curve",
            "Each point is a threshold. The nearer the top left corner, the better; the diagonal is chance.",
            "point",
            on_curve("False positive rate"),
            on_curve("Recall"),
            diagonal="Chance",
            extra=on_curve("Threshold"),
            empty=NO_SCORES,
        ),
        curve(
            "Precision-recall curve",
            "Each point is a threshold: what finding more positives costs in precision. Top right is best.",
            "point",
            on_curve("Recall"),
            on_curve("Precision"),
            diagonal=None,
            extra=on_curve("Threshold"),
            empty=NO_SCORES,
        ),
        curve(
            "Calibration curve",
            "Each point is a tenth of the score's range. Below the diagonal the scores are too high, and above it too "
            "low. A point with few cases strays by chance: its tooltip has the count.",
            "start",
            in_tenth("Mean score", "mean_score"),
            in_tenth("Positive rate", "positive_rate"),
            diagonal="Calibrated",
            extra=in_tenth("Cases", "cases", COUNT),
            empty=NO_SCORES,
        ),
    ]


def _thresholds() -> table.Panel:
    counts = [
        Column(heading, by("threshold", "threshold_cases", BASIS, f'outcome="{name}"'), COUNT)
        for name, heading in OUTCOMES.items()
    ]
    rates = [
        Column(quality.title_of(metric), by("threshold", f"threshold_{metric.name}", BASIS), quality.style_of(metric))
        for metric in map(_metric, TABLE_RATES)
    ]
    return listing(
        "Thresholds",
        "What the window would have given if every score at or above the threshold had counted as positive. A dash "
        "is undefined, as is precision where nothing is positive.",
        {"threshold": "Threshold"},
        [*counts, *rates],
        empty=NO_SCORES,
    ).height(12)


def _scores() -> barchart.Panel:
    columns = [
        Column(name.capitalize(), by("bin, range", "distribution", BASIS, f'of="score_of_{name}"'), COUNT | coloured(c))
        for name, c in {"negatives": MEASURED, "positives": EARLY}.items()
    ]
    text = "Labelled predictions by score. The less the two classes overlap, the better a threshold can part them."
    return bars("Scores by class", text, "range", columns, order="bin", empty=NO_SCORES)


def _classes() -> table.Panel:
    styles = {"precision": PERCENT, "recall": PERCENT, "f1": FIGURE, "auc": FIGURE}
    rates = [
        Column(quality.title_of(_metric(name)), by("class", f"class_{name}", BASIS), style)
        for name, style in styles.items()
    ]
    return listing(
        "Classes",
        "Each class against the rest, with the lowest F1 first. Labelled is how often it was the true class.",
        {"class": "Class"},
        [Column("Labelled", by("class", "class_labelled", BASIS), COUNT), *rates],
        order=["F1", "Class"],
        empty=NO_CLASSES,
    )


def _mistakes() -> table.Panel:
    return listing(
        "Commonest mistakes",
        "The pairs of classes that are confused most often in the window.",
        {"actual": "Actual", "predicted": "Predicted"},
        [Column("Cases", by("actual, predicted", "most_confused", BASIS), COUNT)],
        order=["-Cases", "Actual", "Predicted"],
        empty="Needs a multiclass model that has made a mistake in this window",
    )
