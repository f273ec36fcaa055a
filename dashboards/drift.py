"""The Drift dashboard: how far one version's inputs, predictions and labels are from its baseline."""

from grafana_foundation_sdk.builders import barchart, stat, table, timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import quality, status, variables
from dashboards.layout import Line, board
from dashboards.panels import BAD, GOOD, MEASURED, REFERENCE, WARNING, coloured, graph, with_line_at
from dashboards.panels import status as number
from dashboards.promql import MODEL, VERSION, by, chosen, series
from dashboards.tables import PERCENT, Column, bars, in_colours, listing

FEATURES = f'{VERSION}, of="feature"'
NO_BASELINE = "Nothing to compare yet: the baseline is being learned, or there is too little traffic"
NO_FEATURES = "The model lists no `features`, or has no traffic"
GRAPHED = 10

_AGAINST_LIMIT = {0: GOOD, 1: BAD}
_SHORT = {"unit": "none", "decimals": 3}


def drift() -> Dashboard:
    order = f"sort_desc({_nearness('feature', FEATURES)} or 0 * {by('feature', 'drift_missing_rate', FEATURES)})"
    features = variables.options("feature", "Feature", order).description("The furthest past its limit is first.")
    selectors = [variables.models(), variables.versions(), variables.windows(), features]
    distributions = [
        _distribution("Distribution of $feature", f"{FEATURES}, {chosen('feature')}", "the model lists no `features`"),
        _distribution("Distribution of predictions", f'{VERSION}, of="prediction"', "it is a ranking model"),
        _distribution("Distribution of labels", f'{VERSION}, of="label"', "it is a ranking model"),
    ]
    rows = {
        "Is anything wrong?": [_summary(), [status.alerts()]],
        "What has moved?": [[_ranked()], [_over_time(), quality.main_metric("Does it matter? The main metric")]],
        "Baseline against now": [distributions[:1], distributions[1:]],
        "Missing values": [[_missing(), _missing_over_time()]],
    }
    return board("drift", "Which features, predictions and labels have moved from the baseline.", selectors, rows)


def _nearness(labels: str, matchers: str) -> str:
    return f"{by(labels, 'drift_distance', matchers)} / {by(labels, 'drift_limit', matchers)}"


def _summary() -> Line:
    def of_output(title: str, of: str, meaning: str) -> stat.Panel:
        text = f"Their distance from the baseline over its limit: past 1, they have drifted. {meaning}"
        expr = _nearness("", f'{VERSION}, of="{of}"')
        return number(title, text, expr, colours=_AGAINST_LIMIT, empty="No baseline yet, or a ranking model").decimals(
            2
        )

    return [
        status.model_state(),
        status.firing(),
        number(
            "Drifted features",
            "How many features are past their limit now. Drift is a warning: the model may still do well.",
            f"sum({_nearness('feature', FEATURES)} > bool 1)",
            colours={0: GOOD, 1: WARNING},
            empty="No baseline yet, or no features",
        ),
        of_output("Predictions", "prediction", "It shows before any label has come."),
        of_output("Labels", "label", "It means that the world has changed, or the labelling."),
        number(
            "Baseline learned",
            "How much of the inputs' baseline is learned. Drift is judged from a seventh onward.",
            "min(" + series("baseline_progress", MODEL, 'of="inputs"') + ")",
            unit="percentunit",
            colours={0: MEASURED, 1: GOOD},
            empty=status.NO_MODEL,
        ),
    ]


def _ranked() -> table.Panel:
    labels = "of, feature"
    nearness = _nearness(labels, VERSION)
    others = {"distance": "Distance", "limit": "Limit", "psi": "PSI", "jensen_shannon": "Jensen-Shannon", "ks": "KS"}
    columns = [Column("Distance over limit", nearness, _SHORT | in_colours(_AGAINST_LIMIT))]
    columns += [Column(heading, by(labels, f"drift_{name}", VERSION), _SHORT) for name, heading in others.items()]
    columns += [Column("Unseen values", by(labels, "drift_unseen_rate", VERSION), PERCENT)]
    return listing(
        "Ranked by distance against the limit",
        "Past 1, a field has drifted. The distance reads as a shift in standard deviations, and the limit allows for "
        "sampling and for the field's usual swings. Each field is taken in the window where it is furthest past its "
        "limit, or else in the longest, whatever Window is set to. KS is for numbers only.",
        {"of": "Of", "feature": "Feature"},
        columns,
        order=["-Distance over limit"],
        empty=NO_BASELINE,
    )


def _over_time() -> timeseries.Panel:
    panel = graph(
        "Distance over limit",
        f"When each feature began to move. Above the red line it has drifted. At each time, the {GRAPHED} highest.",
        {"{{feature}}": f"topk({GRAPHED}, {_nearness('feature', FEATURES)})"},
        unit="none",
        empty=NO_BASELINE,
    )
    return with_line_at(panel, 1, BAD)


def _against_baseline(now: str, usual: str) -> list[Column]:
    return [Column("Now", now, PERCENT | coloured(MEASURED)), Column("Baseline", usual, PERCENT | coloured(REFERENCE))]


def _distribution(title: str, matchers: str, or_else: str) -> barchart.Panel:
    now, usual = (by("bin, range", "drift_share", matchers, f'period="{when}"') for when in ("now", "baseline"))
    return bars(
        title,
        "The share of the values in each bin, now and in the baseline. A number's ranges were fitted to hold about "
        "equal shares, so look for bars that differ within a pair, and not at the outline.",
        "range",
        _against_baseline(now, usual),
        order="bin",
        empty=f"No baseline yet, max_series left the bins out, or {or_else}",
    ).height(10)


def _missing() -> barchart.Panel:
    now, usual = (by("feature", f"drift_{name}", FEATURES) for name in ("missing_rate", "baseline_missing_rate"))
    return bars(
        "Missing rates",
        "The share of each feature's values that are absent, null, empty or not finite. A jump over the baseline "
        "usually means a broken pipeline upstream.",
        "feature",
        _against_baseline(now, usual),
        order="-Now",
        empty=NO_FEATURES,
    )


def _missing_over_time() -> timeseries.Panel:
    return graph(
        "Missing rates over time",
        f"When each feature began to go missing. At each time, the {GRAPHED} highest.",
        {"{{feature}}": f"topk({GRAPHED}, {by('feature', 'drift_missing_rate', FEATURES)})"},
        unit="percentunit",
        empty=NO_FEATURES,
    ).min(0)
