"""Builds the Drift dashboard, which compares one version's inputs, predictions and labels with the baseline."""

from grafana_foundation_sdk.builders import barchart, stat, table, timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import quality, status, variables
from dashboards.layout import PanelLine, build_dashboard
from dashboards.panels import (
    BAD,
    GOOD,
    MEASURED,
    REFERENCE,
    WARNING,
    fixed_colour,
    stat_panel,
    time_series,
    with_line_at,
)
from dashboards.promql import MODEL, VERSION, max_by, selected, series
from dashboards.tables import PERCENT, Column, as_coloured_number, bar_chart, table_panel

FEATURES = f'{VERSION}, of="feature"'
NO_BASELINE = "Nothing to compare yet: the baseline is still being learned, or there is too little traffic"
NO_FEATURES = "The model lists no `features`, or has no traffic"
MAX_LINES = 10

_AGAINST_LIMIT = {0: GOOD, 1: BAD}
_SHORT = {"unit": "none", "decimals": 3}


def drift() -> Dashboard:
    all_features = max_by("feature", "drift_missing_rate", FEATURES)
    order = f"sort_desc({_distance_over_limit('feature', FEATURES)} or 0 * {all_features})"
    features = variables.query_variable("feature", "Feature", order).description(
        "The feature with the most drift is listed first."
    )
    selectors = [variables.models(), variables.versions(), variables.windows(), features]
    distributions = [
        _distribution(
            "Distribution of $feature", f"{FEATURES}, {selected('feature')}", "the model lists no `features`"
        ),
        _distribution("Distribution of predictions", f'{VERSION}, of="prediction"', "it is a ranking model"),
        _distribution("Distribution of labels", f'{VERSION}, of="label"', "it is a ranking model"),
    ]
    rows = {
        "Is anything wrong?": [_summary(), [status.alerts()]],
        "What has moved?": [[_ranked()], [_over_time(), quality.main_metric("Does it matter? The main metric")]],
        "Baseline against now": [distributions[:1], distributions[1:]],
        "Missing values": [[_missing(), _missing_over_time()]],
    }
    return build_dashboard(
        "drift", "Which features, predictions and labels have moved from the baseline.", selectors, rows
    )


def _distance_over_limit(labels: str, matchers: str) -> str:
    return f"{max_by(labels, 'drift_distance', matchers)} / {max_by(labels, 'drift_limit', matchers)}"


def _summary() -> PanelLine:
    def of_output(title: str, subject: str, meaning: str) -> stat.Panel:
        text = f"The distance from the baseline, divided by the drift limit. A value above 1 means drift. {meaning}"
        expr = _distance_over_limit("", f'{VERSION}, of="{subject}"')
        return stat_panel(
            title, text, expr, colours=_AGAINST_LIMIT, empty="No baseline yet, or a ranking model"
        ).decimals(2)

    return [
        status.model_state(),
        status.firing(),
        stat_panel(
            "Drifted features",
            "The number of features that are above their drift limit now. Drift alone does not mean that the model "
            "is worse.",
            f"sum({_distance_over_limit('feature', FEATURES)} > bool 1)",
            colours={0: GOOD, 1: WARNING},
            empty="No baseline yet, or no features",
        ),
        of_output("Prediction drift", "prediction", "Prediction drift shows before any labels arrive."),
        of_output("Label drift", "label", "Label drift means that the real outcomes or the labelling have changed."),
        stat_panel(
            "Baseline learned",
            "The share of the input baseline that has been learned. Drift checks start at about 14%.",
            "min(" + series("baseline_progress", MODEL, 'of="inputs"') + ")",
            unit="percentunit",
            colours={0: MEASURED, 1: GOOD},
            empty=status.NO_MODEL,
        ),
    ]


def _ranked() -> table.Panel:
    labels = "of, feature"
    ratio = _distance_over_limit(labels, VERSION)
    others = {"distance": "Distance", "limit": "Limit", "psi": "PSI", "jensen_shannon": "Jensen-Shannon", "ks": "KS"}
    columns = [Column("Distance / limit", ratio, _SHORT | as_coloured_number(_AGAINST_LIMIT))]
    columns += [Column(heading, max_by(labels, f"drift_{name}", VERSION), _SHORT) for name, heading in others.items()]
    columns += [Column("Unseen values", max_by(labels, "drift_unseen_rate", VERSION), PERCENT)]
    return table_panel(
        "Fields ranked by drift",
        "A field has drifted if Distance / limit is above 1. Read the distance as a shift in standard deviations. "
        "The limit allows for sampling noise and the field's usual variation. Each field is shown for the window in "
        "which it is furthest above its limit, or else for the longest window. The Window variable has no effect "
        "here. Only numeric fields have KS.",
        {"of": "Kind", "feature": "Feature"},
        columns,
        order=["-Distance / limit"],
        empty=NO_BASELINE,
    )


def _over_time() -> timeseries.Panel:
    panel = time_series(
        "Distance / limit",
        f"Shows when each feature began to drift. A feature above the red line has drifted. Only the {MAX_LINES} "
        "highest features at each time are drawn.",
        {"{{feature}}": f"topk({MAX_LINES}, {_distance_over_limit('feature', FEATURES)})"},
        unit="none",
        empty=NO_BASELINE,
    )
    return with_line_at(panel, 1, BAD)


def _against_baseline(current: str, baseline: str) -> list[Column]:
    return [
        Column("Now", current, PERCENT | fixed_colour(MEASURED)),
        Column("Baseline", baseline, PERCENT | fixed_colour(REFERENCE)),
    ]


def _distribution(title: str, matchers: str, other_cause: str) -> barchart.Panel:
    current, baseline = (
        max_by("bin, range", "drift_share", matchers, f'period="{when}"') for when in ("now", "baseline")
    )
    return bar_chart(
        title,
        "The share of the values in each bin, now and in the baseline. Compare the two bars of each pair. The "
        "overall shape means little, because numeric bins were chosen to have about equal shares.",
        "range",
        _against_baseline(current, baseline),
        order="bin",
        empty=f"No baseline yet, max_series left the bins out, or {other_cause}",
    ).height(10)


def _missing() -> barchart.Panel:
    current, baseline = (
        max_by("feature", f"drift_{name}", FEATURES) for name in ("missing_rate", "baseline_missing_rate")
    )
    return bar_chart(
        "Missing rates",
        "The share of each feature's values that are absent, null, empty or not finite. A jump over the baseline "
        "usually means a broken pipeline upstream.",
        "feature",
        _against_baseline(current, baseline),
        order="-Now",
        empty=NO_FEATURES,
    )


def _missing_over_time() -> timeseries.Panel:
    return time_series(
        "Missing rates over time",
        f"Shows when each feature began to go missing. Only the {MAX_LINES} highest features at each time are drawn.",
        {"{{feature}}": f"topk({MAX_LINES}, {max_by('feature', 'drift_missing_rate', FEATURES)})"},
        unit="percentunit",
        empty=NO_FEATURES,
    ).min(0)
